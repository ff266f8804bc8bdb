"""A batch of updates as a list of pieces, each a stretch of the weight vector for every client.

A dense layer's piece stays factored: its norms and its clipped sum never need the updates formed.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedpriv.learning.precision import product

# Covers float32 rounding where a client's terms cancel, so that a norm is never too small.
_CANCELLATION = 1e-5
# Beside a larger factor, one whose square underflows could still matter.
_LARGEST_FACTOR = 1e8

# Writes the updates of the clients from `start` to `stop` into the first rows of its buffer.
Writer = Callable[[int, int], object]


@dataclass(frozen=True)
class Formed:
    """Updates shaped (clients, ...)."""

    updates: Tensor

    @property
    def size(self) -> int:
        return self.updates.shape[1:].numel()

    def writer(self, buffer: Tensor, first: int) -> Writer:
        columns = buffer[:, first : first + self.size].view(-1, *self.updates.shape[1:])
        # Small copies are mostly overhead, of which NumPy has less.
        pair: list[Any] = [t.numpy() if t.is_cpu else t for t in (columns, self.updates.detach())]
        target, source = pair

        def write(start: int, stop: int) -> None:
            target[: stop - start] = source[start:stop]

        return write

    def without(self, clients: Tensor) -> "Formed":
        return Formed(_zeroed(self.updates, clients))

    def squared_norms(self) -> Tensor:
        axes = list(range(1, self.updates.dim()))
        norms: Tensor = torch.linalg.vector_norm(self.updates, dim=axes)
        return norms.square()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        if self.updates.dim() == 2:
            return product(weights, self.updates)
        by_client = weights.view(-1, *[1] * (self.updates.dim() - 1))
        return (self.updates * by_client).sum(0).reshape(-1)


@dataclass(frozen=True)
class Factored:
    """Updates leftᵀ·right, with both factors shaped (clients, examples, width)."""

    left: Tensor
    right: Tensor

    @property
    def size(self) -> int:
        return self.left.shape[2] * self.right.shape[2]

    def writer(self, buffer: Tensor, first: int) -> Writer:
        if buffer.is_cpu and self.left.shape[1] == 1:
            from fedpriv.numerics.outer import write_outer  # central DP need not import numba

            left, right = (f[:, 0].contiguous().numpy() for f in (self.left, self.right))
            rows = buffer.numpy()
            return lambda start, stop: write_outer(
                left[start:stop], right[start:stop], rows[: stop - start], first
            )
        columns = buffer[:, first : first + self.size].unflatten(1, (self.left.shape[2], -1))
        return lambda start, stop: columns[: stop - start].copy_(
            product(self.left[start:stop].mT, self.right[start:stop])
        )

    def without(self, clients: Tensor) -> "Factored":
        return Factored(_zeroed(self.left, clients), _zeroed(self.right, clients))

    def squared_norms(self) -> Tensor:
        """Upper bounds, tight to rounding; infinite where float32 cannot be trusted with them."""
        left, right = (torch.linalg.vector_norm(f, dim=2) for f in (self.left, self.right))
        extreme = torch.maximum(left, right) > _LARGEST_FACTOR
        bound: Tensor = (left * right).masked_fill(extreme, torch.inf).sum(1).square()
        if self.left.shape[1] == 1:
            return bound
        exact = (product(self.left, self.left.mT) * product(self.right, self.right.mT)).sum((1, 2))
        return exact + _CANCELLATION * bound

    def weighted_sum(self, weights: Tensor) -> Tensor:
        left = self.left * weights[:, None, None]
        return product(left.flatten(0, 1).T, self.right.flatten(0, 1)).reshape(-1)


Piece = Formed | Factored


def _zeroed(values: Tensor, clients: Tensor) -> Tensor:
    """A weight of zero does not do that to a NaN."""
    kept = values.clone()
    kept[clients] = 0
    return kept


def quick_norms(pieces: list[Piece]) -> Tensor:
    return torch.stack([piece.squared_norms() for piece in pieces]).sum(0).sqrt()


def row_writer(pieces: list[Piece], buffer: Tensor) -> Writer:
    firsts = itertools.accumulate((piece.size for piece in pieces), initial=0)
    writers = [piece.writer(buffer, first) for piece, first in zip(pieces, firsts, strict=False)]
    return lambda start, stop: [write(start, stop) for write in writers]
