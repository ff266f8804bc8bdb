"""The ε of pure-ε₀ reports that arrive in a secret, uniform order, over one or more passes.

The bound is the reduction to clones of Feldman, McMillan and Talwar, "Hiding Among the Clones"
(2021), summed numerically. It lets each report's compressor depend on all earlier reports, so it
covers a whole pass of training. Adjacency is replacement.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, gammaln

from fedpriv.accounting.composition import boundary, composed_epsilon, even_share
from fedpriv.errors import InputError

Array = NDArray[np.float64]

_LARGEST_AMPLIFIED = 50.0  # beyond this ε₀, no population holds a clone
_CLONE_GROUPS = 128
# Below this δ, rounding would show in composed privacy loss distributions.
_LEAST_PLD_DELTA = 1e-10
_MOST_PLD_PASSES = 1000


@lru_cache(maxsize=256)
def shuffled_epsilon(epsilon_per_report: float, clients: int, passes: int, delta: float) -> float:
    """A client's ε for the whole run at this δ, if each pass has a new order of `clients`."""
    if not 0 < delta < 1:
        raise InputError(f"shuffling needs a delta above 0 and below 1, but it is {delta}")
    unshuffled = composed_epsilon(epsilon_per_report, passes, delta)
    if epsilon_per_report > _LARGEST_AMPLIFIED:
        return unshuffled
    each = _one_pass(epsilon_per_report, clients, delta / passes)
    bounds = [unshuffled, passes * each]
    if 1 < passes <= _MOST_PLD_PASSES and delta >= _LEAST_PLD_DELTA and each > 0:
        bounds.append(_composed_passes(epsilon_per_report, clients, passes, delta, each))
    return min(bounds)


def largest_report_epsilon(epsilon: float, clients: int, passes: int, delta: float) -> float:
    """The largest ε₀, to five digits, at which the run stays within (ε, δ)."""
    safe = even_share(epsilon, passes)
    unsafe = max(2 * safe, _LARGEST_AMPLIFIED)
    while unsafe > safe * (1 + 1e-5):
        middle = math.sqrt(safe * unsafe)
        holds = shuffled_epsilon(middle, clients, passes, delta) <= epsilon
        safe, unsafe = (middle, unsafe) if holds else (safe, middle)
    return safe


def _log_choose(n: Array | float, k: Array) -> Array:
    return np.asarray(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))


def _clones(local: float, clients: int) -> tuple[Array, Array]:
    """How many of the others act as a clone of one client, and the chance of each number."""
    others, rate = clients - 1, math.exp(-local)
    centre, reach = others * rate, 40 * math.sqrt(others * rate) + 500
    clones = np.arange(max(0, int(centre - reach)), min(others, int(centre + reach)) + 1.0)
    chances = np.exp(
        _log_choose(others, clones)
        - clones * local
        + (others - clones) * math.log(-math.expm1(-local))
    )
    return clones[chances > 0], chances[chances > 0]


def _one_pass(local: float, clients: int, delta: float) -> float:
    clones, chances = _clones(local, clients)
    truthful, false = 1 / (1 + math.exp(-local)), 1 / (1 + math.exp(local))
    likely = chances > delta * 1e-12
    clones, chances, left_out = clones[likely], chances[likely], float(chances[~likely].sum())

    def at_most(heads: Array) -> Array:
        """The distribution function of fair coins, one for each clone."""
        inside = betainc(np.maximum(clones - heads, 1), np.maximum(heads + 1, 1), 0.5)
        return np.where(heads < 0, 0.0, np.where(heads >= clones, 1.0, inside))

    def holds(epsilon: float) -> bool:
        u, v = truthful - math.exp(epsilon) * false, math.exp(epsilon) * truthful - false
        last = np.floor((clones + 1) * u / (u + v))
        found = chances @ (u * at_most(last) - v * at_most(last - 1))
        return bool(found * (1 + 1e-6) + left_out <= delta)

    return boundary(holds, safe=local, unsafe=0.0)


def _composed_passes(local: float, clients: int, passes: int, delta: float, each: float) -> float:
    """Compose the bound's own pair of distributions. Every approximation raises the loss."""
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

    losses, masses = _losses(local, clients)
    step, reach = each / 1000, 4 * each
    beyond = float(masses[losses > reach].sum()) + 1e-30  # with the tails that `_losses` cuts
    levels = np.ceil(np.maximum(losses[losses <= reach], -reach) / step).astype(np.int64)
    totals = np.bincount(levels - levels.min(), masses[losses <= reach] * (1 + 1e-9))
    rounded = dict(enumerate(totals.tolist(), int(levels.min())))
    one = PrivacyLossDistribution.create_from_rounded_probability(rounded, beyond, step)
    return float(one.self_compose(passes).get_epsilon_for_delta(delta / (1 + 1e-6)))


def _losses(local: float, clients: int) -> tuple[Array, Array]:
    """Each outcome's privacy loss and chance. Clones are rounded down to a few numbers."""
    clones, chances = _clones(local, clients)
    likely = np.flatnonzero(chances > 1e-25)
    starts = np.unique(np.linspace(likely[0], likely[-1], _CLONE_GROUPS).astype(np.int64))
    starts = np.union1d([0], starts)
    truthful, false = 1 / (1 + math.exp(-local)), 1 / (1 + math.exp(local))
    losses, masses = [], []
    for count, chance in zip(clones[starts] + 1, np.add.reduceat(chances, starts), strict=True):
        reach = 6 * math.sqrt(count) + 1  # twelve deviations
        heads = np.arange(max(0, int(count / 2 - reach)), min(count, int(count / 2 + reach)) + 1)
        present = truthful * heads + false * (count - heads)
        absent = false * heads + truthful * (count - heads)
        fair = np.exp(_log_choose(count, heads) - count * math.log(2))
        losses.append(np.log(present / absent))
        masses.append(chance * fair * 2 * present / count)
    return np.concatenate(losses), np.concatenate(masses)
