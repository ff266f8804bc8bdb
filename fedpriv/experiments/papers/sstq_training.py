"""SSTQ's claims about training: a net with one hidden layer, and one report from each client."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from fedpriv.compressors.protocol import Analysed
from fedpriv.compressors.registry import make_compressor
from fedpriv.experiments.papers.claims import (
    Claim,
    Criterion,
    Evidence,
    FigureTable,
    OverSeeds,
    percent,
    seeds_in_words,
    training_curves,
)
from fedpriv.experiments.papers.workbench import RunFigures, Workbench, on_equal_seeds
from fedpriv.reports.plots import Axis, Plot

_EPSILON = 4.0
_COHORT = 1000
_COMPRESSORS = ("sstq", "sqkr", "privunit", "vqsgd", "frame-cap")


@dataclass(frozen=True)
class _Task:
    """Validation clients chose the learning `rates`, which are in the order of `_COMPRESSORS`."""

    title: str
    data: Mapping[str, Any]
    hidden: int
    rates: tuple[float, ...]

    def runs(self, bench: Workbench, compressor: str) -> list[RunFigures]:
        name, rounds = self.data["dataset"], self.data["clients"] // _COHORT
        tables = {
            "data": self.data,
            "model": {"name": "mlp", "options": {"hidden": self.hidden}},
            "training": {
                "rounds": rounds,
                "clients_per_round": _COHORT,
                "learning_rate": self.rates[_COMPRESSORS.index(compressor)],
                "eval_every": rounds // 10,
            },
            "privacy": {"mechanism": compressor, "epsilon": _EPSILON, "clip": 1.0},
        }
        keys, seeds = bench.training.data.keys(name), 2 if bench.quick else 3
        return bench.train(f"{name}-{compressor}", tables, keys, seeds)


_FULL = (
    _Task(
        "Fashion-MNIST",
        {"dataset": "fashion-mnist", "clients": 60_000, "partition": "iid"},
        hidden=32,
        rates=(0.4, 0.4, 0.8, 0.4, 0.8),
    ),
    _Task(
        "CIFAR-10",
        {"dataset": "cifar10", "clients": 50_000, "partition": "iid"},
        hidden=10,
        rates=(0.2, 0.2, 0.4, 0.2, 0.4),
    ),
)
_STAND_IN = _Task(
    "Digits",
    {"dataset": "digits", "clients": 20_000, "partition": "resample"},
    hidden=16,
    rates=(1.0, 1.0, 2.0, 1.0, 2.0),
)
_NEEDS = tuple(task.data["dataset"] for task in _FULL)

Results = dict[str, dict[str, list[RunFigures]]]  # by the task's title, and then by compressor


def _train(bench: Workbench, *compressors: str) -> tuple[Results, str]:
    tasks = [_STAND_IN] if bench.quick else _FULL
    results = {
        task.title: on_equal_seeds({name: task.runs(bench, name) for name in compressors})
        for task in tasks
    }
    firsts = {title: (own["sstq"][0], len(own["sstq"])) for title, own in results.items()}
    sizes = "; ".join(
        f"on {title}, {run.parameters:,} weights, {run.clients:,} clients and "
        f"{seeds_in_words(seeds)}"
        for title, (run, seeds) in firsts.items()
    )
    method = (
        f"A net with one hidden layer: {sizes}. Each client has one image and reports once at "
        f"ε = {_EPSILON:g}, in rounds of {_COHORT:,}. These sizes are our own choice."
        f"{bench.training.changes}"
    )
    return results, method


def _lead(results: Results, name: str, rival: str) -> OverSeeds:
    """In points of accuracy, seed by seed, on the task where it is least."""
    leads = (OverSeeds.of(percent(own[name]) - percent(own[rival])) for own in results.values())
    return min(leads, key=lambda lead: lead.mean)


def _excess_error(results: Results, rival: str) -> float:
    """The error of an SSTQ report ÷ the rival's, by their formulas."""
    dim = next(iter(results.values()))[rival][0].parameters
    own, other = (make_compressor(n, dim=dim, epsilon=_EPSILON, seed=0) for n in ("sstq", rival))
    return cast(Analysed, own).error / cast(Analysed, other).error


