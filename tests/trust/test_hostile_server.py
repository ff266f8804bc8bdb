"""A server that breaks the protocol gets a refusal, or a sum that is uniformly random."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from fedpriv.clients.budget import Spend
from fedpriv.errors import PayloadError, Refusal
from fedpriv.noise.mechanisms import MECHANISMS, could_give
from fedpriv.noise.workload import Workload
from fedpriv.numerics.randomness import Key
from fedpriv.plan.defaults import make_plan
from fedpriv.trust.seams import Peers
from fedpriv.trust.summing.secure_sum import public_key, simulated_peers
from fedpriv.trust.summing.sums import clipped_sum

RUN = {
    "privacy.trust": "distributed",
    "privacy.mechanism": "bisr",
    "privacy.epsilon": 1.0,
    "privacy.bands": 3,
    "data.clients": 120,
    "training.rounds": 12,
    "training.clients_per_round": 30,
}
FEATURES = 2000
PEERS = simulated_peers(Key.from_seed(1), 3)


@pytest.fixture
def honest_terms(small):
    def make(dim=8, **privacy):
        keys = {f"privacy.{key}": value for key, value in privacy.items()}
        plan = make_plan(
            small(RUN | keys | {"training.momentum": 0.6}), clients=120, dim=dim, warn=False
        )
        return plan.terms(Key.from_seed(0))

    return make


def altered(terms, encoding=None, **details):
    changes = {"details": terms.encoding.details | details, **(encoding or {})}
    return terms.model_copy(update={"encoding": terms.encoding.model_copy(update=changes)})


def words(payload):
    return np.frombuffer(payload, "<u4")


def is_uniform(values):
    """In their highest and their lowest bits. The nodes' keys are fresh, so the test is lenient."""
    counts = (np.bincount(bits, minlength=16) for bits in (values >> 28, values & 15))
    return all(stats.chisquare(count).pvalue > 1e-7 for count in counts)


@pytest.mark.parametrize(
    "privacy",
    [
        {},
        {"mechanism": "blt", "bands": None},
        {"mechanism": "bifr"},
        {"mechanism": "bsr"},
        {"mechanism": "band-inv-mf"},
        {"sampling": "balls-in-bins"},
        {"sampling": "poisson", "mechanism": "dp-sgd", "bands": None},
    ],
)
def test_an_honest_plan_is_paid_once_by_all_clients_before_the_first_answer(
    clinic, honest_terms, privacy
):
    node, terms = clinic(), honest_terms(**privacy)
    node.ask(terms)
    spent = {node.ledger.spent(client) for client in node.ids}
    assert len(spent) == 1 and spent.pop().epsilon == pytest.approx(1, rel=2e-3)
    for round in range(2, 13):
        node.ask(terms, round)
    assert node.ledger.usage().most.epsilon <= 1 and node.ledger.usage().most.delta == 1e-5
    with pytest.raises(Refusal, match="cap"):
        node.ask(terms.model_copy(update={"run": "again"}))


@pytest.mark.parametrize("sampling", ["fixed", "balls-in-bins"])
def test_too_little_noise_costs_what_it_really_costs(clinic, honest_terms, sampling):
    terms = honest_terms(sampling=sampling)
    quiet = altered(terms, multiplier=0.9 * terms.encoding.details["multiplier"])
    with pytest.raises(Refusal, match="cap"):
        clinic().ask(quiet)
    generous = clinic(epsilon=9.0)
    generous.ask(quiet)
    assert generous.ledger.usage().most.epsilon > 1.1 > quiet.guarantee.epsilon


