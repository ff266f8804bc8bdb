"""Plots as SVG text, which can be saved as a file or placed in a page. Labels stay plain text."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#222222", "#999999")
_MARKERS = "osD^vPX"
_MOST_MARKED_POINTS = 20
_BARE_AXES = (0.2, 0.16, 0.76, 0.78)
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedpriv",
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
}


@dataclass(frozen=True)
class Series:
    """Points with a y of None are left out. `spread` is drawn as ± bars.

    `look` picks the colour and marker, so that one thing looks the same in several plots.
    """

    label: str
    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float | None] | None = None
    style: Literal["line", "dashed", "points"] = "line"
    look: int | None = None


@dataclass(frozen=True)
class Axis:
    """`names` label the positions 0, 1, 2… of an axis whose values are not numbers."""

    label: str
    log: bool = False
    percent: bool = False
    limits: tuple[float, float] | None = None
    names: Sequence[str] | None = None


def plot_svg(series: Sequence[Series], x: Axis, y: Axis, title: str = "") -> str:
    """One plot, narrow enough to be read on a phone, with its legend underneath."""
    from matplotlib import style
    from matplotlib.figure import Figure

    labels = [_wrapped(one.label, 48) for one in series if one.label]
    columns = 2 if sum(sorted(map(len, labels))[-2:]) <= 44 else 1
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The reader's browser draws the text, with fonts that matplotlib does not have.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # Measuring text takes most of the time, and a bare plot's margins are known.
        bare = not (labels or title or x.names or y.names)
        size = (4.6, 3.1 + 0.19 * legend_lines)
        figure = Figure(figsize=size, layout=None if bare else "constrained")
        axes = figure.add_axes(_BARE_AXES) if bare else figure.add_subplot()
        axes.set_title(_wrapped(title, 52), fontsize=10, y=1 if bare else None)
        handles = [_draw(axes, one, number, x, y) for number, one in enumerate(series)]
        _set_axis(axes, "x", x, [value for one in series for value in one.x])
        _set_axis(axes, "y", y, [value for one in series for value in one.y if value is not None])
        if labels:
            named = [handle for handle, one in zip(handles, series, strict=True) if one.label]
            figure.legend(named, labels, loc="outside lower center", ncols=columns, frameon=False)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = text.getvalue()
    # Groups' ids would clash between the plots of one page, and nothing refers to them.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def _draw(axes: Any, series: Series, number: int, x: Axis, y: Axis) -> Any:
    xs, ys = np.array(series.x, float), np.array(series.y, float)
    shown = np.isfinite(xs) & np.isfinite(ys) & ((xs > 0) | (not x.log)) & ((ys > 0) | (not y.log))
    look = number if series.look is None else series.look
    colour = _COLOURS[look % len(_COLOURS)]
    marked = series.style == "points" or shown.sum() <= _MOST_MARKED_POINTS
    (line,) = axes.plot(
        xs[shown],
        ys[shown],
        color=colour,
        marker=_MARKERS[look % len(_MARKERS)] if marked else "",
        markersize=7 if series.style == "points" else 4.5,
        markerfacecolor="white" if series.style == "dashed" else colour,
        linestyle={"line": "-", "dashed": "--", "points": ""}[series.style],
    )
    if series.spread is not None and shown.any():
        spread = np.nan_to_num(np.array(series.spread, float))[shown]
        axes.errorbar(xs[shown], ys[shown], spread, fmt="none", ecolor=colour, linewidth=1)
    return line


def _set_axis(axes: Any, name: str, axis: Axis, values: Sequence[float]) -> None:
    from matplotlib import ticker

    scale = getattr(axes, f"{name}axis")
    scale.set_label_text(_wrapped(axis.label, 52 if name == "x" else 38))
    positive = [value for value in values if 0 < value < math.inf]
    if axis.log and positive:
        axes.set(**{f"{name}scale": "log"})
        if max(positive) < 100 * min(positive):
            scale.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        plain = min(positive) >= 1e-3 and max(positive) < 1e5
        scale.set_major_formatter(lambda value, _: f"{value:,g}" if plain else _power(value))
        scale.set_minor_formatter(ticker.NullFormatter())
    elif axis.names is not None:
        names = [_wrapped(text, 24) for text in axis.names]
        slanted = {"rotation": 35, "ha": "right"} if sum(map(len, names)) > 36 else {}
        scale.set_ticks(range(len(names)), names, **slanted)
    elif len(set(values)) > 1 and all(float(value).is_integer() for value in values):
        scale.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if axis.percent:
        scale.set_major_formatter(ticker.PercentFormatter(1.0))
    if axis.limits:
        axes.set(**{f"{name}lim": axis.limits})


def _power(value: float) -> str:
    mantissa, exponent = f"{value:.0e}".split("e")
    power = "10" + str(int(exponent)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return power if mantissa == "1" else f"{mantissa}×{power}"


def _wrapped(text: str, width: int) -> str:
    """At most three lines, without the control characters that XML cannot hold."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…")
