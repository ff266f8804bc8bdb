"""A secure sum that outlives lost nodes, and a server that lies about who was lost."""

import itertools
from contextlib import nullcontext, suppress
from typing import NamedTuple

import numpy as np
import pytest

from fedpriv.clients.ledger import runs
from fedpriv.errors import InputError, PayloadError, Refusal
from fedpriv.numerics.randomness import Key
from fedpriv.plan.defaults import make_plan
from fedpriv.plan.statement import privacy_statement
from fedpriv.trust import accept
from fedpriv.trust.summing.secure_sum import Masks, simulated_peers
from fedpriv.wire import Request

FEATURES, ROUNDS = 2000, (1, 2, 3)
PEERS = simulated_peers(Key.from_seed(1), 4)
ALL = (0, 1, 2, 3)
# Every client takes part in every round.
RUN = {
    "privacy.trust": "distributed",
    "privacy.mechanism": "bisr",
    "privacy.epsilon": 1.0,
    "privacy.bands": 3,
    "privacy.honest_nodes": 4,
    "privacy.spare_nodes": 1,
    "data.clients": 8,
    "training.rounds": len(ROUNDS),
    "training.clients_per_round": 8,
    "data.nodes": 4,
}


@pytest.fixture
def plan_with(small):
    def make(keys=None, dim=2 * FEATURES + 2):
        return make_plan(small(RUN | (keys or {})), clients=8, dim=dim, warn=False)

    return make


@pytest.fixture
def node_at(clinic):
    def make(place, **policy):
        policy = {"honest_nodes": 4, "spare_nodes": 1} | policy
        node = clinic(clients=2, features=FEATURES, peers=PEERS[place], **policy)
        node.inputs[:] = np.nan  # so that an answer is noise alone
        return node

    return make


class Shown(NamedTuple):
    round: int
    node: int
    members: tuple
    model: float = 0.0


def together(round, members, nodes=None):
    return [Shown(round, node, members) for node in nodes or members]


TACTICS = {
    "one left out": [s for t in ROUNDS for s in together(t, (0, 1, 2))],
    "a false loss": [*together(1, ALL), *together(2, ALL), *together(3, (1, 2, 3))],
    "asking again": [s for t in ROUNDS for s in together(t, ALL) + together(t, (1, 2, 3))],
    "a list each": [Shown(t, n, tuple(sorted({*ALL} - {3 - n}))) for t in ROUNDS for n in ALL],
    "two stories": [s for t in ROUNDS for s in together(t, (0, 1, 2)) + together(t, ALL, [3])],
    "two pairs": [s for t in ROUNDS for s in together(t, (0, 1)) + together(t, (2, 3))],
    "taking turns": [*together(1, (0, 1, 2)), *together(2, (0, 1, 3)), *together(3, (0, 2, 3))],
    "a model each": [Shown(t, node, ALL, model=node) for t in ROUNDS for node in ALL],
}


def play(tactic, plan, node_at):
    """Every sum of one round's answers whose masks cancel, by what its nodes were shown.

    The nodes are deployed ones, and each starts anew from its ledger for every request.
    """
    nodes, terms, answers = [node_at(place) for place in ALL], plan.terms(Key.from_seed(0)), {}
    for shown in TACTICS[tactic]:
        with suppress(Refusal):
            payload = nodes[shown.node].ask(terms, shown.round, None, shown.model, shown.members)
            answers[shown] = np.frombuffer(payload, "<u4")
    opened = {}
    for round, size in itertools.product(ROUNDS, range(1, 5)):
        for chosen in itertools.combinations([s for s in answers if s.round == round], size):
            total = sum(answers[shown] for shown in chosen).astype("i4")
            if total.std() < 0.9 * 2**32 / 12**0.5:  # that of a uniform word
                opened[chosen] = total * terms.encoding.details["step"]
    return opened


def told_apart(opened, plan):
    """How far the best test on these sums tells a client from zero, over what the plan allows."""
    if not opened:
        return 0.0
    noise, allowed = np.array([*opened.values()]), plan.privacy.noise
    precision = np.linalg.pinv(noise @ noise.T / noise.shape[1], rcond=1e-9)
    moves = [np.array([sum(s.node == node for s in chosen) for chosen in opened]) for node in ALL]
    deviations = max(np.sqrt(move @ precision @ move) for move in moves)
    return deviations * allowed.noise_multiplier / allowed.sensitivity


def gains(opened, plan):
    """What a server has got that the central mechanism would not have given it."""
    nodes = [{shown.node for shown in chosen} for chosen in opened]
    found = {
        "more than ε": told_apart(opened, plan) > 1.04,
        "no three nodes' noise is in every sum": len({*ALL}.intersection(*nodes)) < 3,
        "a sum of different requests": any(len({s[2:] for s in chosen}) > 1 for chosen in opened),
    }
    return [gain for gain, got in found.items() if got]


