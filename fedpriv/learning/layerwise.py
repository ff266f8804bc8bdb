"""One-step updates for plain stacks of layers, from a single pass over the whole batch.

A layer's gradient for one client is Σ (output gradient) ⊗ (input) over its examples and positions.
For a dense layer it is kept as those two factors.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.data.client_data import Batch
from fedpriv.learning.job import Job, Trained
from fedpriv.learning.layers import apply_layer
from fedpriv.learning.pieces import Factored, Formed, Piece


def _patches(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """What each output position saw: (images, down, across, kernel rows, columns, channels)."""
    down, across = map(int, layer.padding)
    patches = functional.pad(images.permute(0, 2, 3, 1), (0, 0, across, across, down, down))
    for axis, size, stride in zip((1, 2), layer.kernel_size, layer.stride, strict=True):
        patches = patches.unfold(axis, size, stride)
    return patches.permute(0, 1, 2, 4, 5, 3)


def layerwise_updates(job: Job, layers: list[nn.Module], batch: Batch) -> Trained:
    """Every parameter's updates, in the order of the model's weights."""
    inputs, targets, shares = next(job.steps(batch))
    clients, seen = len(inputs), []
    flow = inputs.flatten(0, 1)
    with torch.enable_grad():
        for layer in layers:
            before, flow = flow, apply_layer(layer, flow)
            if isinstance(layer, nn.Linear | nn.Conv2d):
                seen.append((layer, before.detach(), flow))
        losses = job.losses.objective.losses(flow, targets.reshape(-1))
        downhill = (losses * (-job.algorithm.gain * shares.reshape(-1))).sum()
    slopes = torch.autograd.grad(downhill, [after for *_, after in seen])

    pieces: list[Piece] = []
    for (layer, before, _), slope in zip(seen, slopes, strict=True):
        if isinstance(layer, nn.Conv2d):
            left = slope.permute(0, 2, 3, 1).reshape(clients, -1, layer.out_channels)
            right = _patches(layer, before).reshape(clients, left.shape[1], -1)
            kernels = (left.mT @ right).view(clients, layer.out_channels, *layer.kernel_size, -1)
            pieces.append(Formed(kernels.permute(0, 1, 4, 2, 3)))
        else:
            left = slope.reshape(clients, -1, layer.out_features)
            right = before.reshape(clients, -1, layer.in_features)
            cheaper = left.shape[1] <= min(layer.in_features, layer.out_features)
            pieces.append(Factored(left, right) if cheaper else Formed(left.mT @ right))
        if layer.bias is not None:
            pieces.append(Formed(left.sum(1)))
    return Trained(pieces, (losses.detach().view_as(shares) * shares).sum(1))
