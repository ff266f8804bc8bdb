"""One gradient a client in pfl, as one process a core."""

import os
import time

from pfl_run import train
from task import accuracy_of, answer, prepared, read_task

task, ends = read_task(), []
server, data = prepared(task)
train(server, data, task["sigma"], lambda: ends.append(time.time()))
if os.environ.get("PFL_WORKER_RANK", "0") == "0":
    answer(ends, server.config.training.clients_per_round, accuracy_of(server.model, server))
