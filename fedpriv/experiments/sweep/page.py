"""A sweep's files: CSV, a LaTeX table and SVG plots."""

import re
from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import Any

from fedpriv.experiments.sweep.cells import value_text
from fedpriv.experiments.sweep.outcomes import Outcome, Row, SweepResult
from fedpriv.files import csv_text, write_atomically
from fedpriv.reports.plots import Axis, Plot, Series
from fedpriv.runs.folder import RunFolder

_MOST_SERIES = 12
_RUN_FIGURES = ("accuracy", "loss", "auc", "rmse")
_RUN_COSTS = ("bits_per_report", "uplink_bytes", "reports", "seconds")
_LABELS = {
    "privacy.epsilon": "ε per client, for the whole run",
    "privacy.epsilon_per_report": "ε per report",
}
_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "ε": r"$\varepsilon$",
    "δ": r"$\delta$",
    "\n": " ",
}


def write_sweep_report(result: SweepResult, folder: Path) -> None:
    write_atomically(folder / "runs.csv", _runs_csv(result))
    write_atomically(folder / "results.csv", _results_csv(result))
    write_atomically(folder / "table.tex", latex_table(result))
    for key, values in result.grid.items():
        if len(values) > 1:
            name = re.sub(r"[^\w.-]", "_", key)[:100]
            write_atomically(folder / f"by-{name}.svg", _plot_against(key, result))
    write_atomically(folder / "curves.svg", _curves(result, folder))


def sweep_json(result: SweepResult) -> dict[str, Any]:
    rows = result.rows()
    best = result.best(rows)
    return {
        "metric": result.metric,
        "best": asdict(best) if best else None,
        "results": [asdict(row) for row in rows],
        "cells": [_run_record(outcome) for outcome in result.outcomes],
    }


def sweep_table(result: SweepResult) -> tuple[list[str], list[list[object]]]:
    """The header and the lines that the terminal, the page and LaTeX all show."""
    rows = result.rows()
    header = ["ε per run", "δ per run", "bits a report", "runs finished"]
    header += [f"{part} {result.metric_label}" for part in ("validation", "test")]
    lines: list[list[object]] = [
        [
            *map(value_text, row.setting.values()),
            row.epsilon_per_run,
            row.delta_per_run,
            row.bits_per_report,
            f"{row.finished} of {row.runs}",
            result.text(row.validation, row.validation_spread),
            result.text(row.test, row.test_spread),
        ]
        for row in rows
    ]
    header = [*result.grid, *header]
    used = [i for i in range(len(header)) if any(line[i] is not None for line in lines)]
    return [header[i] for i in used], [[line[i] for i in used] for line in lines]


def latex_table(result: SweepResult) -> str:
    """A `tabular` that needs no package. The setting chosen on validation clients is in bold."""
    header, lines = sweep_table(result)
    rows = result.rows()
    best = result.best(rows)

    def line(cells: Any, bold: bool = False) -> str:
        texts = [_latex(cell) for cell in cells]
        return " & ".join(f"\\textbf{{{text}}}" if bold else text for text in texts) + r" \\"

    columns = "l" * len(result.grid) + "r" * (len(header) - len(result.grid))
    body = [line(cells, row is best) for cells, row in zip(lines, rows, strict=True)]
    parts = [
        "% Mean and standard deviation over seeds. Bold: the best on the validation clients.",
        f"\\begin{{tabular}}{{{columns}}}",
        *(r"\hline", line(header), r"\hline", *body, r"\hline"),
        r"\end{tabular}",
    ]
    return "\n".join(parts) + "\n"


def _latex(cell: object) -> str:
    text = "--" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    return "".join(_LATEX.get(letter, letter) for letter in text)


