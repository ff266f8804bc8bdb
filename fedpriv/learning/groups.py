"""Some clients' updates, as rows or as a clipped sum, with each failure kept to its own client."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.data.client_data import Batch
from fedpriv.errors import describe
from fedpriv.learning.job import Job, Trained
from fedpriv.learning.pieces import Formed, Piece, quick_norms, row_writer

# Clipping aims this far inside the bound, which is more than float32 norms can be off by.
_INSIDE = 1 - 1e-4

Method = Callable[[Batch], Trained]


@dataclass
class Group:
    """The updates of clients that were computed together.

    A `void` client raised one of the `errors` or holds no examples. Its norm is NaN, as is that of
    an update that is not finite.
    """

    pieces: list[Piece]
    losses: NDArray[np.float32]
    void: NDArray[np.bool_]
    errors: dict[int, str]
    dim: int
    norms: NDArray[np.float64] = field(init=False)

    def __post_init__(self) -> None:
        self._quick = quick_norms(self.pieces)
        self.norms = self._quick.cpu().numpy().astype(np.float64)
        # Only a client whose own quick norm overflows takes the exact way. The two differ where
        # a client's examples cancel, so one client's size must not choose for another.
        self._extreme = ~np.isfinite(self.norms)
        self.norms[self.void] = np.nan
        for client, row in self._extreme_rows():
            norm = float(torch.linalg.vector_norm(row))
            self.norms[client] = norm if np.isfinite(norm) else np.nan

    def _extreme_rows(self) -> Iterator[tuple[int, Tensor]]:
        """In float64, where no square of a float32 overflows."""
        for client in np.flatnonzero(self._extreme & ~self.void).tolist():
            row = self._quick.new_empty(1, self.dim)
            row_writer(self.pieces, row)(client, client + 1)
            yield client, row[0].double()

    def clipped_sum(self, clip: float) -> Tensor:
        """The sum of the updates, each clipped to norm `clip`."""
        clip, pieces = clip * _INSIDE, self.pieces
        weights = clip / self._quick.clamp(min=clip)
        if (skipped := self._extreme | self.void).any():
            weights[torch.from_numpy(skipped)] = 0
        if self._extreme.any():
            pieces = [piece.without(torch.from_numpy(self._extreme)) for piece in pieces]
        sums = [piece.weighted_sum(weights) for piece in pieces]
        total = torch.cat(sums) if len(sums) > 1 else sums[0]
        for client, row in self._extreme_rows():
            if self.norms[client] > 0:
                total += (row * min(1.0, clip / self.norms[client])).float()
        return total


def isolated(method: Method, batch: Batch, job: Job) -> Group:
    """What `method` gives, as if the clients for which it raises had not been there."""
    errors: dict[int, str] = {}
    try:
        trained = method(batch)
    except Exception as error:
        if len(batch) == 1:
            errors[0] = describe(error)
        trained = _client_by_client(method, batch, job, errors)
    void = batch.empty
    void[list(errors)] = True
    return Group(trained.pieces, trained.losses.cpu().numpy(), void, errors, job.dim)


def _client_by_client(method: Method, batch: Batch, job: Job, errors: dict[int, str]) -> Trained:
    def alone(client: int) -> Trained:
        return method(batch.take(np.array([client])))

    for client in sorted(set(range(len(batch))) - set(errors)):
        try:
            alone(client)
        except Exception as error:
            errors[client] = describe(error)
    sound = [client for client in range(len(batch)) if client not in errors]
    # Rounding follows a batch's shape. Running it again at full size, with stand-ins for those
    # that failed, gives the others the very bits that they would have had.
    if sound:
        stand_ins = np.arange(len(batch))
        stand_ins[list(errors)] = sound[0]
        with contextlib.suppress(Exception):
            return method(batch.take(stand_ins))
    rows = torch.zeros(len(batch), job.dim, device=job.device)
    losses = torch.zeros(len(batch), device=job.device)
    for client in sound:
        with contextlib.suppress(Exception):
            pieces, losses[client : client + 1] = alone(client)
            row_writer(pieces, rows[client : client + 1])(0, 1)
    return Trained([Formed(rows)], losses)
