"""The BISR and SSTQ papers' comparisons on CIFAR-10, from a folder of train/CLASS and test/CLASS.

Each run has its own folder under --out, and is resumed if it is there.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import fedpriv
from fedpriv.config import parse_overrides

Run = tuple[str, dict[str, Any]]  # a preset, and what differs from it


def bisr_paper(folder: Path, mechanism: str, rate: float, **privacy: Any) -> Run:
    """The first author's notebook. Its momentum is damped, so its rates are ten times these."""
    return "cifar10-bisr", {
        "data.dataset": folder / "train",
        "data.image_size": 32,
        "data.test": 0.2,
        "data.clients": 40_000,
        "model.name": "vgg",
        "model.options": {},
        "training.clients_per_round": 512,
        "training.learning_rate": rate,
        "training.weight_decay": 1e-4 / rate,
        "training.augment_rotation": 10,
        "training.augment_shift": 0.1,
        "training.augment_erase": 0.5,
        "privacy.mechanism": mechanism,
        "privacy.clip": 10,
        "privacy.sampling": "fixed",
        **{f"privacy.{key}": value for key, value in privacy.items()},
    }


def runs(folder: Path) -> dict[str, Run]:
    own = {"data.folder": folder}
    return {
        "bisr": bisr_paper(folder, "bisr", 0.07, bands=4),
        "dp-sgd": bisr_paper(folder, "dp-sgd", 0.01),
        "bisr-amplified": bisr_paper(folder, "bisr", 0.07, bands=4, sampling="balls-in-bins"),
        "dp-sgd-amplified": bisr_paper(folder, "dp-sgd", 0.01, sampling="poisson"),
        "cifar10-bisr": ("cifar10-bisr", own),
        **{
            name: ("cifar10-sstq", own | {"privacy.mechanism": name})
            for name in ("sstq", "frame-cap", "privunit")
        },
    }


def measure(options: argparse.Namespace, name: str, seed: int) -> str:
    preset, overrides = runs(options.folder)[name]
    overrides |= {"seed": seed, "training.device": options.device}
    if options.device != "cpu":  # more nodes would only make a GPU's batches smaller
        overrides["data.nodes"] = 1
    overrides |= parse_overrides(options.set)
    out = options.out / f"{name}-{seed}"
    summary = fedpriv.run(preset, overrides, out=out, resume=out.exists(), workers=0).summary
    accuracy, epsilon = 100 * summary["accuracy"], summary["privacy"]["epsilon"]
    return f"| {name} | {seed} | {epsilon:.2f} | {accuracy:.1f} |"


def main() -> None:
    names = list(runs(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/cifar10"))
    options = parser.parse_args()
    cells = [(name, seed) for name in options.runs for seed in range(options.seeds)]
    print("| Run | Seed | ε | Accuracy, % |\n|---|--:|--:|--:|", flush=True)
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for line in pool.map(partial(measure, options), *zip(*cells, strict=True)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
