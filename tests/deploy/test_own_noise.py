"""Deployed runs in which the nodes choose their clients: distributed and shuffle trust."""

import collections
from pathlib import Path

import pytest

from fedpriv.accounting.shuffle import largest_report_epsilon
from fedpriv.clients.ledger import Ledger
from fedpriv.deploy.layout import Deployment
from fedpriv.errors import FedprivError, InputError
from fedpriv.runs.folder import RunFolder

from .probing import ledgers, stored_keys

pytestmark = pytest.mark.slow

DISTRIBUTED = {
    "privacy.trust": "distributed",
    "privacy.mechanism": "bisr",
    "training.rounds": 8,
    "training.round_timeout": 0.01,
}
SECURE = DISTRIBUTED | {"privacy.honest_nodes": 3}
SHUFFLE = {"privacy.trust": "shuffle", "training.round_timeout": 0.01}


@pytest.mark.parametrize("settings", [DISTRIBUTED, SECURE, SHUFFLE], ids=["h=1", "h=3", "shuffle"])
def test_a_run_that_is_killed_gets_the_same_answers_and_is_paid_once(approved, serve, settings):
    deployment, answers = approved(settings), collections.defaultdict(list)

    def carry(name, round, reply):
        answers[name, round].append(reply.content["fedpriv"]["payload"])
        return reply

    with pytest.raises(KeyboardInterrupt):
        serve(deployment, carry=carry, kill_in=3)
    assert all(map(stored_keys, ledgers(deployment)))
    privacy = serve(deployment, carry=carry)["privacy"]  # with every node started anew
    assert len(answers["a", 3]) == 2 and all(len(set(sent)) == 1 for sent in answers.values())
    assert privacy["trust"] == settings["privacy.trust"]
    for ledger in ledgers(deployment):
        assert 7 < ledger.usage().most.epsilon <= privacy["epsilon"] == 8
        assert not stored_keys(ledger)


def test_a_node_may_miss_rounds_unless_the_sum_is_secure(approved, serve):
    deployment = approved(DISTRIBUTED)
    summary = serve(deployment, online=lambda round: "ab" if round in (3, 8) else "abc")
    assert (summary["absent_nodes"], summary["privacy"]["nodes"]) == (2, 3)
    assert not stored_keys(ledgers(deployment)[2])


def test_a_secure_sum_names_its_missing_node_and_the_last_model_stands(cli, approved, serve):
    deployment = approved(SECURE)
    folder, without_c = RunFolder(deployment.run), {"online": lambda r: "abc" if r < 4 else "ab"}
    with pytest.raises(FedprivError, match="round 4 needs every node, but c is missing"):
        serve(deployment, **without_c)
    last = folder.weights_file.read_bytes()
    assert len(folder.read_metrics()) == 3
    assert "node c is absent" in cli("deploy", "status", deployment.path).out

    assert cli("deploy", "remove", deployment.path, "c").status == 0
    assert serve(deployment)["rounds"] == 3
    assert folder.weights_file.read_bytes() == last
    assert not stored_keys(Ledger.open(deployment.node("a").ledger))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('trust = "distributed"\n', 'trust = "central"\n', "not agreed to distributed"),
        ("honest_nodes = 3", "honest_nodes = 2", "at most honest_nodes = 2"),
        ("epsilon = 8.0", "epsilon = 7.0", "over the owner's cap"),
        ('adjacency = "zero-out"', 'adjacency = "replacement"', "reach ε = 16"),
        (None, None, "c must first approve the roster"),
    ],
)
def test_nobody_pays_until_every_owner_agrees(approved, serve, old, new, cause):
    deployment = approved(SECURE)
    node = deployment.node("c")
    if old is None:
        node.roster.unlink()
    else:
        node.policy.write_text(node.policy.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        serve(deployment)
    assert not any(ledger.usage().clients for ledger in ledgers(deployment))


def test_a_shuffle_solves_for_the_smallest_crowd_that_can_pay(
    cli, operator, enrol, serve, write_table, tmp_path
):
    shuffle = ("--set=privacy.trust=shuffle", "--set=privacy.epsilon=1")
    deployment = operator(*shuffle)
    owners = [enrol(deployment, "north", range(900)), enrol(deployment, "south", range(1500))]
    first = serve(deployment, owners=owners)["privacy"]
    assert first["shuffled_clients"] == 900
    assert first["epsilon_per_report"] == pytest.approx(largest_report_epsilon(1, 900, 1, 1e-5))

    for owner, name, people in zip(owners, ("north", "south"), (1700, 2100), strict=True):
        write_table(owner.node(name).data / f"{name}.csv", range(people))
    cli("deploy", "next", deployment.path, tmp_path / "study.toml", *shuffle)
    second = serve(deployment, owners=owners)
    assert (second["privacy"]["shuffled_clients"], second["reports"]) == (600, 1400)
    assert Ledger.open(owners[1].node("south").ledger).spent("p2000").epsilon <= 1


def test_nodes_run_an_own_schedule_that_their_policy_lists(cli, small, serve, tmp_path):
    (tmp_path / "in_turn.py").write_text(
        "class InTurn:\n"
        "    def cohort(self, round, clients, clients_per_round):\n"
        "        return list(range((round - 1) % 4, clients, 4))\n"
    )
    config = small(DISTRIBUTED).replace({"privacy.sampling": "in_turn:InTurn"})
    (tmp_path / "own.toml").write_text(config.to_toml())
    made = cli("deploy", "init", tmp_path / "own.toml", "--out", tmp_path / "own", "--json").json
    deployment = Deployment.read(Path(made["folder"]))
    assert (deployment.node("a").code / "in_turn.py").exists()
    assert serve(deployment)["privacy"]["sampling"] == "in_turn:InTurn"
