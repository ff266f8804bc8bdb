"""DP-FedAvg in pfl, as one process."""

from pfl_run import train
from task import accuracy_of, prepared, read_task
from turns import Turns

task = read_task()
server, data = prepared(task)
turns = Turns(task)
train(server, data, task["sigma"], turns.end_round)
turns.say(accuracy=accuracy_of(server.model, server))
