"""`fedpriv export`."""

from pathlib import Path
from typing import Annotated

import typer

from fedpriv.api import load
from fedpriv.cli.common import Json, print_json


def command(
    run_dir: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="A file; for peft, a new folder.")],
    format: Annotated[str, typer.Option(help="onnx, peft or torch.")] = "onnx",
    as_json: Json = False,
) -> None:
    """Write a run's model for use without fedpriv, with a card that states its guarantee."""
    card = load(run_dir).export(out, format=format)
    if as_json:
        print_json({"path": str(out.absolute()), "card": str(card), "format": format})
    else:
        print(f"wrote {out}, and its model card {card}")
