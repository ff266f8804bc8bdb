"""Accuracy of the central-DP mechanisms on Fashion-MNIST, with the same tuning for each.

Every arm is the `fashion-bisr` preset with a few keys changed. It tries the same number of learning
rates on one seed, keeps the best on validation clients, and is then tested on other seeds.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from fedpriv.config import load_config
from fedpriv.noise.mechanisms import CENTRAL_MECHANISMS
from fedpriv.server.simulation import simulate

TUNING_SEED = 100
COMMON = {
    "calibration.epsilon": None,
    "calibration.delta": None,
    "data.nodes": 1,
    "training.eval_every": 10**6,
}


@dataclass(frozen=True)
class Study:
    overrides: dict
    arms: list[tuple[str, str]]
    first_rate: float
    rate_ratio: float
    tries: int
    seeds: int


STUDIES = {
    "linear": Study(
        {},
        [
            *((name, "fixed") for name in CENTRAL_MECHANISMS),
            *((name, "balls-in-bins") for name in CENTRAL_MECHANISMS),
            ("dp-sgd", "poisson"),
            ("none", "fixed"),
        ],
        first_rate=0.25,
        rate_ratio=1.6,
        tries=4,
        seeds=4,
    ),
    "convnet": Study(
        {"model.name": "convnet", "privacy.epsilon": 9.0, "training.momentum": 0.9},
        [
            ("dp-sgd", "fixed"),
            ("bisr", "fixed"),
            ("dp-sgd", "poisson"),
            ("dp-sgd", "balls-in-bins"),
            ("bisr", "balls-in-bins"),
        ],
        first_rate=0.15,
        rate_ratio=1.8,
        tries=5,
        seeds=4,
    ),
}


def summary_of(overrides: dict, log: Path) -> dict:
    """One run's summary. Finished runs are read from the log, so the script can be restarted."""
    config = load_config("fashion-bisr", COMMON | overrides)
    for line in log.read_text().splitlines() if log.exists() else []:
        if (entry := json.loads(line))["config"] == config.as_dict():
            return entry["summary"]
    print(f"running {overrides}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        summary = simulate(config, Path(folder) / "run", workers=0).summary
    with log.open("a") as file:
        file.write(json.dumps({"config": config.as_dict(), "summary": summary}) + "\n")
    return summary


def tuned_rate(study: Study, arm: dict, log: Path) -> tuple[float, bool]:
    """Climb the ladder from the same two rungs. Also says whether the best rung is an end one."""

    def rate(rung: int) -> float:
        return float(f"{study.first_rate * study.rate_ratio**rung:.2g}")

    def score(rung: int) -> float:
        tuning = {"seed": TUNING_SEED, "data.validation": 0.2, "training.learning_rate": rate(rung)}
        return summary_of(arm | tuning, log)["validation"]["accuracy"]

    scores = {rung: score(rung) for rung in (0, 1)}
    while len(scores) < study.tries:
        low, high = min(scores), max(scores)
        rung = low - 1 if scores[low] > scores[high] else high + 1
        scores[rung] = score(rung)
    best = max(scores, key=scores.get)
    return rate(best), best in (min(scores), max(scores))


def row(study: Study, mechanism: str, sampling: str, log: Path) -> str:
    arm = study.overrides | {"privacy.mechanism": mechanism, "privacy.sampling": sampling}
    rate, at_end = tuned_rate(study, arm, log)
    arm["training.learning_rate"] = rate
    runs = [summary_of(arm | {"seed": seed}, log) for seed in range(study.seeds)]
    privacy, accuracies = runs[0]["privacy"], [100 * run["accuracy"] for run in runs]
    noise = [privacy.get(name) for name in ("bands", "noise_multiplier", "rmse")]
    cells = [
        f"`{mechanism}`",
        f"`{sampling}`",
        *("–" if value is None else f"{value:.4g}" for value in noise),
        f"{rate:g}{'*' * at_end}",
        f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--log", type=Path, default=Path("runs/central_accuracy.jsonl"))
    arguments = parser.parse_args()
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    study = STUDIES[arguments.study]
    print("| Mechanism | Sampling | Bands | Multiplier | `rmse` | Rate | Accuracy, % |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for mechanism, sampling in study.arms:
        print(row(study, mechanism, sampling, arguments.log), flush=True)
    print(
        f"\nMean ± standard deviation of {study.seeds} seeds. *: the last rate tried on its side."
    )


if __name__ == "__main__":
    main()
