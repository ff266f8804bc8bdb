"""Checking a compressor's ε: exactly from its weights, and from below by running its encoder.

The lower bound is a distinguishing game. A search tries pairs of inputs and tests on the reports,
and keeps the best. That one test is then run on fresh reports, so the confidence needs no
correction for the search. A bound above the claim refutes it; one below it proves nothing.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from fedpriv.compressors import packing
from fedpriv.compressors.channels import Floats, exact_epsilon
from fedpriv.compressors.protocol import Compressor, real_number, whole_number
from fedpriv.errors import InputError
from fedpriv.numerics.clipping import clip_rows
from fedpriv.numerics.randomness import Key

_BATCH_VALUES = 2**20
_WHOLE_REPORT_BYTES = 2
_EDGE_BYTES = 32
_THRESHOLDS = 200
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Audit:
    """Every ε is per report. `epsilon_ceiling` is the most that this many trials could show."""

    epsilon_claimed: float
    delta: float
    epsilon_exact: float | None
    epsilon_lower_bound: float
    epsilon_ceiling: float
    confidence: float
    trials: int
    inputs: str
    test: str
    rows_independent: bool
    failures: list[str]
    passed: bool


@dataclass(frozen=True)
class _Reports:
    """What tests see of each report: its estimate along the pair's difference, and its bytes."""

    along: Floats
    tokens: NDArray[Any]

    def __getitem__(self, part: slice) -> "_Reports":
        return _Reports(self.along[part], self.tokens[part])


Score = Callable[[_Reports], Floats]


@dataclass(frozen=True)
class _Attack:
    """Guess `pair[0]` where sign × score is at least the threshold."""

    inputs: str
    pair: tuple[Floats, Floats]
    test: str
    score: Score
    sign: int
    threshold: float


