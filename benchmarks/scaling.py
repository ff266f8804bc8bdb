"""The parts of a round's time, measured in processor seconds, and what they predict for a cluster.

The driver's time is that of this process, with Ray's threads, while two workers serve the nodes.
"""

import argparse
import math
import tempfile
import time
import timeit
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

from fedpriv.cli.common import print_table
from fedpriv.config import load_config
from fedpriv.errors import notices
from fedpriv.numerics.sum_tree import Branch, joined
from fedpriv.plan.frozen import Plan
from fedpriv.runtime.pool import FAN_IN, open_pool
from fedpriv.runtime.ray_launcher import Workers, ray_session
from fedpriv.server import WORKER_IMPORTS
from fedpriv.server.simulation import simulate
from fedpriv.trust.summing.subtotals import Subtotal

HIDDEN = 4000  # units of a wide model, with 75 weights each
CORES = (16, 64, 256, 1000)
LINK_BYTES = 1.25e9  # a second, at 10 Gbit/s
CENTRAL = {"mechanism": "dp-sgd", "epsilon": 8.0, "sampling": "fixed"}
SECURE = CENTRAL | {"trust": "distributed", "honest_nodes": 2}
LOCAL = {"mechanism": "sstq", "epsilon": 4.0}


class Enough(Exception):
    """Testing and the report's plots are no part of a round."""


def round_seconds(
    privacy, nodes, each=1, hidden=None, workers=0, rounds=8, clock=time.process_time
):
    """The median round's time: by default, this process's processor time."""
    cohort, ends = nodes * each, []
    data = {"dataset": "digits", "clients": cohort * rounds, "partition": "resample"}
    config = {
        "seed": 0,
        "data": data | {"nodes": nodes},
        "model": {"name": "mlp", "options": {"hidden": hidden}} if hidden else {"name": "linear"},
        "training": {"rounds": rounds, "clients_per_round": cohort, "eval_every": rounds},
        "privacy": privacy,
    }

    def note(line, _):
        ends.append(clock())
        if line["round"] == rounds - 1:
            raise Enough

    with tempfile.TemporaryDirectory() as out, suppress(Enough), notices(lambda text: False):
        simulate(load_config(config), Path(out), workers=workers, on_round=note)
    return float(np.median(np.diff(ends)))


def call_seconds(calls=2000):
    with open_pool(2) as pool:
        shared = pool.share(0)
        pool.map(max, shared, range(100))
        began = time.process_time()
        pool.map(max, shared, range(calls), depth=2)
        return (time.process_time() - began) / calls


def add_seconds(size=10**6):
    """For each weight of a partial sum that a worker merges."""
    parts = [[Branch(place, 1, Subtotal(np.ones(size)))] for place in range(FAN_IN)]
    return min(timeit.repeat(lambda: joined(parts), number=1, repeat=9)) / (FAN_IN * size)


def driver():
    def slope(privacy, few, many):
        less, more = (round_seconds(privacy, workers=2, **sizes) for sizes in (few, many))
        return more - less

    def by_weight():
        wide = slope(CENTRAL, *({"nodes": n, "hidden": HIDDEN} for n in (20, 120)))
        return (wide / 100 - node) / (75 * HIDDEN)

    def by_report():
        return (
            slope(LOCAL, *({"nodes": 2, "each": n, "rounds": 5} for n in (250_000, 500_000)))
            / 500_000
        )

    with ray_session(2, None, Workers(imports=WORKER_IMPORTS)):
        call = call_seconds()
        with mock.patch.object(Plan, "workers_add", False):
            node = slope(CENTRAL, {"nodes": 100}, {"nodes": 1000}) / 900
            weight, report = by_weight(), by_report()
        left, report_left = by_weight(), by_report()
    add = add_seconds()
    rows = [
        ("call to a worker", call * 1e6, call * 1e6),
        ("node", node * 1e6, node * 1e6),
        ("weight of a node's sum", weight * 1e6, left * 1e6),
        ("SSTQ report", report * 1e6, report_left * 1e6),
    ]
    print_table(("the driver's cost for each", "µs, adding itself", "µs, with the tree"), rows)
    print(f"A worker merges a weight in {add * 1e6:.2g} µs")

    def gain(work, size, reports, cores, tree):
        if not tree:
            each = call + node + size * (weight + 4 / LINK_BYTES)
            return work / (work / cores + cores * each + reports * report)
        levels = math.ceil(math.log(cores, FAN_IN) - 1e-9)
        merging = levels * FAN_IN * size * (add + 8 / LINK_BYTES)
        calls = cores * (call * FAN_IN / (FAN_IN - 1) + node)
        spread = (work + reports * report) / cores + size * weight
        return work / (spread + calls + merging + reports * report_left)

    # Seconds of a whole round's clients on one core, weights in a sum, and reports.
    rounds = [(work, size, 0) for size in (10**4, 10**6) for work in (10, 1000)]
    rows = []
    for work, size, reports in [*rounds, (100, 0, 10**6)]:
        gains = [
            f"{gain(work, size, reports, n, True):.0f} ({gain(work, size, reports, n, False):.0f})"
            for n in CORES
        ]
        rows.append((work, f"{size:,} weights" if size else f"{reports:,} reports", *gains))
    print("\nPredicted speed-up with one node a core, and in brackets without the tree")
    print_table(("a round's work, s", "answers", *map(str, CORES)), rows)


def tree():
    """Whole rounds by the clock, on two workers."""
    rows, wide = [], {"hidden": HIDDEN, "workers": 2, "rounds": 12, "clock": time.perf_counter}
    with ray_session(2, None, Workers(imports=WORKER_IMPORTS)):
        for nodes in (2, 16, 128):
            with_tree = round_seconds(CENTRAL, nodes, **wide)
            with mock.patch.object(Plan, "workers_add", False):
                without = round_seconds(CENTRAL, nodes, **wide)
            rows.append((nodes, without, with_tree, without / with_tree))
    print_table(("nodes", "s a round, the driver adding", "with the tree", "ratio"), rows)


def secure_sum():
    rows = []
    for nodes in (30, 300):
        seconds = round_seconds(SECURE, nodes, hidden=100, rounds=5)
        rows.append((nodes, seconds, seconds / nodes * 1e3))
    print_table(("nodes in a secure sum", "s a round", "ms a node"), rows)


if __name__ == "__main__":
    parts = {"driver": driver, "tree": tree, "secure-sum": secure_sum}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
