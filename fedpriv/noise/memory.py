"""The limits on a plan's noise: its bands or buffers, its memory, and the accountant's effort."""

import math
from dataclasses import dataclass
from typing import Any

from fedpriv.errors import InputError, notice, whole_number
from fedpriv.noise.mechanisms import MOST_BUFFERS, Mechanism
from fedpriv.noise.workload import MOST_ROUNDS
from fedpriv.sampling import Sampler

DEFAULT_MEMORY_MB = 4096.0
_DEFAULT_BUFFERS = 4
# Limits of the search only. A regenerating stream pays one draw a band in every round.
_MOST_REGENERATED_BANDS = 64
_MOST_OPTIMISED_BANDS = 2048


class OverBudget(InputError):
    """A mechanism's stored noise does not fit the memory budget."""


@dataclass(frozen=True)
class NoiseMemory:
    dim: int | None
    megabytes: float | None = None

    def __post_init__(self) -> None:
        if self.megabytes is not None and not self.megabytes >= 0:
            raise InputError(f"the noise memory must be at least 0 MB, but is {self.megabytes}")
        if self.dim is not None:
            whole_number("dim", self.dim, 1, 2**62)
        elif self.megabytes is not None:
            raise InputError("a noise memory budget needs the number of parameters: give dim too")

    def vectors(self) -> int:
        if self.dim is None:
            return MOST_ROUNDS
        budget = DEFAULT_MEMORY_MB if self.megabytes is None else self.megabytes
        return int(min(budget * 2**20 / (8 * self.dim), MOST_ROUNDS))


def checked_size(
    mechanism: Mechanism, rounds: int, bands: int | None, buffers: Any, memory: NoiseMemory
) -> int | None:
    """The number of bands or buffers, or None where the bands are to be searched."""
    for key, value in (("bands", bands), ("buffers", buffers)):
        if value is not None and mechanism.sized_by != key and not mechanism.takes(key):
            notice(f"{mechanism.name} does not use {key}, so that setting is ignored")
    if mechanism.sized_by is None:
        return 1
    if mechanism.sized_by == "buffers":
        count = max(1, min(_DEFAULT_BUFFERS, memory.vectors())) if buffers is None else buffers
        whole_number("privacy.options.buffers", count, 1, MOST_BUFFERS)
        _check_room(mechanism, count, memory)
        return int(count)
    if bands is None and (bands := mechanism.default_size) is None:
        return None
    whole_number("bands", bands, 1, 2**62)
    if bands > rounds:
        notice(f"{rounds} rounds have room for {rounds} bands, so {bands} is lowered to that")
    _check_room(mechanism, min(bands, rounds) - 1, memory)
    return int(min(bands, rounds))


def most_bands(mechanism: Mechanism, rounds: int, memory: NoiseMemory) -> int:
    most = memory.vectors() + 1
    if mechanism.regenerates:
        most = max(most, _MOST_REGENERATED_BANDS)
    if mechanism.optimised:
        most = min(most, _MOST_OPTIMISED_BANDS)
    return min(most, rounds)


def keeps_vectors(mechanism: Mechanism, vectors: int, memory: NoiseMemory) -> bool:
    """Whether past noise is stored. Otherwise it is drawn again in every round."""
    _check_room(mechanism, vectors, memory)
    if vectors > memory.vectors():
        notice(
            f"the memory budget cannot hold {vectors} noise vectors, so {mechanism.name} "
            f"regenerates them: the same noise, at {vectors + 1} draws a round"
        )
    return vectors <= memory.vectors()


def _check_room(mechanism: Mechanism, vectors: int, memory: NoiseMemory) -> None:
    if vectors > memory.vectors() and not mechanism.regenerates:
        raise OverBudget(
            f"{mechanism.name} must keep {vectors} noise vectors, but the memory budget holds "
            f"{memory.vectors()}: raise it (privacy.noise_memory_mb), use fewer "
            f"{mechanism.sized_by or 'coefficients'}, or use bisr, which can do without"
        )


def checked_effort(sampler: Sampler, given: Any) -> float:
    if given is None:
        return 1.0
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 < given < math.inf:
        raise InputError(f"privacy.options.effort must be a positive number, but is {given!r}")
    if not sampler.estimates:
        notice(f"{sampler.name} sampling does not use effort, so that setting is ignored")
    return float(given)
