import json
import os
import signal
import stat

import numpy as np
import pytest

from fedpriv import plugins, run_flower
from fedpriv.errors import Diverged, FedprivError
from fedpriv.runs.folder import RunFolder
from fedpriv.runtime import pool as workers
from fedpriv.runtime.pool_grid import PoolGrid
from fedpriv.runtime.ray_launcher import NO_TPU, loopback_only
from fedpriv.server import simulation
from fedpriv.server.simulation import simulate
from fedpriv.wire import RECORD_KEY, Request

CENTRAL = {"privacy.mechanism": "bisr", "privacy.bands": 3, "training.rounds": 12}
SPREAD = {"data.nodes": 5, "model.name": "convnet", "training.momentum": 0.5}


def model_hash(config, out, **options):
    return simulate(config, out, **options).summary["model_sha256"]


def test_the_default_preset_reaches_its_accuracy(cli, tmp_path):
    summary = cli("run", "--workers", 0, "--out", tmp_path, "--json").json
    assert summary["accuracy"] >= 0.88
    assert summary["privacy"]["epsilon"] == 4 and summary["privacy"]["trust"] == "local"
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    lines = RunFolder(tmp_path).read_metrics()
    assert sum(line["bytes"] for line in lines) == summary["uplink_bytes"]
    assert summary["uplink_bytes"] == summary["reports"] * summary["bits_per_report"] / 8
    assert not list((tmp_path / "state").iterdir())


def test_the_seed_decides_the_model(small, tmp_path):
    first, again, other = (
        model_hash(small(SPREAD | {"seed": seed}), tmp_path / name, workers=0)
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert first == again != other


def test_two_workers_give_the_same_model_though_one_is_killed(small, tmp_path, monkeypatch):
    pools, pids = [], []

    def spy(pool, *arguments):
        pools.append(pool)
        return PoolGrid(pool, *arguments)

    def kill_a_worker(line, _):
        import ray

        if line["round"] in (2, 4):
            pids.append(ray.get(pools[0].actors[0].__ray_call__.remote(lambda _: os.getpid())))
        if line["round"] == 2:
            os.kill(pids[0], signal.SIGKILL)

    unbroken = simulate(small(SPREAD), tmp_path / "a", workers=0).summary
    monkeypatch.setattr(simulation, "PoolGrid", spy)
    # Users' code of this size travels through Ray's object store, and must reach the new worker.
    monkeypatch.setattr(plugins, "shipment", lambda: plugins.Shipment((), {"big.py": bytes(2**20)}))
    broken = simulate(small(SPREAD), tmp_path / "b", workers=2, on_round=kill_a_worker).summary
    assert pids[0] != pids[1]
    for key in ("model_sha256", "privacy", "reports"):
        assert broken[key] == unbroken[key]


@pytest.mark.slow
def test_a_two_node_cluster_gives_the_same_model(small, tmp_path, monkeypatch):
    hosts = set()

    def spy(pool, *arguments):
        import ray

        where = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
        hosts.update(ray.get([actor.__ray_call__.remote(where) for actor in pool.actors]))
        return PoolGrid(pool, *arguments)

    config = small(SPREAD | CENTRAL)
    alone = model_hash(config, tmp_path / "a", workers=0)
    monkeypatch.setattr(simulation, "PoolGrid", spy)
    with loopback_only():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, resources=dict(NO_TPU), include_dashboard=False)
            options = {"workers": None, "ray_address": cluster.address}
            assert model_hash(config, tmp_path / "b", **options) == alone
        finally:
            cluster.shutdown()
    assert len(hosts) == 2


@pytest.mark.slow
def test_the_same_apps_run_under_flowers_own_simulation(small, tmp_path):
    from fedpriv.server.preparation import prepare
    from fedpriv.server.session import finish, open_session, plan_task

    task, data = prepare(small())
    plan, folder = plan_task(task), RunFolder(tmp_path / "stock")
    with folder.locked():
        session = open_session(task, plan, folder)
        run_flower(*simulation.simulation_apps(session, data), nodes=plan.nodes, workers=1)
        summary = finish(session, workers.Pool())
    assert summary["reports"] == 400
    assert summary["model_sha256"] == model_hash(small(), tmp_path / "ours", workers=0)


