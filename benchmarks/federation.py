"""SSTQ on Fashion-MNIST: the platform's overhead, and how time and memory grow."""

import argparse
from collections.abc import Callable
from functools import partial

from measure import Measurement, measure, median_of, percent

from fedpriv.cli.common import print_table
from fedpriv.runtime.pool import usable_cores


def task(options: argparse.Namespace, source: str, overrides: dict | None = None) -> dict:
    overrides = {"training.device": options.device, **(overrides or {})}
    return {"source": source, "overrides": overrides, "workers": options.workers}


def show(runs: dict[str, Measurement]) -> None:
    print_table(
        ("run", "reports", "reports/s", "start-up s", "whole s", "peak MB", "accuracy"),
        [
            (
                *(name, f"{run.clients:,}", f"{run.rate:,.0f}", f"{run.start_up:.1f}"),
                *(f"{run.seconds:.1f}", run.megabytes, percent(run.accuracy)),
            )
            for name, run in runs.items()
        ],
    )


def against_bare_loop(
    options: argparse.Namespace, preset: str, repeats: int, trials: dict[str, Callable]
) -> list[Measurement]:
    bare_loop = partial(measure, "with_bare_loop", task(options, preset))
    *ours, bare = median_of(repeats, *trials.values(), bare_loop)
    runs = dict(zip(trials, ours, strict=True))
    show(runs | {"bare loop": bare})
    for name, run in runs.items():
        print(f"{name} ÷ bare loop: {run.rate / bare.rate:.0%}")
    return ours


def overhead(options: argparse.Namespace) -> None:
    """`fashion-sstq` beside a bare loop, and beside Flower's runtime with one client a node."""
    # The bare loop tests nothing. Its runs last seconds, so they need more repeats than others.
    tested_once = task(options, "fashion-sstq", {"training.eval_every": 60})
    trials = {
        "fashion-sstq": partial(measure, "with_fedpriv", task(options, "fashion-sstq")),
        "tested once": partial(measure, "with_fedpriv", tested_once),
    }
    ours, _ = against_bare_loop(options, "fashion-sstq", 3 * options.repeats, trials)
    one_each = {"data.nodes": 1000, "training.rounds": 4}
    stock = measure("with_stock_runtime", task(options, "fashion-sstq", one_each))
    show({"Flower's runtime": stock})
    whole = ours.clients / ours.seconds
    print(f"rate ÷ Flower's: {ours.rate / stock.rate:.0f}")
    print(
        f"the same, counting start-up and shutdown against fedpriv alone: {whole / stock.rate:.0f}"
    )


def scaling(options: argparse.Namespace) -> None:
    """Ten times the clients, in the same number of rounds."""

    def trial(clients: int):
        keys = {"data.clients": clients, "training.clients_per_round": clients // 60}
        resampled = task(options, "fashion-sstq", keys | {"data.partition": "resample"})
        return partial(measure, "with_fedpriv", resampled, memory=True)

    few, many = median_of(options.repeats, trial(60_000), trial(600_000))
    show({"60,000 clients": few, "600,000 clients": many})
    print(
        f"time × {many.seconds / few.seconds:.1f} (× {10 * few.rate / many.rate:.1f} without "
        f"start-up), memory × {many.megabytes / few.megabytes:.2f}"
    )


def million_clients(options: argparse.Namespace) -> None:
    name = "fashion-sstq-million"
    ours = partial(measure, "with_fedpriv", task(options, name), memory=True)
    against_bare_loop(options, name, options.repeats, {name: ours})


def frame_cap(options: argparse.Namespace) -> None:
    tasks = {
        "shared-cap": task(options, "fashion-frame-cap", {"privacy.mechanism": "shared-cap"}),
        **{name: task(options, name) for name in ("fashion-frame-cap", "fashion-sstq")},
    }
    runs = median_of(
        options.repeats, *(partial(measure, "with_fedpriv", t) for t in tasks.values())
    )
    show(dict(zip(tasks, runs, strict=True)))
    print(f"shared-cap ÷ frame-cap: {runs[0].rate / runs[1].rate:.0%}")


def million_parameters(options: argparse.Namespace) -> None:
    """A dense net of 1,017,610 weights, for a few rounds under each trust model."""
    keys = {"model.name": "mlp", "model.options.hidden": 1280, "training.rounds": 6}
    keys |= {"training.clients_per_round": 200, "training.eval_every": 6}
    runs = {}
    for mechanism in ("sstq", "bisr"):
        chosen = task(options, "fashion-sstq", keys | {"privacy.mechanism": mechanism})
        if mechanism == "bisr":
            chosen["overrides"]["privacy.options"] = {}
        runs[mechanism] = measure("with_fedpriv", chosen, memory=True)
    show(runs)


PARTS = {
    "overhead": overhead,
    "frame-cap": frame_cap,
    "scaling": scaling,
    "million-clients": million_clients,
    "million-parameters": million_parameters,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="fedpriv's side")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.only:
        print(f"\n{name}")
        PARTS[name](options)


if __name__ == "__main__":
    main()
