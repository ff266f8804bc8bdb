"""Each client's update from any model: vectorised by `torch.func`, or in a loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.overrides import TorchFunctionMode

from fedpriv.learning.isolation import Snapshot, borrowed_generators, seed_generators
from fedpriv.learning.metrics import example_losses
from fedpriv.learning.weights import trainable

Parameters = dict[str, Tensor]
Gradient = Callable[[Parameters, Tensor, Tensor, Tensor], Parameters]


def _loss(
    model: nn.Module, parameters: Parameters, inputs: Tensor, targets: Tensor, shares: Tensor
) -> Tensor:
    return (example_losses(functional_call(model, parameters, (inputs,)), targets) * shares).sum()


def _client_update(gradient: Gradient, start: Parameters, rate: float, *batches: Tensor) -> Tensor:
    """Minus the mean gradient along the local steps: the weights' change ÷ (rate × steps)."""
    steps = len(batches[0])
    inputs, targets, shares = batches
    total = gradient(start, inputs[0], targets[0], shares[0])
    for step in range(1, steps):
        moved = {name: value - rate * total[name] for name, value in start.items()}
        latest = gradient(moved, inputs[step], targets[step], shares[step])
        total = {name: value + latest[name] for name, value in total.items()}
    return torch.cat([value.reshape(-1) for value in total.values()]) * (-1 / steps)


def _start(model: nn.Module) -> Parameters:
    return {name: value.detach() for name, value in trainable(model).items()}


class _CheckedTokens(TorchFunctionMode):
    """`vmap` joins the clients' embedding tables, so a token past one's end is in the next."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:
            func(args[0], torch.empty(len(args[1]), 1, device=args[1].device))
        return func(*args, **kwargs or {})


@torch.no_grad()
def vectorised_updates(
    model: nn.Module, snapshot: Snapshot, rate: float, *batches: Tensor
) -> Tensor:
    """One row a client, from inputs, targets and shares shaped (clients, steps, examples, ...)."""
    start, gradient = _start(model), grad(lambda *arguments: _loss(model, *arguments))
    try:
        with _CheckedTokens():
            rows: Tensor = vmap(lambda *own: _client_update(gradient, start, rate, *own))(*batches)
    finally:
        snapshot.restore()
    return rows


def looped_updates(model: nn.Module, snapshot: Snapshot, rate: float, *batches: Tensor) -> Tensor:
    """The same, one client at a time, for models that `torch.func` cannot transform."""

    def gradient(parameters: Parameters, *batch: Tensor) -> Parameters:
        leaves = {name: value.detach().requires_grad_() for name, value in parameters.items()}
        loss = _loss(model, leaves, *batch)
        found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return dict(zip(leaves, found, strict=True))

    def alone(*own: Tensor) -> Tensor:
        seed_generators(0, device)
        try:
            return _client_update(gradient, _start(model), rate, *(part.clone() for part in own))
        finally:
            snapshot.restore()

    device = batches[0].device.type
    with torch.enable_grad(), borrowed_generators(device):
        return torch.stack([alone(*own) for own in zip(*batches, strict=True)])
