import math

import numpy as np
import pytest
from scipy import stats

import fedpriv
from fedpriv.accounting.shuffle import largest_report_epsilon, shuffled_epsilon
from fedpriv.errors import InputError, Refusal
from fedpriv.numerics.randomness import Key
from fedpriv.plan.defaults import make_plan
from fedpriv.plan.statement import describe_plan
from fedpriv.trust import accept
from fedpriv.trust.seams import Membership
from fedpriv.wire import Request


@pytest.fixture
def plan_with(small):
    def make(clients=6000, keys=None, **others):
        run = {
            "privacy.trust": "shuffle",
            "privacy.mechanism": "frame-cap",
            "privacy.epsilon": 1.0,
            "privacy.delta": 1e-5,
            "data.clients": clients,
            "training.rounds": 4,
            "training.clients_per_round": clients // 4,
        }
        return make_plan(small(run | (keys or {})), clients=clients, dim=8, warn=False, **others)

    return make


@pytest.mark.parametrize(
    ("clients", "allowed"), [(60_000, 6.80787), (20_000, 5.71796), (6000, 4.54336)]
)
def test_a_report_gets_the_most_that_the_run_allows(plan_with, clients, allowed):
    plan = plan_with(clients)
    terms = plan.terms(Key.from_seed(0))
    assert allowed - 0.01 < terms.encoding.epsilon < allowed + 1e-5
    assert 0.99 < accept(terms, 8).price(clients).epsilon <= 1


def exact_delta(local, clients, passes, epsilon):
    """From every outcome of the clones' pair of distributions, and all their combinations."""
    truthful, present, absent = 1 / (1 + math.exp(-local)), [], []
    for clones in range(clients):
        chance = stats.binom.pmf(clones, clients - 1, math.exp(-local))
        one_more, same = (stats.binom.pmf(np.arange(clones + 2) - k, clones, 0.5) for k in (1, 0))
        present += list(chance * (truthful * one_more + (1 - truthful) * same))
        absent += list(chance * ((1 - truthful) * one_more + truthful * same))
    p = q = np.ones(1)
    for _ in range(passes):
        p, q = np.outer(p, present).ravel(), np.outer(q, absent).ravel()
    return np.maximum(p - math.exp(epsilon) * q, 0).sum()


@pytest.mark.parametrize(("clients", "passes"), [(200, 1), (50, 2), (16, 3)])
def test_passes_compose_to_a_true_and_tight_bound(clients, passes):
    epsilon = shuffled_epsilon(0.7, clients, passes, 1e-4)
    assert exact_delta(0.7, clients, passes, epsilon) <= 1e-4
    assert exact_delta(0.7, clients, passes, 0.98 * epsilon) > 1e-4


def test_several_passes_stay_within_the_budget_and_spend_it_pass_by_pass(plan_with):
    plan = plan_with(keys={"training.rounds": 10})
    terms, spent = plan.terms(Key.from_seed(0)), [plan.privacy.epsilon_after(t) for t in (4, 5, 9)]
    assert plan.privacy.guarantee.reports == 3 and spent[0] < spent[1] < spent[2] == 1
    assert 0.99 < accept(terms, 8).price(6000).epsilon <= 1
    assert terms.encoding.epsilon > largest_report_epsilon(1 / 3, 6000, 1, 1e-5 / 3) + 0.5


def test_a_crowd_too_small_to_hide_in_gets_plain_local_dp(plan_with, notices):
    plan = plan_with(8)
    assert (plan.privacy.guarantee.delta, plan.terms(Key.from_seed(0)).encoding.epsilon) == (0, 1)
    assert "gains nothing" in notices()


def test_a_deployment_solves_for_its_smallest_node_and_a_dry_run_shows_the_cliff(plan_with):
    deployed = plan_with(60_000, node_sizes=[34_000, 6000, 20_000])
    assert deployed.privacy.figures()["epsilon_per_report"] == pytest.approx(4.543, abs=1e-3)
    what_if = describe_plan(plan_with(60_000, {"data.nodes": 3}))["if_deployed"]
    assert what_if["epsilon_per_report"] == pytest.approx(5.718, abs=1e-3)
    assert what_if["epsilon_with_these_reports"] == pytest.approx(5.8, abs=0.05)


