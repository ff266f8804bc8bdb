"""An ordinary `fedpriv run`."""

import time
from pathlib import Path

from task import answer, read_task

from fedpriv.config import load_config
from fedpriv.runs.folder import RunFolder
from fedpriv.server.launch import launch

task, ends = read_task(), []
config = load_config(task["source"], task["overrides"])
summary = launch(
    config,
    RunFolder(Path("run")),
    workers=task["workers"],
    on_round=lambda *_: ends.append(time.time()),
).summary
answer(ends, summary["reports"] // summary["rounds"], summary["accuracy"])
