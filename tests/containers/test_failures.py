"""One run through every kind of failure, arranged so that it cannot end before they are over."""

import json
import sqlite3
import time
from contextlib import closing

ROUNDS, COHORT, EPSILON = 80, 100, 4.0
SETTINGS = {
    "data.clients": ROUNDS * COHORT // 2,  # two reports each, so that a cap can be passed
    "training.rounds": ROUNDS,
    "training.clients_per_round": COHORT,
    "training.round_timeout": 30,
}


def query(path, statement):
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", 60, uri=True)) as database:
        return database.execute(statement).fetchall()


def last_contact(stack, service):
    return int(stack.execute(service, "stat", "--format=%Y", "/tmp/alive").stdout)


def test_training_ends_and_the_ledgers_stay_true(deploy):
    stack = deploy("digits-sstq", "--nodes=a,b", settings=SETTINGS)
    stack.command("up", "--detach")
    stack.next_round(lambda reports: reports == COHORT, "a round with both nodes")
    fleet, b = stack.network("fleet"), stack.container("node-b").id
    server = stack.container("server").id

    stack.crash_after("node-a", "received round")
    stack.next_round(lambda reports: reports < COHORT, "a round without the killed node")
    # With both away the server waits, so rounds are left for the first to come back to.
    stack.run("docker", "network", "disconnect", fleet, b)
    stack.next_round(what="the killed node's return")
    stack.next_round(lambda reports: 0 < reports < COHORT, "a round without the node cut off")
    stack.run("docker", "kill", server)
    assert stack.container("node-a").restarts == 1
    assert stack.command("status", check=False).returncode == 1

    before, moment = stack.rounds(), time.time()
    stack.run("docker", "network", "connect", fleet, b)
    stack.wait(lambda: last_contact(stack, "node-b") > moment, "the other node's return")
    stack.command("up", "--detach")
    stack.next_round(lambda reports: reports == COHORT, "a resumed round with both nodes")

    stack.crash("superlink")
    assert len(stack.rounds()) < ROUNDS
    summary = stack.json("up")
    assert stack.container("superlink").restarts == 1

    rounds = stack.rounds()
    assert [line["round"] for line in rounds] == list(range(1, ROUNDS + 1))
    assert rounds[: len(before)] == before
    assert summary["privacy"]["epsilon"] == EPSILON and summary["absent_nodes"] > 0
    # Every report that the server got is among those that a ledger stored and charged for.
    recorded = dict.fromkeys(range(1, ROUNDS + 1), 0)
    for node in "ab":
        path = stack.deployment.node(node).ledger
        stored = query(path, "SELECT name, reports FROM releases")
        for name, reports in stored:
            recorded[json.loads(name)[1]] += reports
        spends = query(path, "SELECT reports, epsilon FROM clients")
        assert all(reports * EPSILON / 2 == epsilon <= EPSILON for reports, epsilon in spends)
        assert sum(reports for _, reports in stored) == sum(reports for reports, _ in spends)
    assert all(line["reports"] <= recorded[line["round"]] for line in rounds)
    charged = sum(stack.ledger(node).usage().reports for node in "ab")
    assert summary["reports"] <= charged < ROUNDS * COHORT
