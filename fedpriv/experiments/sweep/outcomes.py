"""What a sweep's runs gave, and each setting's mean and spread over its seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fedpriv.experiments.sweep.cells import Grid, Setting

Status = Literal["finished", "diverged", "failed"]


@dataclass(frozen=True)
class Outcome:
    """`folder` is relative to the sweep's. A run that did not finish has a cause and no summary."""

    folder: str
    setting: Setting
    seed: int | None
    status: Status
    summary: dict[str, Any] | None = None
    cause: str = ""


@dataclass(frozen=True)
class Row:
    """Means over the runs that finished. A spread is a sample standard deviation."""

    setting: Setting
    runs: int
    finished: int
    test: float | None
    test_spread: float | None
    validation: float | None
    validation_spread: float | None
    epsilon_per_run: float | None
    delta_per_run: float | None
    bits_per_report: int | None
    uplink_bytes: int | None


@dataclass(frozen=True)
class SweepResult:
    grid: Grid
    outcomes: list[Outcome]

    @property
    def metric(self) -> str:
        """Accuracy, or for a regression the root of the mean squared error."""
        regression = any("rmse" in (outcome.summary or ()) for outcome in self.outcomes)
        return "rmse" if regression else "accuracy"

    def rows(self) -> list[Row]:
        groups: dict[str, list[Outcome]] = {}
        for outcome in self.outcomes:
            groups.setdefault(repr(outcome.setting), []).append(outcome)
        return [self._row(group) for group in groups.values()]

    def best(self, rows: Sequence[Row]) -> Row | None:
        """Chosen on the validation clients alone, among settings whose every run finished."""
        sign = 1 if self.metric == "accuracy" else -1
        whole = [row for row in rows if row.finished == row.runs and row.validation is not None]
        return max(whole, key=lambda row: sign * (row.validation or 0.0), default=None)

    def text(self, mean: float | None, spread: float | None = None) -> str | None:
        """A mean and its spread, with accuracy in percent."""
        if mean is None:
            return None
        scale, style = (100, ".1f") if self.metric == "accuracy" else (1, ".4g")
        return " ± ".join(format(scale * v, style) for v in (mean, spread) if v is not None)

    @property
    def metric_label(self) -> str:
        return "accuracy (%)" if self.metric == "accuracy" else "RMSE"

    def _row(self, group: list[Outcome]) -> Row:
        summaries = [outcome.summary for outcome in group if outcome.summary]
        first = summaries[0] if summaries else {}
        privacy = first.get("privacy", {})
        sent = [summary["uplink_bytes"] for summary in summaries]
        return Row(
            group[0].setting,
            len(group),
            len(summaries),
            *_mean_and_spread([summary.get(self.metric) for summary in summaries]),
            *_mean_and_spread([one.get("validation", {}).get(self.metric) for one in summaries]),
            privacy.get("epsilon"),
            privacy.get("delta"),
            first.get("bits_per_report"),
            round(statistics.fmean(sent)) if sent else None,
        )


def _mean_and_spread(values: list[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None]
    return (
        statistics.fmean(known) if known else None,
        statistics.stdev(known) if len(known) > 1 else None,
    )