@pytest.mark.parametrize(
    ("encoding", "details", "cause"),
    [
        ({}, {"weights": [0.001, -0.5]}, "first coefficient"),
        ({}, {"weights": []}, "first coefficient"),
        ({"sampling": "poisson"}, {}, "no valid analysis"),
        ({}, {"step": 2.0**-40}, "finer"),
        ({}, {"step": 1e-3}, "power of two"),
        ({}, {"weights": [1.0, -0.5, -0.12]}, "not those of bisr"),
        ({"mechanism": "dp-sgd"}, {}, "not those of dp-sgd"),
        ({"mechanism": "blt"}, {}, "not those of blt"),
        (
            {"mechanism": "blt"},
            {"shape": "buffered", "weights": [3.0], "rates": [1.0]},
            "not those",
        ),
        (
            {},
            {"shape": "buffered", "weights": [2.0**80, -(2.0**80)], "rates": [0.5] * 2},
            "below 0",
        ),
        ({}, {"delta": 1e-320}, "delta"),
        ({}, {"shape": "banded", "weights": [1.0, -50.0]}, "grows"),
        ({}, {"weights": [1.0, 1e4], "rounds": 500}, "grow too fast"),
        ({}, {"shape": "buffered", "weights": [1.0], "rates": [-0.5]}, "rate"),
        ({}, {"clients_per_round": 120}, "cap"),
        ({}, {"rounds": 40}, "cap"),
        ({}, {"delta": 0.5}, "cap"),
        ({}, {"multiplier": 0.0}, "multiplier"),
        ({}, {"seed": 1}, "seed"),
        ({"honest_nodes": 3}, {}, "at most honest_nodes = 1"),
        ({"sampling": "elsewhere:Schedule"}, {}, "schedule"),
        ({"trust": "central"}, {}, "not agreed"),
        ({"trust": "plain"}, {}, "not agreed"),
        ({"trust": "local"}, {}, "cannot use the mechanism"),
    ],
)
def test_a_hostile_plan_gets_nothing_and_costs_nothing(
    clinic, honest_terms, encoding, details, cause
):
    node = clinic()
    with pytest.raises((Refusal, PayloadError), match=cause):
        node.ask(altered(honest_terms(), encoding, **details))
    assert node.ledger.usage().most == Spend(0.0)


@pytest.mark.parametrize("trust", ["local", "central", "none"])
def test_a_released_policy_has_not_agreed(clinic, honest_terms, small, trust):
    shuffle = {"privacy.trust": "shuffle", "privacy.mechanism": "frame-cap"}
    shuffled = make_plan(small(shuffle), clients=400, dim=8, warn=False).terms(Key.from_seed(0))
    for terms in (honest_terms(), shuffled):
        with pytest.raises(Refusal, match="not agreed"):
            clinic(trust=trust, epsilon=99.0).ask(terms)


def test_rounds_rise_and_each_has_one_answer(clinic, honest_terms):
    node, terms = clinic(), honest_terms()
    with pytest.raises(Refusal, match="name none"):
        node.ask(terms, slots=np.arange(3))
    node.ask(terms, 1)
    third = node.ask(terms, 3)
    assert node.ask(terms, 3) == third
    for round, weights in [(3, 1.0), (2, 0.0), (1, 0.0)]:
        with pytest.raises(Refusal, match="answered before"):
            node.ask(terms, round, weights=weights)
    with pytest.raises(Refusal, match="12 rounds"):
        node.ask(terms, 13)
    with pytest.raises(Refusal, match="have changed"):
        node.ask(altered(terms, rounds=11), 4)
    node.ids.reverse()
    with pytest.raises(Refusal, match="have changed"):
        node.ask(terms, 4)


def test_a_restarted_node_goes_on_with_the_same_noise(clinic, honest_terms):
    node = clinic(features=FEATURES)
    node.inputs[:] = np.nan  # so that every update is zero
    terms = honest_terms(node.dim)
    plan = terms.encoding.details
    first, second = (words(node.ask(terms, t)).astype("i4") * plan["step"] for t in (1, 2))
    assert first.std() == pytest.approx(plan["multiplier"], rel=0.07)
    assert first @ second / (first @ first) == pytest.approx(plan["weights"][1], abs=0.1)


@pytest.fixture
def three(clinic, honest_terms):
    def make(peers=PEERS):
        nodes = [clinic(features=FEATURES, peers=own, honest_nodes=3) for own in peers]
        return nodes, honest_terms(nodes[0].dim, honest_nodes=3)

    return make


