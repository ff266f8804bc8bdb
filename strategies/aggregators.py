"""From the nodes' payloads to one estimate of the clients' mean update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedpriv.compressors.packing import join
from fedpriv.compressors.protocol import Compressor
from fedpriv.errors import PayloadError
from fedpriv.learning.optimizers import Vector
from fedpriv.noise.streams import NoiseStream
from fedpriv.numerics.rounding import to_grid

# Honest nodes clip a little inside the bound, so this allows for rounding and no more.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Contribution:
    """A node's payload, with the number of clients that the server asked it for."""

    clients: int
    payload: bytes


class Aggregator(Protocol):
    def mean(
        self, round: int, offered: Sequence[Contribution]
    ) -> tuple[Vector, list[Contribution]]:
        """The estimate, and the contributions that were sound enough to count."""


@dataclass(frozen=True)
class ReportAggregator:
    """Local DP: debias all of a round's reports in one pass, and average over those received."""

    compressor: Compressor
    clip: float

    def mean(
        self, round: int, offered: Sequence[Contribution]
    ) -> tuple[Vector, list[Contribution]]:
        codec = self.compressor.for_round(round)
        sound = [
            part for part in offered if len(part.payload) == -(-part.clients * codec.bits // 8)
        ]
        try:
            return self._decode(codec, sound), sound
        except PayloadError:
            sound = [part for part in sound if self._decodes(codec, part)]
            return self._decode(codec, sound), sound

    def _decode(self, codec: Compressor, parts: list[Contribution]) -> Vector:
        counts = [part.clients for part in parts]
        if not sum(counts):
            return np.zeros(codec.dim, np.float32)
        payload = join([part.payload for part in parts], counts, codec.bits)
        total = np.asarray(codec.decode_sum(payload, sum(counts)))
        return (total * (self.clip / sum(counts))).astype(np.float32)

    def _decodes(self, codec: Compressor, part: Contribution) -> bool:
        try:
            self._decode(codec, [part])
        except PayloadError:
            return False
        return True


@dataclass(frozen=True)
class SumAggregator:
    """Central DP: add the round's noise, whoever came, and divide by a number fixed in advance."""

    dim: int
    clip: float
    denominator: float
    noise: NoiseStream | None  # None for the reference without privacy
    step: float = 0.0  # of the public grid, in clips

    def mean(
        self, round: int, offered: Sequence[Contribution]
    ) -> tuple[Vector, list[Contribution]]:
        total = np.zeros(self.dim)
        if self.noise is not None:
            total += self.noise.draw(round)
        sound = []
        for part in offered:
            if len(part.payload) != 4 * self.dim:
                continue
            with np.errstate(invalid="ignore"):
                in_clips = np.divide(np.frombuffer(part.payload, "<f4"), self.clip, dtype=float)
            if np.linalg.norm(in_clips) <= part.clients * (1 + _ROUNDING):  # false for NaN
                total += in_clips
                sound.append(part)
        if self.noise is not None:
            total = to_grid(total, self.step)
        return (total * (self.clip / self.denominator)).astype(np.float32), sound
