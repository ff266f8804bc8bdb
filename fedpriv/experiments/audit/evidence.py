"""From canaries' scores to what they prove."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.stats import t as student

from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.compressors.channels import Floats
from fedpriv.errors import InputError
from fedpriv.experiments.audit import game

Coins = NDArray[np.bool_]

_FEWEST = 12
# Beyond this many deviations the two worlds are told apart for certain.
_MOST_SHIFT = 100.0


@dataclass(frozen=True, order=True)
class Bound:
    """A lower bound on ε, and the most that its test could have shown."""

    epsilon: float
    ceiling: float
    test: str


@dataclass(frozen=True)
class Findings:
    bound: Bound
    inputs: str
    canaries: int
    failures: list[str] = field(default_factory=list)
    rows_independent: bool = True


def by_coin(scores: Floats, coins: Coins) -> tuple[Floats, Floats]:
    """As many scores of heads as of tails."""
    count = int(min(coins.sum(), (~coins).sum()))
    if count < _FEWEST:
        raise InputError("too few canaries took part to test anything. Raise --trials")
    return scores[coins][:count], scores[~coins][:count]


def least_shift(scores: Floats, coins: Coins, risk: float) -> tuple[float, float]:
    """A lower limit on how much higher the scores of heads are, and the scores' deviation."""
    heads, tails = by_coin(scores, coins)
    deviation = float(np.sqrt((heads.var(ddof=1) + tails.var(ddof=1)) / 2))
    shift, count = float(heads.mean() - tails.mean()), len(heads)
    # The second term allows for the error in the measured deviation.
    error = ((2 * deviation**2 + shift**2 / 4) / count) ** 0.5
    return shift - float(student.isf(risk, 2 * count - 2)) * error, deviation


def gaussian_bound(scores: Floats, coins: Coins, risk: float, delta: float, test: str) -> Bound:
    """For normal scores: the ε of a Gaussian mechanism that shifts them as many deviations."""
    shift, deviation = least_shift(scores, coins, risk)
    apart = min(_MOST_SHIFT, shift / max(deviation, 1e-12))
    epsilon = gaussian_epsilon(1 / apart, delta) if apart > 1e-6 else 0.0
    return Bound(epsilon, gaussian_epsilon(1 / _MOST_SHIFT, delta), test)


def threshold_bound(
    rivals: Sequence[Floats], coins: Coins, risk: float, delta: float, test: str
) -> Bound:
    """For any scores. A third of them choose a kind of score and a threshold; the rest test it."""
    pairs = [by_coin(scores, coins) for scores in rivals]
    cut = len(pairs[0][0]) // 3
    found = [game.best_threshold(heads[:cut], tails[:cut], risk, delta) for heads, tails in pairs]
    best = found.index(max(found))
    heads, tails = (scores[cut:] for scores in pairs[best])
    epsilon = game.tested_bound(heads, tails, found[best][1], risk, delta)
    return Bound(epsilon, game.ceiling(len(heads), risk, delta), test)
