"""Sums of clipped updates: forming one on a node, and adding up the nodes' on the server."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedpriv.numerics.rounding import grid_step, to_grid
from fedpriv.trust.seams import (
    Contribution,
    Estimate,
    Indices,
    Membership,
    NodeSide,
    Price,
    Train,
)
from fedpriv.trust.summing.subtotals import UNSOUND, Checker, Subtotal, SummingServer
from fedpriv.wire import Reply, Request

if TYPE_CHECKING:
    from fedpriv.noise.streams import NoiseStream

# Honest nodes clip a little inside the bound, so this allows for rounding and no more.
_ROUNDING = 1e-6


def clipped_sum(
    train: Train, slots: Indices, clip: float, dim: int, dtype: DTypeLike = np.float64
) -> NDArray[Any]:
    """Always finite, and no longer than its clients' clips allow, whatever they hold."""
    total = _added(train, slots, clip, dim)
    if not is_within(total, len(slots) * clip):
        # Dropping or refusing this sum would show that one client broke it. So each goes alone.
        total = np.zeros(dim)
        for slot in slots[:, None]:
            if is_within(own := _added(train, slot, clip, dim), clip):
                total += own
    return total.astype(dtype, copy=False)


def _added(train: Train, slots: Indices, clip: float, dim: int) -> NDArray[Any]:
    """Batches are added in float64."""
    sums = (updates.clipped_sum(clip) for updates, _ in train(slots))
    if (total := next(sums, None)) is None:
        return np.zeros(dim)
    for own in sums:
        total = total.astype(np.float64, copy=False)
        total += own
    return total


def is_within(total: NDArray[Any], bound: float) -> bool:
    """False for a NaN."""
    with np.errstate(invalid="ignore"):
        return bool(np.einsum("i,i", total, total, dtype=float) <= (bound * (1 + _ROUNDING)) ** 2)


@dataclass(frozen=True)
class PlainSumNode(NodeSide):
    """Sends the sum without noise. Only a trust model that says so to its owner may use it."""

    dim: int
    cost: Price

    def price(self, clients: int) -> Price:
        return self.cost

    def answer(self, request: Request, train: Train, membership: Membership | None) -> Reply:
        total = clipped_sum(train, request.named, request.terms.encoding.clip, self.dim, "<f4")
        return Reply(request.round, total.tobytes())


@dataclass(frozen=True)
class SumServer(SummingServer):
    """Adds the round's noise, whoever came, and divides by a number fixed in advance."""

    dim: int
    clip: float
    denominator: float
    noise: "NoiseStream | None"

    @property
    def checker(self) -> Checker:
        return partial(subtotal_of_sum, self.dim, self.clip)

    def release(self, round: int, whole: Subtotal) -> Estimate:
        total = whole.floats(self.dim) / self.clip
        if self.noise is not None:
            total = to_grid(total + self.noise.draw(round), grid_step(self.noise.scale))
        mean = (total * (self.clip / self.denominator)).astype(np.float32)
        return Estimate(mean, whole.reports, whole.dropped)


def subtotal_of_sum(dim: int, clip: float, round: int, part: Contribution) -> Subtotal:
    """A sum is sound if its clients could have made it."""
    if len(part.payload) != 4 * dim:
        return UNSOUND
    if not is_within(total := np.frombuffer(part.payload, "<f4"), part.clients * clip):
        return UNSOUND
    return Subtotal(total, 1, part.clients, part.clients)
