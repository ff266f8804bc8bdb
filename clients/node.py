"""A node's clients and model: it trains them in batches, for whichever trust model answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.data.client_data import Batch, ClientData
from fedpriv.errors import PayloadError
from fedpriv.learning.learner import Health, Learner
from fedpriv.learning.weights import Vector
from fedpriv.numerics.randomness import Key
from fedpriv.trust.seams import Indices, Train, Updates
from fedpriv.wire import LocalTraining, Request


class Node:
    """Hosts the clients of `data`. It enforces no budget: a deployment's policy does that."""

    def __init__(self, data: ClientData, model: nn.Module, device: str = "cpu") -> None:
        self._data = data
        self._model = model
        self._device = device
        self._learner: tuple[LocalTraining, Learner] | None = None

    @property
    def clients(self) -> int:
        return self._data.clients

    def learner(self, training: LocalTraining) -> Learner:
        if self._learner is None or self._learner[0] != training:
            steps, rate = training.local_steps, training.local_learning_rate
            learner = Learner(self._model, self._data.schema, steps, rate, self._device)
            self._learner = (training, learner)
        return self._learner[1]

    def trainer(
        self, request: Request, weights: Vector, key: Key, health: Health | None = None
    ) -> Train:
        """A pure function of its arguments. Outside a simulation, give every call a fresh key."""
        training, named = request.terms.training, request.slots
        if training is None or (named is not None and named.max(initial=0) >= self.clients):
            raise PayloadError("the request names no training, or clients that are not here")
        learner = self.learner(training)
        if weights.shape != (learner.dim,):
            raise PayloadError("the request's weights do not fit this node's model")
        learner.load(weights)
        size = learner.clients_per_batch(training.batch_size)

        def train(slots: Indices) -> Iterator[tuple[Updates, np.random.Generator]]:
            for start in range(0, len(slots), size):
                clients = slots[start : start + size]
                rng = key.generator("batch", request.round, clients[0])
                batch = self._data.batch(clients, training.local_steps, training.batch_size, rng)
                yield _BatchUpdates(learner, batch, health), rng

        return train


@dataclass(frozen=True)
class _BatchUpdates:
    learner: Learner
    batch: Batch
    health: Health | None

    @property
    def on_cpu(self) -> bool:
        return self.learner.device == "cpu"

    def __len__(self) -> int:
        return len(self.batch)

    def rows(self, clip: float, *, small: bool = False) -> Iterator[Any]:
        for rows in self.learner.chunks(self.batch, self.health, small=small):
            scaled = _in_clips(rows, clip)
            yield scaled.numpy() if self.on_cpu else scaled

    def clipped_sum(self, clip: float) -> NDArray[Any]:
        return self.learner.clipped_sum(self.batch, clip, self.health).cpu().numpy()


def _in_clips(rows: torch.Tensor, clip: float) -> torch.Tensor:
    """A compressor takes rows in units of the clip."""
    if clip < 1:  # a huge update must not overflow on its way to being clipped
        largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
        rows /= largest.clamp(min=clip)
    elif clip > 1:
        rows /= clip
    return rows
