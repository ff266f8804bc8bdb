"""FastMix's claims: the noise of one sketch, and the speed and accuracy of least squares."""

import time
from functools import lru_cache
from typing import Any

import numpy as np

from fedpriv.accounting.mixing import mixing_gamma
from fedpriv.experiments.papers.claims import (
    Claim,
    Criterion,
    Evidence,
    FigureTable,
    OverSeeds,
    curve,
    listed,
)
from fedpriv.experiments.papers.published import (
    drawn_ihm,
    excess_risk,
    random_problem,
    upadhyay_variance,
)
from fedpriv.experiments.papers.workbench import Workbench
from fedpriv.least_squares import ols
from fedpriv.numerics.randomness import Key
from fedpriv.regression import sketching
from fedpriv.regression.problem import Floats, Problem, local_map
from fedpriv.regression.subsampled_hadamard import SubsampledHadamard, summarise
from fedpriv.reports.plots import Axis, Plot, Series

_WIDTH = 32
_EPSILONS = [0.3, 1.0, 3.0, 10.0]
_EPSILON_AXIS = Axis("ε", log=True, ticks=_EPSILONS)
_SKETCH_SIZE = 6 * _WIDTH
_KEPT = {1: "all rows", 2: "n/2 rows", 8: "n/8 rows"}  # by the transform
# Of ε, the Gaussian sketch's share beside its estimate of the least eigenvalue, as in `ihm`.
_GAUSSIAN_SHARE = 3 / 4


@lru_cache(maxsize=1)
def _problem(rows: int, least_scale: float) -> Problem:
    return random_problem(rows, _WIDTH, least_scale)


def _size(bench: Workbench) -> tuple[int, float, str]:
    """The full form has the n, d and δ of the authors' code."""
    rows = 2**15 if bench.quick else 2**19
    return rows, rows**-2.0, f"{rows:,} random unit rows of {_WIDTH} numbers, at δ = 1/n²"


def fastmix_variances(rows: int, delta: float, share: int, seed: int) -> list[float]:
    """γ·(1 + 2m̃) for each ε: the ridge η² that a sketch of a singular matrix would get."""
    problem, rng = _problem(rows, 1.0), Key.from_seed(seed).generator("transform")
    transform = SubsampledHadamard.draw(rows, rows // share, rng)
    summary = summarise(problem, transform, local_map(problem))
    noises = (sketching.fastmix_noise(epsilon, delta, 1, _SKETCH_SIZE) for epsilon in _EPSILONS)
    return [
        noise.gamma * (1 + 2 * sketching.release(summary, 0.0, noise, rng).leakage_bound)
        for noise in noises
    ]


_SAME_BOUND = Criterion("FastMix's γ ÷ the Gaussian sketch's, at worst", "near 1", high=1.25)
_NEAR_GAUSSIAN = Criterion(
    "Its whole variance ÷ the Gaussian sketch's, at worst", "a constant", high=10, style=".1f"
)
_BELOW_UPADHYAY = Criterion(
    "Upadhyay's variance ÷ FastMix's, at least", "orders of magnitude", 100, style=",.0f"
)


def _noise(bench: Workbench) -> Evidence:
    (rows, delta, data), seeds = _size(bench), range(3 if bench.quick else 5)

    def gammas(share: float, transformed: bool) -> Floats:
        budgets = ((share * epsilon, delta / 2) for epsilon in _EPSILONS)
        return np.array([mixing_gamma(*b, _SKETCH_SIZE, transformed=transformed) for b in budgets])

    fast = {
        share: np.transpose([bench.piece(fastmix_variances, rows, delta, share, s) for s in seeds])
        for share in _KEPT
    }
    gaussian = gammas(_GAUSSIAN_SHARE, transformed=False)
    upadhyay = np.array([upadhyay_variance(epsilon, delta, _SKETCH_SIZE) for epsilon in _EPSILONS])
    above = {
        share: max(map(OverSeeds.of, own / gaussian[:, None]), key=lambda ratio: ratio.mean)
        for share, own in fast.items()
    }
    below = {
        share: min(map(OverSeeds.of, upadhyay[:, None] / own), key=lambda ratio: ratio.mean)
        for share, own in fast.items()
    }
    series = [
        Series("Upadhyay", _EPSILONS, upadhyay.tolist()),
        *(curve(f"FastMix, {_KEPT[share]}", _EPSILONS, own) for share, own in fast.items()),
        Series("Gaussian sketch", _EPSILONS, gaussian.tolist()),
    ]
    return Evidence(
        {
            _SAME_BOUND: OverSeeds(float(np.max(gammas(1, True) / gammas(1, False)))),
            _NEAR_GAUSSIAN: above[2],
            _BELOW_UPADHYAY: below[2],
        },
        f"One sketch of {_SKETCH_SIZE} rows from {data}, for ε = {listed(_EPSILONS)} and "
        f"{len(seeds)} seeds. γ is the variance that the privacy bound asks for, at equal budgets. "
        "The whole variance also pays for the private estimates, and for the rows that the "
        "transform drops; the criteria are for keeping half. Upadhyay's is 16k·ln(2/δ)·ln²(4/δ)/ε² "
        "for k rows. We could not check that formula against either paper's text, and the gap "
        "rests on it.",
        [Plot(series, _EPSILON_AXIS, Axis("variance of the noise", log=True))],
        FigureTable(
            ["FastMix keeps", "÷ the Gaussian sketch's, at worst", "Upadhyay's ÷ this, at least"],
            [
                [kept, f"{above[share]:.1f}", f"{below[share]:,.0f}"]
                for share, kept in _KEPT.items()
            ],
        ),
        {
            _NEAR_GAUSSIAN: "Dropping rows multiplies γ by 1 + 2m̃, where m̃ is a private bound on "
            "how much of other rows the transform mixes into one. Its safety margin grows as ε "
            f"falls: at ε = {_EPSILONS[-1]:g} the ratio is "
            f"{OverSeeds.of(fast[2][-1] / gaussian[-1]):.1f}. By default fedpriv keeps all rows."
        },
    )


def _fit(problem: Problem, epsilon: float, delta: float, seed: int, **options: Any) -> Floats:
    """Through the public function, so that its checks and its accounting are timed too."""
    budget: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "seed": seed}
    if options.pop("drawn", False):
        return drawn_ihm(problem, **budget)
    return np.asarray(ols(problem.features, problem.targets, **budget, **options).coefficients)


