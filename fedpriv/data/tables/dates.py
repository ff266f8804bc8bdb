"""Dates as quantities: days since 1970 began, with the time of day as a fraction."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_SECONDS_A_DAY = 86_400
_STAMP = re.compile(
    r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
    r"|\d\d?[-. ]+[a-z]{3,9}[-., ]+\d{2,4}"
    r"|[a-z]{3,9}\.? \d\d?,? \d{4})"
    r"(?:[t, ]+(\d\d?:\d\d.{0,25}))?",
    re.IGNORECASE,
)
_UNMISTAKABLE = ("%Y/%m/%d", "%d/%b/%Y", "%d/%B/%Y", "%b/%d/%Y", "%B/%d/%Y", "%d/%b/%y")
_ORDERS = (("%d/%m/%Y", "%d/%m/%y"), ("%m/%d/%Y", "%m/%d/%y"))


def as_days(moment: date) -> float:
    """A time without a zone is taken as UTC, so that no machine's own zone plays a part."""
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_A_DAY


def from_days(days: NDArray[np.float64]) -> NDArray[np.datetime64]:
    return np.asarray(np.rint(days * _SECONDS_A_DAY).astype(np.int64), "datetime64[s]")


def read_date(cell: str) -> tuple[float, float]:
    """A cell's value with the day first, and with the month first; NaN where it has none."""
    found = _STAMP.fullmatch(cell)
    clock = _clock(found[2]) if found and found[2] else time()
    if found is None or clock is None:
        return np.nan, np.nan
    first, second = (
        as_days(datetime.combine(day, clock)) if day else np.nan for day in _days(found[1])
    )
    return first, second


def is_dotted(cell: str) -> bool:
    """Those who write 01.02.2024 put the day first."""
    return re.match(r"\d\d?\.\d\d?\.", cell) is not None


@lru_cache(maxsize=65_536)
def _days(text: str) -> tuple[date | None, date | None]:
    slashed = re.sub(r"[-., ]+", "/", text)
    if day := _parsed(slashed, _UNMISTAKABLE):
        return day.date(), day.date()
    # A year of two digits counts only with slashes: 1.2.10 is more often a version.
    first, second = (_parsed(slashed, forms if "/" in text else forms[:1]) for forms in _ORDERS)
    return first and first.date(), second and second.date()


def _clock(text: str) -> time | None:
    text = text.upper().replace(" ", "").replace("UTC", "Z")
    with suppress(ValueError):
        return time.fromisoformat(text if text[2] == ":" else f"0{text}")
    moment = _parsed(text, ("%I:%M%p", "%I:%M:%S%p"))
    return moment.time() if moment else None


def _parsed(text: str, forms: Iterable[str]) -> datetime | None:
    for form in forms:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    return None
