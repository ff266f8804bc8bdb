"""model.json: what it takes to rebuild a finished run's model."""

from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.files import read_versioned_json

FORMAT = 1
MODEL_FILE = "model.json"


def read_description(run_dir: Path) -> dict[str, Any]:
    path = run_dir / MODEL_FILE
    if not path.exists():
        raise InputError(
            f"{run_dir} holds no trained model: it has no {MODEL_FILE}. Check the path, or finish "
            "the run with `fedpriv run --resume --out`"
        )
    return read_versioned_json(path, FORMAT)
