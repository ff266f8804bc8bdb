"""Rounding a noisy value to a public grid, so that its low bits say nothing of the data.

Floats are unevenly spaced, so which of them a noisy sum can reach shows what was added (Mironov,
"On Significance of the Least Significant Bits for Differential Privacy", 2012; Haney et al.,
arXiv 2207.13793). As in Mironov's snapping mechanism, noise is drawn and added in float64, and only
a multiple of a fixed step is released. Each such multiple stands for very many draws, whatever the
data. That closes the known attacks, but is no proof. A cast to float32 is not such a grid.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Coarse enough to hide float64's gaps many times over, and adds under 10⁻⁷ to the noise's variance.
_STEPS_IN_A_DEVIATION = 2**10

CAVEAT = (
    "The noise is drawn in float64, and noisy values are rounded to a public grid. That closes the "
    "known attacks on floating-point noise, but ε is proved for real arithmetic."
)


def grid_step(deviation: float) -> float:
    """The grid for noise of this size, which must be public: a power of two, about 1/1000 of it."""
    return math.ldexp(0.5, math.frexp(deviation / _STEPS_IN_A_DEVIATION)[1])


def to_grid(values: NDArray[Any], step: float) -> NDArray[np.float64]:
    """The nearest multiples of `step`. Zero has no sign, which would be one more bit."""
    return np.asarray(np.rint(np.divide(values, step, dtype=np.float64)) * step + 0.0)
