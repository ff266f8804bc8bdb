"""One gradient each for clients whose texts end in padding, with like lengths computed together.

A client's length follows from its own rows, and each length has batches of a few fixed shapes, all
of which give the same bits. Large dense layers leave out the remaining padding and empty lanes.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.data.clients.client_data import Batch
from fedpriv.data.clients.partitions import Indices
from fedpriv.models.padding import PaddedModel, used_lengths
from fedpriv.updates.ghost_clipping import Formed, row_writer
from fedpriv.updates.kernels.products import SKIPS
from fedpriv.updates.local_model import LocalModel, Trained
from fedpriv.updates.methods.ghost.one_pass import OnePass
from fedpriv.updates.methods.sizing import MOST_CLIENTS, Method, limits

_FEWEST_SORTED = 64
_TRIED_TOKENS = 3
_SMALL = 2**26  # weights


@dataclass(frozen=True)
class _Lanes:
    """If every lane rounds alike, clients fill them in turn. If not, each keeps to its own.

    A pass `skips` padding, or takes a `narrower` width, only if that changes no bit.
    """

    width: int
    alike: bool
    skips: bool = False
    narrower: tuple[int, ...] = ()

    def holding(self, clients: int) -> int:
        return min((own for own in self.narrower if own >= clients), default=self.width)

    def turns(self, clients: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Some of the clients, and their lanes."""
        lanes = (np.arange(len(clients)) if self.alike else clients) % self.width
        while len(clients):
            taken, first = np.unique(lanes, return_index=True)
            yield clients[first], taken
            clients, lanes = np.delete(clients, first), np.delete(lanes, first)


class ByLength:
    """`tokens` is the number in one batch: enough to dwarf the cost of starting it."""

    def __init__(self, local: LocalModel, tokens: int) -> None:
        self._local, self._size, self.method = local, tokens, OnePass(local)
        self._lanes: dict[int, _Lanes] = {}
        self._spare = np.empty((0, local.dim), np.float32)

    def __call__(self, batch: Batch) -> Trained:
        local = self._local
        rows = self._zeros(len(batch))
        losses = torch.zeros(len(batch), device=local.device)
        lengths = np.where(batch.steps > 0, local.lengths(batch), 0)
        for length in np.unique(lengths[lengths > 0]).tolist():
            lanes = self.lanes(length)
            for clients, taken in lanes.turns(np.flatnonzero(lengths == length)):
                places = np.full(lanes.holding(len(clients)), -1)
                places[taken] = clients
                filled = replace(batch.take(places).without(places < 0), length=length)
                found, own = self._rows(filled, self._tokens(filled) if lanes.skips else None)
                for client, lane in zip(clients.tolist(), taken.tolist(), strict=True):
                    rows[client] = found[lane]
                losses[clients] = own[taken]
        return Trained([Formed(rows)], losses)

    def _zeros(self, clients: int) -> Tensor:
        """In the memory of rows that nobody holds any more, since fresh memory is slow to fill."""
        if self._local.device != "cpu":
            return torch.zeros(clients, self._local.dim, device=self._local.device)
        memory, self._spare = self._spare, np.empty((0, self._local.dim), np.float32)
        if len(memory) < clients:
            memory = np.empty((clients, self._local.dim), np.float32)
        weakref.finalize(lent := memory[:clients], setattr, self, "_spare", memory)
        return torch.from_numpy(lent).zero_()

    def lanes(self, length: int) -> _Lanes:
        if length not in self._lanes:
            each = self._local.algorithm.batch_size * length
            # Where empty lanes cost little, a small model gains from larger batches.
            small = sum(weight.numel() for weight in self._local.model.parameters()) < _SMALL
            width, wider = (max(1, times * self._size // each) for times in (1, 3 if small else 1))
            skips = SKIPS and self._local.device == "cpu" and self._ignores_padding(wider, length)
            width = wider if skips else width
            self._lanes[length] = self._tried(width, length, skips)
        return self._lanes[length]

    def _tokens(self, batch: Batch) -> NDArray[np.bool_]:
        """True for those that count. Of a text with none, a model may read any."""
        assert batch.length is not None
        used = used_lengths(self._local.losses.objective.padded_rows(batch)[:, 0])
        used = np.where(used > 0, used, batch.length) * (batch.shares[:, 0] > 0)
        return np.arange(batch.length) < used[..., None]

    def _rows(self, batch: Batch, tokens: NDArray[np.bool_] | None) -> tuple[Tensor, Tensor]:
        blocks, losses = self.method(batch, tokens=tokens)
        rows = torch.empty(len(batch), self._local.dim, device=self._local.device)
        row_writer(blocks, rows)(0, len(batch))
        return rows, losses

    def _tried(self, width: int, length: int, skips: bool) -> _Lanes:
        """Kernels choose their order of sums by shape and place, never by value. So one trial
        shows whether a lane or a width changes any bit."""

        def rows(lanes: int) -> Tensor:
            blank = self._blank(lanes, length)
            return self._trial(blank, self._tokens(blank) if skips else None)

        if width == 1:
            return _Lanes(1, True, skips)
        found = rows(width)
        if not (found[0].any() and (found == found[0]).all()):
            return _Lanes(width, False, skips)
        parts = {-(-width // part) for part in (2, 4, 8)} if skips else set()
        return _Lanes(width, True, skips, tuple(n for n in parts if (rows(n) == found[0]).all()))

    def _ignores_padding(self, width: int, length: int) -> bool:
        """It does not if the model convolves its tokens, or a layer's rows only look like them."""
        short = self._blank(width, length).without(np.arange(width) > 0)
        whole = self._tokens(short)
        self._local.losses.objective.end_blank_texts(short, _TRIED_TOKENS)
        found, expected = (self._trial(short, own)[0] for own in (self._tokens(short), whole))
        return bool(found.any() and torch.equal(found, expected))

    def _blank(self, width: int, length: int) -> Batch:
        local = self._local
        return replace(local.blank_batch(width, 1, local.algorithm.batch_size), length=length)

    @torch.no_grad()
    def _trial(self, blank: Batch, tokens: NDArray[np.bool_] | None) -> Tensor:
        """The updates for nobody's text, at random weights."""
        generator = torch.Generator().manual_seed(0)
        try:
            for weight in self._local.weights.values():
                weight.copy_(0.05 * torch.randn(weight.shape, generator=generator))
            return self._rows(blank, tokens)[0]
        finally:
            self._local.snapshot.restore()


def offer(local: LocalModel) -> Method | None:
    """For one step of a model of padded texts, where there are enough clients at once to sort."""
    width, padded = (
        min(MOST_CLIENTS, limits(local).group_values // local.dim),
        isinstance(local.model, PaddedModel),
    )
    if not padded or local.algorithm.most_steps > 1 or width < _FEWEST_SORTED:
        return None
    method = ByLength(local, limits(local).group_tokens)
    blank = local.blank_batch(1, 1, min(2, local.algorithm.batch_size))
    return None if method.method.tried(blank) is None else Method(method, 1, width, width)