def test_unseeded_runs_differ_and_keep_their_key_private(small, tmp_path):
    keys = []

    def look(*_):
        files = list((tmp_path / "a" / "state").iterdir())
        assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
        keys.append(json.loads((tmp_path / "a" / "state" / "secrets.json").read_text())["key"])

    config = small(CENTRAL | {"seed": None})
    first = model_hash(config, tmp_path / "a", workers=0, on_round=look)
    assert first != model_hash(config, tmp_path / "b", workers=0)
    assert not {"failed", "zero"} & set(RunFolder(tmp_path / "a").read_metrics()[0])
    assert RunFolder(tmp_path / "a").read_summary()["zero_updates"] is None
    left = [file.read_bytes() for file in (tmp_path / "a").rglob("*") if file.is_file()]
    assert not any(keys[0].encode() in content for content in left)


@pytest.mark.parametrize("sampling", ["fixed", "balls-in-bins"])
def test_separation_holds_when_nodes_fail_and_clients_drop_out(
    small, tmp_path, monkeypatch, sampling
):
    visits, rng = {}, np.random.default_rng(0)

    class Unreliable(PoolGrid):
        def send_and_receive(self, messages, **options):
            for message in messages:
                request = Request.from_record(message.content[RECORD_KEY])
                for client in request.slots:
                    visits.setdefault(client, []).append(request.round)
            return [reply for reply in super().send_and_receive(messages) if rng.random() < 0.5]

    monkeypatch.setattr(simulation, "PoolGrid", Unreliable)
    keys = {"training.dropout": 0.3, "training.clients_per_round": 90, "privacy.sampling": sampling}
    privacy = simulate(small(CENTRAL | keys), tmp_path, workers=0).summary["privacy"]
    gaps = np.concatenate([np.diff(rounds) for rounds in visits.values()])
    assert gaps.min() == privacy["separation"] == 4
    assert max(map(len, visits.values())) == privacy["reports_per_client"] == 3
    assert sum(map(len, visits.values())) < 0.8 * 12 * 100


def test_a_secret_schedule_stays_out_of_the_public_files(small, tmp_path):
    keys = {"privacy.mechanism": "dp-sgd", "privacy.sampling": "poisson", "training.rounds": 8}
    summary = simulate(small(keys), tmp_path, workers=0).summary
    lines = RunFolder(tmp_path).read_metrics()
    assert {(line["reports"], line["seconds"]) for line in lines} == {(100, None)}
    assert (summary["reports"], summary["seconds"], summary["failed_clients"]) == (800, None, None)
    realised = (tmp_path / "state" / "realised.jsonl").read_text().splitlines()
    assert len({json.loads(line)["reports"] for line in realised}) > 1
    spent = [line["epsilon"] for line in lines]
    assert spent == sorted(spent) and spent[0] < spent[-1] <= 8


def test_the_run_stops_with_the_cause_when_most_clients_fail(small, tmp_path):
    from torch import nn

    class Picky(nn.Linear):
        def forward(self, inputs):
            if inputs.min() < 0:
                raise ValueError("negative pixel")
            return super().forward(inputs.flatten(1))

    with pytest.raises(FedprivError, match=r"100 of 100 clients failed.*negative pixel"):
        simulate(small(), tmp_path, workers=0, model=Picky(64, 10))


def test_divergence_is_named(small, tmp_path):
    with pytest.raises(Diverged, match="learning"):
        simulate(small({"training.learning_rate": 1e38, "model.name": "mlp"}), tmp_path, workers=0)


@pytest.mark.parametrize("keys", [{"privacy.mechanism": "none"}, CENTRAL])
def test_local_steps_train(small, tmp_path, keys):
    steps = {"training.local_steps": 3, "training.rounds": 20, "training.learning_rate": 2}
    assert simulate(small(keys | steps), tmp_path, workers=0).summary["accuracy"] > 0.8