def risks(
    rows: int, delta: float, epsilon: float, scale: float, options: dict[str, Any], seeds: int
) -> list[float]:
    problem = _problem(rows, scale)
    fits = (_fit(problem, epsilon, delta, seed, **options) for seed in range(seeds))
    return list(map(excess_risk(problem), fits))


def condition_number(rows: int, scale: float) -> float:
    features = _problem(rows, scale).features
    return float(np.linalg.cond(features.T @ features))


def seconds_in_turn(
    rows: int, delta: float, methods: list[dict[str, Any]], seed: int
) -> list[float]:
    """Processor time, side by side. A tiny fit first loads the compiled kernels."""
    _fit(Problem(np.eye(64, 2), np.zeros((64, 1))), 1.0, delta, seed, inner_size=8)
    problem, times = _problem(rows, 1.0), []
    for options in methods:
        began = time.process_time()
        _fit(problem, 1.0, delta, seed, **options)
        times.append(time.process_time() - began)
    return times


_FASTER = Criterion("FastIHM's speed ÷ IHM's, with the transform", "up to 3", 3, style=".1f")
_FASTER_WITHOUT = Criterion("The same with all rows, which skips it", "not tried", 3, style=".1f")
_SAME_RISK = Criterion("Its excess risk ÷ IHM's at ε = 1, with the transform", "about 1", high=1.5)
_SLOW_LOSS = Criterion(
    "Its worst risk over conditioning ÷ that of even columns", "grows slowly", high=3
)
_IHM, _WITH, _WITHOUT = "IHM", "FastIHM, transform to n/8", "FastIHM, no transform"
_OWN = "fedpriv's fast-ihm"
_PLOTTED = (_IHM, _WITH, _OWN)


