"""Ways in which a study could spend budgets for nothing, or hide what is wrong."""

import json

import numpy as np
import pytest
from flwr.app import ConfigRecord

from fedpriv.clients.ledger import Ledger
from fedpriv.deploy import docker
from fedpriv.deploy.containers import node as node_service
from fedpriv.deploy.containers.node import build_app
from fedpriv.deploy.layout import Deployment
from fedpriv.deploy.rendering import write_compose_files
from fedpriv.errors import FedprivError, InputError
from fedpriv.runs.folder import RunFolder

QUICK = {"training.round_timeout": 0.01}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def charged(deployment):
    nodes = map(deployment.node, deployment.manifest.nodes)
    return sum(Ledger.open(node.ledger).usage().reports for node in nodes)


def status_of(cli, deployment):
    outcome = cli("deploy", "status", deployment.path, "--json")
    return outcome.status, json.loads(outcome.out)


def test_a_run_whose_replies_never_arrive_fails_in_round_one_and_loses_nothing(cli, init, serve):
    deployment = init(QUICK)
    for _ in range(2):  # as Docker restarts it
        with pytest.raises(FedprivError, match=r"learnt nothing: no reply to round 1.*timeout"):
            serve(deployment, carry=lambda *_: None)
    assert charged(deployment) == 100
    code, status = status_of(cli, deployment)
    assert code == 1 and "learnt nothing" in status["problems"][0]
    edit(deployment.server.config, "round_timeout = 0.01", "round_timeout = 600.0")
    assert serve(deployment)["reports"] == charged(deployment) == 400
    assert status_of(cli, deployment)[0] == 0


def test_a_later_round_that_nobody_answers_is_asked_again(init, serve):
    deployment, lost = init(QUICK), iter(range(9))

    def carry(name, round, reply):
        return None if round == 2 and next(lost, None) is not None else reply

    assert serve(deployment, carry=carry)["reports"] == charged(deployment) == 400


def test_a_run_whose_replies_are_of_no_use_fails_and_spends_no_more(init, serve):
    def cut(name, round, reply):
        reply.content["fedpriv"] = ConfigRecord({**reply.content["fedpriv"], "payload": b"x"})
        return reply

    deployment = init()
    for _ in range(2):
        with pytest.raises(FedprivError, match=r"learnt nothing.*malformed"):
            serve(deployment, carry=cut)
    assert charged(deployment) == 100


def test_a_node_that_never_comes_is_reported_as_absent(cli, init, serve):
    deployment = init(QUICK)
    with pytest.raises(KeyboardInterrupt):
        serve(deployment, online=lambda _: "ab", kill_in=3)
    code, status = status_of(cli, deployment)
    assert code == 1 and status["problems"] == ["node c is absent"]
    assert status["fleet"]["a"]["last_answered"] and not status["fleet"]["c"]["last_answered"]
    summary = serve(deployment, online=lambda _: "ab")
    assert (summary["absent_nodes"], summary["missing_nodes"]) == (4, ["c"])
    assert "without a single answer from c" in summary["privacy"]["caveats"][-1]
    assert status_of(cli, deployment)[1]["warnings"] == ["node c took no part in the run"]


@pytest.mark.parametrize("spoilt", ["y", "x"])
def test_a_file_without_a_usable_row_stops_the_node_before_it_connects(init, spoilt):
    node = init().node("a")
    arrays = dict(np.load(node.data / "clients.npz"))
    np.savez(node.data / "clients.npz", **arrays | {spoilt: arrays[spoilt] * np.nan})
    with pytest.raises(InputError, match="no row of"):
        build_app(node)


@pytest.mark.parametrize(
    ("new", "reason"),
    [("epsilon = 1.0", "over the owner's cap"), ("epsilon = ", "policy has a mistake")],
)
def test_a_running_node_follows_its_policy_at_once(cli, init, serve, new, reason):
    deployment, answered = init(), []

    def carry(name, round, reply):
        if (name, round) == ("a", 2):
            edit(deployment.node("a").policy, "epsilon = 8.0", new)
        answered.extend([round] * (name == "a" and reply.has_content()))
        return reply

    serve(deployment, carry=carry)
    assert answered == [1, 2]
    assert reason in status_of(cli, deployment)[1]["fleet"]["a"]["refusal"]


