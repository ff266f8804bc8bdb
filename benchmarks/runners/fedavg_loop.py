"""DP-FedAvg as one would write it in PyTorch, with every client's tensors on the device."""

import copy

import torch
from task import accuracy_of, client_examples, prepared, read_task
from turns import Turns

task = read_task()
server, data = prepared(task)
training, clip, turns = server.config.training, server.config.privacy.clip, Turns(task)
clients = [[t.to(training.device) for t in client_examples(data, c)] for c in range(data.clients)]
model = server.model.to(training.device).train()
local = copy.deepcopy(model).to(training.device)
optimizer = torch.optim.SGD(local.parameters(), training.local_learning_rate)
torch.manual_seed(0)

for _ in range(training.rounds):
    total = [torch.randn_like(weight) * (task["sigma"] * clip) for weight in model.parameters()]
    for client in torch.randperm(len(clients))[: training.clients_per_round]:
        local.load_state_dict(model.state_dict())
        inputs, labels = clients[client]
        for batch in torch.randperm(len(labels), device=labels.device).split(training.batch_size):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(local(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            changes = [a - b for a, b in zip(local.parameters(), model.parameters(), strict=True)]
            scale = min(1.0, clip / float(torch.stack([c.norm() for c in changes]).norm()))
            for part, change in zip(total, changes, strict=True):
                part.add_(change, alpha=scale)
    with torch.no_grad():
        for weight, part in zip(model.parameters(), total, strict=True):
            weight += part / training.clients_per_round
    turns.end_round()
turns.say(accuracy=accuracy_of(model.cpu().eval(), server))
