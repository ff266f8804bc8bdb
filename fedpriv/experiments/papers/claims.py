"""What a claim is: criteria that are fixed beforehand, and a function that measures for them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedpriv.experiments.papers.workbench import RunFigures, Workbench
from fedpriv.reports.plots import Plot, Series


@dataclass(frozen=True)
class OverSeeds:
    """A mean and standard deviation over seeds. A closed form and a single run have no `spread`."""

    mean: float
    spread: float | None = None

    @classmethod
    def of(cls, by_seed: ArrayLike) -> "OverSeeds":
        values = np.asarray(by_seed, float)
        return cls(float(values.mean()), float(values.std(ddof=1)) if values.size > 1 else None)

    def __format__(self, style: str) -> str:
        spread = "" if self.spread is None else f" ± {self.spread:{style}}"
        return f"{self.mean:{style}}{spread}".replace("-", "−")


@dataclass(frozen=True)
class Criterion:
    """A `figure` that must lie from `low` to `high`, and what the `paper` has for it.

    One that is `full_only` needs the paper's data, so the quick form leaves it out.
    """

    figure: str
    paper: str
    low: float = -math.inf
    high: float = math.inf
    style: str = ".2f"
    full_only: bool = False

    @property
    def rule(self) -> str:
        if self.low == -math.inf:
            return f"at most {self.high:g}"
        words = f"at least {self.low:g}"
        words = words if self.high == math.inf else f"{self.low:g} to {self.high:g}"
        return words.replace("-", "−")

    def is_met_by(self, found: OverSeeds) -> bool:
        return self.low <= found.mean <= self.high


@dataclass(frozen=True)
class FigureTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Evidence:
    """`method` says exactly what was run. `causes` are shown for the criteria that are missed.

    A figure is None if a training run that it needs has not finished.
    """

    found: Mapping[Criterion, OverSeeds | None]
    method: str
    plots: Sequence[Plot]
    table: FigureTable | None = None
    causes: Mapping[Criterion, str] = field(default_factory=dict)
    remark: str = ""


@dataclass(frozen=True)
class Claim:
    """`needs` names the data sets of its full form."""

    name: str
    statement: str
    criteria: Sequence[Criterion]
    measure: Callable[[Workbench], Evidence]
    needs: Sequence[str] = ()


def curve(label: str, x: Sequence[float], by_seed: ArrayLike, look: int | None = None) -> Series:
    """From a row for each x, with a column for each seed."""
    points = [OverSeeds.of(row) for row in np.asarray(by_seed, float)]
    return Series(label, x, [p.mean for p in points], [p.spread for p in points], look=look)


def training_curves(
    runs: Mapping[str, list[RunFigures]], metric: str, looks: Sequence[str] = ()
) -> list[Series]:
    """One for each name. Its place in `looks`, if any are given, keeps its look across plots."""
    return [
        curve(
            name,
            own[0].rounds,
            np.transpose([getattr(run, metric) for run in own]),
            looks.index(name) if looks else None,
        )
        for name, own in runs.items()
    ]


def percent(runs: Sequence[RunFigures]) -> NDArray[np.float64]:
    return np.array([100 * run.accuracy for run in runs])


def listed(values: Sequence[float]) -> str:
    *others, last = (f"{value:,g}" for value in values)
    return f"{', '.join(others)} and {last}" if others else last


def seeds_in_words(count: int) -> str:
    return "one seed" if count == 1 else f"{count} seeds"
