"""An ordinary `fedpriv run --workers 0`."""

from pathlib import Path

from task import read_task
from turns import Turns

from fedpriv.config import load_config
from fedpriv.server.simulation import simulate

task = read_task()
config, turns = load_config(task["source"], task["overrides"]), Turns(task)
result = simulate(config, Path("run"), workers=0, on_round=lambda *_: turns.end_round())
turns.say(accuracy=result.summary["accuracy"])