def test_each_pass_takes_every_client_once_in_a_new_uniform_order(plan_with):
    terms = plan_with(keys={"training.rounds": 8}).terms(Key.from_seed(0))

    def order(rounds, seed, clients=1001):
        side, membership, taken = (
            accept(terms, 8),
            Membership(np.arange(clients), Key.from_seed(seed)),
            [],
        )
        for round in rounds:
            side.answer(Request(terms, round, None), lambda s: taken.extend(s) or (), membership)
        return taken

    first, second = order(range(1, 5), 0), order(range(5, 9), 0)
    assert sorted(first) == sorted(second) == list(range(1001))
    for other in (second, order(range(1, 5), 1), range(1001)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.12
    assert order([3], 0) == first[500:750]  # whichever rounds came before
    pairs = [4 * a + b for a, b, *_ in (order(range(1, 5), seed, 4) for seed in range(120))]
    assert len(set(pairs)) == 12


class Ones:
    """A batch of updates that are all the same."""

    on_cpu = True

    def __init__(self, count):
        self.values = np.ones((count, 8), np.float32)

    def __len__(self):
        return len(self.values)

    def rows(self, clip, small=False):
        return [self.values]


def test_a_node_sends_reports_at_the_epsilon_that_it_priced(plan_with):
    terms = plan_with().terms(Key.from_seed(0))
    reply = accept(terms, 8).answer(
        Request(terms, 1, None),
        lambda slots: [(Ones(len(slots)), np.random.default_rng(0))],
        Membership(np.arange(6000), Key.from_seed(0)),
    )
    priced = terms.encoding.compressor(8).for_round(1)
    assert reply.payload == priced.encode(Ones(1500).values, np.random.default_rng(0))


def test_a_node_works_out_its_own_epsilon_from_the_clients_that_can_pay(clinic, plan_with):
    terms = plan_with(400).terms(Key.from_seed(0))
    node = clinic(400)
    reply = node.reply(terms)
    assert reply.reports == 100 and 0.99 < node.ledger.usage("replacement").most.epsilon <= 1
    assert node.reply(terms) == reply
    with pytest.raises(Refusal, match="name none"):
        node.ask(terms, 2, np.arange(100))
    with pytest.raises(Refusal, match="cap"):
        clinic(300).ask(terms)
    # Those who have spent their budget hide nobody.
    node.ids[:300] = [f"newcomer {number}" for number in range(300)]
    with pytest.raises(Refusal, match="cap"):
        node.ask(terms.model_copy(update={"run": "second"}))


def test_a_cap_counts_zero_out_spends_double_against_a_shuffle(clinic, plan_with, small):
    noisy = {"privacy.trust": "distributed", "privacy.mechanism": "bisr", "privacy.epsilon": 1.0}
    distributed = make_plan(small(noisy), clients=400, dim=8, warn=False).terms(Key.from_seed(1))
    node = clinic(400, epsilon=2.5, delta=1e-3, adjacency="replacement")
    node.ask(distributed)
    with pytest.raises(Refusal, match="cap"):
        node.ask(plan_with(400).terms(Key.from_seed(0)))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"privacy.mechanism": "gaussian-local"}, "Set privacy.trust to local"),
        ({"privacy.mechanism": "bisr"}, "distributed or central"),
        ({"training.dropout": 0.1}, "every client reporting"),
        ({"privacy.delta": 0}, "delta above 0"),
    ],
)
def test_a_config_that_the_bound_does_not_cover_is_refused(plan_with, keys, cause):
    with pytest.raises(InputError, match=cause):
        plan_with(keys=keys)


@pytest.mark.parametrize("mechanism", ["frame-cap", "shared-cap"])
def test_shuffled_reports_learn_more_than_local_ones_at_one_epsilon(tmp_path, mechanism):
    keys = {"privacy.mechanism": mechanism, "privacy.epsilon": 0.3, "data.clients": 30_000}
    keys |= {"training.rounds": 15, "training.clients_per_round": 2000, "data.nodes": 3}
    local, shuffled = (
        fedpriv.run("digits-sstq", keys | {"privacy.trust": trust}, out=tmp_path / trust, workers=0)
        for trust in ("local", "shuffle")
    )
    assert shuffled.summary["accuracy"] > 0.8 > 0.6 > local.summary["accuracy"]
    assert shuffled.summary["reports"] == 30_000
    assert shuffled.summary["privacy"]["epsilon_per_report"] > 3
