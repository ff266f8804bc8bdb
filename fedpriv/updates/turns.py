"""Running a `ClientAlgorithm`, one client at a time. Nothing but its state outlives a turn."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load, save
from torch import Tensor, nn

from fedpriv.data.clients.client_data import Batch, ClientData
from fedpriv.data.clients.partitions import Indices
from fedpriv.errors import InputError, describe, stop_for_machine_fault
from fedpriv.models.isolation import Snapshot, borrowed_generators, seed_generators
from fedpriv.models.padding import PaddedModel
from fedpriv.models.weights import Vector, get_weights, set_weights
from fedpriv.updates.algorithms.personal_layers import PersonalLayers
from fedpriv.updates.algorithms.protocol import Adjust, ClientAlgorithm, broadcasts, personalises
from fedpriv.updates.algorithms.schedules import LocalSteps
from fedpriv.updates.algorithms.sgd import LocalSgd, sgd_step
from fedpriv.updates.local_model import LocalModel
from fedpriv.updates.methods.loop import Looped
from fedpriv.updates.precision import without_denormals
from fedpriv.wire.terms import Spans

# A client's state may be as large as so many models, and a little more.
_MOST_MODELS, _SPARE_BYTES = 16, 2**16


class Sent(NamedTuple):
    """What the server says in a round. `clip` bounds an update."""

    round: int
    weights: Vector
    broadcast: Vector | None
    clip: float


class OwnRows(NamedTuple):
    """One client's: the `batch` of its usual steps, and how to get that of any others."""

    batch: Batch
    under: Callable[[LocalSgd], Batch]


def own_batch(data: ClientData, client: Indices, seed: Indices, sgd: LocalSgd) -> Batch:
    return data.batch(client, sgd.positions(data.partition.sizes(client), seed), seed)


class TurnResult(NamedTuple):
    update: Tensor
    loss: Tensor
    state: bytes


class Runner:
    """It gives each turn a fresh copy of the algorithm, and of all that the algorithm can reach."""

    def __init__(self, local: LocalModel, algorithm: ClientAlgorithm, personal: Spans = ()) -> None:
        if personal and (personal[-1][1] > local.dim or personal == ((0, local.dim),)):
            raise InputError("the personal layers must be some of the model's weights, and not all")
        self.local, self.personal, self.broadcasts = local, personal, broadcasts(algorithm)
        self.personalises = bool(personal) or personalises(algorithm)
        self.algorithm = PersonalLayers(algorithm, personal) if personal else algorithm
        self._named = algorithm
        self._classes = Snapshot(nn.Module(), type(algorithm).__mro__)
        self._loop = Looped(local)

    def turn(self, sent: Sent, rows: OwnRows, state: bytes) -> TurnResult:
        """The caller has borrowed the global generators. A state that is not finite voids it."""
        client = _Client.of(self, sent, rows, state)
        change = self._call(lambda fresh: fresh.update(client), rows, "update")
        kept = {name: _as_array(value) for name, value in client.state.items()}
        packed = save(kept) if kept else b""
        if len(packed) > 4 * _MOST_MODELS * self.local.dim + _SPARE_BYTES:
            raise ValueError(f"client.state is larger than {_MOST_MODELS} copies of the weights")
        update = self.shared(change) / self.local.algorithm.unit
        if not all(np.isfinite(value).all() for value in kept.values()):
            update.fill_(torch.nan)
        return TurnResult(update, client.loss, packed)

    def personal_weights(self, sent: Sent, rows: OwnRows, state: bytes) -> Vector:
        client = _Client.of(self, sent, rows, state)
        own = self._call(lambda fresh: fresh.personal_weights(client), rows, "personal_weights")
        return own.cpu().numpy()

    def _call(self, method: Callable[[ClientAlgorithm], Any], rows: OwnRows, name: str) -> Tensor:
        seed_generators(int(rows.batch.seeds[0]), self.local.device)
        try:
            found = method(copy.deepcopy(self.algorithm))
        finally:
            self._classes.restore()
        if not (isinstance(found, Tensor) and found.shape == (self.local.dim,)):
            raise TypeError(f"{name} must return a flat tensor, shaped like client.weights")
        return found.detach().to(self.local.device, torch.float32)

    def shared(self, change: Tensor) -> Tensor:
        """A copy with zeros for the personal layers."""
        change = change.clone()
        for start, stop in self.personal:
            change[start:stop] = 0
        return change

    @torch.no_grad()
    def descend(self, batch: Batch, start: Tensor, adjust: Adjust | None) -> tuple[Tensor, Tensor]:
        """The change is added up by itself: at a small rate, the weights would lose it."""
        local, sgd = self.local, self.local.algorithm
        if isinstance(local.model, PaddedModel):
            batch = replace(batch, length=int(local.lengths(batch)[0]))
        weights: list[Tensor] = list(local.weights.values())
        step, change, losses = torch.empty_like(start), torch.zeros_like(start), []
        parts = list(self.layers(step).values())
        velocity: Any = 0.0
        try:
            set_weights(local.model, start.cpu().numpy())
            with without_denormals():
                for loss, gradient in self._loop.gradients(batch):
                    losses.append(loss)
                    step.zero_()
                    gradient.add_to(parts, 1.0)
                    velocity = sgd_step(step, velocity, change, sgd.momentum, sgd.proximal)
                    step.copy_(adjust(velocity.clone(), start + change) if adjust else velocity)
                    change.sub_(step, alpha=sgd.rate)
                    torch._foreach_add_(weights, parts, alpha=-sgd.rate)
        finally:
            local.snapshot.restore()
        return change, torch.stack(losses).mean()

    def layers(self, vector: Tensor) -> dict[str, Tensor]:
        weights = self.local.weights
        parts = vector.split([weight.numel() for weight in weights.values()])
        return {
            name.removeprefix("model."): part.view(weight.shape)
            for (name, weight), part in zip(weights.items(), parts, strict=True)
        }

    def nobody(self) -> OwnRows:
        def blank(sgd: LocalSgd) -> Batch:
            return self.local.blank_batch(1, min(2, sgd.most_steps), min(2, sgd.batch_size))

        return OwnRows(blank(self.local.algorithm), blank)

    def check(self) -> None:
        """Refuse an algorithm that fails on nobody's data, or whose turns reach each other."""
        weights, nobody = get_weights(self.local.model), self.nobody()
        name = type(self._named).__name__
        first, second = (Sent(round, weights / np.float32(round), None, 1.0) for round in (1, 2))
        try:
            with borrowed_generators(self.local.device):
                before = self.turn(first, nobody, b"")
                self.personal_weights(second, nobody, self.turn(second, nobody, before.state).state)
                again = self.turn(first, nobody, b"")
                told = torch.zeros(self.local.dim), torch.tensor(weights), 0.5
                self._call(
                    lambda _: copy.deepcopy(self._named).broadcast(*told), nobody, "broadcast"
                )
        except Exception as error:
            stop_for_machine_fault(error)
            raise InputError(
                f"the algorithm {name} fails on blank inputs ({describe(error)}). Mend it"
            ) from error
        alike = torch.allclose(before.update, again.update, 1e-4, 0, equal_nan=True)
        if self.local.device == "cpu" and not alike:
            raise InputError(
                f"the algorithm {name} gives another update when a turn is repeated, so one "
                "client could reach the next. Keep what it remembers in client.state, and draw "
                "from torch's global generator"
            )


