"""A node's work for one request: its clients' updates, each encoded, or clipped and summed."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from fedpriv.compressors.packing import join
from fedpriv.compressors.protocol import Chunked, Compressor
from fedpriv.data.client_data import Batch, ClientData
from fedpriv.errors import PayloadError
from fedpriv.learning.learner import Health, Learner
from fedpriv.learning.weights import Vector
from fedpriv.numerics.randomness import Key
from fedpriv.wire import Encoding, LocalTraining, Reply, Request


class Node:
    """Hosts the clients of `data`. It enforces no budget: a deployment's policy does that."""

    def __init__(self, data: ClientData, model: nn.Module, device: str = "cpu") -> None:
        self._data = data
        self._model = model
        self._device = device
        self._learner: tuple[LocalTraining, Learner] | None = None
        self._compressor: tuple[Encoding, Compressor] | None = None

    def learner(self, training: LocalTraining) -> Learner:
        if self._learner is None or self._learner[0] != training:
            steps, rate = training.local_steps, training.local_learning_rate
            learner = Learner(self._model, self._data.schema, steps, rate, self._device)
            self._learner = (training, learner)
        return self._learner[1]

    def compressor(self, encoding: Encoding, dim: int) -> Compressor:
        if self._compressor is None or self._compressor[0] != encoding:
            self._compressor = (encoding, encoding.compressor(dim))
        return self._compressor[1]

    def answer(
        self, request: Request, weights: Vector, key: Key, health: Health | None = None
    ) -> Reply:
        """A pure function of its arguments. Outside a simulation, give every call a fresh key."""
        training, encoding, slots = request.terms.training, request.terms.encoding, request.slots
        if training is None or (len(slots) and slots[-1] >= self._data.clients):
            raise PayloadError("the request names no training, or clients that are not here")
        learner = self.learner(training)
        if weights.shape != (learner.dim,):
            raise PayloadError("the request's weights do not fit this node's model")
        learner.load(weights)
        size = learner.clients_per_batch(training.batch_size)

        def batches() -> Iterator[tuple[Batch, np.random.Generator]]:
            for start in range(0, len(slots), size):
                clients = slots[start : start + size]
                rng = key.generator("batch", request.round, clients[0])
                yield self._data.batch(clients, training.local_steps, training.batch_size, rng), rng

        if encoding.trust != "local":
            total = torch.zeros(learner.dim, dtype=torch.float64, device=self._device)
            for batch, _ in batches():
                total += learner.clipped_sum(batch, encoding.clip, health)
            return Reply(request.round, total.cpu().numpy().astype("<f4").tobytes())

        codec = self.compressor(encoding, learner.dim).for_round(request.round)
        payloads, counts = [], []
        for batch, rng in batches():
            if self._device == "cpu" and isinstance(codec, Chunked):
                chunks = learner.chunks(batch, health, small=True)
                scaled = (_in_clips(rows, encoding.clip).numpy() for rows in chunks)
                payloads.append(codec.encode_chunks(scaled, len(batch), rng))
                counts.append(len(batch))
                continue
            for rows in learner.chunks(batch, health):
                payloads.append(_encode(codec, _in_clips(rows, encoding.clip), rng))
                counts.append(len(rows))
        return Reply(request.round, join(payloads, counts, codec.bits))


def _in_clips(rows: torch.Tensor, clip: float) -> torch.Tensor:
    """A compressor takes rows in units of the clip."""
    if clip < 1:  # a huge update must not overflow on its way to being clipped
        largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
        rows /= largest.clamp(min=clip)
    elif clip > 1:
        rows /= clip
    return rows


def _encode(codec: Compressor, rows: torch.Tensor, rng: np.random.Generator) -> bytes:
    if rows.is_cpu:
        return codec.encode(rows.numpy(), rng)
    from fedpriv.compressors.on_device import encode_tensor

    return encode_tensor(codec, rows, rng)
