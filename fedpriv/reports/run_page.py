"""The page about one finished run, or about several overlaid."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from markupsafe import Markup

from fedpriv.errors import InputError, describe
from fedpriv.files import decode_text, read_bytes
from fedpriv.reports import page
from fedpriv.reports.plain_words import DIFFERENT_TRUST, budget_text, explain
from fedpriv.reports.plots import Axis, Series, plot_svg
from fedpriv.reports.reliability import reliability_svg
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.probability_map import read_calibration

REPORT_FILE = "report.html"

_METRICS = {"accuracy": "Accuracy", "auc": "AUC", "rmse": "RMSE", "loss": "Loss"}
_PLOTTED = {"accuracy": "Test accuracy", "rmse": "Test RMSE", "loss": "Test loss"}
_BYTE_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("bytes", 1.0))
_STAGES = ("before", "after")


@dataclass(frozen=True)
class _Run:
    name: str
    summary: dict[str, Any]
    lines: list[dict[str, Any]]  # a round each, with `sent`: the uplink bytes so far
    calibration: dict[str, Any] | None
    config: str

    @property
    def privacy(self) -> dict[str, Any]:
        return dict(self.summary["privacy"])


def report_page(run_dirs: Sequence[Path]) -> str:
    """It reads only the folders' public files, and runs none of a config's code."""
    paths = list({path.resolve(): path for path in run_dirs}.values())
    try:
        runs = [_read(path, name) for path, name in zip(paths, _names(paths), strict=True)]
        title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
        parts = (_results, _privacy, _curves, _calibration, _configs)
        return page.page(title, [block for part in parts for block in part(runs)])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"a summary or metrics file in {', '.join(map(str, paths))} is damaged "
            f"({describe(error)}). Restore it from a copy"
        ) from error


def _names(paths: Sequence[Path]) -> list[str]:
    """The folders' names, with as many of their parents as it takes to tell them apart."""
    parts = [path.resolve().parts for path in paths]
    depth = next(n for n in itertools.count(1) if len({p[-n:] for p in parts}) == len(parts))
    return [os.fsencode("/".join(p[-depth:])).decode(errors="replace") for p in parts]


def _read(path: Path, name: str) -> _Run:
    folder = RunFolder(path)
    summary, lines = folder.read_summary(), folder.read_metrics()
    totals = itertools.accumulate(line["bytes"] for line in lines)
    lines = [line | {"sent": total} for line, total in zip(lines, totals, strict=True)]
    config = decode_text(read_bytes(folder.config_file))
    return _Run(name, summary, lines, read_calibration(path), config)


def _byte_unit(most: float) -> tuple[str, float]:
    return next((unit for unit in _BYTE_UNITS if most >= unit[1]), _BYTE_UNITS[-1])


def _figures(run: _Run) -> dict[str, object]:
    summary, privacy = run.summary, run.privacy
    quality = {label: summary.get(name) for name, label in _METRICS.items()}
    if quality["Accuracy"] is not None:
        quality["Accuracy"] = f"{summary['accuracy']:.1%}"
    unit, size = _byte_unit(summary["uplink_bytes"])
    return {
        **quality,
        "Trust": privacy["trust"],
        "Mechanism": privacy["mechanism"],
        "ε": privacy["epsilon"],
        "δ": privacy["delta"],
        "Clients": summary["clients"],
        "Rounds": summary["rounds"],
        "Reports": summary["reports"],
        "Bits a report": summary["bits_per_report"],
        "Uplink": f"{summary['uplink_bytes'] / size:.4g} {unit}",
        "Failed clients": summary.get("failed_clients") or None,
        "Absent nodes": summary.get("absent_nodes") or None,
        "Dropped payloads": summary.get("dropped_payloads") or None,
    }


