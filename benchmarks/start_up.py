"""The command's wall time: on Ray beside `--workers 0`, and `--dry-run` beside a release's."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fedpriv.cli.common import print_table

HERE = Path(__file__).resolve().parents[1]
COMMAND = "import sys; from fedpriv.cli.main import script; sys.exit(script())"


def seconds(checkout: Path, *arguments: str) -> float:
    """From launch to exit, of the fedpriv in `checkout`."""
    with tempfile.TemporaryDirectory() as scratch:
        launched = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", COMMAND, "run", *arguments],
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": str(checkout)},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"fedpriv run {' '.join(arguments)} failed:\n{done.stderr[-3000:]}")
        return time.perf_counter() - launched


def in_turns(repeats: int, trials: dict[str, tuple]) -> None:
    """The first turn fills numba's cache and the system's, and does not count."""
    turns = [[seconds(*trial) for trial in trials.values()] for _ in range(1 + repeats)][1:]
    times = dict(zip(trials, zip(*turns, strict=True), strict=True))
    rows = [(name, statistics.median(own), min(own), max(own)) for name, own in times.items()]
    print_table(("command", "median s", "least s", "most s"), rows)
    for (name, ours, *_), (other, theirs, *_) in zip(rows[::2], rows[1::2], strict=True):
        print(f"{name} ÷ {other}: {ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a folder that holds an earlier release")
    parser.add_argument("--preset", default="fashion-sstq")
    parser.add_argument("--only", choices=("dry-run", "ray"))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    release, preset = options.release.resolve(), options.preset
    if not (release / "fedpriv/__init__.py").is_file():
        parser.error(f"{release} holds no fedpriv: make it with `git worktree add`")
    if options.only != "ray":
        dry = (preset, "--dry-run")
        in_turns(options.repeats, {"--dry-run": (HERE, *dry), "the release's": (release, *dry)})
    if options.only != "dry-run":
        alone = (HERE, preset, "--workers", "0")
        in_turns(options.repeats, {"on Ray": (HERE, preset), "--workers 0": alone})


if __name__ == "__main__":
    main()
