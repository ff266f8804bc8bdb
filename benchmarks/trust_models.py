"""The four trust models on one task: Fashion-MNIST, 60,000 clients of one image, ε = 1.

python benchmarks/trust_models.py accuracy    # three seeds of each
python benchmarks/trust_models.py speed       # the secure sum against a trusted server
"""

import argparse
import logging
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fedpriv
from fedpriv.cli.common import print_table

SEEDS = (0, 1, 2)
LOCAL = {"privacy.trust": "local", "privacy.delta": None, "training.learning_rate": 0.06}
CENTRAL = {"privacy.trust": "central", "privacy.honest_nodes": None}
SECURE_SUM = {"privacy.honest_nodes": 3}
ARMS = {
    "local": ("fashion-shuffle", LOCAL),
    "shuffle": ("fashion-shuffle", {}),
    "distributed, h = 1": ("fashion-distributed", {}),
    "distributed, h = 3": ("fashion-distributed", SECURE_SUM),
    "central": ("fashion-distributed", CENTRAL),
}


def accuracy() -> None:
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    rows = []
    for name, (preset, keys) in ARMS.items():
        found = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as folder:
                run = fedpriv.run(preset, keys | {"seed": seed}, out=folder, workers=0)
                found.append(100 * run.summary["accuracy"])
        rows.append((name, f"{statistics.mean(found):.2f} ± {statistics.stdev(found):.2f}"))
    print_table(("trust", "accuracy, %"), rows)


def whole_command(keys: dict) -> tuple[float, float]:
    """Wall and processor seconds of a fresh process, planning and start-up included."""
    settings = [f"--set={key}={'' if value is None else value}" for key, value in keys.items()]
    program = [Path(sys.executable).with_name("fedpriv"), "run", "fashion-distributed"]
    with tempfile.TemporaryDirectory() as folder:
        began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [*program, *settings, "--workers=0", f"--out={folder}"]
        subprocess.run(command, check=True, capture_output=True)
        now = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        return time.perf_counter() - began, now - used


def speed(turns: int = 5) -> None:
    pairs = [(whole_command(CENTRAL), whole_command(SECURE_SUM)) for _ in range(turns)]
    rows = []
    for clock, name in enumerate(("wall", "processor")):
        central, secure = (statistics.median(pair[arm][clock] for pair in pairs) for arm in (0, 1))
        ratio = statistics.median(pair[1][clock] / pair[0][clock] for pair in pairs)
        rows.append((name, central, secure, ratio))
    print_table(("seconds", "central", "distributed, h = 3", "median ratio"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["accuracy", "speed"])
    {"accuracy": accuracy, "speed": speed}[parser.parse_args().study]()
