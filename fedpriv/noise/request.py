"""What a user asks of the noise planner, checked before any search starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedpriv.accounting.gaussian import check_budget
from fedpriv.errors import InputError, notice, unknown
from fedpriv.noise.mechanisms import MECHANISMS
from fedpriv.noise.sampling import SAMPLERS
from fedpriv.noise.workload import MOST_ROUNDS, Workload, check_count

DEFAULT_MEMORY_MB = 4096.0
_DEFAULT_BUFFERS, _MOST_BUFFERS = 4, 16
_OPTIONS = ("buffers", "effort")
# Limits of the search only. A regenerating stream pays one draw a band in every round.
_MOST_REGENERATED_BANDS = 64
_MOST_OPTIMISED_BANDS = 2048


class OverBudget(InputError):
    """A mechanism's stored noise does not fit the memory budget."""


@dataclass(frozen=True)
class Request:
    """`size` is the number of bands or buffers, or None where the bands are to be searched."""

    mechanism: str
    workload: Workload
    epsilon: float
    delta: float
    sampling: str
    size: int | None
    most_vectors: int
    effort: float

    @property
    def most_bands(self) -> int:
        mechanism, most = MECHANISMS[self.mechanism], self.most_vectors + 1
        if mechanism.regenerates:
            most = max(most, _MOST_REGENERATED_BANDS)
        if mechanism.optimised:
            most = min(most, _MOST_OPTIMISED_BANDS)
        return min(most, self.workload.rounds)


def checked_request(
    mechanism: str,
    workload: Workload,
    *,
    epsilon: float,
    delta: float,
    sampling: str,
    bands: int | None,
    dim: int | None,
    memory_mb: float | None,
    options: Mapping[str, Any],
) -> Request:
    if mechanism not in MECHANISMS:
        raise unknown("central mechanism", mechanism, MECHANISMS)
    if sampling not in SAMPLERS:
        raise unknown("sampling", sampling, SAMPLERS)
    if not has_analysis(mechanism, sampling):
        raise InputError(
            f"{mechanism} has no valid analysis under poisson sampling: "
            "use balls-in-bins or fixed sampling, or the mechanism dp-sgd"
        )
    check_budget(epsilon, delta)
    for name in options:
        if name not in _OPTIONS:
            raise unknown("key of privacy.options", name, _OPTIONS)
    size = _size(mechanism, workload.rounds, bands, options.get("buffers"), dim, memory_mb)
    most_vectors = _most_vectors(dim, memory_mb)
    effort = _effort(sampling, options.get("effort"))
    return Request(
        mechanism, workload, float(epsilon), float(delta), sampling, size, most_vectors, effort
    )


def has_analysis(mechanism: str, sampling: str) -> bool:
    """Poisson's accountant composes independent rounds, which correlated noise does not give."""
    return sampling != "poisson" or mechanism == "dp-sgd"


def _most_vectors(dim: int | None, memory_mb: float | None, value_bytes: int = 8) -> int:
    if memory_mb is not None and not memory_mb >= 0:
        raise InputError(f"the noise memory must be at least 0 MB, but is {memory_mb}")
    if dim is None:
        if memory_mb is not None:
            raise InputError("a noise memory budget needs the number of parameters: give dim too")
        return MOST_ROUNDS
    check_count("dim", dim, 2**62)
    budget = DEFAULT_MEMORY_MB if memory_mb is None else memory_mb
    return int(min(budget * 2**20 / (value_bytes * dim), MOST_ROUNDS))


def _size(
    name: str,
    rounds: int,
    bands: int | None,
    buffers: Any,
    dim: int | None,
    memory_mb: float | None,
) -> int | None:
    mechanism, most_vectors = MECHANISMS[name], _most_vectors(dim, memory_mb)
    for key, value in (("bands", bands), ("buffers", buffers)):
        if value is not None and mechanism.sized_by != key:
            notice(f"{name} does not use {key}, so that setting is ignored")
    if mechanism.sized_by is None:
        return 1
    if mechanism.sized_by == "buffers":
        size = max(1, min(_DEFAULT_BUFFERS, most_vectors)) if buffers is None else buffers
        check_count("privacy.options.buffers", size, _MOST_BUFFERS)
        vectors = size
    elif bands is None:
        return None
    else:
        check_count("bands", bands, 2**62)
        if bands > rounds:
            notice(f"{rounds} rounds have room for {rounds} bands, so {bands} is lowered to that")
        size = min(bands, rounds)
        vectors = size - 1
    if vectors > most_vectors and not mechanism.regenerates:
        complaint = (
            f"{name} must keep {vectors} noise vectors, but the memory budget holds "
            f"{most_vectors}: raise it (privacy.noise_memory_mb), use fewer {mechanism.sized_by}, "
            "or use bisr, which can do without"
        )
        # A budget that was worked out for float32 vectors must keep running.
        if vectors > _most_vectors(dim, memory_mb, value_bytes=4):
            raise OverBudget(complaint)
        notice(f"{complaint}. The run goes over the budget, since a value takes 8 bytes")
    return int(size)


def _effort(sampling: str, effort: Any) -> float:
    if effort is None:
        return 1.0
    if isinstance(effort, bool) or not isinstance(effort, int | float) or not 0 < effort < math.inf:
        raise InputError(f"privacy.options.effort must be a positive number, but is {effort!r}")
    if sampling != "balls-in-bins":
        notice(f"{sampling} sampling does not use effort, so that setting is ignored")
    return float(effort)
