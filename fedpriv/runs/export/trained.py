"""What an export is made from, and the words that every model card shares."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedpriv.data.examples import Schema
from fedpriv.features.record import FeatureRecord, record_of
from fedpriv.version import __version__


@dataclass(frozen=True)
class TrainedRun:
    """All of it comes from a run's public files. `account` is the card's part on privacy."""

    model: nn.Module
    schema: Schema
    calibration: NDArray[np.float64] | None
    account: str

    @property
    def record(self) -> FeatureRecord | None:
        return record_of(self.schema) if self.schema.transform else None

    def card(self, *usage: str) -> str:
        schema, record = self.schema, self.record
        about = f"A {schema.task} model, trained with fedpriv and exported by its release "
        about += f"{__version__}."
        if not schema.form.sequences:
            about += f" It predicts {listed(schema.target_columns)}."
        if record and record.sha256:
            about += f" It is built on {base_name(record)}, whose licence applies too."
        if record and record.precision:
            about += (
                f" That ran in {record.precision} in training, and runs in float32 here, so the "
                "results differ a little from fedpriv's."
            )
        parts = ["# Model card", about, self.account, "## Use", *usage]
        if schema.classes:
            parts.append(f"The classes, in order, are {listed(schema.classes)}.")
        return "\n\n".join(filter(None, parts)) + "\n"


def literal(value: Any) -> str:
    """A user's name or label as JSON and Python write it. It ends no code span or table cell."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\u0060").replace("|", "\\u007c")


def code(value: Any) -> str:
    return f"`{literal(value)}`"


def listed(values: Iterable[Any]) -> str:
    return ", ".join(map(code, values))


def base_name(record: FeatureRecord) -> str:
    """A folder goes by its own name, since its path means nothing elsewhere."""
    name = code(Path(record.name).name if Path(record.name).is_absolute() else record.name)
    return name + (f" at revision `{record.revision}`" if record.revision else "")


def python_block(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])