def _least_squares(bench: Workbench) -> Evidence:
    rows, delta, data = _size(bench)
    seeds, turns = (3, 2) if bench.quick else (5, 5)
    scales = [1.0, 0.1] if bench.quick else [1.0, 0.3, 0.1, 0.01]
    methods: dict[str, dict[str, Any]] = {
        _IHM: {"method": "ihm", "pooled": False},
        _WITH: {"pooled": False, "inner_size": rows // 8},
        _WITHOUT: {"pooled": False},
        _OWN: {},
        "fedpriv's ihm": {"method": "ihm"},
    }

    def measured(name: str, epsilon: float = 1.0, scale: float = 1.0) -> Floats:
        return np.array(bench.piece(risks, rows, delta, epsilon, scale, methods[name], seeds))

    def beside_ihm(epsilon: float = 1.0, scale: float = 1.0) -> float:
        return float(measured(_WITH, epsilon, scale).mean() / measured(_IHM, epsilon, scale).mean())

    timed = list((methods | {_IHM: {"drawn": True}}).values())
    times = np.transpose(
        [bench.piece(seconds_in_turn, rows, delta, timed, turn) for turn in range(turns)]
    )
    speeds = {name: OverSeeds.of(times[0] / own) for name, own in zip(methods, times, strict=True)}
    shares = {name: OverSeeds.of(measured(name) / measured(_IHM).mean()) for name in methods}
    by_epsilon = [curve(n, _EPSILONS, [measured(n, e) for e in _EPSILONS]) for n in _PLOTTED]
    conditions = [bench.piece(condition_number, rows, scale) for scale in scales]
    by_scale = [curve(n, conditions, [measured(n, scale=s) for s in scales]) for n in _PLOTTED]
    growth = (OverSeeds.of(measured(_WITH, scale=s) / measured(_WITH).mean()) for s in scales[1:])
    risk = Axis("excess risk", log=True)
    return Evidence(
        {
            _FASTER: speeds[_WITH],
            _FASTER_WITHOUT: speeds[_WITHOUT],
            _SAME_RISK: shares[_WITH],
            _SLOW_LOSS: max(growth, key=lambda ratio: ratio.mean),
        },
        f"The data are {data}. Excess risk is the squared error beyond the exact fit's, over "
        f"{seeds} seeds. Speed is by processor time on one thread, in {turns} turns. IHM draws its "
        "Gaussian sketch, as published; its risk comes from a quicker draw with the same "
        "distribution. FastIHM takes the paper's steps. Shrinking columns raises the condition "
        f"number of XᵀX to {conditions[-1]:,.0f}.",
        [
            Plot(by_epsilon, _EPSILON_AXIS, risk, "Even columns"),
            Plot(by_scale, Axis("condition number of XᵀX", log=True), risk, "ε = 1"),
        ],
        FigureTable(
            ["At ε = 1", "Seconds", "Speed ÷ IHM's", "Excess risk ÷ IHM's"],
            [
                [name, f"{OverSeeds.of(own):.2f}", f"{speeds[name]:.1f}", f"{shares[name]:.2f}"]
                for name, own in zip(methods, times, strict=True)
            ],
        ),
        {
            _SAME_RISK: "The rows that the transform drops call for a larger ridge, and with too "
            "few rows that ridge shortens every step.",
            _SLOW_LOSS: f"It starts low: on even columns it has {shares[_WITH].mean:.2f} times "
            "IHM's risk, since a small ridge damps the error of the sketches. At any conditioning, "
            f"it has at most {max(beside_ihm(scale=s) for s in scales):.1f} times IHM's.",
        },
        f"At ε = {_EPSILONS[0]:g} the transform needs a larger ridge, and has "
        f"{beside_ihm(_EPSILONS[0]):.1f} times IHM's risk. Beyond the paper: every FastIHM here "
        "draws its outer sketch through a Cholesky factor, and fedpriv's two methods also skip "
        "the transform and pool their sketches.",
    )


CLAIMS = (
    Claim(
        "fastmix-noise",
        "FastMix's noise is near the Gaussian sketch's, and orders of magnitude below Upadhyay's",
        (_SAME_BOUND, _NEAR_GAUSSIAN, _BELOW_UPADHYAY),
        _noise,
    ),
    Claim(
        "fastmix-speed",
        "FastIHM is up to 3 times as fast as IHM at the same accuracy, and loses accuracy slowly "
        "as conditioning worsens",
        (_FASTER, _FASTER_WITHOUT, _SAME_RISK, _SLOW_LOSS),
        _least_squares,
    ),
)
