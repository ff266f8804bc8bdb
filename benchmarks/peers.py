"""One central-DP task in fedpriv, pfl and Flower's stock simulation, on the same cores.

Each Fashion-MNIST client takes part once, with one gradient step, and all three add the same noise.
"""

import argparse
import socket
import sys
from functools import partial
from pathlib import Path

from measure import measure, median_of, percent

from fedpriv.accounting.gaussian import gaussian_sigma
from fedpriv.cli.common import print_table
from fedpriv.runtime.pool import usable_cores

PEERS = Path(sys.prefix, "peers")
EPSILON, DELTA = 2.0, 1e-5
RATES = {"linear": 1.0, "convnet": 2.0}


def task_for(model: str, rounds: int, options: argparse.Namespace, seed: int | None = 0) -> dict:
    source = {
        "data": {
            "dataset": "fashion-mnist",
            "clients": options.rounds * options.cohort,
            "examples_per_client": options.examples,
        },
        "model": {"name": model},
        "training": {
            "rounds": rounds,
            "clients_per_round": options.cohort,
            "learning_rate": RATES[model],
            "eval_every": rounds,
        },
        "privacy": {"mechanism": "dp-sgd", "epsilon": EPSILON, "delta": DELTA},
    }
    sigma = gaussian_sigma(EPSILON, DELTA)
    return {
        "source": source,
        "overrides": {"seed": seed},
        "workers": options.workers,
        "sigma": sigma,
    }


def pfl_processes(count: int) -> list[dict]:
    """pfl's guide to fast simulations starts one process a worker, joined by these variables."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "PYTHONPATH": str(PEERS),
        "PFL_PYTORCH_DEVICE": "cpu",
        "PFL_WORKER_ADDRESSES": ",".join(f"127.0.0.1:{port + rank}" for rank in range(count)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [shared | {"PFL_WORKER_RANK": str(rank)} for rank in range(count)]


def compare(model: str, options: argparse.Namespace) -> list[tuple]:
    task, rounds = task_for(model, options.rounds, options), options.rounds
    ours, unseeded, pfl = median_of(
        options.repeats,
        partial(measure, "with_fedpriv", task),
        partial(measure, "with_fedpriv", task_for(model, rounds, options, seed=None)),
        lambda: measure("with_pfl", task, environments=pfl_processes(options.workers)),
    )
    runs = [
        ("fedpriv", rounds, ours),
        ("fedpriv, unseeded", rounds, unseeded),
        ("pfl", rounds, pfl),
    ]
    if short := options.flower_rounds:
        task = task_for(model, short, options)
        runs.append(("Flower", short, measure("with_flower", task)))
        runs.append(("fedpriv", short, measure("with_fedpriv", task)))
    return [
        (
            *(model, name, length, f"{run.rate:,.0f}", f"{ours.rate / run.rate:,.1f}"),
            *(f"{run.start_up:.1f}", percent(run.accuracy)),
        )
        for name, length, run in runs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--cohort", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--examples", type=int, default=1, help="images a client")
    parser.add_argument(
        "--flower-rounds", type=int, default=4, help="fewer, as it is slow; 0 skips"
    )
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not (PEERS / "pfl").exists():
        sys.exit("pfl is not installed: run `make benchmark`, which installs it")
    print_table(
        ("model", "simulator", "rounds", "clients/s", "fedpriv ÷ this", "start-up s", "accuracy"),
        [row for model in options.models for row in compare(model, options)],
    )


if __name__ == "__main__":
    main()
