"""The analytic Gaussian mechanism at sensitivity 1 (Balle and Wang, arXiv 1805.06530).

Every result is rounded to the safe side: more noise, or a larger ε.
"""

import math
from collections.abc import Callable

from scipy.special import erfcx, log_ndtr

from fedpriv.errors import InputError

_SLACK = 1 + 1e-10


def gaussian_sigma(epsilon: float, delta: float) -> float:
    """The least standard deviation that gives (ε, δ)-DP."""
    check_budget(epsilon, delta)
    return _least(lambda sigma: _log_delta(sigma, epsilon) <= math.log(delta))


def gaussian_epsilon(sigma: float, delta: float) -> float:
    """The least ε for which noise with standard deviation `sigma` gives (ε, δ)-DP."""
    _check_delta(delta)
    if not sigma >= 0:
        raise InputError(f"the noise's standard deviation must not be negative, but is {sigma}")
    if sigma < 1e-150:
        return math.inf
    if sigma == math.inf or _log_delta(sigma, 0.0) <= math.log(delta):
        return 0.0
    return _least(lambda epsilon: _log_delta(sigma, epsilon) <= math.log(delta))


def gaussian_epsilon_near(sigma: float, delta: float, claimed: float) -> float:
    """The same, or `claimed` where that holds too and only rounding put the result above it."""
    found = gaussian_epsilon(sigma, delta)
    return claimed if claimed < found and _log_delta(sigma, claimed) <= math.log(delta) else found


def noise_floor(epsilon: float, delta: float) -> float:
    """Where a search for amplified noise stops going down.

    Without one it would reach zero whenever δ exceeds a client's chance of ever taking part.
    """
    return min(gaussian_sigma(epsilon, delta) / 2, 0.1)


def check_budget(epsilon: float, delta: float) -> None:
    """Refuse an (ε, δ) that Gaussian noise cannot meet."""
    if not 0 < epsilon < math.inf:
        raise InputError(f"epsilon must be a positive, finite number, but is {epsilon}")
    _check_delta(delta)


def _check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise InputError(
            f"Gaussian noise needs a delta above 0 and below 1, but it is {delta}: "
            "choose one well below 1 / clients, such as 1e-5"
        )


def _log_delta(sigma: float, epsilon: float) -> float:
    """log(Φ(−low) − e^ε·Φ(−high)), through Mills ratios so that e^ε never appears."""
    low, high = epsilon * sigma - 0.5 / sigma, epsilon * sigma + 0.5 / sigma
    ratio = float(erfcx(high / math.sqrt(2))) / float(erfcx(low / math.sqrt(2)))
    # The small term covers the cancellation when the ratio is close to 1.
    return float(log_ndtr(-low)) + math.log(1 - ratio + 1e-14)


def _least(holds: Callable[[float], bool]) -> float:
    """Bisect for the least positive value that holds, and return one that does."""
    low, high = 0.5, 1.0
    while not holds(high):
        low, high = high, 2 * high
    while low > 1e-300 and holds(low):
        low, high = low / 2, low
    for _ in range(42):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high * _SLACK
