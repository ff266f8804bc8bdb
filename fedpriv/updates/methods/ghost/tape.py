"""What the layers' rules note in one pass, and each weight's updates that follow from it.

A model's code runs under `vmap`, so it sees one client and cannot reach another, wherever it moves
its axes. Each client has its own view of every trained weight. A rule steps out of `vmap`, applies
the one real weight to all clients' rows, and notes their inputs and output gradients. Any other use
of a weight leaves each client's gradient in its view.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C._functorch import (
    _add_batch_dim,
    _unwrap_batched,
    current_level,
    is_batchedtensor,
)

from fedpriv.data.clients.partitions import Indices
from fedpriv.updates.ghost_clipping import Block, Factored, Formed, Scattered

# Writing, measuring and adding one value of a formed gradient takes as long as so many products.
_FORMING_COST = 16


def ghost_pays(rows: int, inputs: int, outputs: int) -> bool:
    """Whether a dense layer's norm is cheaper from Gram matrices, at so many rows a client."""
    return rows * rows * (inputs + outputs) <= min(rows, _FORMING_COST) * 2 * inputs * outputs


class Uses:
    """One weight's gradient for each client, as a sum over its uses."""

    def __init__(self, weight: Tensor, clients: int) -> None:
        self.weight = weight.detach()
        self.views = self.weight.expand(clients, *weight.shape).requires_grad_()
        self._formed: Tensor | None = None
        self._factors: list[tuple[Tensor, Tensor]] = []
        self._look_ups: list[tuple[Tensor, Tensor]] = []

    def add_formed(self, gradients: Tensor) -> None:
        gradients = gradients.float().reshape(self.views.shape)
        self._formed = gradients if self._formed is None else self._formed + gradients

    def add_factors(self, left: Tensor, right: Tensor) -> None:
        """leftᵀ·right, with both shaped (clients, rows, width)."""
        self._factors.append((left.float(), right.float()))

    def add_look_ups(self, tokens: Tensor, grads: Tensor) -> None:
        """Shaped (clients, tokens) and (clients, tokens, width)."""
        self._look_ups.append((tokens.long(), grads.float()))

    def block(self) -> Block:
        """All uses are joined before any norm is taken, so their cross terms count."""
        if self._look_ups:
            tokens, grads = _joined(self._look_ups)
            if self._factors:  # a tied output layer, beside which a look-up is one more row
                chosen = grads.new_zeros(*tokens.shape, len(self.weight))
                self.add_factors(chosen.scatter_(2, tokens[..., None], 1), grads)
            elif self._formed is None and tokens.shape[1] < len(self.weight):
                ordered = tokens.sort().values
                slots = torch.searchsorted(ordered, tokens.contiguous())
                return Scattered(ordered, _added(slots, grads, slots.shape[1]), len(self.weight))
            else:
                self.add_formed(_added(tokens, grads, len(self.weight)))
        if self._factors:
            left, right = _joined(self._factors)
            if self._formed is None and ghost_pays(left.shape[1], right.shape[2], left.shape[2]):
                return Factored(left, right)
            self.add_formed(left.mT @ right)
        return Formed(torch.zeros_like(self.views) if self._formed is None else self._formed)


def _joined(pairs: list[tuple[Tensor, Tensor]]) -> Iterable[Tensor]:
    return pairs[0] if len(pairs) == 1 else [torch.cat(own, 1) for own in zip(*pairs, strict=True)]


def _added(slots: Tensor, grads: Tensor, rows: int) -> Tensor:
    """For each client, so many rows, with each of its `grads` added to the row of its slot."""
    places = slots + rows * torch.arange(len(slots), device=slots.device)[:, None]
    total = grads.new_zeros(len(slots) * rows, grads.shape[2])
    return total.index_add_(0, places.flatten(), grads.flatten(0, 1)).view(len(slots), rows, -1)


Note = Callable[[Uses, Tensor], object]


class Tape:
    """Made within `vmap`. A gradient for `root` runs every note of `watch`.

    `tokens` is shaped (clients, examples, length), and false where a dense layer may give zeros.
    """

    def __init__(
        self,
        uses: list[Uses],
        root: Tensor,
        seeds: Indices,
        channels_last: bool,
        tokens: NDArray[np.bool_] | None,
    ) -> None:
        self.tokens = tokens
        self._level, self._root, self._seeds = current_level(), root, seeds
        self.clients, self.channels_last = len(seeds), channels_last
        self.made: list[Tensor] | None = None  # a trial collects the rules' outputs here
        self.weights = [self.each(own.views) for own in uses]
        self._uses = dict(zip(map(id, self.weights), uses, strict=True))

    def takes(self, input: Tensor, *weights: Tensor | None) -> bool:
        """Whether a rule may apply these weights to all clients' inputs at once."""
        others = [own for own in weights if id(own) not in self._uses]
        return (
            current_level() == self._level
            and self.are_fixed(*others)
            and (is_batchedtensor(input) or any(id(own) in self._uses for own in weights))
        )

    @staticmethod
    def are_fixed(*tensors: Tensor | None) -> bool:
        """Whether they are the same for all clients, and take no gradient."""
        return not any(is_batchedtensor(t) or t.requires_grad for t in tensors if t is not None)

    def shared(self, weight: Tensor | None) -> Any:
        """The real weight behind the clients' views."""
        return self._uses[id(weight)].weight if id(weight) in self._uses else weight

    def stacked(self, own: Tensor) -> Tensor:
        """Out of `vmap`: all clients' tensors, along a new first axis."""
        found, axis = _unwrap_batched(own, self._level)
        if axis is None:
            return found.expand(self.clients, *found.shape)
        return found.movedim(axis, 0) if axis else found

    def each(self, stacked: Tensor) -> Tensor:
        """Back into `vmap`."""
        if self.made is not None:
            self.made.append(stacked)
        return _add_batch_dim(stacked, 0, self._level)

    def dealt(self, fresh: Tensor, *axes: int) -> Tensor:
        """Into `vmap`, with its first axis as these. Nothing else may hold on to `fresh`.

        It is no view, since a change in place to one, as by a ReLU, costs autograd three copies.
        """
        return self.each(torch.ops.aten._unsafe_view(fresh, (*axes, *fresh.shape[1:])))

    def watch(self, output: Tensor, *notes: tuple[Tensor | None, Note]) -> Tensor:
        """Each note gets its weight's `Uses` and the gradient of `output`, while that is in cache.

        Changing `output` in place later does no harm, provided that it is no view.
        """
        wanted = [(self._uses[id(own)], note) for own, note in notes if id(own) in self._uses]
        if not (wanted and torch.is_grad_enabled()):
            return output
        if not output.requires_grad:
            output = output + self._root
        elif output._is_view():
            output = output.clone()

        def take_notes(grads: Tensor | None) -> None:
            while wanted and grads is not None:
                uses, note = wanted.pop()
                note(uses, grads)

        output.register_hook(take_notes)
        return output

    @cached_property
    def streams(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self._seeds.tolist()]
