"""Owners who make their own keys: invitations, admission, removal, rosters and certificates."""

import datetime
import json
import shutil

import pytest

from fedpriv.clients.policy import read_policy
from fedpriv.deploy import keys
from fedpriv.deploy.layout import Deployment

pytestmark = pytest.mark.slow


def private_lines(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    texts = [path.read_bytes() for path in files if b"PRIVATE KEY" in path.read_bytes()]
    return {text.splitlines()[-2] for text in texts}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_nothing_that_travels_is_secret(operator, enrol, tmp_path):
    deployment = operator()
    assert deployment.manifest.nodes == ()
    owner = enrol(deployment, "north", range(30))
    assert len(private_lines(owner.path)) == 2
    assert not private_lines(owner.path) & private_lines(deployment.path)
    assert not private_lines(tmp_path / "north.invitation")
    assert b"PRIVATE" not in (owner.path / "request.json").read_bytes()
    assert owner.node("north").key.stat().st_mode & 0o777 == 0o600
    readme = (tmp_path / "north.invitation/README.md").read_text()
    assert all(word in readme for word in ("deploy join", "`x`, `answer`", "`who`", "1-study"))


def test_join_takes_only_code_that_its_owner_can_read(cli, operator, write_table, tmp_path):
    cli("deploy", "invite", operator().path, "north", "--out", tmp_path / "letter")
    (tmp_path / "letter/code/__pycache__").mkdir(parents=True)
    for name in ("net.py", "net.so", "__pycache__/net.cpython-311.pyc"):
        (tmp_path / "letter/code" / name).touch()
    rows = write_table(tmp_path / "rows.csv", range(9))
    cli("deploy", "join", tmp_path / "letter", "--out", tmp_path / "own", "--data", rows)
    assert [path.name for path in tmp_path.glob("own/nodes/north/code/**/*")] == ["net.py"]


def test_init_takes_a_bounds_file_alone(cli, operator, tmp_path):
    command = ("deploy", "init", tmp_path / "bounds.toml", "--out", tmp_path / "bare")
    assert "--set data.target" in cli(*command).refusal()
    settings = ("--set", "data.target=answer", "--set", "privacy.epsilon=4")
    assert cli(*command, *settings, "--json").json["nodes"] == []
    assert "no node" in cli("deploy", "up", tmp_path / "bare").refusal()
    missing = operator("--set", "data.dataset=not-here.csv", "--nodes", "a")
    assert read_policy(missing.node("a").policy).client_column == "who"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("who,answer\np1,yes\n", "'x'"),
        ("who,x,answer\np1,0.5,\np2,0.1,maybe\n", "no row of"),
        ("who,x,answer\np1,n/a,yes\np2,,no\np3,0.5,\n", "no row of"),
    ],
)
def test_join_checks_the_file_and_leaves_nothing(cli, operator, tmp_path, text, cause):
    cli("deploy", "invite", operator().path, "north", "--out", tmp_path / "letter")
    (tmp_path / "rows.csv").write_text(text)
    places = ("--out", tmp_path / "own", "--data", tmp_path / "rows.csv")
    refusal = cli("deploy", "join", tmp_path / "letter", *places).refusal()
    assert cause in refusal and str(tmp_path / "rows.csv") in refusal
    assert not (tmp_path / "own").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"node": "stranger"}, "not invited"),
        ({"node": "../x"}, "bad 'node'"),
        ({"node": "north"}, "another key"),
        ({"deployment": "fedpriv-00"}, "another deployment"),
        ({"key": "text"}, "no node's public key"),
        ({"exchange_key": "00" * 32}, "hides nothing"),
        ("key", "key of another node"),
        ("exchange_key", "the same key"),
    ],
)
def test_admit_refuses_a_request_that_does_not_fit(cli, operator, enrol, change, message):
    deployment = operator()
    north = json.loads((enrol(deployment, "north", range(9)).path / "request.json").read_text())
    request = enrol(deployment, "south", range(9), admit=False).path / "request.json"
    edit_json(request, **({change: north[change]} if isinstance(change, str) else change))
    assert message in cli("deploy", "admit", deployment.path, request).refusal()
    assert deployment.server.names() == ["north"]


def test_a_removed_key_stays_out_and_a_local_nodes_ledger_is_kept(cli, operator, enrol):
    deployment = operator("--nodes", "a,b")
    request = enrol(deployment, "north", range(9)).path / "request.json"
    enrol(deployment, "b", range(9))  # it takes the place of the unused one on this host
    for name in ("north", "a"):
        assert cli("deploy", "remove", deployment.path, name).status == 0
    assert "was removed" in cli("deploy", "admit", deployment.path, request).refusal()
    assert "unknown node" in cli("deploy", "remove", deployment.path, "north").refusal()
    assert (Deployment.read(deployment.path).manifest.nodes, deployment.server.names()) == (
        (),
        ["b"],
    )
    assert len(list(deployment.path.glob("removed/*/state/ledger.sqlite"))) == 2
    assert not private_lines(deployment.path / "removed")


def test_nodes_are_admitted_and_removed_in_mid_run(cli, operator, enrol, serve):
    deployment = operator("--set", "data.clients=240", "--set", "training.round_timeout=0.01")
    owners = [enrol(deployment, name, range(80), admit=name != "c") for name in "abc"]
    steps = {1: ("admit", owners[2].path / "request.json"), 2: ("remove", "a")}
    answered = []

    def carry(name, round, reply):
        answered.append(f"{round}{name}")
        if name == "b" and round in steps:
            assert cli("deploy", steps[round][0], deployment.path, steps[round][1]).status == 0
        return reply

    assert serve(deployment, owners=owners, carry=carry)["missing_nodes"] == []
    assert answered == ["1a", "1b", "2a", "2b", "2c", "3b", "3c", "4b", "4c"]


