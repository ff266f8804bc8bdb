"""The files that a finished run leaves for its users: model.json and report.html."""

from pathlib import Path
from typing import Any

from fedpriv.config import ModelConfig
from fedpriv.data.examples import Schema
from fedpriv.files import write_atomically, write_json
from fedpriv.reports.run_page import REPORT_FILE, report_page
from fedpriv.runs.description import FORMAT, MODEL_FILE, read_description
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.probability_map import read_calibration


def publish(folder: RunFolder, model: ModelConfig, schema: Schema) -> None:
    """Describe the model of a run whose summary is written."""
    _write(
        folder,
        {
            "format": FORMAT,
            "architecture": model.model_dump(exclude_none=True),
            "schema": schema.to_json(),
            "weights_sha256": folder.read_summary()["model_sha256"],
        },
    )


def refresh(run_dir: Path) -> None:
    """Bring both files level with the run's calibration. Before `publish`, it does nothing."""
    if (run_dir / MODEL_FILE).exists():
        _write(RunFolder(run_dir), read_description(run_dir))


def _write(folder: RunFolder, description: dict[str, Any]) -> None:
    record = read_calibration(folder.path) or {}
    write_json(folder.path / MODEL_FILE, description | {"calibration_map": record.get("map")})
    write_atomically(folder.path / REPORT_FILE, report_page([folder.path]))