def test_a_spend_above_the_cap_is_shown_as_such(cli, init, serve):
    deployment = init()
    serve(deployment)
    edit(deployment.node("a").policy, "epsilon = 8.0", "epsilon = 5.0")
    node = status_of(cli, deployment)[1]["nodes"]["a"]
    assert node["over_cap"] and node["epsilon"]["remaining"] == -3
    assert "8 spent, over the cap of 5" in cli("deploy", "status", deployment.path).out


@pytest.mark.parametrize("kill_in", [2, None])
@pytest.mark.parametrize("new", ["learning_rate = 0.25", ""])
def test_up_refuses_a_config_that_was_edited_after_its_run_began(cli, init, serve, kill_in, new):
    deployment = init()
    try:
        serve(deployment, kill_in=kill_in)
    except KeyboardInterrupt:
        assert kill_in
    assert "Docker" in cli("deploy", "up", deployment.path).err
    edit(deployment.server.config, "learning_rate = 0.5", new)
    refusal = cli("deploy", "up", deployment.path).refusal()
    assert "training.learning_rate was 0.5" in refusal and "deploy next" in refusal


def test_a_run_may_still_be_moved_away_by_hand(cli, init, serve, tmp_path):
    deployment = init()
    serve(deployment)
    deployment.run.rename(tmp_path / "first")
    edit(deployment.server.config, "learning_rate = 0.5", "learning_rate = 0.25")
    cli("deploy", "allow", deployment.path, "--epsilon", 16)
    assert serve(deployment)["reports"] == 400
    assert status_of(cli, deployment)[1]["warnings"] == []


def test_up_restarts_just_the_services_whose_files_have_changed(init, serve):
    def labels():
        write_compose_files(deployment)
        lines = (deployment.path / docker.COMPOSE_FILE).read_text().splitlines()
        return [line for line in lines if "fedpriv.files" in line]

    deployment = init()
    before = labels()
    serve(deployment)
    assert labels() == before and len(before) == 6
    edit(deployment.server.config, "round_timeout = 120.0", "round_timeout = 9.0")
    assert [a != b for a, b in zip(before, labels(), strict=True)] == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("mechanism", ["sstq", "bisr"])
def test_new_clients_take_part_beside_those_without_budget(
    cli, operator, enrol, serve, write_table, tmp_path, mechanism
):
    settings = ("--set", f"privacy.mechanism={mechanism}")
    deployment = operator(*settings)
    owner = enrol(deployment, "north", range(100))
    serve(deployment, owners=[owner])
    write_table(owner.node("north").data / "north.csv", range(140))
    cli("deploy", "next", deployment.path, tmp_path / "study.toml", *settings)
    summary = serve(deployment, owners=[owner])
    turns = summary["rounds"] * RunFolder(deployment.run).read_config().training.clients_per_round
    assert summary["reports"] == pytest.approx(40 * turns / 140, abs=1)
    ledger = Ledger.open(owner.node("north").ledger)
    assert [ledger.spent(f"p{n}").epsilon for n in (0, 139)] == pytest.approx([3, 3])


@pytest.mark.parametrize(
    "text",
    [
        "who,x,answer\np1,0.5,yes\np2,SECRET,SECRET\nSECRET,1,no\nsecret,1,no\n",
        "SECRET,0.5,yes\np2,0.1,no\n",
    ],
    ids=["bad cells", "no header"],
)
def test_no_cell_reaches_a_nodes_log(operator, monkeypatch, caplog, text):
    node = operator("--nodes", "a").node("a")
    (node.data / "rows.csv").write_text(text)
    monkeypatch.setattr(node_service.SuperNode, "serve", lambda *_: None)
    caplog.clear()
    try:
        node_service.serve(node, "unused")
        said = ""
    except InputError as error:
        said = str(error)
    assert "secret" not in (caplog.text + said).lower()
    assert node.notes.read_text() and node.notes.stat().st_mode & 0o777 == 0o600


def test_the_proxy_keeps_no_upload_in_a_file(init, released_deployment):
    for deployment in (init(), Deployment.read(released_deployment("local"))):
        for _ in range(2):
            write_compose_files(deployment)
        text = (deployment.path / "proxy/nginx.conf").read_text()
        assert text.count("proxy_request_buffering off;") == 1
