"""A batch of updates as a list of pieces, each a stretch of the weight vector for every client.

A dense layer's piece stays factored: its norms and its clipped sum never need the updates formed.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.learning.precision import product, sum_of_outer_products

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
    """Updates leftᵀ·right, with both factors shaped (clients, examples, width).

    With `lengths`, a client's later rows are zeros that depend on the others' sizes. They would
    change its rounding, so they are left out. On a CPU, `right` may then be shaped (clients, steps,
    examples, width), and lie in memory step by step.
    """

    left: Tensor
    right: Tensor
    lengths: list[int] | None = None
    right_overlaps: Tensor | None = None  # if they are known already

    @property
    def size(self) -> int:
        return self.left.shape[2] * self.right.shape[-1]

    def _alone(self, client: int, length: int) -> "Factored":
        own, right = slice(client, client + 1), self.right
        if right.dim() == 4:  # always a copy, whose alignment cannot follow the number of steps
            right = right[own].clone(memory_format=torch.contiguous_format).flatten(1, 2)
            return Factored(self.left[own, :length], right[:, :length])
        return Factored(self.left[own, :length], right[own, :length])

    def writer(self, buffer: Tensor, first: int) -> Writer:
        if (lengths := self.lengths) is not None:
            return lambda start, stop: [
                self._alone(client, lengths[client]).writer(buffer[client - start :], first)(0, 1)
                for client in range(start, stop)
            ]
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
        return replace(self, left=_zeroed(self.left, clients), right=_zeroed(self.right, clients))

    def squared_norms(self) -> Tensor:
        """Upper bounds, tight to rounding; infinite where float32 cannot be trusted with them."""
        if self.lengths is not None and self.left.is_cpu:
            from fedpriv.numerics.overlaps import squared_norms

            stops, found = np.array(self.lengths), torch.empty(2, len(self.left))
            known = self.right_overlaps
            pair = (
                overlaps(self.left, stops),
                overlaps(self.right, stops) if known is None else known,
            )
            squared_norms(pair[0].numpy(), pair[1].numpy(), stops, _LARGEST_FACTOR, found.numpy())
            return found[0] + _CANCELLATION * found[1]
        left, right = (torch.linalg.vector_norm(f, dim=2) for f in (self.left, self.right))
        extreme = torch.maximum(left, right) > _LARGEST_FACTOR
        sizes: Tensor = (left * right).masked_fill(extreme, torch.inf)
        if self.lengths is None:
            bound = sizes.sum(1).square()
            return bound if self.left.shape[1] == 1 else self._gram() + _CANCELLATION * bound
        own = [
            (self._alone(c, n)._gram()[0], sizes[c, :n].sum()) for c, n in enumerate(self.lengths)
        ]
        exact, bound = map(torch.stack, zip(*own, strict=True))
        return exact + _CANCELLATION * bound.square()

    def _gram(self) -> Tensor:
        return (product(self.left, self.left.mT) * product(self.right, self.right.mT)).sum((1, 2))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        left, right = self.left * weights[:, None, None], self.right
        if self.lengths is None or not left.is_cpu:
            return product(left.flatten(0, 1).T, right.flatten(0, 1)).reshape(-1)
        rows = right.shape[1:-1]
        used = torch.arange(rows.numel()) < torch.tensor(self.lengths)[:, None]
        left, used = left[:, : rows.numel()].unflatten(1, rows), used.unflatten(1, rows)
        if right.dim() == 4:
            left, right, used = (part.transpose(0, 1) for part in (left, right, used))
        if sum(self.lengths) < 0.8 * used.numel():
            left, right = left[used], right[used]
        return sum_of_outer_products(left.flatten(0, -2), right.flatten(0, -2)).reshape(-1)


@dataclass(frozen=True)
class Scattered:
    """Updates to some of a table's `rows`. Of a client's equal `tokens`, one has any `values`."""

    tokens: Tensor
    values: Tensor
    rows: int
    lengths: list[int]

    @property
    def size(self) -> int:
        return self.rows * self.values.shape[2]

    def writer(self, buffer: Tensor, first: int) -> Writer:
        tables = buffer[:, first : first + self.size].unflatten(1, (self.rows, -1))
        return lambda start, stop: [
            tables[client - start].zero_().index_add_(0, self.tokens[client], self.values[client])
            for client in range(start, stop)
        ]

    def without(self, clients: Tensor) -> "Scattered":
        return replace(self, values=_zeroed(self.values, clients))

    def squared_norms(self) -> Tensor:
        own = (self.values[client, :length] for client, length in enumerate(self.lengths))
        return torch.stack([values.square().sum() for values in own])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        table = self.values.new_zeros(self.rows, self.values.shape[2])
        return table.index_put_((self.tokens,), self.values * weights[:, None, None], True).view(-1)


Piece = Formed | Factored | Scattered


def overlaps(factor: Tensor, stops: NDArray[Any]) -> Tensor:
    """The lower half of each client's Gram matrix, up to its own stop."""
    from fedpriv.numerics.overlaps import add_overlaps

    by_step = factor.transpose(0, 1) if factor.dim() == 4 else factor[None]
    rows = by_step.flatten(0, 2).numpy()
    places = np.arange(len(rows)).reshape(by_step.shape[:3]).swapaxes(0, 1).reshape(len(stops), -1)
    out = torch.zeros(*places.shape, places.shape[1])
    add_overlaps(rows, np.ascontiguousarray(places), stops, out.numpy())
    return out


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
