from collections import Counter

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv import FedprivError, InputError
from fedpriv.clients import PrivacyMod
from fedpriv.runtime.pool import Pool
from fedpriv.runtime.pool_grid import PoolGrid, server_identity
from fedpriv.strategies import CentralDP, LocalDP


@pytest.fixture
def mod(tmp_path):
    return lambda epsilon, **more: PrivacyMod(epsilon, ledger=tmp_path / "ledger", **more)


def as_its_own_client(message, context, call_next):
    context.node_config = {"partition-id": context.node_id}
    return call_next(message, context)


def start(strategy, *mods, nodes=6, rounds=3, dim=4, name="w", step=0.1):
    """Every node adds `step` to every weight. Gives the result, and each node's turns."""
    app, turns = ClientApp(mods=[as_its_own_client, *mods]), Counter()

    @app.train()
    def train(message, context):
        turns[context.node_id] += 1
        arrays = ArrayRecord({name: Array(message.content["arrays"][name].numpy() + step)})
        return Message(RecordDict({"arrays": arrays}), reply_to=message)

    weights = ArrayRecord({name: Array(np.zeros(dim, np.float32))})
    with server_identity():
        return strategy.start(PoolGrid(Pool(), app, nodes), weights, rounds, timeout=0.2), turns


def test_with_faint_noise_both_are_federated_averaging(mod, notices):
    local = LocalDP(1e5, delta=1e-5, mechanism="gaussian-local", nodes=6, clip=0.5)
    for strategy in (local, CentralDP(1000, nodes=6, clip=0.5)):
        result, _ = start(strategy, mod(1e6, delta=0.1, trust="central"))
        np.testing.assert_allclose(result.arrays["w"].numpy(), 0.3, atol=0.04)
    assert [line[:18] for line in notices().splitlines()] == ["created the ledger"]


@pytest.mark.parametrize("delta", [None, 1e-2])
def test_a_cap_of_the_runs_budget_is_enough(mod, delta):
    strategy = LocalDP(1.0, delta=delta, nodes=2, nodes_per_round=2)
    result, turns = start(strategy, mod(1.0, delta=delta or 0), nodes=2, rounds=12)
    assert list(turns.values()) == [12, 12]
    assert result.train_metrics_clientapp[12]["epsilon"] == strategy.privacy["epsilon"] == 1
    assert (strategy.privacy["epsilon_per_report"] > 1.01 / 12) == bool(delta)


def test_central_noise_has_the_planned_size(mod):
    strategy = CentralDP(2.0, mechanism="dp-sgd", nodes=4, clip=3.0, learning_rate=1.0)
    result, turns = start(
        strategy, mod(2.0, delta=1e-5, trust="central"), nodes=4, rounds=4, dim=20_000, step=0.0
    )
    assert set(turns.values()) == {4} and strategy.privacy["sensitivity"] == pytest.approx(2)
    # σ = 1.9938 at (2, 1e-5); times the sensitivity, √rounds and the clip, over four nodes.
    assert result.arrays["w"].numpy().std() == pytest.approx(1.9938 * 2 * 2 * 3 / 4, rel=0.04)


def test_too_few_clients_get_a_warning_that_shows_the_way(mod, notices):
    _, turns = start(LocalDP(2.0, nodes=6), mod(2.0), dim=1000)
    assert set(turns.values()) == {1}
    assert "6 clients are too few" in notices() and "many clients on each node" in notices()


def test_refusals_and_unprotected_replies_are_explained_and_ignored(mod, notices):
    for mods in ([mod(0.5)], []):
        result, _ = start(LocalDP(8.0, nodes=6), *mods)
        assert not result.arrays["w"].numpy().any()
    assert "sent no report" in notices() and "have PrivacyMod?" in notices()


def test_mistakes_are_named(mod):
    with pytest.raises(InputError, match="BatchNorm"):
        start(LocalDP(1.0), name="norm.running_var")
    with pytest.raises(InputError, match="nodes_per_round is 7"):
        start(LocalDP(1.0, nodes=6, nodes_per_round=7))
    with pytest.raises(FedprivError, match="only 6 nodes connected"):
        start(LocalDP(1.0, nodes=7))
    with pytest.raises(InputError, match="unknown local mechanism"):
        LocalDP(1.0, mechanism="bisr")
    with pytest.raises(InputError, match="unknown central mechanism"):
        CentralDP(1.0, mechanism="none")
    with pytest.raises(InputError, match="epsilon"):
        LocalDP(-1)
    strategy = LocalDP(8.0, nodes=6)
    start(strategy, mod(8.0))
    with pytest.raises(FedprivError, match="spent its budget"):
        start(strategy, mod(8.0))
