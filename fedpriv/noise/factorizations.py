"""The three shapes of the strategy matrix C, and the factorizations that have a closed form."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedpriv.noise import series
from fedpriv.noise.series import Series
from fedpriv.noise.workload import Workload

Shape = Literal["inverse-banded", "banded", "buffered"]


@dataclass(frozen=True)
class Factorization:
    """A lower-triangular Toeplitz C whose first coefficient is 1.

    `weights` are the bands of C⁻¹ (inverse-banded), the bands of C (banded), or the ω of
    c_i = Σ_j ω_j·θ_j^(i−1), with the θ in `rates` (buffered).
    """

    shape: Shape
    weights: tuple[float, ...]
    rates: tuple[float, ...] = ()

    @property
    def bands(self) -> int | None:
        return None if self.shape == "buffered" else len(self.weights)

    @property
    def vectors(self) -> int:
        """How many model-sized vectors the noise of the next round depends on."""
        return len(self.weights) - (self.shape != "buffered")

    def expand(self, rounds: int) -> tuple[Series, Series]:
        """The coefficients of C, all `rounds` of them, and those of C⁻¹ up to its last band."""
        weights = np.array(self.weights)
        if self.shape == "inverse-banded":
            return series.inverse(weights, rounds), weights
        if self.shape == "buffered":
            weights = np.concatenate([[1.0], weights @ powers(np.array(self.rates), rounds - 1)])
        return series.padded(weights, rounds), series.inverse(weights, rounds)


def powers(rates: Series, length: int) -> Series:
    """A row 1, θ, θ², … for each rate θ."""
    return np.exp(np.outer(np.log(rates), np.arange(length)))


def bisr(workload: Workload, bands: int) -> Factorization:
    """Banded inverse square root (arXiv 2505.12128): C⁻¹ is the first bands of A^(−½)."""
    return Factorization("inverse-banded", tuple(workload.power(-0.5, bands).tolist()))


def bsr(workload: Workload, bands: int) -> Factorization:
    """Banded square root (arXiv 2405.13763): C is the first bands of A^½."""
    return Factorization("banded", tuple(workload.power(0.5, bands).tolist()))


def identity(workload: Workload, bands: int) -> Factorization:
    """DP-SGD: independent noise in every round."""
    return Factorization("inverse-banded", (1.0,))
