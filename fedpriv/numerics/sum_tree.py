"""Adding in a fixed binary tree, so that a sum has the same bits whoever adds which part of it.

Places 0 and 1 are added, then 2 and 3, then those two sums, and so on.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import add
from typing import Any, Generic, Protocol, TypeVar


class _Addable(Protocol):
    def __add__(self, other: Any, /) -> Any: ...


Term = TypeVar("Term", bound=_Addable)


@dataclass(frozen=True)
class Branch(Generic[Term]):
    """The sum of `size` places from `start`, where the size is a power of two that divides it."""

    start: int
    size: int
    sum: Term


def branches_of(terms: Iterable[Term], start: int = 0) -> list[Branch[Term]]:
    """The terms at the places from `start`, added as far as the tree allows."""
    return joined([(Branch(place, 1, term) for place, term in enumerate(terms, start))])


def joined(stretches: Iterable[Iterable[Branch[Term]]]) -> list[Branch[Term]]:
    """The same for stretches that follow on from each other."""
    found: list[Branch[Term]] = []
    for right in chain.from_iterable(stretches):
        assert not found or found[-1].start + found[-1].size == right.start
        while found and found[-1].size == right.size and right.start // right.size % 2:
            left = found.pop()
            right = Branch(left.start, 2 * left.size, left.sum + right.sum)
        found.append(right)
    return found


def root(branches: Iterable[Branch[Term]], zero: Term) -> Term:
    """The sum of all places, from their `joined` branches."""
    return reduce(add, (branch.sum for branch in branches), zero)