def _run_record(outcome: Outcome) -> dict[str, Any]:
    summary = outcome.summary or {}
    validation, privacy = summary.get("validation", {}), summary.get("privacy", {})
    return {
        "setting": outcome.setting,
        "seed": outcome.seed,
        "status": outcome.status,
        **{name: summary.get(name) for name in _RUN_FIGURES},
        **{f"validation_{name}": validation.get(name) for name in _RUN_FIGURES},
        "epsilon_per_run": privacy.get("epsilon"),
        "delta_per_run": privacy.get("delta"),
        "epsilon_per_report": privacy.get("epsilon_per_report"),
        **{name: summary.get(name) for name in _RUN_COSTS},
        "folder": outcome.folder,
        "cause": outcome.cause,
    }


def _runs_csv(result: SweepResult) -> str:
    records = [_run_record(outcome) for outcome in result.outcomes]
    lines = [[*_csv_cells(record.pop("setting")), *record.values()] for record in records]
    return csv_text([*result.grid, *records[0]], lines)


def _results_csv(result: SweepResult) -> str:
    rows = result.rows()
    best = result.best(rows)
    names = [re.sub("^(test|validation)", rf"\1_{result.metric}", f.name) for f in fields(Row)[1:]]
    lines = [[*_csv_cells(row.setting), *astuple(row)[1:], row is best] for row in rows]
    return csv_text([*result.grid, *names, "best"], lines)


def _csv_cells(setting: dict[str, Any]) -> list[object]:
    return [value if _is_number(value) else value_text(value) for value in setting.values()]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _label(setting: dict[str, Any]) -> str:
    def short(key: str) -> str:
        return "ε per run" if key == "privacy.epsilon" else key.rpartition(".")[2]

    return ", ".join(
        value if isinstance(value, str) else f"{short(key)} {value_text(value)}"
        for key, value in setting.items()
    )


def metric_axis(result: SweepResult) -> Axis:
    accuracy = result.metric == "accuracy"
    return Axis("test accuracy" if accuracy else "test RMSE", percent=accuracy)


def _title(shown: int, total: int, what: str) -> str:
    return what if shown == total else f"{what} (the first {shown} of {total})"


def _plot_against(key: str, result: SweepResult) -> str:
    """The metric against one key, with a line for each setting of the others."""
    values = result.grid[key]
    numeric = all(map(_is_number, values))
    groups: dict[str, list[tuple[float, Row]]] = {}
    for row in result.rows():
        others = {k: v for k, v in row.setting.items() if k != key and len(result.grid[k]) > 1}
        place = row.setting[key] if numeric else values.index(row.setting[key])
        groups.setdefault(_label(others), []).append((place, row))
    series = []
    for label, points in list(groups.items())[:_MOST_SERIES]:
        places, rows = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        means, spreads = [row.test for row in rows], [row.test_spread for row in rows]
        series.append(Series(label, places, means, spreads, "line" if numeric else "points"))
    x = Axis(
        _LABELS.get(key, key),
        log=numeric and 0 < 8 * min(values) <= max(values),
        names=None if numeric else [value_text(value) for value in values],
    )
    title = _title(len(series), len(groups), "Mean ± standard deviation over seeds")
    return Plot(series, x, metric_axis(result), title).svg()


def _curves(result: SweepResult, folder: Path) -> str:
    """The metric over the rounds, averaged over each setting's seeds."""
    curves: dict[str, dict[int, list[float]]] = {}
    for outcome in (outcome for outcome in result.outcomes if outcome.summary):
        varied = {key: v for key, v in outcome.setting.items() if len(result.grid[key]) > 1}
        curve = curves.setdefault(_label(varied), {})
        for line in RunFolder(folder / outcome.folder).read_metrics():
            if line.get(result.metric) is not None:
                curve.setdefault(line["round"], []).append(line[result.metric])
    series = [
        Series(label, list(curve), [sum(seen) / len(seen) for seen in curve.values()])
        for label, curve in list(curves.items())[:_MOST_SERIES]
    ]
    title = _title(len(series), len(curves), "Mean over seeds")
    return Plot(series, Axis("round"), metric_axis(result), title).svg()
