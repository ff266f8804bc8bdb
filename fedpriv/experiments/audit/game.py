"""The distinguishing game behind every audit: from a test's hits to a lower bound on ε."""

from typing import Any

import numpy as np
from scipy.special import betaincinv

from fedpriv.compressors.channels import Floats

_THRESHOLDS = 200


def epsilon_bound(hits: Any, false_hits: Any, trials: int, risk: float, delta: float) -> Floats:
    """log((P − δ) ÷ Q), from Clopper–Pearson limits that share the risk."""
    least = np.where(hits > 0, betaincinv(np.maximum(hits, 1), trials - hits + 1, risk / 2), 0)
    misses = trials - false_hits
    most = np.where(misses > 0, betaincinv(false_hits + 1, np.maximum(misses, 1), 1 - risk / 2), 1)
    return np.asarray(np.log(np.maximum(least - delta, 1e-300) / most))


def best_threshold(
    likely: Floats, unlikely: Floats, risk: float, delta: float
) -> tuple[float, float]:
    """The bound and the threshold of the best test "score ≥ threshold" on these scores.

    That bound is no evidence, since it was searched for: run the test again on fresh scores.
    """
    likely, unlikely = np.sort(likely), np.sort(unlikely)
    places = np.geomspace(1, len(likely), _THRESHOLDS).astype(int)
    thresholds = np.unique(likely[-places])
    hits = (len(one) - np.searchsorted(one, thresholds) for one in (likely, unlikely))
    bounds = epsilon_bound(next(hits), next(hits), len(likely), risk, delta)
    return float(bounds.max()), float(thresholds[bounds.argmax()])


def tested_bound(
    likely: Floats, unlikely: Floats, threshold: float, risk: float, delta: float
) -> float:
    """What a test that was fixed beforehand shows, on as many scores of each kind."""
    hits = ((scores >= threshold).sum() for scores in (likely, unlikely))
    return max(0.0, float(epsilon_bound(next(hits), next(hits), len(likely), risk, delta)))


def ceiling(trials: int, risk: float, delta: float) -> float:
    """What a test that never errs would show."""
    return max(0.0, float(epsilon_bound(trials, 0, trials, risk, delta)))
