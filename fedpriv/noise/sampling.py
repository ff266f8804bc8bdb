"""Who takes part in each round. A cohort is a pure function of the key and the round."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import FedprivError, InputError, unknown
from fedpriv.numerics.randomness import Key

_CLIENTS_PER_BLOCK = 1 << 16


@dataclass(frozen=True)
class Sampler:
    """The schedule that the accountant assumes. It has no state, so failures cannot bend it."""

    sampling: str
    clients: int
    clients_per_round: int
    rounds: int
    key: Key

    @property
    def separation(self) -> int:
        return separation(self.clients, self.clients_per_round)

    def cohort(self, round: int) -> NDArray[np.int64]:
        """The sorted ids of the clients in this round, counted from 1."""
        check_round(round, self.rounds)
        return np.sort(_COHORTS[self.sampling](self, round)).astype(np.int64, copy=False)


def make_sampler(
    sampling: str, *, clients: int, clients_per_round: int, rounds: int, key: Key
) -> Sampler:
    """`key` must stay secret under `poisson` and `balls-in-bins`; `fixed` does not use it."""
    if sampling not in SAMPLERS:
        raise unknown("sampling", sampling, SAMPLERS)
    separation(clients, clients_per_round)
    return Sampler(sampling, clients, clients_per_round, rounds, key)


def separation(clients: int, clients_per_round: int) -> int:
    """b: the fewest rounds between two turns of a client, the bins, and 1 / Poisson's rate."""
    if not 1 <= clients_per_round <= clients:
        raise InputError(
            f"training.clients_per_round is {clients_per_round}, but there are {clients} clients: "
            f"choose a number from 1 to {clients}"
        )
    return clients // clients_per_round


def expected_cohort(sampling: str, clients: int, clients_per_round: int) -> float:
    """The planned size of a cohort: the denominator of every round."""
    if sampling == "fixed":
        return clients_per_round
    return clients / separation(clients, clients_per_round)


def check_round(round: int, rounds: int) -> None:
    if not 1 <= round <= rounds:
        raise FedprivError(
            f"round {round} is outside the privacy plan, which covers rounds 1 to {rounds}: "
            "start a new run with more rounds"
        )


def _cyclic(sampler: Sampler, round: int) -> NDArray[np.int64]:
    first = (round - 1) * sampler.clients_per_round % sampler.clients
    return (first + np.arange(sampler.clients_per_round, dtype=np.int64)) % sampler.clients


def _poisson(sampler: Sampler, round: int) -> NDArray[np.int64]:
    """A binomial count, then a uniform subset: the same law as a coin for each client."""
    rng = sampler.key.generator("poisson", round)
    count = rng.binomial(sampler.clients, 1 / sampler.separation)
    return rng.choice(sampler.clients, count, replace=False, shuffle=False)


def _balls_in_bins(sampler: Sampler, round: int) -> NDArray[np.int64]:
    """Each client's slot is drawn again from the key every round, and so is never stored."""
    bins, members = sampler.separation, []
    for first in range(0, sampler.clients, _CLIENTS_PER_BLOCK):
        count = min(_CLIENTS_PER_BLOCK, sampler.clients - first)
        slots = sampler.key.generator("slots", first).integers(bins, size=count)
        members.append(first + np.flatnonzero(slots == (round - 1) % bins))
    return np.concatenate(members)


_COHORTS: dict[str, Callable[[Sampler, int], NDArray[np.int64]]] = {
    "fixed": _cyclic,
    "poisson": _poisson,
    "balls-in-bins": _balls_in_bins,
}
SAMPLERS = tuple(_COHORTS)
