from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedpriv.numerics.sum_tree import branches_of, joined, root


class Spelt(str):
    """A sum that shows its order."""

    def __add__(self, other):
        return Spelt(f"({self}+{other})" if self else other)


def spelt(count):
    return [Spelt(place) for place in range(count)]


def test_neighbours_are_added_first():
    assert root(branches_of(spelt(7)), Spelt()) == "((((0+1)+(2+3))+(4+5))+6)"
    assert [branch.sum for branch in branches_of(spelt(9)[3:], 3)] == ["3", "((4+5)+(6+7))", "8"]


@given(st.integers(0, 70), st.lists(st.integers(0, 70), max_size=12), st.integers(2, 5))
def test_the_order_is_the_same_however_the_work_is_divided(count, cuts, fan_in):
    terms, ends = spelt(count), sorted([0, *(min(cut, count) for cut in cuts), count])
    parts = [branches_of(terms[start:stop], start) for start, stop in pairwise(ends)]
    while len(parts) > 1:
        parts = [joined(parts[at : at + fan_in]) for at in range(0, len(parts), fan_in)]
    assert root(parts[0], Spelt()) == root(branches_of(terms), Spelt())
    assert len(parts[0]) == np.bitwise_count(count)
