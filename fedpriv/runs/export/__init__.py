"""A trained model in a form that runs without fedpriv, with its model card."""

import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fedpriv.errors import InputError, unknown
from fedpriv.files import check_output, write_failure
from fedpriv.runs.export.trained import TrainedRun as TrainedRun


class _Format(NamedTuple):
    module: str  # of this package. Its `write` makes the export, and returns its card
    extra: str = ""
    folder: bool = False


FORMATS = {
    "onnx": _Format("onnx_file", "onnx"),
    "peft": _Format("peft_folder", "lora", folder=True),
    "torch": _Format("torch_file"),
}


def export(trained: TrainedRun, run_dir: Path, path: Path, name: str) -> Path:
    """Returns the card's path. Nothing is written unless the export gives the model's results."""
    if name not in FORMATS:
        raise unknown("format", name, FORMATS)
    kind, path = FORMATS[name], path.absolute()
    card = path / "README.md" if kind.folder else path.with_name(f"{path.name}.md")
    _check_place(path, card, run_dir, kind)
    write = _writer(name, kind)
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as scratch:
            draft = Path(scratch, "model.pt2")  # torch asks for this suffix
            text = write(trained, draft)
            draft_card = draft / card.name if kind.folder else Path(scratch, "card")
            draft_card.write_text(text, encoding="utf-8")
            draft.replace(path)
            if not kind.folder:
                draft_card.replace(card)
    except OSError as error:
        raise write_failure(path, error) from None
    return card


def _check_place(path: Path, card: Path, run_dir: Path, kind: _Format) -> None:
    if kind.folder and path.exists():
        if not path.is_dir() or any(path.iterdir()):
            raise InputError(f"{path} is in the way. Give --out a new or empty folder")
        return
    kept = [file for file in run_dir.rglob("*") if file.suffix not in (".onnx", ".pt2", ".md")]
    for file in [path] if kind.folder else [path, card]:
        check_output(file, kept)


def _writer(name: str, kind: _Format) -> Callable[[TrainedRun, Path], str]:
    try:
        write: Callable[[TrainedRun, Path], str] = importlib.import_module(
            f"{__name__}.{kind.module}"
        ).write
    except ModuleNotFoundError as error:
        raise InputError(
            f"the format {name} needs {error.name}. Install it with: pip install "
            f"'fedpriv[{kind.extra}]'"
        ) from None
    return write
