"""Mechanisms that send d floats. Their guarantees are proved for real arithmetic only."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri

from fedpriv.accounting.gaussian import gaussian_sigma
from fedpriv.compressors import packing
from fedpriv.compressors.channels import Floats
from fedpriv.compressors.protocol import checked_rows
from fedpriv.errors import InputError
from fedpriv.numerics.clipping import clip_row
from fedpriv.numerics.jit import Array, kernel

_DEVIATIONS = 40.0  # no normal draw is ever this far out


@dataclass(frozen=True)
class _Floats:
    """`scale` is the standard deviation of a report's coordinates."""

    dim: int
    epsilon: float
    delta: float
    scale: float
    options: dict[str, Any] = field(default_factory=dict, kw_only=True)
    gain = 1.0

    @property
    def bits(self) -> int:
        return 32 * self.dim

    def for_round(self, round_number: int) -> Self:
        return self

    def decode_sum(self, payload: bytes, n: int) -> Floats:
        return packing.sum_floats(payload, n, self.dim, 1 + _DEVIATIONS * self.scale)


@dataclass(frozen=True)
class LocalGaussian(_Floats):
    """Gaussian noise on every coordinate: (ε, δ)-LDP at sensitivity 2, in 32d bits."""

    @property
    def error(self) -> float:
        return self.scale**2

    def encode(self, x: Array, rng: np.random.Generator) -> bytes:
        rows = checked_rows(x, self.dim)
        reports = np.empty(rows.shape, np.float32)
        # Drawn in float64: NumPy's float32 normals have a coarse grid, and thinner tails.
        noise, clipped = np.empty(self.dim), np.empty(self.dim)
        for row, report in zip(rows, reports, strict=True):
            clip_row(row, 1.0, clipped)
            report[:] = clipped + self.scale * rng.standard_normal(out=noise)
        return packing.pack_floats(reports)


def gaussian_local(dim: int, epsilon: float, delta: float) -> LocalGaussian:
    if delta == 0:
        raise InputError("gaussian-local needs a delta above 0: set one, such as 1e-5")
    return LocalGaussian(dim, epsilon, delta, 2 * gaussian_sigma(epsilon, delta))


@dataclass(frozen=True)
class PrivUnit(_Floats):
    """A normal vector, e^ε times likelier where its part along x exceeds `threshold`.

    Guarantee: ε-LDP, with close to the least error of any unbiased mechanism. Cost: 32d bits.
    Paper: PrivUnitG in Asi, Feldman and Talwar, "Optimal Algorithms for Mean Estimation under
    Local Differential Privacy" (2022).
    """

    threshold: float
    chance_below: float

    @property
    def error(self) -> float:
        return self.scale**2 + (self.threshold * self.scale - 1) / self.dim

    def encode(self, x: Array, rng: np.random.Generator) -> bytes:
        rows = checked_rows(x, self.dim)
        side, quantile, flips = rng.random((3, len(rows)))
        below = np.minimum(ndtri((1 - quantile) * ndtr(self.threshold)), self.threshold)
        above = -ndtri((1 - quantile) * ndtr(-self.threshold))
        # `<=` rounds the rare side's chance up, which is the private direction.
        along = np.where(side <= self.chance_below, below, above)
        reports = rng.standard_normal(rows.shape, np.float32)
        _tilt(rows, along, flips, self.scale, reports)
        return packing.pack_floats(reports)


def privunit(dim: int, epsilon: float) -> PrivUnit:
    excess = math.expm1(min(epsilon, 100.0))

    def mean_along(threshold: float) -> float:
        density = math.exp(-(threshold**2) / 2) / math.sqrt(2 * math.pi)
        return density * excess / (1 + excess * float(ndtr(-threshold)))

    # The mean is largest where it equals the threshold.
    low, high = 0.0, 20.0
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if mean_along(middle) > middle else (low, middle)
    chance_below = float(ndtr(low) / (1 + excess * ndtr(-low)))
    return PrivUnit(dim, epsilon, 0.0, 1 / mean_along(low), low, chance_below)


@kernel
def _tilt(rows: Array, along: Floats, flips: Floats, scale: float, reports: Array) -> None:
    """Replace each normal vector's part along its row's direction, and scale it."""
    clipped = np.empty(rows.shape[1])
    for row in range(len(rows)):
        report = reports[row]
        norm = clip_row(rows[row], 1.0, clipped)
        # A shorter row is its direction or the opposite, with chances that give the right mean.
        wanted = along[row] if 2 * flips[row] < 1 + norm else -along[row]
        if norm < 1e-100:
            clipped[:] = 0.0
            clipped[0] = norm = 1.0
        found = 0.0
        for i in range(len(clipped)):
            found += report[i] * clipped[i]
        shift = (wanted - found / norm) / norm
        for i in range(len(clipped)):
            report[i] = (report[i] + shift * clipped[i]) * scale
