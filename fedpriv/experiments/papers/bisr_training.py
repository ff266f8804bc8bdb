"""BISR's claims about training at ε = 9: amplified BISR beside amplified DP-SGD."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.config import IN_MEMORY, Source, load_config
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
from fedpriv.experiments.papers.data_sets import IMDB
from fedpriv.experiments.papers.workbench import RunFigures, Unfinished, Workbench, on_equal_seeds
from fedpriv.reports.plots import Axis, Plot, Series

_PRIVACY = {"privacy.epsilon": 9.0, "privacy.delta": 1e-5}
_DP_SGD = {"privacy.mechanism": "dp-sgd", "privacy.sampling": "poisson", "privacy.bands": None}
_AXES = Axis("round"), Axis("test accuracy", percent=True)
# The paper's Table 1: the accuracy after 1, 5 and 10 of its 10 epochs.
_PAPER_SHARES = (0.1, 0.5, 1.0)
_PAPER_CURVES = {"BISR": (0.323, 0.528, 0.618), "DP-SGD": (0.127, 0.398, 0.446)}


@dataclass(frozen=True)
class _Pair:
    """A config for BISR, and the learning rate with which DP-SGD takes its place."""

    name: str
    source: Source
    rival_rate: float
    keys: Mapping[str, Any] = field(default_factory=dict)
    seeds: int = 1

    def train(self, bench: Workbench, rows: Any = None) -> dict[str, list[RunFigures]]:
        keys = {**self.keys, **_PRIVACY, **bench.training.data.keys(self.name)}
        rival = keys | _DP_SGD | {"training.learning_rate": self.rival_rate}
        seeds = 2 if bench.quick else self.seeds
        runs = {"BISR": bench.train(f"{self.name}-bisr", self.source, keys, seeds, rows)}
        with suppress(Unfinished):  # BISR's run is worth showing by itself
            runs["DP-SGD"] = bench.train(f"{self.name}-dp-sgd", self.source, rival, seeds, rows)
        return on_equal_seeds(runs)


def _stand_in(data: Mapping[str, Any], model: str, rate: float) -> dict[str, Any]:
    return {
        "data": data,
        "model": {"name": model},
        "training": {
            "rounds": 50,
            "clients_per_round": 140,
            "learning_rate": rate,
            "momentum": 0.9,
            "eval_every": 5,
        },
        "privacy": {"mechanism": "bisr", "sampling": "balls-in-bins", "bands": 4, "clip": 1.0},
    }


def _sizes(bench: Workbench, runs: Mapping[str, list[RunFigures]]) -> str:
    first = runs["BISR"][0]
    return (
        f"{first.parameters:,} trained weights, {first.clients:,} clients with one example each, "
        f"{first.rounds[-1]:,} rounds, ε = 9, δ = 10⁻⁵ and {seeds_in_words(len(runs['BISR']))}. "
        "BISR is amplified by balls-in-bins sampling, and DP-SGD by Poisson sampling."
        f"{bench.training.changes}"
    )


def _lead(runs: Mapping[str, list[RunFigures]]) -> OverSeeds | None:
    own, *rivals = map(percent, runs.values())
    return OverSeeds.of(own - rivals[0]) if rivals else None


def _table(runs: Mapping[str, list[RunFigures]]) -> FigureTable:
    rows = [
        [name, f"{own[0].privacy['rmse']:.3g}", f"{OverSeeds.of(percent(own)):.1f}"]
        for name, own in runs.items()
    ]
    return FigureTable(["Noise", "Its RMSE", "Accuracy, %"], rows)


_REACHES = Criterion("BISR's accuracy, %", "61.8 ± 0.3", 58, style=".1f", full_only=True)
_LEADS = Criterion("Its lead over DP-SGD, in points", "17.2, over 44.6 ± 0.7", 5, style=".1f")
_SHORT = "The stand-in is too short a run for independent noise to pile up."
_POINTS = (
    "The paper's points are after 1, 5 and 10 of its 10 passes, drawn at those shares of ours."
)
_CIFAR = _Pair("cifar10", "cifar10-bisr", rival_rate=0.15)
_DIGITS = _Pair("digits", _stand_in({"clients": 1400}, "convnet", 0.8), rival_rate=0.8)


def _convnet(bench: Workbench) -> Evidence:
    runs = (_DIGITS if bench.quick else _CIFAR).train(bench)
    series, task = training_curves(runs, "accuracies"), "A small convnet on digits stands in"
    if not bench.quick:
        places = [share * runs["BISR"][0].rounds[-1] for share in _PAPER_SHARES]
        series += [
            Series(f"{name} in the paper", places, values, style="points", look=look)
            for look, (name, values) in enumerate(_PAPER_CURVES.items())
        ]
        task = "The preset cifar10-bisr, which has the paper's net and our own training settings"
    return Evidence(
        {_REACHES: OverSeeds.of(percent(runs["BISR"])), _LEADS: _lead(runs)},
        f"{task}: {_sizes(bench, runs)}",
        [Plot(series, *_AXES, "Digits" if bench.quick else "CIFAR-10")],
        _table(runs),
        {_LEADS: _SHORT} if bench.quick else {},
        "" if bench.quick else _POINTS,
    )


def _invented_reviews(count: int, seed: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The counts of 200 words in reviews of 40, where each word leans a little to one verdict."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    chances = np.exp(np.outer(labels - 0.5, np.linspace(-0.7, 0.7, 200)))
    counts = rng.multinomial(40, chances / chances.sum(axis=1, keepdims=True))
    return (counts - 0.2).astype(np.float32), labels


_AHEAD = Criterion("BISR's lead over DP-SGD, in points", "ahead, with BERT-base", 0.5, style=".1f")
_REVIEWS = _Pair(IMDB, "imdb-pretrained", 0.1, {"data.public": True}, seeds=3)
_IN_MEMORY = {"dataset": IN_MEMORY, "public": True}
_INVENTED = _Pair("reviews", _stand_in(_IN_MEMORY, "linear", 0.03), 0.03)


def _reviews(bench: Workbench) -> Evidence:
    if bench.quick:
        runs = _INVENTED.train(bench, (_invented_reviews(1400, 0), _invented_reviews(2000, 1)))
        task = "A linear model on the word counts of invented reviews stands in"
    else:
        runs, encoder = _REVIEWS.train(bench), load_config(_REVIEWS.source).model.features
        task = f"In place of BERT-base, a linear head on the frozen {encoder} (imdb-pretrained)"
    return Evidence(
        {_AHEAD: _lead(runs)},
        f"{task}: {_sizes(bench, runs)}",
        [
            Plot(
                training_curves(runs, "accuracies"),
                *_AXES,
                "Invented reviews" if bench.quick else "IMDB",
            )
        ],
        _table(runs),
        {
            _AHEAD: "The stand-in trains so few weights that either noise costs little at ε = 9. "
            "The paper fine-tunes BERT-base, so this does not refute it."
        },
    )


CLAIMS = (
    Claim(
        "bisr-cifar10",
        "A convnet on CIFAR-10 at ε = 9 reaches 61.8% with amplified BISR, and 44.6% with DP-SGD",
        (_REACHES, _LEADS),
        _convnet,
        (_CIFAR.name,),
    ),
    Claim(
        "bisr-imdb",
        "With BERT on IMDB at ε = 9, BISR is ahead of DP-SGD",
        (_AHEAD,),
        _reviews,
        (IMDB,),
    ),
)