def test_every_owner_pins_the_same_roster(cli, operator, enrol, tmp_path):
    deployment, roster = operator("--nodes", "here"), tmp_path / "roster.json"
    deployment.node("here").exchange_key.unlink()  # as fedpriv 0.1.0 left it
    owner = enrol(deployment, "north", range(9))
    written = cli("deploy", "roster", deployment.path, "--out", roster, "--json").json
    for folder in (deployment.path, owner.path):
        pinned = cli("deploy", "approve", folder, roster, "--json").json
        assert pinned == {"nodes": ["here", "north"], "fingerprint": written["fingerprint"]}

    (here, north), before = json.loads(roster.read_text())["nodes"], roster.read_bytes()
    respelt = north[1][:-2] + f"{int(north[1][-2:], 16) | 128:x}"  # X25519 ignores the top bit
    for nodes, message in (
        ([here, ["north", "09" + "00" * 31]], "its own key"),
        ([here], "its own key"),
        ([here, north, ["zed", here[1]]], "the same key"),
        ([here, north, ["zed", respelt]], "the same key"),
        ([here, north, north], "twice"),
    ):
        edit_json(roster, nodes=nodes)
        assert message in cli("deploy", "approve", owner.path, roster).refusal()
    assert owner.node("north").roster.read_bytes() == before


def test_an_owner_without_a_key_for_secure_sums_makes_one_by_joining(
    cli, operator, enrol, tmp_path
):
    deployment, roster = operator(), tmp_path / "roster.json"
    own = enrol(deployment, "a", range(9))
    for path in (own.node("a").exchange_key, deployment.server.node_keys / "a.exchange"):
        path.unlink()
    assert "no key for" in cli("deploy", "roster", deployment.path, "--out", roster).refusal()
    cli("deploy", "invite", deployment.path, "a", "--out", tmp_path / "letter")
    request = cli("deploy", "join", tmp_path / "letter", "--out", own.path, "--json").json[
        "request"
    ]
    assert cli("deploy", "admit", deployment.path, request).status == 0
    cli("deploy", "roster", deployment.path, "--out", roster)
    assert cli("deploy", "approve", own.path, roster, "--json").json["nodes"] == ["a"]


def test_renew_follows_the_server_to_another_address(cli, operator, enrol, handshake):
    deployment = operator("--server", "old.example.org:443")
    owner, moved = enrol(deployment, "north", range(9)), ("--server", "new.example.org")
    issued = cli("deploy", "renew", deployment.path, *moved, "--json").json["certificate"]
    assert cli("deploy", "renew", owner.path, "--install", issued, *moved).status == 0
    assert Deployment.read(owner.path).manifest.server == "new.example.org:443"
    assert handshake(owner.node("north").authority, deployment.path / "proxy", "new.example.org")


def test_an_owner_says_how_their_file_is_encoded(cli, operator, tmp_path):
    cli("deploy", "invite", operator().path, "north", "--out", tmp_path / "letter")
    (tmp_path / "rows.csv").write_text("who,x,answer\nZoë,0.5,yes\n", "cp1252")
    places = ("--out", tmp_path / "own", "--data", tmp_path / "rows.csv")
    command = ("deploy", "join", tmp_path / "letter", *places, "--encoding")
    assert "encoding" in cli(*command, "klingon").refusal()
    assert cli(*command, "cp1252").status == 0
    assert read_policy(tmp_path / "own/nodes/north/policy.toml").encoding == "cp1252"


@pytest.mark.parametrize(("days", "status"), [(60, 0), (5, 1)])
def test_status_warns_before_certificates_lapse_and_renew_mends_it(
    cli, operator, enrol, handshake, monkeypatch, tmp_path, days, status
):
    with monkeypatch.context() as patch:
        patch.setattr(keys, "_LIFETIME", datetime.timedelta(days=days))
        deployment = operator()
    owner, proxy = enrol(deployment, "north", range(9)), deployment.path / "proxy"
    for folder in (deployment.path, owner.path):
        outcome = cli("deploy", "status", folder)
        assert outcome.status == status and "deploy renew" in outcome.out
    shutil.copytree(proxy, tmp_path / "old-proxy")

    issued = cli("deploy", "renew", deployment.path, "--json").json
    assert (
        "holds no certificate"
        in cli("deploy", "renew", owner.path, "--install", tmp_path / "study.toml").refusal()
    )
    installed = cli("deploy", "renew", owner.path, "--install", issued["certificate"], "--json")
    assert installed.json["fingerprint"] == issued["fingerprint"]
    for served in (tmp_path / "old-proxy", proxy):
        assert handshake(owner.node("north").authority, served, "proxy")
    for folder in (deployment.path, owner.path):
        assert cli("deploy", "status", folder, "--json").json["warnings"] == []


@pytest.mark.parametrize("reading", [None, {"edition": 2, "options": {}}])
def test_an_operator_cannot_pick_rules_of_reading_that_let_rows_sway_each_other(
    cli, operator, write_table, tmp_path, reading
):
    letter, rows = tmp_path / "letter", write_table(tmp_path / "rows.csv", range(9))
    cli("deploy", "invite", operator().path, "a", "--out", letter)
    stored = json.loads((letter / "schema.json").read_text())
    stored["schema"]["reading"] = reading
    (letter / "schema.json").write_text(json.dumps(stored))
    joined = cli("deploy", "join", letter, "--out", tmp_path / "own", "--data", rows)
    assert "older rules" in joined.refusal() and not (tmp_path / "own").exists()
