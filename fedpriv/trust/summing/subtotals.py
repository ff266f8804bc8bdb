"""Servers that need only the total of the nodes' answers, so that anyone may check and add them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.numerics.sum_tree import branches_of, root
from fedpriv.trust.seams import Contribution, Estimate, ServerSide


@dataclass(frozen=True)
class Subtotal:
    """Some nodes' answers: the total of the `sound` ones, with their `reports` and `weight`."""

    total: NDArray[Any] | None = None
    sound: int = 0
    reports: int = 0
    weight: float = 0.0
    dropped: int = 0
    bytes: int = 0

    def __add__(self, other: "Subtotal") -> "Subtotal":
        return Subtotal(
            _added(self.total, other.total),
            self.sound + other.sound,
            self.reports + other.reports,
            self.weight + other.weight,
            self.dropped + other.dropped,
            self.bytes + other.bytes,
        )

    def floats(self, length: int) -> NDArray[np.float64]:
        return np.zeros(length) if self.total is None else self.total.astype(float, copy=False)


def _added(left: NDArray[Any] | None, right: NDArray[Any] | None) -> NDArray[Any] | None:
    """In float64, which holds a sum of up to four million 32-bit integers exactly."""
    if left is None or right is None:
        return right if left is None else left
    return np.asarray(np.add(left, right, dtype=float))


UNSOUND = Subtotal(dropped=1)
# Checks one node's answer in a round. It holds no secret, and goes to a simulation's workers.
Checker = Callable[[int, Contribution], Subtotal]


class SummingServer(ServerSide):
    """Its estimate has the same bits whether it adds the answers, or is given their total."""

    @property
    @abstractmethod
    def checker(self) -> Checker: ...

    @abstractmethod
    def release(self, round: int, whole: Subtotal) -> Estimate:
        """From all the round's answers."""

    def estimate(self, round: int, offered: Sequence[Contribution]) -> Estimate:
        checker = self.checker
        branches = branches_of(checker(round, part) for part in offered)
        return self.release(round, root(branches, Subtotal()))
