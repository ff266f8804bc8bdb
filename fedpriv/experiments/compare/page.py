"""A comparison's files: a CSV of the measurements, and one page with its plots."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import TypeVar

from fedpriv.experiments.compare.inputs import NONZEROS
from fedpriv.experiments.compare.measure import Measurement
from fedpriv.experiments.sweep.cells import MECHANISM
from fedpriv.experiments.sweep.outcomes import Row, SweepResult
from fedpriv.experiments.sweep.page import metric_axis, sweep_table
from fedpriv.files import csv_text, write_atomically
from fedpriv.reports.page import render
from fedpriv.reports.plots import Axis, Plot, Series

T = TypeVar("T")
Item = TypeVar("Item")

_ERROR = Axis("error of a report, E‖x̂ − x‖² ÷ d", log=True)
_FAR_OFF = 1000
"""A compressor whose error is this many times the least would flatten the others in a plot."""
_SHRINKS = 0.95


def write_comparison(
    results: Sequence[Measurement], training: SweepResult | None, folder: Path
) -> None:
    header = [field.name for field in fields(Measurement)]
    write_atomically(folder / "compare.csv", csv_text(header, map(astuple, results)))
    write_atomically(folder / "compare.html", _page(results, training))


def compare_table(results: Iterable[Measurement]) -> tuple[list[str], list[list[object]]]:
    header = [
        "compressor",
        "ε per report",
        "δ",
        "d",
        "input",
        "value bits",
        "bits",
        "error",
        "gain",
    ]
    return [*header, "encode µs"], [
        [
            one.compressor,
            one.epsilon_per_report,
            one.delta_per_report,
            one.dim,
            one.input,
            one.value_bits,
            one.bits,
            one.mse,
            f"{one.gain:.2f} ± {one.gain_se:.2f}",
            round(one.encode_seconds * 1e6, 1),
        ]
        for one in results
    ]


def _page(results: Sequence[Measurement], training: SweepResult | None) -> str:
    looks = {name: look for look, name in enumerate(_groups(results, lambda m: m.compressor))}
    main = [one for one in results if one.input == results[0].input]
    dim = max(one.dim for one in main)
    by_epsilon = _groups(main, lambda one: one.epsilon_per_report).values()
    drawn: list[tuple[str, str, Callable[..., Iterator[Plot]]]] = [
        ("Error against bits", "", _against_bits),
        ("Error against dimension", "--dim", _against_dim),
        ("Error against value bits", "--value-bits", _against_value_bits),
    ]
    groups = _groups(results, lambda one: one.epsilon_per_report)
    return render(
        "compare",
        input=results[0].input,
        nonzeros=NONZEROS,
        training=training
        and {
            "plots": list(_accuracy_against_bits(training, looks)),
            "table": sweep_table(training),
        },
        sections=[
            (title, option, [plot for group in by_epsilon for plot in draw(group, dim, looks)])
            for title, option, draw in drawn
        ],
        tables={epsilon: compare_table(group) for epsilon, group in groups.items()},
    )


def _groups(items: Iterable[Item], key: Callable[[Item], T]) -> dict[T, list[Item]]:
    groups: dict[T, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _shrinks(group: Sequence[Measurement]) -> bool:
    return any(one.gain + 4 * one.gain_se < _SHRINKS for one in group)


def _series(
    group: list[Measurement], look: int, x: Callable[[Measurement], float], total: bool = False
) -> Series:
    group = sorted(group, key=x)
    label, gains = group[0].compressor, sorted({f"{one.gain:.1f}" for one in group})
    if _shrinks(group):
        label += f" (gain {'–'.join(dict.fromkeys((gains[0], gains[-1])))})"
    errors = [one.mse * (one.dim if total else 1) for one in group]
    places = [x(one) for one in group]
    return Series(label, places, errors, style="dashed" if _shrinks(group) else "line", look=look)


def _title(group: Sequence[Measurement], dim: int | None = None) -> str:
    return f"ε = {group[0].epsilon_per_report:g} per report" + (f", d = {dim:,}" if dim else "")


def _against_bits(group: list[Measurement], dim: int, looks: dict[str, int]) -> Iterator[Plot]:
    by_name = _groups((one for one in group if one.dim == dim), lambda one: one.compressor)
    least = {name: min(one.mse for one in found) for name, found in by_name.items()}
    far = [name for name in least if least[name] > _FAR_OFF * min(least.values()) > 0]
    near = {name: found for name, found in by_name.items() if name not in far}
    series = [_series(found, looks[name], lambda one: one.bits) for name, found in near.items()]
    notes = [
        f"{name} is off the scale: {least[name]:.3g} in {by_name[name][0].bits:,} bits."
        for name in far
    ]
    plot = Plot(
        series,
        Axis("bits in a report", log=True),
        _ERROR,
        _title(group, dim),
        " ".join(["Lower and further left is better.", *notes]),
    )
    yield plot


def _against_dim(group: list[Measurement], dim: int, looks: dict[str, int]) -> Iterator[Plot]:
    series, slopes = [], []
    for name, found in _groups(group, lambda one: one.compressor).items():
        variants = _groups(found, lambda one: one.value_bits_chosen or f"b = {one.value_bits}")
        curves = [curve for curve in variants.values() if len(curve) > 1]
        if curves:
            best = min(curves, key=lambda curve: sum(one.mse for one in curve))
            series.append(_series(best, looks[name], lambda one: one.dim, total=True))
            slopes.append(f"{name} {_power(series[-1])}")
    if series:
        y = Axis("total error of a report, E‖x̂ − x‖²", log=True)
        plot = Plot(
            series,
            Axis("dimension d", log=True),
            y,
            _title(group),
            f"The power of d, between the two largest dimensions: {', '.join(slopes)}.",
        )
        yield plot


def _power(series: Series) -> str:
    before, after = series.y[-2:]
    if not before or not after:
        return "unknown"
    return f"{math.log(after / before) / math.log(series.x[-1] / series.x[-2]):.1f}"


def _against_value_bits(
    group: list[Measurement], dim: int, looks: dict[str, int]
) -> Iterator[Plot]:
    usable = (one for one in group if one.dim == dim and one.value_bits is not None)
    series = [
        _series(found, looks[name], lambda one: one.value_bits or 0)
        for name, found in _groups(usable, lambda one: one.compressor).items()
        if len(found) > 1
    ]
    if series:
        yield Plot(series, Axis("value bits b"), _ERROR, _title(group, dim))


def _budget(row: Row) -> str:
    if per_report := row.setting.get("privacy.epsilon_per_report"):
        return f"ε = {per_report:g} per report"
    return f"ε = {row.epsilon_per_run:.4g} per client, for the whole run"


def _accuracy_against_bits(training: SweepResult, looks: dict[str, int]) -> Iterator[Plot]:
    """A plot for each ε, with each compressor's best setting of each size."""
    finished = (row for row in training.rows() if row.finished)
    for budget, rows in _groups(finished, _budget).items():
        series = []
        for name, own in _groups(rows, lambda row: row.setting[MECHANISM]).items():
            shown = []
            for alike in _groups(own, lambda row: row.bits_per_report).values():
                best = training.best(alike)
                shown += [best] if best else alike
            sent = [8 * (row.uplink_bytes or 0) for row in shown]
            means, spreads = [row.test for row in shown], [row.test_spread for row in shown]
            series.append(Series(name, sent, means, spreads, "points", looks[name]))
        x = Axis("bits sent by all clients, in the whole run", log=True)
        yield Plot(series, x, metric_axis(training), budget)
