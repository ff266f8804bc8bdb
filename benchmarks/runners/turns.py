"""A runner that waits after every round, so that simulators can take turns on one core."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import psutil
import torch


class Turns:
    """Times processor seconds on a CPU, where every runner is one thread, and else the clock's."""

    def __init__(self, task: dict) -> None:
        self._on_gpu = task["source"]["training"]["device"] != "cpu"
        self._answers = os.fdopen(task["answers"], "w")
        self._began = self._now()
        torch.set_num_threads(1)

    def _now(self) -> float:
        if not self._on_gpu:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def end_round(self) -> None:
        self.say(seconds=self._now() - self._began, peak_bytes=_take_peak())
        sys.stdin.readline()
        self._began = self._now()

    def say(self, **figures) -> None:
        print(json.dumps(figures), file=self._answers, flush=True)


def _take_peak() -> int:
    """The most memory that was resident since the last call; off Linux, what is resident now."""
    with contextlib.suppress(OSError):
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        Path("/proc/self/clear_refs").write_text("5")
        return 1024 * int(peak)
    return psutil.Process().memory_info().rss
