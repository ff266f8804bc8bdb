"""SSTQ's claims about the error of one report, measured with the real encoders and decoders."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedpriv.compressors.channels import Floats
from fedpriv.experiments.compare.cases import Case
from fedpriv.experiments.compare.measure import measure
from fedpriv.experiments.compare.vectors import unit_rows
from fedpriv.experiments.papers.claims import (
    Claim,
    Criterion,
    Evidence,
    FigureTable,
    OverSeeds,
    curve,
)
from fedpriv.experiments.papers.workbench import Workbench
from fedpriv.reports.plots import Axis, Plot, Series

_EPSILON = 4.0
_BITS = Axis("value bits b")
_ERROR = Axis("error of a report, E‖x̂ − x‖² ÷ d", log=True)
_DIM = 256
_GROWTH_FROM = 4  # below this many bits, the error of rounding hides that of the codebook


def errors_and_gains(
    name: str, epsilon: float, dim: int, options: dict[str, Any], reports: int, seeds: int
) -> list[list[float]]:
    found = [
        measure(
            Case(name, epsilon, 0.0, dim, options, "random", range(seed, seed + 1), reports),
            unit_rows("random", dim, seed),
        )
        for seed in range(seeds)
    ]
    return [[one.mse for one in found], [one.gain for one in found]]


def _slopes(x: Sequence[float] | Floats, by_seed: Floats) -> Floats:
    """Of the logarithm of each seed's column, by least squares."""
    return np.asarray(np.polyfit(x, np.log(by_seed), 1)[0], float)


_LINEAR = Criterion("The power of d in SSTQ's error", "1", 0.9, 1.1)
_CUBIC = Criterion("The power of d in vqSGD's error", "3", 2.9, 3.1)


def _against_dimension(bench: Workbench) -> Evidence:
    powers, reports, seeds = ((8, 10, 12), 256, 2) if bench.quick else ((8, 10, 12, 14, 16), 256, 5)
    dims = [2**power for power in powers]
    totals = {
        name: np.array(
            [bench.piece(errors_and_gains, name, _EPSILON, d, {}, reports, seeds)[0] for d in dims]
        )
        * np.array(dims)[:, None]
        for name in ("sstq", "sqkr", "privunit", "vqsgd")
    }
    slopes = {name: OverSeeds.of(_slopes(np.log(dims), total)) for name, total in totals.items()}
    series = [curve(name, dims, total) for name, total in totals.items()]
    axes = Axis("dimension d", log=True), Axis("total error, E‖x̂ − x‖²", log=True)
    return Evidence(
        {_LINEAR: slopes["sstq"], _CUBIC: slopes["vqsgd"]},
        f"Random unit vectors at ε = {_EPSILON:g}, for d from {dims[0]} to {dims[-1]:,}: {reports} "
        f"reports for each of {seeds} seeds. The power is the slope of a line through the plot.",
        [Plot(series, *axes, f"ε = {_EPSILON:g} per report")],
    )


def _by_bits(
    bench: Workbench, name: str, epsilon: float, **options: Any
) -> tuple[list[int], Floats, Floats, str]:
    """The value bits, the errors and gains for each, and all that in words."""
    bits, reports, seeds = ([2, 4, 6, 8], 2048, 2) if bench.quick else ([*range(1, 9)], 4096, 5)
    sized = [options | {"value_bits": b} for b in bits]
    found = np.array(
        [bench.piece(errors_and_gains, name, epsilon, _DIM, one, reports, seeds) for one in sized]
    )
    method = (
        f"Random unit vectors at ε = {epsilon:g} and d = {_DIM}, for b from {bits[0]} to "
        f"{bits[-1]}: {reports:,} reports for each of {seeds} seeds."
    )
    return bits, found[:, 0], found[:, 1], method


_FOURFOLD = Criterion("The error's factor for each bit, with a uniform codebook", "4", 3.4, 4.6)
_TWOFOLD = Criterion("The same with the optimised codebook", "2", 1.7, 2.3)


def _codebooks(bench: Workbench) -> Evidence:
    epsilon, found, series = 1.0, {}, []
    for criterion, codebook, base in ((_FOURFOLD, "uniform", 4), (_TWOFOLD, "optimised", 2)):
        bits, errors, _, method = _by_bits(bench, "sstq", epsilon, codebook=codebook)
        wide = bits[(first := bits.index(_GROWTH_FROM)) :]
        found[criterion] = OverSeeds.of(np.exp(_slopes(wide, errors[first:])))
        guide = [float(errors[-1].mean()) * base ** (b - bits[-1]) for b in wide]
        series += [
            curve(f"{codebook} codebook", bits, errors, look=len(found) - 1),
            Series("4ᵇ and 2ᵇ" * (base == 2), wide, guide, style="bound"),
        ]
    return Evidence(
        found,
        f"{method} The factor is fitted from b = {_GROWTH_FROM} on.",
        [Plot(series, _BITS, _ERROR, f"ε = {epsilon:g} per report")],
    )


_LEVEL = Criterion("Its error at b = 8 ÷ that at b = 2", "does not grow", high=1.1)
_LESS_NOISE = Criterion("Its error ÷ gain² at b = 8, as a share of Flat-RR's", "less", high=1)
_SMALL_BIAS = Criterion("Its bias at b = 8, 1 − gain", "small", high=0.2)


def _channels(bench: Workbench) -> Evidence:
    bits, flat, flat_gains, method = _by_bits(bench, "sstq", _EPSILON)
    _, errors, gains, _ = _by_bits(bench, "sstq-laplace", _EPSILON)
    relative = errors / gains**2
    best_flat, best_own = (float(each.mean(axis=1).min()) for each in (flat, relative))
    series = [
        curve("Flat-RR", bits, flat),
        curve("metric-aware", bits, errors),
        replace(curve("metric-aware, ÷ gain²", bits, relative, look=1), style="dashed"),
    ]
    shares = [curve("Flat-RR", bits, flat_gains), curve("metric-aware", bits, gains)]
    title = f"ε = {_EPSILON:g} per report"
    return Evidence(
        {
            _LEVEL: OverSeeds.of(errors[-1] / errors[bits.index(2)]),
            _LESS_NOISE: OverSeeds.of(relative[-1] / flat[-1]),
            _SMALL_BIAS: OverSeeds.of(1 - gains[-1]),
        },
        f"{method} The gain, E⟨x̂, x⟩, is the share of x that arrives on average.",
        [
            Plot(series, _BITS, _ERROR, title),
            Plot(shares, _BITS, Axis("gain", limits=(0, 1.2)), title),
        ],
        FigureTable(
            ["Each at its best b", "Error ÷ gain²"],
            [["Flat-RR", f"{best_flat:.2f}"], ["Metric-aware", f"{best_own:.2f}"]],
        ),
        {
            _SMALL_BIAS: "The channel's noise is confined to the codebook's range, so it pulls "
            "every value towards zero. A larger learning rate undoes that, but scales the noise "
            "too, so error ÷ gain² is what counts."
        },
    )


CLAIMS = (
    Claim(
        "sstq-dimension",
        "SSTQ's error grows as d, and vqSGD's as d³",
        (_LINEAR, _CUBIC),
        _against_dimension,
    ),
    Claim(
        "sstq-codebook",
        "The optimised codebook takes the error's growth from 4ᵇ to 2ᵇ",
        (_FOURFOLD, _TWOFOLD),
        _codebooks,
    ),
    Claim(
        "sstq-channel",
        "The metric-aware channel trades a small bias for less variance as b grows",
        (_LEVEL, _LESS_NOISE, _SMALL_BIAS),
        _channels,
    ),
)