@pytest.mark.parametrize("tactic", TACTICS)
def test_a_server_gains_nothing_by_showing_different_lists(plan_with, node_at, tactic):
    opened = play(tactic, plan := plan_with(), node_at)
    assert gains(opened, plan) == []
    if tactic == "one left out":  # the worst case, which has no more noise than it needs
        assert told_apart(opened, plan) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    ("rule", "tactic", "gain"),
    [
        ((Masks, "check", lambda *_: None), "two pairs", "more than ε"),
        ((runs, "peers_in", lambda _: set()), "taking turns", "no three nodes' noise"),
        ((Request, "digest", lambda *_: bytes(32)), "a model each", "different requests"),
    ],
    ids=["enough members", "lists only shrink", "one model"],
)
def test_it_would_gain_without_any_one_rule(plan_with, node_at, monkeypatch, rule, tactic, gain):
    monkeypatch.setattr(*rule)
    assert gain in " ".join(gains(play(tactic, plan := plan_with(), node_at), plan))


@pytest.mark.parametrize(
    ("members", "policy", "cause"),
    [
        (None, {}, "must list its members"),
        ((0, 1), {}, "at least 3"),
        ((1, 2, 3), {}, "this node one of them"),
        ((0, 1, 4), {}, "places in the roster"),
        ((0, 1, 1), {}, "rising places"),
        ((), {}, "rising places"),
        (ALL, {"spare_nodes": 0}, "at most spare_nodes = 0"),
    ],
)
def test_a_bad_list_is_refused_and_costs_nothing(plan_with, node_at, members, policy, cause):
    node = node_at(0, **policy)
    with pytest.raises((Refusal, PayloadError), match=cause):
        node.ask(plan_with().terms(Key.from_seed(0)), members=members)
    assert node.ledger.usage().clients == 0


@pytest.mark.parametrize("honest", [1, 4])
def test_without_spares_there_is_no_list_and_the_terms_are_as_before(plan_with, node_at, honest):
    keys = {"privacy.honest_nodes": honest, "privacy.spare_nodes": 0}
    terms = plan_with(keys).terms(Key.from_seed(0))
    assert b"spare" not in terms.identity and "members" not in Request(terms, 1, None).to_record()
    with pytest.raises(Refusal, match="spare nodes"):
        node_at(0).ask(terms, members=(0, 1, 2))


def test_a_node_refuses_spares_that_its_analysis_does_not_cover(plan_with):
    terms = plan_with().terms(Key.from_seed(0))

    def altered(**changes):
        return terms.model_copy(update={"encoding": terms.encoding.model_copy(update=changes)})

    with pytest.raises(PayloadError):
        Request.from_record(Request(altered(spare_nodes=4), 1, None, members=ALL).to_record())
    with pytest.raises(Refusal, match="so many spare nodes"):
        accept(altered(spare_nodes=2, sampling="balls-in-bins"), 4, PEERS[0]).price(2)
    # Nine steps of the grid in a node's fresh noise do for a sum that never loses a node.
    for spares in (None, 1):
        grid = {"step": 1.0, "multiplier": 9 * (4 - (spares or 0)) ** 0.5}
        coarse = altered(spare_nodes=spares, details=terms.encoding.details | grid)
        with pytest.raises(Refusal, match="too small for the grid") if spares else nullcontext():
            accept(coarse, 4, PEERS[0])


def test_the_statement_has_the_spares_and_their_cost(plan_with):
    plans = [plan_with({"privacy.spare_nodes": spares}) for spares in (0, 1, 3)]
    none, one, three = map(privacy_statement, plans)
    assert "spare_nodes" not in none and one["spare_nodes"] == 1
    assert none["epsilon"] == one["epsilon"] == 1
    assert "outlives the loss of 1 of its 4 nodes" in " ".join(one["caveats"])
    noise = [plan.privacy.noise_to_signal for plan in plans]
    assert np.divide(noise, noise[0]) == pytest.approx([1, (4 / 3) ** 0.5, 2])
    questions = [plan.tester(Key.from_seed(0)).deviation(1) for plan in plans]
    assert np.divide(questions, questions[0]) == pytest.approx([1, (4 / 3) ** 0.5, 2])
    # An owner takes one of three shares away, as among three nodes with no spare.
    assert one["epsilon_against_one_owner"] == pytest.approx(1.25, abs=0.005)
    assert three["epsilon_against_one_owner"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"privacy.spare_nodes": 4}, "below privacy.honest_nodes, which is 4"),
        ({"privacy.spare_nodes": -1}, "spare_nodes"),
        ({"privacy.honest_nodes": 1}, "such a run outlives any lost node"),
        ({"privacy.spare_nodes": 2, "privacy.sampling": "balls-in-bins"}, "below half"),
    ],
)
def test_a_config_with_too_many_spares_is_refused(plan_with, keys, cause):
    with pytest.raises(InputError, match=cause):
        plan_with(keys)
