"""Workers check and add up large rounds, with the outcome of the server's own sum."""

import os
import signal
from functools import partial

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord

from fedpriv.clients.app import build_client_app
from fedpriv.numerics.randomness import Key
from fedpriv.plan.defaults import make_plan
from fedpriv.plan.frozen import Plan
from fedpriv.runtime.pool import Pool
from fedpriv.runtime.pool_grid import PoolGrid, server_identity
from fedpriv.server import simulation
from fedpriv.server.simulation import simulate
from fedpriv.strategies.rounds import strategy_for, subtotal_of
from fedpriv.trust import seams
from fedpriv.trust.summing.subtotals import Subtotal
from fedpriv.wire import RECORD_KEY, Reply

CENTRAL = {"privacy.mechanism": "bisr", "privacy.bands": 2}
DISTRIBUTED = CENTRAL | {"privacy.trust": "distributed"}
NONE = {"privacy.mechanism": "none", "privacy.epsilon": None}
DENSE = {"privacy.mechanism": "privunit"}
LOCAL_STEPS = {"data.clients": 100, "data.examples_per_client": 4, "training.local_steps": 2}
KINDS = {
    "central": CENTRAL,
    "poisson": {"privacy.mechanism": "dp-sgd", "privacy.sampling": "poisson"},
    "distributed": DISTRIBUTED,
    "secure sum": DISTRIBUTED | {"privacy.honest_nodes": 5, "privacy.spare_nodes": 1},
    "weighted": NONE | {"data.clients": 100, "data.partition": "quantity"},
    "states": NONE | LOCAL_STEPS | {"training.algorithm": "scaffold"},
    "local": DENSE,
    "shuffle": DENSE | {"privacy.trust": "shuffle"},
}
FIGURES = ("model_sha256", "reports", "uplink_bytes", "dropped_payloads", "absent_nodes", "privacy")


def figures(config, out, **options):
    summary = simulate(config, out, **{"workers": 0} | options).summary
    return {name: summary[name] for name in FIGURES}


@pytest.fixture
def grids(monkeypatch):
    made = []

    def spy(pool, *arguments):
        made.append((pool, PoolGrid(pool, *arguments)))
        return made[-1][1]

    monkeypatch.setattr(simulation, "PoolGrid", spy)
    return made


@pytest.fixture
def all_rounds_large(monkeypatch):
    monkeypatch.setattr(seams, "LARGE_ROUND_BYTES", 0)


@pytest.mark.usefixtures("all_rounds_large")
@pytest.mark.parametrize("kind", KINDS)
def test_the_workers_sum_is_the_servers(small, tmp_path, monkeypatch, grids, kind):
    config = small(KINDS[kind] | {"data.nodes": 7, "training.rounds": 2})
    by_workers = figures(config, tmp_path / "workers")
    monkeypatch.setattr(Plan, "workers_checker", lambda *_: None)
    assert by_workers == figures(config, tmp_path / "server")
    assert [grid.can_add for _, grid in grids] == [True, False]


@pytest.mark.parametrize("mechanism", ["privunit", "sstq"])
def test_reports_decoded_by_node_give_the_mean_of_one_pass(small, monkeypatch, mechanism):
    keys = {"data.clients": 8000, "training.clients_per_round": 2000, "data.nodes": 3}
    plan = make_plan(small(keys | {"privacy.mechanism": mechanism}), clients=8000, dim=40)
    key, rng = Key.from_seed(0), np.random.default_rng(0)
    one_pass = plan.server(key)
    monkeypatch.setattr(seams, "LARGE_ROUND_BYTES", 0)
    assert plan.workers_checker(key)
    codec = one_pass.compressor.for_round(1)
    offered = [
        seams.Contribution(count, codec.encode(np.full((count, 40), 0.1, np.float32), rng))
        for count in (5, 900, 77)
    ]
    offered += [seams.Contribution(0, b""), seams.Contribution(3, b"short" * 9)]
    expected, found = (server.estimate(1, offered) for server in (one_pass, plan.server(key)))
    assert found[1:] == expected[1:] == (982, 1)
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-5)


@pytest.mark.usefixtures("all_rounds_large")
def test_workers_drop_what_the_server_would(small):
    plan, key = make_plan(small(NONE | {"data.nodes": 5}), clients=400, dim=4), Key.from_seed(0)
    sums = [[0.1, 0, 0, 0], [np.nan] * 4, [1e30] * 4, [0.1], [0.3, 0.2, 0, 0]]

    def answer(request, weights):
        payload = np.array(sums[request.slots[0]], "<f4").tobytes()
        return {RECORD_KEY: Reply(request.round, payload).to_record()}

    def cohorts(round, grid):
        return {node: np.array([place]) for place, node in enumerate(grid.get_node_ids())}

    term_of = partial(subtotal_of, plan.workers_checker(key))
    grid = PoolGrid(Pool(), build_client_app(answer), 5, term_of)
    with server_identity():
        weights = ArrayRecord({"w": Array(np.zeros(4, np.float32))})
        messages = strategy_for(plan, key, cohorts).configure_train(
            1, weights, ConfigRecord(), grid
        )
        replies, subtotal = grid.send_and_add(messages, Subtotal())
    assert (subtotal.sound, subtotal.dropped, subtotal.reports, subtotal.bytes) == (2, 3, 2, 68)
    np.testing.assert_allclose(subtotal.total, [0.4, 0.2, 0, 0], rtol=1e-6)
    assert len(replies) == 5 and not any(RECORD_KEY in reply.content for reply in replies)


@pytest.mark.parametrize(
    ("keys", "dim", "adds"),
    [
        (CENTRAL, 10**5, True),
        (CENTRAL, 10**3, False),
        (NONE | {"training.aggregate": "median"}, 10**5, False),
        (DENSE, 10**4, True),
        ({"data.clients": 10**7, "training.clients_per_round": 10**6}, 10**3, True),
        ({"data.clients": 10**7, "training.clients_per_round": 10**6}, 10**6, False),
    ],
)
def test_workers_add_only_where_that_spares_the_server(small, keys, dim, adds):
    config = small(keys | {"data.nodes": 8})
    assert make_plan(config, clients=config.data.clients, dim=dim).workers_add == adds


@pytest.mark.slow
def test_many_nodes_on_two_workers_of_which_one_is_killed(small, tmp_path, grids):
    wide = {"model.name": "mlp", "model.options": {"hidden": 400}, "data.nodes": 91}
    config = small(CENTRAL | wide)

    def kill_a_worker(line, _):
        import ray

        if line["round"] == 2:
            actor = grids[-1][0].actors[0]
            os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)

    alone = figures(config, tmp_path / "a")
    assert figures(config, tmp_path / "b", workers=2, on_round=kill_a_worker) == alone
    assert grids[-1][1].can_add
