"""Finite channels. Each draws from integer weights, so its ε is exact and can be read off."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

_LARGEST_TOTAL = 2**62
_TABLE_TOTAL = 2**50
_MARGIN = 1e-12  # kept from ε, for the rounding of exp and log


def exact_epsilon(weights: NDArray[Any]) -> float:
    """The ε of a table of weights with a row for each input and a column for each output."""
    chances = weights / weights.sum(axis=1, keepdims=True, dtype=float)
    most, least = chances.max(axis=0), chances.min(axis=0)
    with np.errstate(divide="ignore"):
        return float(np.log(most[most > 0] / least[most > 0]).max())


@dataclass(frozen=True)
class RandomizedResponse:
    """Of `outputs` choices, the `favoured` ones have weight `high` and the rest `low`.

    The input decides which are favoured and never how many, so the total is fixed.
    """

    outputs: int
    favoured: int
    low: int
    high: int

    @classmethod
    def at(cls, epsilon: float, outputs: int, favoured: int = 1) -> "RandomizedResponse":
        """The ratio is e^ε, rounded down. A huge ε gets the largest ratio that 62 bits hold."""
        ratio = Fraction(math.exp(min(epsilon, 50.0) - _MARGIN))
        low = max(1, int(_LARGEST_TOTAL / (outputs + favoured * (ratio - 1))))
        room = low + (_LARGEST_TOTAL - outputs * low) // favoured
        return cls(outputs, favoured, low, min(int(low * ratio), room))

    @property
    def total(self) -> int:
        return self.outputs * self.low + self.favoured * (self.high - self.low)

    @property
    def signal(self) -> float:
        """The chance of a draw among the favoured. Otherwise the draw is among all outputs."""
        return self.favoured * (self.high - self.low) / self.total

    @property
    def weights(self) -> Integers:
        """Two inputs that favour different outputs: one output of each, then all the others."""
        rest = self.total - self.high - self.low
        return np.array([[self.high, self.low, rest], [self.low, self.high, rest]])

    def draw(self, n: int, rng: np.random.Generator) -> tuple[NDArray[np.bool_], Integers]:
        """Whether each draw is among the favoured; and its rank there, or else its output."""
        tickets = rng.integers(self.total, size=n)
        beyond = tickets - self.outputs * self.low
        favoured = beyond >= 0
        return favoured, np.where(favoured, beyond // (self.high - self.low), tickets // self.low)

    def respond(self, truth: Integers, rng: np.random.Generator) -> Integers:
        """Randomized response, where the one favoured output is the truth."""
        favoured, other = self.draw(len(truth), rng)
        return np.where(favoured, truth, other)


@dataclass(frozen=True, eq=False)
class Channel:
    """Input i becomes output k with weight `weights[i, k]`, and is read as `values[k]`.

    Every row of weights has the same sum.
    """

    weights: Integers
    values: Floats

    @property
    def chances(self) -> Floats:
        return np.asarray(self.weights / self.weights[0].sum())

    def respond(self, inputs: Integers, rng: np.random.Generator) -> Integers:
        tickets = rng.integers(self.weights[0].sum(), size=len(inputs))
        return np.asarray((self.weights.cumsum(axis=1)[inputs] <= tickets[:, None]).sum(axis=1))


def flat_channel(codewords: Floats, epsilon: float) -> Channel:
    """Randomized response over a symmetric codebook, read without bias."""
    response = RandomizedResponse.at(epsilon, len(codewords))
    weights = np.where(np.eye(len(codewords), dtype=bool), response.high, response.low)
    return Channel(weights, codewords / response.signal)


def laplace_channel(codewords: Floats, epsilon: float, *, unbiased: bool) -> Channel:
    """Laplace noise conditioned on the codebook's range, then the nearest codeword.

    The scale is the least that bisection finds whose integer table is ε-DP.
    """
    width = codewords[-1] - codewords[0]
    safe, unsafe = epsilon / width / 2, 64 * len(codewords) * max(epsilon, 1.0) / width
    for _ in range(40):
        rate = math.sqrt(safe * unsafe)
        private = exact_epsilon(_laplace_weights(codewords, rate)) <= epsilon - _MARGIN
        safe, unsafe = (rate, unsafe) if private else (safe, rate)
    channel = Channel(_laplace_weights(codewords, safe), codewords)
    if unbiased:
        return Channel(channel.weights, np.linalg.solve(channel.chances, codewords).astype(float))
    return channel


def _laplace_weights(codewords: Floats, rate: float) -> Integers:
    edges = np.concatenate([codewords[:1], (codewords[1:] + codewords[:-1]) / 2, codewords[-1:]])
    offsets = edges - codewords[:, None]
    masses = np.diff(-np.sign(offsets) * np.expm1(-rate * np.abs(offsets)), axis=1)
    weights: Integers = (masses / masses.sum(axis=1, keepdims=True) * _TABLE_TOTAL).astype(np.int64)
    np.maximum(weights, 1, out=weights)
    weights[np.arange(len(weights)), weights.argmax(axis=1)] += _TABLE_TOTAL - weights.sum(axis=1)
    return weights
