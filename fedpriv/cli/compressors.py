"""How `compare` and `audit` find compressors, users' own too, and their options."""

from collections.abc import Sequence
from pathlib import Path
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


def with_options(
    names: Sequence[str] | None,
    settings: Sequence[str] | None,
    source: str | None,
    overrides: dict[str, Any] | None = None,
) -> dict[str, dict[str, Any]]:
    """Each compressor with the options that it takes. By default: all, and the config's own."""
    from fedpriv import plugins
    from fedpriv.compressors.registry import LOCAL_MECHANISMS, is_local, takes_option, used_options
    from fedpriv.config import load_config, parse_value

    own: dict[str, dict[str, Any]] = {}
    if source is not None:
        privacy = load_config(source, overrides).privacy
        own = {privacy.mechanism: privacy.options} if is_local(privacy.mechanism) else {}
        if Path(source).is_file():
            plugins.add_folder(Path(source).resolve().parent)
    plugins.add_folder(Path.cwd())
    chosen = {
        name: used_options(name, own.get(name, {})) for name in names or [*LOCAL_MECHANISMS, *own]
    }
    for setting in settings or ():
        key, _, text = (part.strip() for part in setting.partition("="))
        if not key or not text:
            raise InputError(f"cannot read --option {setting!r}: write it as key=value")
        takers = [name for name in chosen if takes_option(name, key)]
        # With no taker, the first compressor says why: a notice, or the nearest name.
        for name in takers or list(chosen)[:1]:
            chosen[name] |= used_options(name, {key: parse_value(text)})
    return chosen
