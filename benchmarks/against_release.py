"""federation.py's runs and `fashion-bisr`, in turns with an earlier release."""

import argparse
import statistics
from pathlib import Path

from measure import measure

from fedpriv.cli.common import print_table
from fedpriv.runtime.pool import usable_cores

HERE = Path(__file__).resolve().parents[1]
_LARGE = {"model.name": "mlp", "model.options.hidden": 1280, "training.rounds": 6}
_LARGE |= {"training.clients_per_round": 200, "training.eval_every": 6}
RUNS = {
    "fashion-sstq": ("fashion-sstq", {}),
    "fashion-frame-cap": ("fashion-frame-cap", {}),
    "fashion-bisr": ("fashion-bisr", {}),
    "million-clients": ("fashion-sstq-million", {}),
    "million-parameters-sstq": ("fashion-sstq", _LARGE),
    "million-parameters-bisr": (
        "fashion-sstq",
        _LARGE | {"privacy.mechanism": "bisr", "privacy.options": {}},
    ),
}


def compared(name: str, options: argparse.Namespace) -> tuple:
    """The median rate and whole time of each side. Who goes first alternates."""
    source, overrides = RUNS[name]
    overrides = overrides | ({"training.rounds": options.rounds} if options.rounds else {})
    task = {"source": source, "overrides": overrides, "workers": options.workers}
    runs = {HERE: [], options.release.resolve(): []}
    for turn in range(options.repeats):
        for checkout in list(runs)[:: -1 if turn % 2 else 1]:
            runs[checkout].append(measure("with_fedpriv", task, checkout=checkout))
    row = [name]
    for figure in ("rate", "seconds"):
        ours, theirs = (statistics.median(getattr(r, figure) for r in own) for own in runs.values())
        row += [f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}"]
    turns = [ours.rate / theirs.rate for ours, theirs in zip(*runs.values(), strict=True)]
    return (*row[:4], f"{min(turns):.2f} to {max(turns):.2f}", *row[4:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a folder that holds an earlier release")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, help="shortens the runs of both sides")
    options = parser.parse_args()
    if not (options.release / "benchmarks/runners").is_dir() or options.release.samefile(HERE):
        parser.error(f"{options.release} holds no other fedpriv: make it with `git worktree add`")
    beside = ("the release's", "ratio")
    header = ("run", "reports/s", *beside, "by turn", "whole s", *beside)
    print_table(header, [compared(name, options) for name in options.only])


if __name__ == "__main__":
    main()