def test_only_the_sum_of_all_answers_to_one_round_means_anything(three):
    nodes, terms = three()
    first, second = ([words(node.ask(terms, t)) for node in nodes] for t in (1, 2))
    total = sum(first).astype("i4") * terms.encoding.details["step"]
    assert not is_uniform(sum(first))
    assert total.std() == pytest.approx(terms.encoding.details["multiplier"], rel=0.07)
    for seen in (*first, first[0] - first[1], first[0] - second[0], first[0] + first[2]):
        assert is_uniform(seen)
    assert is_uniform(first[0] + first[1] + second[2])


def test_answers_to_different_plans_add_up_to_nothing(three):
    nodes, terms = three()
    louder = altered(terms, multiplier=2 * terms.encoding.details["multiplier"])
    answers = [node.ask(own) for node, own in zip(nodes, (terms, terms, louder), strict=True)]
    assert is_uniform(sum(map(words, answers)))


def test_a_swapped_key_leaves_the_sum_random(three):
    a, b, c = PEERS[0].roster
    for roster in [(b, a, c), (a, b, public_key(bytes(range(32))))]:
        nodes, terms = three([Peers(PEERS[0].private_key, roster), *PEERS[1:]])
        assert is_uniform(sum(words(node.ask(terms)) for node in nodes))


def test_a_roster_that_would_cancel_a_nodes_masks_is_refused(three, clinic):
    a, b, c = PEERS[0].roster
    respelt = a[:-1] + bytes([a[-1] | 0x80])  # X25519 ignores this bit
    for roster, cause in [
        ((a, b, a), "twice"),
        ((a, b, respelt), "twice"),
        ((a, b, bytes(32)), "no usable"),
        ((a, b), "has 2 nodes"),
        ((a, c, public_key(bytes(range(32)))), "own key"),
    ]:
        (node,), terms = three([Peers(PEERS[1].private_key, roster)])
        with pytest.raises(Refusal, match=cause):
            node.ask(terms)
    with pytest.raises(Refusal, match="approved none"):
        clinic(features=FEATURES, honest_nodes=3).ask(terms)
    with pytest.raises(Refusal, match="too small for the grid"):
        three()[0][0].ask(altered(terms, step=2.0))


def test_a_roster_cannot_change_within_a_run(three):
    (node, *_), terms = three()
    node.ask(terms)
    node.peers = Peers(node.peers.private_key, node.peers.roster[::-1])
    with pytest.raises(Refusal, match="have changed"):
        node.ask(terms, 2)


@pytest.mark.parametrize("weight", [np.nan, np.inf, -2e9])
def test_weights_out_of_range_get_nothing_and_cost_nothing(clinic, honest_terms, weight):
    node = clinic()
    with pytest.raises(Refusal, match="a weight is not finite, or beyond"):
        node.ask(honest_terms(), weights=weight)
    assert node.ledger.usage().clients == 0


@pytest.mark.parametrize("name", ["band-inv-mf", "band-mf", "blt"])
@pytest.mark.parametrize(("rounds", "separation"), [(100, 20), (300, 1)])
def test_an_optimised_noise_is_known_again_whatever_the_rounding(name, rounds, separation):
    here, there = (Workload(rounds, separation, 0.9 + error) for error in (0, 1e-13))
    sent = MECHANISMS[name].build(there, 8)
    assert could_give(name, here, sent)
    bent = replace(sent, weights=(sent.weights[0], *(w + 2 for w in sent.weights[1:])))
    assert not could_give(name, here, bent)


@pytest.mark.parametrize("fault", [np.nan, np.inf, 9.0])
def test_a_client_that_breaks_a_sum_takes_no_other_with_it(fault):
    rows = np.array([[0.5, 0.0], [fault, 0.0], [0.0, 0.25]])

    def train(slots):
        yield SimpleNamespace(clipped_sum=lambda clip: rows[slots].sum(axis=0)), None

    assert clipped_sum(train, np.arange(3), 1.0, 2).tolist() == [0.5, 0.25]