@dataclass
class _Client:
    """The `Client` that an algorithm sees. Its tensors are its own."""

    weights: Tensor
    broadcast: Tensor
    state: dict[str, Tensor]
    round: int
    steps: int
    rate: float
    loss: Tensor  # along the steps of the last `train`
    _runner: Runner
    _rows: OwnRows
    _clip: float

    @classmethod
    def of(cls, runner: Runner, sent: Sent, rows: OwnRows, state: bytes) -> "_Client":
        local, sgd = runner.local, runner.local.algorithm
        weights = local.tensor(sent.weights.copy())
        told = sent.broadcast
        broadcast = torch.zeros_like(weights) if told is None else local.tensor(told.copy())
        stored = sorted(load(state).items()) if state else ()
        own = {name: local.tensor(value.copy()) for name, value in stored}
        steps, loss = int(rows.batch.steps[0]), weights.new_zeros(())
        clip = sent.clip * sgd.unit
        return cls(weights, broadcast, own, sent.round, steps, sgd.rate, loss, runner, rows, clip)

    def train(
        self, start: Tensor | None = None, adjust: Adjust | None = None, steps: int | None = None
    ) -> Tensor:
        batch, sgd = self._rows.batch, self._runner.local.algorithm
        if steps is not None:
            if steps < 1:
                raise ValueError("client.train takes at least one step")
            common = {field.name: getattr(sgd, field.name) for field in fields(LocalSgd)}
            batch = self._rows.under(LocalSteps(steps=steps, **common))
        if not batch.steps[0]:
            raise ValueError("the client has no rows to train on")
        start = (self.weights if start is None else start).detach().float()
        change, self.loss = self._runner.descend(batch, start, adjust)
        return change

    def clipped(self, change: Tensor) -> Tensor:
        change = self._runner.shared(change)
        norm = float(torch.linalg.vector_norm(change, dtype=torch.float64))
        return change * (self._clip / norm) if norm > self._clip else change

    def layers(self, vector: Tensor) -> dict[str, Tensor]:
        return self._runner.layers(vector)


def _as_array(value: Any) -> Any:
    return np.array(torch.as_tensor(value).detach().cpu().numpy(), order="C")
