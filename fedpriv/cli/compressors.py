"""The options that `compare` and `audit` share."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fedpriv.errors import InputError

Options = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="KEY=VALUE", help="A compressor's option. Repeatable."),
]
ConfigSource = Annotated[
    str | None,
    typer.Option(
        "--config",
        metavar="FILE|PRESET",
        help="Find module:Class beside this config, and give its mechanism its options.",
    ),
]
Delta = Annotated[
    float | None, typer.Option(help="δ per report, where one is used. gaussian-local: 1e-5.")
]
Seed = Annotated[int, typer.Option(min=0, help="For the public frames and all the draws.")]


def parse_options(settings: Sequence[str] | None) -> dict[str, Any]:
    from fedpriv.config import parse_value

    options = {}
    for setting in settings or ():
        key, _, text = (part.strip() for part in setting.partition("="))
        if not key or not text:
            raise InputError(f"cannot read --option {setting!r}: write it as key=value")
        options[key] = parse_value(text)
    return options
