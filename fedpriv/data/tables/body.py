"""The rows below a header, less the lines that are nobody's: empty ones, units and totals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedpriv.data.tables.column import Column, Indices
from fedpriv.data.tables.names import name_key, tidy
from fedpriv.data.tables.numbers import Mask, as_mask, is_missing, is_number
from fedpriv.data.tables.reading import Reading, operator_notice
from fedpriv.data.tables.table import Table
from fedpriv.errors import InputError

_TOTALS = {"total", "totals", "grand total", "sum"}
_ROWS_TO_CONSULT = 20


@dataclass(frozen=True)
class Body:
    """Row i is the `len(names)` trimmed `cells` from `starts[i]` on, and stands on `lines[i]`."""

    names: list[str]
    cells: pa.Array
    starts: Indices
    lines: Indices
    exact: Mask | None = None  # the cells that were stored as numbers

    def row(self, index: int) -> list[str]:
        return list(self.cells.slice(self.starts[index], len(self.names)).to_pylist())


def table_of(body: Body, source: str, unit: str, reading: Reading, blank: Sequence[int]) -> Table:
    """`blank` are the empty lines that are already left out of `body`."""

    def skip(rows: Sequence[int] | Indices, why: str) -> None:
        others = f", and {len(rows) - 1:,} more like it" if len(rows) > 1 else ""
        operator_notice(f"{source}: skipped {unit} {body.lines[rows[0]]}, which {why}{others}")
        kept[rows] = False

    width = len(body.names)
    filled = as_mask(pc.not_equal(body.cells, "")).reshape(-1, width)[body.starts // width]
    kept = np.asarray(filled.any(axis=1))
    empty = sorted([*blank, *body.lines[~kept].tolist()])
    if repeats := _repeated_headers(body):
        skip(repeats, "repeats the header")
    for what, lone in _captions(body, filled, kept, empty, reading).items():
        if not (reading.rows_vote or reading.predicting):
            raise InputError(
                f"{source}, {unit} {body.lines[lone[0]]} may be a {what}, or a person who gave no "
                f"answers. Delete a {what}, or write NA in a person's empty cells"
            )
        skip(lone, f"holds a {what}")
    rows = np.flatnonzero(kept)
    if len(rows) and _holds_units(body, rows, reading):
        skip(rows[:1], "holds units or labels and no numbers")
    rows = np.flatnonzero(kept)
    if len(rows) > 2 and _holds_totals(body, rows, reading):
        skip(rows[-1:], "holds totals")

    starts, names, columns = body.starts[kept], [], []
    for place, name in enumerate(body.names):
        if name:
            exact = None if body.exact is None else body.exact[starts + place]
            names.append(name)
            columns.append(Column(body.cells.take(starts + place), exact=exact))
        elif filled[kept, place].any():
            operator_notice(f"{source}: left out column {place + 1}, which has no name")
    lines = body.lines[kept]
    return Table(source, tuple(names), tuple(columns), lines, reading, unit, empty_lines=empty)


def _repeated_headers(body: Body) -> list[int]:
    """As where files were joined. Each copy may begin with a byte-order mark."""
    place = next((place for place, name in enumerate(body.names) if name), 0)
    alike = as_mask(pc.ends_with(body.cells.take(body.starts + place), body.names[place]))
    if sum(map(bool, body.names)) < 2:
        return []
    return [i for i in np.flatnonzero(alike).tolist() if list(map(tidy, body.row(i))) == body.names]


def _captions(
    body: Body, filled: Mask, kept: Mask, empty: Sequence[int], reading: Reading
) -> dict[str, Indices]:
    """Rows with text in their first cell alone, which an empty line parts from all the others."""
    if not empty or reading.first_edition:
        return {}
    rows, full = np.flatnonzero(kept), np.flatnonzero(kept & filled[:, 1:].any(axis=1))
    if not len(full):
        return {}
    ends = {"note": (rows[rows > full[-1]], full[-1])}
    if reading.options.columns:  # otherwise a title is above the header
        ends["title"] = rows[rows < full[0]], full[0]
    gaps = np.searchsorted(empty, body.lines)
    return {
        what: lone
        for what, (lone, nearest) in ends.items()
        if 0 < len(lone) <= _ROWS_TO_CONSULT
        and (gaps[lone] != gaps[nearest]).all()
        and not any(is_number(body.row(row)[0]) for row in lone)
    }


def _holds_units(body: Body, rows: Indices, reading: Reading) -> bool:
    """Whether the first row holds only dashes, or no number but words where numbers belong."""
    row = body.row(rows[0])
    if len(row) > 1 and set(row) <= {"", "-"}:
        return True
    if any(map(is_number, row)):
        return False
    words = {place for place, cell in enumerate(row) if not is_missing(cell)}
    if reading.rows_vote:
        below = [body.row(index) for index in rows[1 : _ROWS_TO_CONSULT + 1]]
        columns = ([r[place] for r in below if not is_missing(r[place])] for place in words)
        return sum(bool(cells) and all(map(is_number, cells)) for cells in columns) >= 2
    # A row with anything in another column is somebody's, whatever its numbers look like.
    numbers = set(map(name_key, reading.numbers or ()))
    return bool(words) and all(name_key(body.names[place]) in numbers for place in words)


def _holds_totals(body: Body, rows: Indices, reading: Reading) -> bool:
    label = body.row(rows[-1])[0].lower()
    if label.rstrip(":") not in _TOTALS:
        return False
    if reading.rows_vote:
        above = pc.utf8_lower(body.cells.take(body.starts[rows[:-1]]))
        return bool(pc.index(above, label).as_py() < 0)
    return label not in reading.labels
