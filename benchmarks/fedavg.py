"""DP-FedAvg in fedpriv, pfl and a plain PyTorch loop, beside the limit of torch's own layers.

A client runs one epoch in batches of 10. Each simulator is one process with one thread. They take
turns round by round, so that a slow spell hits them all; the first and last rounds do not count.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import RUNNERS, percent
from peers import PEERS

from fedpriv import offline
from fedpriv.cli.common import print_table
from fedpriv.runtime.ray_launcher import ONE_THREAD

EXAMPLES, IMAGE_BYTES, TEXT_BYTES = 10_000, 3072, 480
# Data, clients of 50 examples in a round, rounds, local rate, and the limit's batch on a CPU.
WORKLOADS = {
    "dense": ("images", 100, 10, 0.02, 1000),
    "convnet": ("images", 20, 11, 0.05, 50),
    "lstm": ("texts", 40, 8, 1.0, 100),
}
SIMULATORS = {"fedpriv": "fedpriv", "pfl": "pfl", "plain loop": "loop", "limit": "limit"}
NOISE = 0.02  # little, as if the cohort were larger, so that accuracy shows equal training


def task_for(model: str, examples: int, device: str) -> dict:
    data, cohort, rounds, rate, large_batch = WORKLOADS[model]
    cohort, clients = cohort if device == "cpu" else 100, EXAMPLES // examples
    source = {
        "seed": 0,
        "code_folder": str(RUNNERS),
        "data": {"dataset": f"workloads:{data}", "clients": clients},
        "model": {"name": f"workloads:{model}"},
        "training": {
            "rounds": rounds,
            "clients_per_round": max(2, cohort * 50 // examples),
            "local_epochs": 1,
            "batch_size": 10,
            "local_learning_rate": rate,
            "learning_rate": 1.0,
            "eval_every": rounds,
            "device": device,
        },
        "privacy": {"mechanism": "dp-sgd", "noise_multiplier": NOISE, "clip": 1.0},
    }
    large_batch = large_batch if device == "cpu" else EXAMPLES
    return {"source": source, "overrides": {}, "sigma": NOISE, "large_batch": large_batch}


class Runner:
    def __init__(self, name: str, task: dict, stack: contextlib.ExitStack) -> None:
        folder, (ours, theirs) = stack.enter_context(tempfile.TemporaryDirectory()), os.pipe()
        self._log, self._answers = Path(folder, "log"), stack.enter_context(os.fdopen(ours))
        environment = os.environ | offline.SILENT | ONE_THREAD
        if name == "pfl":
            paths = os.pathsep.join(filter(None, [str(PEERS), os.environ.get("PYTHONPATH")]))
            device = task["source"]["training"]["device"]
            environment |= {"PYTHONPATH": paths, "PFL_PYTORCH_DEVICE": device}
        command = [
            sys.executable,
            RUNNERS / f"fedavg_{name}.py",
            json.dumps(task | {"answers": theirs}),
        ]
        with self._log.open("w") as log:
            options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs], **options)
        self._process = stack.enter_context(process)
        stack.callback(process.kill)
        os.close(theirs)

    def answer(self) -> dict:
        if not (line := self._answers.readline()):
            sys.exit(f"{self._process.args[1]} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)

    def take_turn(self) -> dict:
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        return self.answer()


def compare(model: str, examples: int, options: argparse.Namespace) -> list[tuple]:
    task = task_for(model, examples, options.device)
    training, names = task["source"]["training"], options.simulators
    with contextlib.ExitStack() as stack:
        runners = [Runner(SIMULATORS[name], task, stack) for name in names]
        for runner in runners:
            runner.answer()
        turns = [[runner.take_turn() for runner in runners] for _ in range(training["rounds"])]
    *timed, _, ends = turns
    data = 1.1 * EXAMPLES * (IMAGE_BYTES if WORKLOADS[model][0] == "images" else TEXT_BYTES)
    return [
        (
            *(model, examples, name),
            f"{training['clients_per_round'] / median(t[i]['seconds'] for t in timed):,.1f}",
            f"{median(t[i]['seconds'] / t[0]['seconds'] for t in timed):.2f}",
            percent(ends[i]["accuracy"]),
            None if i else f"{(max(t[0]['peak_bytes'] for t in timed) - data) / 1e6:,.0f}",
        )
        for i, name in enumerate(names)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--examples", nargs="+", type=int, default=[50], help="a client")
    parser.add_argument("--peers", nargs="+", choices=[*SIMULATORS][1:], default=[*SIMULATORS][1:])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    options.simulators = ["fedpriv", *options.peers]
    if "pfl" in options.peers and not (PEERS / "pfl").exists():
        sys.exit("pfl is not installed: run `make benchmark`, which installs it")
    print_table(
        (
            "model",
            "examples",
            "simulator",
            "clients/s",
            "fedpriv ÷ this",
            "accuracy",
            "MB beyond data",
        ),
        [row for m in options.models for n in options.examples for row in compare(m, n, options)],
    )


if __name__ == "__main__":
    main()
