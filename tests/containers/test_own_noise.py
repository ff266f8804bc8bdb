"""Three nodes train digits under distributed and shuffle trust, through kills in mid-round."""

import collections
import json
from pathlib import Path

import pytest

from fedpriv.deploy.owner.consent import change_policy

ROUNDS, NODES = 12, "abc"
SIZE = {
    "data.clients": 36_000,
    "training.rounds": ROUNDS,
    "training.clients_per_round": 3000,
    "privacy.epsilon": 2.0,
}
DISTRIBUTED = {"privacy.trust": "distributed", "privacy.mechanism": "bisr"}
STUDIES = {
    "h=1": DISTRIBUTED | {"privacy.sampling": "balls-in-bins"},
    "h=3": DISTRIBUTED | {"privacy.honest_nodes": 3},
    "shuffle": {"privacy.trust": "shuffle", "privacy.mechanism": "frame-cap"},
}
CONSENT = {
    "trust": ["distributed", "shuffle"],
    "honest_nodes": 3,
    "mechanisms": ["bisr", "frame-cap"],
    "epsilon": 6.0,
    "delta": 1e-4,
    "adjacency": "zero-out",
}


@pytest.fixture(scope="module")
def stack(deploy, tmp_path_factory):
    stack, folder = deploy("digits-sstq", settings=SIZE), tmp_path_factory.mktemp("files")
    for name in NODES:
        change_policy(stack.deployment.node(name), CONSENT)
    stack.command("roster", "--out", folder / "roster.json")
    stack.command("approve", folder / "roster.json")
    script = Path(__file__).with_name("recording_node.py")
    node = {"volumes": [f"{script}:/recording_node.py:ro"], "command": "python /recording_node.py"}
    stack.recording = folder / "recording.yml"
    stack.recording.write_text(json.dumps({"services": {f"node-{n}": node for n in NODES}}))
    return stack


def crash_while_held(stack, state, round, service):
    """The node has stored its answer to the round, and not sent it yet."""
    stack.wait((state / "held").exists, f"the answer to round {round}")
    assert len(stack.rounds()) == round - 1
    stack.crash(service)
    for name in ("held", f"hold-{round}"):
        (state / name).unlink()


@pytest.mark.parametrize("study", STUDIES)
def test_the_run_ends_and_no_round_has_two_answers(stack, study):
    settings = [f"--set={key}={value}" for key, value in (SIZE | STUDIES[study]).items()]
    stack.command("next", "digits-sstq", "--abandon", *settings)
    states = {name: stack.deployment.node(name).state for name in NODES}
    for name in NODES:
        (states[name] / "sent").unlink(missing_ok=True)
    (states["a"] / "hold-2").touch()
    (states["b"] / "hold-4").touch()
    stack.command("up", "--detach", "--override", stack.recording)

    crash_while_held(stack, states["a"], 2, "node-a")
    crash_while_held(stack, states["b"], 4, "server")
    summary = stack.json("up", "--override", stack.recording)

    assert [line["round"] for line in stack.rounds()] == list(range(1, ROUNDS + 1))
    assert summary["accuracy"] > 0.7 and summary["privacy"]["epsilon"] == 2
    assert summary["privacy"]["trust"] == STUDIES[study]["privacy.trust"]
    sent = collections.defaultdict(list)
    for name in NODES:
        for _, round, answer in map(str.split, (states[name] / "sent").read_text().splitlines()):
            sent[name, int(round)].append(answer)
        last = stack.json("ledger", name)["studies"][-1]
        assert 1.9 < last["epsilon"] <= 2 and last["clients"] == 12_000
    assert all(len(set(answers)) == 1 for answers in sent.values())
    assert len(sent["b", 4]) > 1
    assert (len(sent["a", 2]) > 1) == (study == "h=3")  # else the round went on without it
