"""A round's examples through torch's own layers, forwards and backwards, with no clients at all."""

import torch
from task import client_examples, prepared, read_task
from turns import Turns

task = read_task()
server, data = prepared(task)
training, turns = server.config.training, Turns(task)
cohort = zip(*(client_examples(data, c) for c in range(training.clients_per_round)), strict=True)
inputs, labels = (torch.cat(part).to(training.device).split(task["large_batch"]) for part in cohort)
model = server.model.to(training.device).train()

for _ in range(training.rounds):
    for batch, targets in zip(inputs, labels, strict=True):
        torch.nn.functional.cross_entropy(model(batch), targets).backward()
    turns.end_round()
turns.say(accuracy=None)
