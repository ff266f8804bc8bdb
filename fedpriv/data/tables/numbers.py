"""Numbers as people write them: decimal commas, grouped thousands, signs and currencies."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# Compared in lower case. "None" is not here, because it is so often a category.
MISSING_MARKERS = frozenset(
    {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"}
)

_LONGEST_NUMBER = 400
_WORDS = {"true": 1.0, "false": 0.0, "inf": np.inf, "infinity": np.inf, "∞": np.inf}
_SIMPLE = r"^[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?$"
_MAYBE_THOUSANDS = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_PLAIN_SIGNS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "−–\u00a0\u202f\u2009’", "--   '", "$€£¥"
)
# Currencies that are written in letters, and the letters that tell dollars apart.
_CURRENCY = r"(?:[a-z]{0,3}¤|%|usd|eur|gbp|chf|jpy|cny|inr|rs\.?|rp|kr\.?|zł|kč|ft|руб\.?|[円元원])"
_UNIT = re.compile(rf"^([-+(]?) ?{_CURRENCY} ?(?=[-+(\d.,])|(?<=[\d)]) ?{_CURRENCY}(?=[-)]?$)")


def _grammar(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:(?:[{other} ']\d{{3}})+|(?:,\d\d)+,\d{{3}})"
    return re.compile(rf"(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?")


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


def _without_unit(cell: str) -> str:
    """Drop one per cent sign or currency, before or after the digits."""
    if not cell.isascii() or "$" in cell:
        signs = ("¤" if unicodedata.category(sign) == "Sc" else sign for sign in cell)
        cell = "".join(signs).translate(_PLAIN_SIGNS)
    return _UNIT.sub(r"\1", cell.strip().lower(), count=1)


def read_number(cell: str, *, units: bool = True) -> tuple[float, float]:
    """A cell's value with a decimal point, and with a decimal comma; NaN where it has none."""
    if units and len(cell) > _LONGEST_NUMBER:
        return np.nan, np.nan
    text = (_without_unit(cell) if units else cell).translate(_PLAIN_SIGNS).strip().lower()
    return _read(text, "."), _read(text, ",")


def _read(text: str, mark: str) -> float:
    sign = 1.0
    if text.startswith("(") and text.endswith(")"):
        text, sign = text[1:-1], -1.0
    elif text.startswith(("-", "+")):
        text, sign = text[1:], -1.0 if text[0] == "-" else 1.0
    elif text.endswith("-"):
        text, sign = text[:-1], -1.0
    text = text.strip()
    if not _GRAMMARS[mark].fullmatch(text) or (mark == "," and text.count(",") > 1):
        return sign * _WORDS.get(text, np.nan)
    return sign * float(re.sub(rf"[^\d{mark}e+-]", "", text).replace(",", "."))


def is_number(cell: str) -> bool:
    return not np.isnan(read_number(cell)).all()


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_MARKERS


@dataclass(frozen=True)
class Readings:
    """A column read with a decimal point and with a decimal comma; NaN where that fails."""

    point: Floats
    comma: Floats

    @property
    def ambiguous(self) -> Mask:
        """Cells such as 1.234, which have two readings."""
        return (self.point < self.comma) | (self.point > self.comma)

    @property
    def votes(self) -> tuple[int, int]:
        """How many cells make sense only with a decimal point, and only with a decimal comma."""
        no_point, no_comma = np.isnan(self.point), np.isnan(self.comma)
        return int((no_comma & ~no_point).sum()), int((no_point & ~no_comma).sum())

    def values(self, mark: str) -> Floats:
        """Each cell by its only reading, or by `mark` where it has two."""
        first, second = (self.point, self.comma) if mark == "." else (self.comma, self.point)
        return np.where(np.isnan(first), second, first)


def as_mask(flags: pa.Array) -> Mask:
    return np.asarray(flags.to_numpy(zero_copy_only=False), dtype=bool)


def read_numbers(cells: pa.Array, *, units: bool) -> Readings:
    """Both readings of trimmed text cells. Only the unusual ones are looked at one by one."""
    simple = pc.match_substring_regex(cells, _SIMPLE)
    digits = pc.if_else(simple, pc.replace_substring(cells, ",", "."), "nan")
    decimal = pc.cast(digits, pa.float64()).to_numpy()
    with np.errstate(over="ignore"):
        thousands = np.round(decimal * 1000)
    grouped = np.where(
        as_mask(pc.match_substring_regex(cells, _MAYBE_THOUSANDS)), thousands, np.nan
    )
    point = np.where(as_mask(pc.match_substring(cells, ",")), grouped, decimal)
    comma = np.where(as_mask(pc.match_substring(cells, ".")), grouped, decimal)

    if (unusual := ~as_mask(simple)).any():
        distinct = pc.dictionary_encode(cells.filter(pa.array(unusual)))
        both = np.array([read_number(t, units=units) for t in distinct.dictionary.to_pylist()])
        point[unusual], comma[unusual] = both[distinct.indices.to_numpy()].T
    return Readings(point, comma)
