"""Clients' updates, a batch at a time, with each client's failure kept from the others."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.data.client_data import Batch
from fedpriv.data.examples import Schema
from fedpriv.errors import InputError, describe
from fedpriv.learning import gradients, layerwise
from fedpriv.learning.isolation import Snapshot, private_copy
from fedpriv.learning.layers import layer_stack
from fedpriv.learning.pieces import Formed, Piece, quick_norms, row_writer
from fedpriv.learning.probes import blank_inputs
from fedpriv.learning.weights import Vector, set_weights, trainable

NOT_FINITE = "their updates are not finite"
NO_EXAMPLES = "they hold no examples"

# Clipping aims this far inside the bound, which is more than float32 norms can be off by.
_INSIDE = 1 - 1e-4
# A batch's updates, or its activations, should stay in the processor's cache.
_CACHED_VALUES = 2**20
_CORE_VALUES = 2**18
_GPU_VALUES = 2**26
_MOST_CLIENTS = 2048

Mask = NDArray[np.bool_]


@dataclass
class Health:
    """Clients that counted as the zero vector. It depends on their data: for simulations only."""

    zero: int = 0
    failed: int = 0
    cause: str = ""

    def fail(self, count: int, cause: str) -> None:
        self.failed += count
        self.cause = self.cause or (cause if count else "")

    def observe(self, norms: Tensor, excused: Mask) -> None:
        sizes = norms.cpu().numpy()[~excused]
        self.fail(int((~np.isfinite(sizes)).sum()), NOT_FINITE)
        self.zero += int((sizes == 0).sum())

    def observe_if_finite(self, norms: Tensor, excused: Mask) -> bool:
        """Quick norms also overflow for updates that are merely huge, which are not failures."""
        finite = bool(norms.isfinite().all())
        if finite:
            self.observe(norms, excused)
        return finite


class Learner:
    """Computes updates, which point downhill, by the fastest method that suits the model."""

    def __init__(
        self, model: nn.Module, schema: Schema, steps: int, rate: float, device: str = "cpu"
    ) -> None:
        self.model = private_copy(model).to(device)
        self.device = device
        self.dim = sum(value.numel() for value in trainable(model).values())
        self.loop_reason = ""
        self._steps = steps
        self._rate = rate
        self._budget = _CACHED_VALUES if device == "cpu" else _GPU_VALUES
        self._buffer = torch.empty(0)
        self._input_size = int(np.prod(schema.input_shape))
        rank = len(schema.input_shape)
        self._layers = layer_stack(self.model, rank) if steps == 1 else None
        self._snapshot = Snapshot(self.model)
        self._general = gradients.vectorised_updates
        if self._layers is None:
            self._fall_back_if_needed(schema)

    def _fall_back_if_needed(self, schema: Schema) -> None:
        """Decided on blank inputs, so that no client's data picks the method for the others."""
        shape = (2, self._steps, 1)
        targets = np.zeros(shape, np.int64 if schema.task == "classification" else np.float32)
        blank = Batch(blank_inputs(schema, *shape), targets, np.ones(shape, np.float32))
        try:
            self._attempt(blank)
        except Exception as error:
            self.loop_reason = describe(error)
            self._general = gradients.looped_updates
            try:
                self._attempt(blank)
            except Exception as second:
                raise InputError(
                    f"the model's gradient cannot be computed ({describe(second)}). "
                    "Check that its output depends on its trainable parameters"
                ) from second

    def clients_per_batch(self, examples: int) -> int:
        """Depends on public sizes alone, so batch boundaries are the same on every machine."""
        inputs = self._steps * examples * self._input_size
        if self._layers is None:
            held = max(self.dim, 8 * inputs) // 4
        elif any(isinstance(layer, nn.Conv2d) for layer in self._layers):
            held = max(self.dim // 8, 16 * inputs)
        else:
            held = inputs if examples == 1 else max(inputs, self.dim // 8)
        return max(1, min(_MOST_CLIENTS, self._budget // held))

    def load(self, weights: Vector) -> None:
        set_weights(self.model, weights)
        if self._layers is None:
            self._snapshot.accept_weights()

    def chunks(
        self, batch: Batch, health: Health | None = None, *, small: bool = False
    ) -> Iterator[Tensor]:
        """One unclipped row a client, a few at a time in one buffer, which stays in cache.

        `small` chunks fit a core's own cache. A client that fails or has no examples gets zeros.
        """
        pieces, void = self._isolated(batch, health)
        counted = health is None or health.observe_if_finite(quick_norms(pieces), void)
        for rows, own_void in self._rows(pieces, void, _CORE_VALUES if small else self._budget):
            if health is not None and not counted:
                health.observe(_exact_norms(rows), own_void)
            yield rows

    def updates(self, batch: Batch, health: Health | None = None) -> Tensor:
        return torch.cat([rows.clone() for rows in self.chunks(batch, health)])

    def clipped_sum(self, batch: Batch, clip: float, health: Health | None = None) -> Tensor:
        """The sum of the updates, each clipped to norm `clip`. Non-finite ones count as zero."""
        health, clip = health or Health(), clip * _INSIDE
        pieces, void = self._isolated(batch, health)
        norms, skipped = quick_norms(pieces), self._tensor(void)
        extreme = ~norms.isfinite()
        weights = (clip / norms.clamp(min=clip)).masked_fill(skipped | extreme, 0)
        ordinary = [piece.without(extreme) for piece in pieces] if extreme.any() else pieces
        total = torch.cat([piece.weighted_sum(weights) for piece in ordinary])
        norms = norms.double()
        # Only the clients whose own quick norms fail take the exact way. The two differ where a
        # client's examples cancel, so one client's size must not choose for another.
        for client, row in self._each_row(pieces, extreme & ~skipped):
            norms[client] = norm = _exact_norms(row)[0]
            if norm.isfinite():
                total += (row[0].double() * (clip / norm.clamp(min=clip))).float()
        health.observe(norms, void)
        return total

    def _each_row(self, pieces: list[Piece], clients: Tensor) -> Iterator[tuple[int, Tensor]]:
        for client in clients.nonzero()[:, 0].tolist():
            row = torch.empty(1, self.dim, device=self.device)
            row_writer(pieces, row)(client, client + 1)
            yield client, row

    def _rows(self, pieces: list[Piece], void: Mask, values: int) -> Iterator[tuple[Tensor, Mask]]:
        size = max(1, min(len(void), values // self.dim))
        if len(self._buffer) < size:
            self._buffer = torch.empty(size, self.dim, device=self.device)
        rows, write = self._buffer[:size], row_writer(pieces, self._buffer)
        for start in range(0, len(void), size):
            own_void = void[start : start + size]
            rows = rows if len(own_void) == size else rows[: len(own_void)]
            write(start, start + len(own_void))
            if own_void.any():
                rows[self._tensor(own_void)] = 0
            yield rows, own_void

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _attempt(self, batch: Batch) -> list[Piece]:
        tensors = [self._tensor(array) for array in (batch.inputs, batch.targets, batch.shares)]
        if self._layers is not None:
            return layerwise.layerwise_updates(self._layers, *tensors)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return [Formed(self._general(self.model, self._snapshot, self._rate, *tensors))]

    def _isolated(self, batch: Batch, health: Health | None) -> tuple[list[Piece], Mask]:
        """The updates, and which of them are void because their client failed or is empty."""
        health, failed = health or Health(), np.zeros(len(batch), bool)
        try:
            pieces = self._attempt(batch)
        except Exception:
            pieces = self._client_by_client(batch, failed, health)
        empty = batch.empty & ~failed
        health.fail(int(empty.sum()), NO_EXAMPLES)
        return pieces, failed | empty

    def _client_by_client(self, batch: Batch, failed: Mask, health: Health) -> list[Piece]:
        def alone(client: int) -> list[Piece]:
            return self._attempt(batch.take(np.array([client])))

        for client in range(len(batch)):
            try:
                alone(client)
            except Exception as error:
                failed[client] = True
                health.fail(1, f"training raised {describe(error)}")
        # Rounding follows a batch's shape. Running it again at full size, with stand-ins for
        # those that failed, gives the others the very bits that they would have had.
        stand_ins = np.where(failed, failed.argmin(), np.arange(len(batch)))
        with contextlib.suppress(Exception):
            return self._attempt(batch.take(stand_ins))
        rows = torch.zeros(len(batch), self.dim, device=self.device)
        for client in np.flatnonzero(~failed).tolist():
            with contextlib.suppress(Exception):
                row_writer(alone(client), rows[client : client + 1])(0, 1)
        return [Formed(rows)]


def _exact_norms(rows: Tensor) -> Tensor:
    """In float64, where no square of a float32 overflows."""
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
    return norms