_curves = partial(training_curves, looks=_COMPRESSORS)


def _table(results: Results, *compressors: str) -> FigureTable:
    header = [f"{title}: {what}" for title in results for what in ("bits", "accuracy, %")]
    rows = [[name] for name in compressors]
    for own in results.values():
        for name, row in zip(compressors, rows, strict=True):
            row += [f"{own[name][0].bits:,}", f"{OverSeeds.of(percent(own[name])):.1f}"]
    return FigureTable(["Compressor", *header], rows)


_MATCHES = Criterion("SSTQ's accuracy − SQKR's, in points, at worst", "about 0", -2, style=".1f")
_FEWER_BITS = Criterion("SSTQ's bits ÷ SQKR's", "about 1/3", high=0.4)
_DIVERGES = Criterion(
    "vqSGD's last loss ÷ that of guessing, at worst", "diverges", 10, style=",.0f"
)


def _against_sqkr(bench: Workbench) -> Evidence:
    shown = ("sstq", "sqkr", "vqsgd")
    results, method = _train(bench, *shown)
    bits = [(own["sstq"][0].bits or 0) / (own["sqkr"][0].bits or 1) for own in results.values()]
    losses = [
        OverSeeds.of([run.loss / np.log(10) for run in own["vqsgd"]]) for own in results.values()
    ]
    plots = []
    for title, own in results.items():
        learners = {name: runs for name, runs in own.items() if runs is not own["vqsgd"]}
        plots += [
            Plot(_curves(learners, "losses"), Axis("round"), Axis("test loss"), title),
            Plot(_curves(own, "losses"), Axis("round"), Axis("test loss", log=True), title),
        ]
    return Evidence(
        {
            _MATCHES: _lead(results, "sstq", "sqkr"),
            _FEWER_BITS: OverSeeds(max(bits)),
            _DIVERGES: min(losses, key=lambda loss: loss.mean),
        },
        method,
        plots,
        _table(results, *shown),
        {
            _MATCHES: f"An SSTQ report has {_excess_error(results, 'sqkr'):.2f} times SQKR's "
            "error, so the gap is likely to be chance: this much noise leaves seeds far apart."
        },
    )


_NEAR_PRIVUNIT = Criterion(
    "SSTQ's accuracy − PrivUnit's, in points, at worst", "within 1", -1, style=".1f"
)


def _against_privunit(bench: Workbench) -> Evidence:
    results, method = _train(bench, "sstq", "privunit", "frame-cap")
    excess = _excess_error(results, "privunit")
    axes = Axis("round"), Axis("test accuracy", percent=True)
    return Evidence(
        {_NEAR_PRIVUNIT: _lead(results, "sstq", "privunit")},
        method,
        [Plot(_curves(own, "accuracies"), *axes, title) for title, own in results.items()],
        _table(results, "sstq", "privunit", "frame-cap"),
        {
            _NEAR_PRIVUNIT: f"An SSTQ report has {excess:.1f} times PrivUnit's error, so it needs "
            "that many times the clients. The gap closes only where there are so many that noise "
            "no longer sets the accuracy."
        },
        "Beyond the paper: for fedpriv's frame-cap, which has PrivUnit's error, the same figure "
        f"is {_lead(results, 'frame-cap', 'privunit'):.1f}.",
    )


CLAIMS = (
    Claim(
        "sstq-sqkr",
        "On dense nets, SSTQ matches SQKR in about a third of the bits, while vqSGD diverges",
        (_MATCHES, _FEWER_BITS, _DIVERGES),
        _against_sqkr,
        _NEEDS,
    ),
    Claim(
        "sstq-privunit",
        "SSTQ is within 1% of PrivUnit",
        (_NEAR_PRIVUNIT,),
        _against_privunit,
        _NEEDS,
    ),
)
