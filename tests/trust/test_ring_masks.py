"""A simulation's masks: the totals of the real ones, at a cost that is linear in the nodes."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.numerics.randomness import Key
from fedpriv.trust.summing import secure_sum
from fedpriv.trust.summing.secure_sum import Masks, RingPeers, simulated_peers

KEY, TERMS = Key.from_seed(3), SimpleNamespace(identity=b"some terms")


def ring(nodes):
    return [Masks.agree(RingPeers.of(KEY, nodes, place), TERMS) for place in range(nodes)]


def total(answers):
    return np.sum(list(answers), axis=0, dtype=np.uint32).tolist()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(2, 7), st.data())
def test_the_total_is_that_of_the_real_masks_and_no_smaller_sum_shows(nodes, data):
    members = data.draw(st.none() | st.lists(st.integers(0, nodes - 1), min_size=2, unique=True))
    places, words = members or range(nodes), np.arange(nodes * 4, dtype=np.uint32).reshape(-1, 4)
    real = [Masks.agree(peers, TERMS) for peers in simulated_peers(KEY, nodes)]
    paired, ringed = (
        {place: masks[place].applied(words[place], 5, members, b"asked") for place in places}
        for masks in (real, ring(nodes))
    )
    assert total(ringed.values()) == total(paired.values()) == total(words[list(places)])
    for size in range(1, len(places)):
        for some in combinations(places, size):
            assert total(ringed[place] for place in some) != total(words[list(some)])


@pytest.mark.parametrize("nodes", [3, 300])
def test_a_node_draws_two_masks_however_many_nodes_there_are(nodes, monkeypatch):
    drawn, cipher = [], secure_sum.Cipher
    monkeypatch.setattr(secure_sum, "Cipher", lambda *how: drawn.append(how) or cipher(*how))
    for masks in ring(nodes):
        masks.applied(np.zeros(1, np.uint32), 1)
    assert len(drawn) == 2 * nodes
