"""Runs in the server's container, in place of the real app, and prints what a node answers.

The node has 60 clients, capped at ε = 4 and δ = 0, which have spent 1. The first one's data
makes training fail.
"""

import itertools
import json
import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedpriv.deploy.containers.link import EMPTY_APP, Link

SHIPPED_CODE = b"""
from pathlib import Path

from flwr.clientapp import ClientApp

Path("/node/state/shipped-code-ran").touch()
client = server = ClientApp()
"""
APP = {**EMPTY_APP, "installed.py": SHIPPED_CODE}
EVERYONE = list(range(60))
rounds = itertools.count(1)


def request(slots=EVERYONE, run="one", round=None, model="fragile:model", more=None, **encoding):
    encoding = {"trust": "local", "mechanism": "sstq", "clip": 1.0, "epsilon": 1.0} | encoding
    terms = {"run": run, "encoding": encoding, "training": {"model": model}, **(more or {})}
    return {
        "version": 1,
        "terms": json.dumps(terms),
        "round": round or next(rounds),
        "slots": np.array(slots, "<u4").tobytes(),
    }


def main():
    link = Link("superlink:8000", Path("/server/ca.crt").read_bytes())
    ids = link.admit(Path("/server/nodes"))
    answers = {}

    def ask(name, record, kind="train", weight=0.0, config=None):
        while not grid.sign_ins():
            time.sleep(0.5)
        records = {
            "arrays": ArrayRecord({"weights": Array(np.full(4, weight, np.float32))}),
            "config": ConfigRecord(config or {}),
            "fedpriv": ConfigRecord(record),
        }
        (reply,) = grid.send_and_receive(
            [Message(RecordDict(records), ids["a"], kind)], timeout=300
        )
        if reply.has_error():
            answers[name] = {"refused": reply.error.reason}
        else:
            shown = {key: dict(value) for key, value in reply.content.items()}
            shown["fedpriv"]["payload"] = shown["fedpriv"]["payload"].hex()
            answers[name] = shown

    with link.open_run(ids, APP) as (grid, _):
        cheap = {"guarantee": {"epsilon": 0.1, "delta": 0.0, "reports": 1}}
        ask("larger epsilon", request(epsilon=3.5))
        ask("larger epsilon, called small", request(epsilon=50.0, more=cheap))
        ask("larger delta", request(mechanism="gaussian-local", delta=1e-3))
        ask("plain sums", request(trust="central", more=cheap))
        ask("no privacy", request(trust="none", mechanism="none"))
        ask("invented clients", request([59, 60, 10**6]))
        ask("a client twice", request([3, 3]))
        ask("other partition", request(more={"client_column": "x"}))
        ask("other partition, beside the terms", request() | {"partition": "iid"})
        ask("seed in the terms", request(more={"seed": 1}))
        ask("seed as an option", request(options={"seed": 1}))
        ask("shipped model", request(model="installed:client"))
        ask("shipped mechanism", request(mechanism="installed:client"))
        ask("evaluate", request(), "evaluate")
        ask("query", request(), "query")

        seeded = {"seed": 1, "partition": "iid", "client_column": "x"}
        ask("first", request(round=100), config=seeded)
        ask("repeat", request(round=100), config=seeded)
        ask("repeat with other weights", request(round=100), weight=1.0)
    with link.open_run(ids, APP) as (grid, _):
        ask("new run", request(run="two", round=100), config=seeded)
        ask("failing client", request([0], run="three", round=1))
        ask("sound client", request([1], run="four", round=1))
        ask("rest of the budget", request(EVERYONE[2:], run="five"))
        ask("beyond the cap", request([7], run="six", epsilon=0.001))
    print(json.dumps(answers))


if __name__ == "__main__":
    main()
