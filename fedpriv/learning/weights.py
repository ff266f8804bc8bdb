"""A model's trainable parameters as one float32 vector. Frozen ones stay out of it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

Vector = NDArray[np.float32]


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def shapes_of(model: nn.Module) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(value.shape) for value in trainable(model).values())


def get_weights(model: nn.Module) -> Vector:
    return (
        torch.cat([value.detach().reshape(-1) for value in trainable(model).values()]).cpu().numpy()
    )


@torch.no_grad()
def set_weights(model: nn.Module, weights: Vector) -> None:
    parameters = trainable(model).values()
    pieces = torch.tensor(weights).split([value.numel() for value in parameters])
    for value, piece in zip(parameters, pieces, strict=True):
        value.copy_(piece.view(value.shape))
