"""A file's predictions as CSV or JSON. CSV is written a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedpriv.data.tables.table import Table
from fedpriv.errors import InputError
from fedpriv.files import csv_text

# Past this many classes, probabilities are written to nine decimals, which is far quicker.
_FEW_CLASSES = 100
_DECIMALS = 9
_MOST_JSON_VALUES = 10_000_000


@dataclass(frozen=True)
class Part:
    """The predictions for some rows; for classes, with a probability of each."""

    rows: slice
    values: NDArray[Any]
    probabilities: NDArray[np.float64] | None = None

    def plain_values(self) -> list[Any]:
        values = self.values.astype(str) if self.values.dtype.kind == "M" else self.values
        return list(values.tolist())


def check_fits_json(table: Table, classes: Sequence[Any]) -> None:
    if len(table) * len(classes) > _MOST_JSON_VALUES:
        raise InputError(
            f"{len(table):,} rows of {len(classes):,} probabilities pass --json's limit of "
            f"{_MOST_JSON_VALUES:,} values. Leave it out to get CSV, or give fewer rows"
        )


def as_json(
    parts: Sequence[Part], table: Table, classes: Sequence[Any], keep: Sequence[str]
) -> dict[str, Any]:
    result = {"rows": len(table), "predictions": [v for p in parts for v in p.plain_values()]}
    if classes:
        found = [part.probabilities for part in parts if part.probabilities is not None]
        result |= {"classes": list(classes), "probabilities": np.concatenate(found).tolist()}
    if keep:
        result["kept"] = {name: table.column(name).cells(slice(None)) for name in keep}
    return result


def as_csv(
    parts: Iterator[Part], table: Table, classes: Sequence[Any], keep: Sequence[str]
) -> Iterator[str]:
    header = csv_text([*keep, "prediction", *(f"probability_{label}" for label in classes)], ())
    for part in parts:
        kept = [table.column(name).cells(part.rows) for name in keep]
        lines = [csv_text(cells, ()) for cells in zip(*kept, part.plain_values(), strict=True)]
        if part.probabilities is not None:
            rest = _joined(part.probabilities)
            lines = [f"{line[:-1]},{more}\n" for line, more in zip(lines, rest, strict=True)]
        yield header + "".join(lines)
        header = ""


def _joined(probabilities: NDArray[np.float64]) -> list[str]:
    """Each row's numbers with commas between them."""
    rows, classes = probabilities.shape
    if classes <= _FEW_CLASSES:
        texts = pc.cast(pa.array(probabilities.ravel()), pa.string())
        offsets = np.arange(rows + 1, dtype=np.int32) * classes
        return list(pc.binary_join(pa.ListArray.from_arrays(offsets, texts), ",").to_pylist())
    # Three digits at a time, from a table of their characters.
    triples = np.array([f"{n:03}" for n in range(1000)], "S3")
    whole, rest = np.divmod(np.rint(probabilities * 10**_DECIMALS).astype(np.int32), 10**_DECIMALS)
    cells = np.empty((rows, classes), "S2,S3,S3,S3,S1")
    cells["f0"], cells["f4"] = np.array(["0.", "1."], "S2")[whole], ","
    for field, power in (("f1", 10**6), ("f2", 10**3), ("f3", 1)):
        cells[field] = triples[rest // power % 1000]
    return [row.tobytes()[:-1].decode() for row in cells]