def _results(runs: list[_Run]) -> Iterator[Markup]:
    rows = [_figures(run) for run in runs]
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    if len(runs) == 1:
        yield page.facts((name, rows[0][name]) for name in names)
    else:
        body = [[run.name, *map(row.get, names)] for run, row in zip(runs, rows, strict=True)]
        yield page.table(["Run", *names], body)
    if {"local", "central"} <= {run.privacy["trust"] for run in runs}:
        yield page.paragraph(DIFFERENT_TRUST)


def _privacy(runs: list[_Run]) -> Iterator[Markup]:
    yield page.heading("Privacy")
    for run in runs:
        blocks = [page.paragraph(text) for text in explain(run.privacy)]
        if run.privacy["trust"] != "none":
            blocks += [page.paragraph("Its limits:"), page.bullets(run.privacy["caveats"])]
        if len(runs) == 1:
            yield from blocks
        else:
            trust = "" if run.privacy["trust"] == "none" else f"{run.privacy['trust']} DP, "
            yield page.folded(f"{run.name}: {trust}{budget_text(run.privacy)}", *blocks)


def _curves(runs: list[_Run]) -> Iterator[Markup]:
    totals = [max(1, run.summary["uplink_bytes"]) for run in runs]
    spread = max(totals) > 20 * min(totals)
    unit, size = _BYTE_UNITS[-1] if spread else _byte_unit(max(totals))
    sums = "; a trusted node sends one sum" * any(r.privacy["trust"] != "local" for r in runs)
    across = {
        "round": (Axis("Round"), 1.0, "by round"),
        "epsilon": (Axis("ε spent"), 1.0, "against the most that any client has spent so far"),
        "sent": (Axis(f"Uplink ({unit})", log=spread), size, f"against the bytes sent{sums}"),
    }
    plots = []
    for (key, (axis, divisor, words)), (metric, label) in itertools.product(
        across.items(), _PLOTTED.items()
    ):
        series = [_series(runs, look, key, divisor, metric) for look in range(len(runs))]
        if drawn := [one for one in series if one.x]:
            svg = plot_svg(drawn, axis, Axis(label, percent=metric == "accuracy"))
            single = key == "epsilon" and any(len(set(one.x)) == 1 < len(one.x) for one in drawn)
            why = " A line is upright where each client spends its whole budget at once." * single
            plots.append((svg, f"{label} {words}.{why}"))
    yield page.heading("Training")
    yield page.figures(plots)


def _series(runs: list[_Run], look: int, key: str, divisor: float, metric: str) -> Series:
    run = runs[look]
    lines = [line for line in run.lines if None not in (line.get(metric), line.get(key))]
    trust = run.privacy["trust"]
    label = f"{run.name} ({'no privacy' if trust == 'none' else trust})" if len(runs) > 1 else ""
    x, y = [line[key] / divisor for line in lines], [line[metric] for line in lines]
    return Series(label, x, y, look=look)


def _calibration(runs: list[_Run]) -> Iterator[Markup]:
    records = [(run.name, run.calibration) for run in runs if run.calibration]
    if not records:
        return
    yield page.heading("Calibration")
    finished = [(name, record) for name, record in records if record["map"]]
    if finished:
        named = len(runs) > 1
        rows = [
            [*[name] * named, stage, *(record[stage][m] for m in ("ece", "brier", "accuracy"))]
            for name, record in finished
            for stage in _STAGES
        ]
        yield page.table([*["Run"] * named, "Stage", "ECE", "Brier", "Accuracy"], rows)
        caption = "Where the points lie on the diagonal, the stated probabilities come true."
        yield page.figures(
            (reliability_svg(record), f"{name}: " * named + caption) for name, record in finished
        )
    spent = [f"{name} has spent {budget_text(record['privacy'])}." for name, record in records]
    caveats = dict.fromkeys(text for _, record in records for text in record["privacy"]["caveats"])
    yield page.paragraph(" ".join(["Calibration has its own central budget.", *spent]))
    yield page.bullets(caveats)


def _configs(runs: list[_Run]) -> Iterator[Markup]:
    yield page.heading("Settings")
    for run in runs:
        yield page.folded(f"{run.name}: config.toml", page.preformatted(run.config))
