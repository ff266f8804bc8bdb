"""Delimited text. Arrow splits the plain lines, and the csv module those that have quotes."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedpriv.data.tables import limits
from fedpriv.data.tables.body import Body, table_of
from fedpriv.data.tables.column import TEXT, Indices
from fedpriv.data.tables.header import (
    LINES_TO_SEARCH,
    Line,
    choose_header,
    named_header,
    used_width,
)
from fedpriv.data.tables.names import tidy
from fedpriv.data.tables.numbers import Mask, as_mask
from fedpriv.data.tables.reading import Reading, operator_notice
from fedpriv.data.tables.table import Table
from fedpriv.errors import InputError

_SEPARATORS = "\t;,|"  # the earlier wins a tie, since commas also occur inside names and numbers
_OFTEN_UNQUOTED = "\t|"
_CHARACTERS_TO_SEARCH = 2_000_000
_LINES_OF_NOTES = 1000
_CELLS_PER_CHUNK = 20_000
_GUESSED_QUOTES = (
    "The table's quotes could be read in two ways, and one was guessed, so one person's cell may "
    "have changed other people's rows; declare `quotes`."
)


def read_delimited(source: str, text: str, reading: Reading) -> Table:
    limits.check_shape(source, text.count("\n"), 1)
    lines = pc.split_pattern(pa.array([text], TEXT), "\n").flatten()
    longest = pc.max(pc.binary_length(lines)).as_py()
    limits.check_memory(source, 10 * longest)  # as a list of Python's strings
    header = _header(source, lines, reading)
    limits.check_shape(source, len(lines) - header.end - 1, len(header.cells))
    splitter = _Splitter(source, lines, header, reading)
    body, blank = splitter.split()
    table = table_of(body, source, "line", reading, blank)
    return replace(table, separator=header.separator, caveats=tuple(splitter.caveats))


def _record(lines: pa.Array, start: int, separator: str) -> tuple[list[str], int] | None:
    """The cells of the record that begins on this line, and the line after it. None if broken."""

    def parse(strict: bool) -> tuple[list[str], int]:
        rest = (f"{lines[index].as_py()}\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=strict)
        return next(reader), start + reader.line_num

    try:
        cells, end = parse(strict=False)
        # A stray quote swallows the rows below it, and only strict rules notice that.
        return (cells, end) if end == start + 1 < len(lines) else parse(strict=True)
    except csv.Error:
        return None


def _first_lines(lines: pa.Array, first: int, separators: str, quotes: bool) -> Iterator[Line]:
    room = _CHARACTERS_TO_SEARCH
    filled = np.flatnonzero(as_mask(pc.match_substring_regex(lines, r'[^\s,;|"]')))
    for start in filled[filled >= first][:LINES_TO_SEARCH].tolist():
        line = lines[start].as_py()[:_CHARACTERS_TO_SEARCH]
        for separator in separators:
            record = _record(lines, start, separator) if quotes and '"' in line else None
            cells, end = record or (line.split(separator), start + 1)
            yield Line(start, end, separator, cells)
        if (room := room - len(line)) < 0:
            return


def _header(source: str, lines: pa.Array, reading: Reading) -> Line:
    options, columns = reading.options, reading.options.columns
    excels = re.fullmatch(r'"?sep=([^"\w])"?[,;\t]*', lines[0].as_py().strip(" "), re.IGNORECASE)
    separators = excels[1] if excels else options.separator or _SEPARATORS
    if reading.predicting and not excels:
        separators = "".join(dict.fromkeys(separators + _SEPARATORS))
    first = 1 if excels else 0
    head = list(_first_lines(lines, first, separators, options.quotes is not False))
    if not head or not columns or (reading.predicting and named_header(head, reading)):
        return choose_header(source, "line", head, reading)

    if reading.on_node and len(separators) > 1:
        separators = ","
    # If one row tips this choice, the others do not fit, and the file is refused.
    for names in reading.layouts():
        for separator in separators:
            fit = [_fits(line.cells, len(names)) for line in head if line.separator == separator]
            if 2 * sum(fit) >= len(fit):
                return Line(first, first, separator, names)
    raise InputError(
        f"{source}: `columns` names {len(columns):,} columns, but the rows have another number "
        f"of cells. Name every column in order, or set {reading.how_to_set('separator = ...')}"
    )


def _fits(cells: list[str], width: int, needed: int | None = None) -> bool:
    return len(cells) >= (needed or width) and used_width(cells) <= width


@dataclass
class _Splitter:
    source: str
    lines: pa.Array
    header: Line
    reading: Reading
    caveats: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.separator, self.width = self.header.separator, len(self.header.cells)
        self.needed = used_width(self.header.cells)

    def split(self) -> tuple[Body, list[int]]:
        """The rows, and the numbers of the empty lines among them."""
        lines, first = self.lines, self.header.end
        blank = as_mask(pc.equal(pc.utf8_trim(lines, f" \t\u00a0{self.separator}"), ""))
        plain = pc.count_substring(lines, self.separator).to_numpy() == self.width - 1
        quoting = self.reading.options.quotes is not False
        if quoting and (quoted := plain & as_mask(pc.match_substring(lines, '"'))).any():
            plain[quoted] = self._quotes_are_idle(lines.filter(pa.array(quoted)))
        free = np.arange(len(lines)) >= first  # below the header, and inside no quoted cell

        others, chunks, pending = [], [], []
        notes: list[int] = []
        for start in map(int, np.flatnonzero(free & ~blank & ~plain)):
            if not free[start]:
                continue
            cells, end = self._cells(start)
            free[start + 1 : end] = False
            if _fits(cells, self.width, self.needed):
                others.append(start)
                pending += (cells + [""] * (self.width - len(cells)))[: self.width]
            elif end == start + 1 and not used_width(cells):
                blank[start] = True
            elif end == start + 1 and len(cells) == 1 and len(notes) < _LINES_OF_NOTES:
                notes.append(start)
            else:
                raise self._ragged(
                    *((notes[0], 1) if len(cells) == 1 and notes else (start, len(cells)))
                )
            if len(pending) >= _CELLS_PER_CHUNK:  # Python's strings take ten times the memory
                chunks.append(pa.array(pending, TEXT))
                pending = []
        plain &= free & ~blank
        chunks += [pa.array(pending, TEXT)]
        unquoted = lines.filter(pa.array(plain))
        unquoted = pc.replace_substring(unquoted, '"', "") if quoting else unquoted
        chunks += [pc.split_pattern(unquoted, self.separator).flatten()]
        found: Indices = np.concatenate([np.array(others, np.int64), np.flatnonzero(plain)])
        last = int(found.max(initial=-1))
        self._check_notes(notes, int(found.min(initial=len(lines))), last)

        order, cells = np.argsort(found), pc.utf8_trim_whitespace(pa.concat_arrays(chunks))
        # Line ends after the last row are no rows; lines of bare separators may be meant as some.
        meant = (np.arange(len(lines)) < last) | as_mask(pc.match_substring(lines, self.separator))
        empty = np.flatnonzero(blank & free & meant) + 1
        names = list(map(tidy, self.header.names))
        return Body(names, cells, order * self.width, found[order] + 1), empty.tolist()

    def _quotes_are_idle(self, lines: pa.Array) -> Mask:
        """Whether each line's quotes are all around whole cells that hold no separator."""
        separator = rf"\x{{{ord(self.separator):x}}}"
        cell = f'(?:"[^"{separator}]*"|[^"{separator}]*)'
        return as_mask(pc.match_substring_regex(lines, f"^{cell}(?:{separator}{cell})*$"))

    def _check_notes(self, notes: list[int], first_row: int, last_row: int) -> None:
        """Lines of one cell may follow the rows or, where there is no header, come before them."""
        above = [
            line for line in notes if line < first_row and self.header.start == self.header.end
        ]
        if above:
            operator_notice(f"{self.source}: skipped the text above line {first_row + 1}")
        if below := notes[len(above) :]:
            if below[0] < last_row:
                raise self._ragged(below[0], 1)
            operator_notice(
                f"{self.source}: skipped the text below the table, from line {below[0] + 1}"
            )

    def _plain_cells(self, index: int) -> list[str]:
        return str(self.lines[index].as_py()).split(self.separator, 2 * limits.MAX_COLUMNS)

    def _is_a_plain_row(self, index: int) -> bool:
        return _fits(self._plain_cells(index), self.width, self.needed)

    def _cells(self, start: int) -> tuple[list[str], int]:
        """A record's cells, and the line after it."""
        quotes = self.reading.options.quotes
        record = None if quotes is False else _record(self.lines, start, self.separator)
        if record and record[1] == start + 1 and len(record[0]) == self.width:
            return record
        plain = self._plain_cells(start), start + 1
        if quotes is False or not any('"' in cell for cell in plain[0]):
            return plain
        may_be_plain = quotes is None and self._is_a_plain_row(start)
        prefer_plain = may_be_plain and self.separator in _OFTEN_UNQUOTED
        if record is None or not _fits(record[0], self.width, self.needed):
            if record is None and not prefer_plain:
                raise InputError(
                    f"{self.source}, line {start + 1}: a quote is not closed, or a cell is longer "
                    f"than {csv.field_size_limit():,} characters. Write a quote inside a quoted "
                    f'cell as "" or, if no cell is quoted, set {self._how_to_set_quotes("false")}'
                )
            return plain if record is None or prefer_plain else record
        inner = [
            index for index in range(start + 1, record[1]) if self.lines[index].as_py().strip()
        ]
        if not (may_be_plain and inner and all(map(self._is_a_plain_row, inner))):
            return record
        if self.reading.first_edition and not self.reading.on_node:
            return record
        self._doubt(start, record[1], "rows" if prefer_plain else "one row")
        return plain if prefer_plain else record

    def _doubt(self, start: int, end: int, taken: str) -> None:
        """Two people's stray quotes look just like one person's cell of several lines."""
        doubt = (
            f"{self.source}, lines {start + 1} to {end} may be one row with a quoted cell, or "
            "several rows with stray quotes"
        )
        remedy = f"Set {self._how_to_set_quotes('true or false')}"
        if self.reading.on_node:
            raise InputError(f"{doubt}. {remedy}")
        if not self.caveats:
            operator_notice(f"{doubt}, and were read as {taken}. {remedy}")
            self.caveats.append(_GUESSED_QUOTES)

    def _how_to_set_quotes(self, value: str) -> str:
        return self.reading.how_to_set(f"quotes = {value}")

    def _ragged(self, start: int, cells: int) -> InputError:
        remedy = (
            "Put quotes around cells that hold the separator"
            if cells > self.needed
            else "Give every row all its cells, the empty ones too"
        )
        return InputError(
            f"{self.source}, line {start + 1}: the header has {self.needed} cells, this row has "
            f"{cells}. {remedy}"
        )