def audit(
    codec: Compressor, *, trials: int = 50_000, confidence: float = 0.999, seed: int = 0
) -> Audit:
    """`trials` reports of each of two inputs decide; the search takes about three times as many."""
    trials = whole_number("trials", trials, 100, 10**8)
    risk = 1 - real_number("confidence", confidence, 0.5, 1 - 1e-12)
    rng = Key.from_seed(seed).generator("audit")
    codec = codec.for_round(1)
    exact = _exact(codec)

    _, attack = max(_search(codec, trials // 5, risk, rng), key=lambda found: found[0])
    direction = attack.sign * _difference(*attack.pair)
    hits = [
        (attack.sign * attack.score(_observe(codec, x, direction, trials, rng)) >= attack.threshold)
        for x in attack.pair
    ]
    lower = max(0.0, float(_bound(hits[0].sum(), hits[1].sum(), trials, risk, codec.delta)))

    failures = []
    if exact is not None and exact > codec.epsilon + _ROUNDING:
        failures.append(f"its weights give ε = {exact:.6g}")
    if lower > codec.epsilon:
        failures.append(f"its reports show ε ≥ {lower:.3g}")
    return Audit(
        epsilon_claimed=codec.epsilon,
        delta=codec.delta,
        epsilon_exact=exact if exact != math.inf else None,
        epsilon_lower_bound=lower,
        epsilon_ceiling=max(0.0, float(_bound(trials, 0, trials, risk, codec.delta))),
        confidence=confidence,
        trials=trials,
        inputs=attack.inputs,
        test=attack.test,
        rows_independent=_rows_are_independent(codec, seed),
        failures=failures,
        passed=not failures,
    )


def _exact(codec: Compressor) -> float | None:
    weights = getattr(codec, "weights", None)
    if weights is None or codec.delta:
        return None
    try:
        table = np.asarray(weights, float)
    except (TypeError, ValueError):
        table = np.zeros(0)
    if table.ndim != 2 or not (table.size and table.min() >= 0 and table.sum(axis=1).min() > 0):
        raise InputError(
            "the compressor's `weights` must be a table of non-negative numbers, with a row for "
            "each input and a column for each output. Fix it, or name the attribute otherwise"
        )
    return exact_epsilon(table)


def _pairs(codec: Compressor, rng: np.random.Generator) -> dict[str, tuple[Floats, Floats]]:
    axis = np.eye(1, codec.dim)[0]
    flat = np.full(codec.dim, codec.dim**-0.5)
    random, other = clip_rows(1e9 * rng.standard_normal((2, codec.dim)))
    # A decoded report lies along the compressor's own frame, where coefficients are extreme.
    aligned = clip_rows(1e9 * codec.decode_sum(codec.encode(random[None], rng), 1)[None])[0]
    return {
        "an axis and its opposite": (axis, -axis),
        "the first axis and the last": (axis, axis[::-1]),
        "a flat vector and its opposite, both huge": (1e30 * flat, -1e30 * flat),
        "a random vector and its opposite": (random, -random),
        "two random vectors": (random, other),
        "a decoded report and its opposite": (aligned, -aligned),
        "a random vector and zero": (random, 0 * random),
        "an axis and NaN": (axis, np.nan * axis),
    }


def _difference(first: Floats, second: Floats) -> Floats:
    clipped = clip_rows(np.stack([first, second]))
    return np.asarray(clipped[0] - clipped[1])


def _search(
    codec: Compressor, trials: int, risk: float, rng: np.random.Generator
) -> Iterator[tuple[float, _Attack]]:
    """The best threshold for each pair, test and direction, with the bound that it gave here."""
    for inputs, pair in _pairs(codec, rng).items():
        first, second = (_observe(codec, x, _difference(*pair), trials, rng) for x in pair)
        half = trials // 2
        tests: list[tuple[str, Score, int]] = [
            ("the decoded estimate", lambda reports: reports.along, 0),
            ("the frequencies of reports", _frequency_score(first[:half], second[:half]), half),
        ]
        for test, score, start in tests:
            scores = score(first[start:]), score(second[start:])
            for sign in (1, -1):
                likely, unlikely = (np.sort(sign * one) for one in scores[::sign])
                places = np.geomspace(1, len(likely), _THRESHOLDS).astype(int)
                thresholds = np.unique(likely[-places])
                hits = (len(one) - np.searchsorted(one, thresholds) for one in (likely, unlikely))
                bounds = _bound(next(hits), next(hits), len(likely), risk, codec.delta)
                best = float(thresholds[bounds.argmax()])
                ordered = pair if sign == 1 else (pair[1], pair[0])
                yield float(bounds.max()), _Attack(inputs, ordered, test, score, sign, best)


def _observe(
    codec: Compressor, x: Floats, direction: Floats, trials: int, rng: np.random.Generator
) -> _Reports:
    size = max(1, min(trials, _BATCH_VALUES // codec.dim))
    rows = np.tile(x.astype(np.float32), (size, 1))
    known: dict[bytes, float] = {}

    def along(report: bytes) -> float:
        if report not in known:
            known[report] = float(codec.decode_sum(report, 1) @ direction)
        return known[report]

    estimates, tokens = [], []
    for done in range(0, trials, size):
        count = min(size, trials - done)
        reports = packing.split(codec.encode(rows[:count], rng), count, codec.bits)
        estimates += [along(report.tobytes()) for report in reports]
        tokens.append(_tokens(reports))
        if codec.bits > 32:
            known.clear()
    return _Reports(np.array(estimates), np.concatenate(tokens))


def _tokens(reports: NDArray[np.uint8]) -> NDArray[Any]:
    """A short report as one number; of a long one, the bytes at both ends."""
    if reports.shape[1] == _WHOLE_REPORT_BYTES:
        return np.ascontiguousarray(reports).view(">u2").astype(np.uint16)
    if reports.shape[1] <= 2 * _EDGE_BYTES:
        return reports.copy()
    return np.hstack([reports[:, :_EDGE_BYTES], reports[:, -_EDGE_BYTES:]])


def _frequency_score(first: _Reports, second: _Reports) -> Score:
    """A log-likelihood ratio learnt from counts. It sees leaks that the decoder ignores."""
    kinds = 256**first.tokens.itemsize
    logs = [
        np.log([np.bincount(column, minlength=kinds) + 1.0 for column in sample.tokens.T])
        for sample in (first, second)
    ]
    ratios = logs[0] - logs[1]
    return lambda reports: np.asarray(ratios[np.arange(len(ratios)), reports.tokens].sum(axis=1))


def _bound(hits: Any, false_hits: Any, trials: int, risk: float, delta: float) -> Floats:
    """log((P − δ) ÷ Q), from Clopper–Pearson limits that share the risk."""
    least = np.where(hits > 0, betaincinv(np.maximum(hits, 1), trials - hits + 1, risk / 2), 0)
    misses = trials - false_hits
    most = np.where(misses > 0, betaincinv(false_hits + 1, np.maximum(misses, 1), 1 - risk / 2), 1)
    return np.asarray(np.log(np.maximum(least - delta, 1e-300) / most))


def _rows_are_independent(codec: Compressor, seed: int) -> bool:
    """Whether, with the same coins, changing the first row changes no other report."""
    key = Key.from_seed(seed)
    rows = key.generator("rows").standard_normal((16, codec.dim)) / (2 * codec.dim**0.5)
    others = set()
    for first in (rows[0].copy(), np.zeros(codec.dim), np.eye(1, codec.dim)[0]):
        rows[0] = first
        payload = codec.encode(rows, key.generator("coins"))
        others.add(packing.split(payload, len(rows), codec.bits)[1:].tobytes())
    return len(others) == 1
