"""The model, the data and the training. Nothing here knows about privacy."""

import numpy as np
import torch
from sklearn.datasets import load_digits

NODES = 50


def make_model() -> torch.nn.Module:
    model = torch.nn.Linear(16, 3, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def load_share(number: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A node's images, shrunk to 4 × 4. The share after the last node's is the test set."""
    pixels, labels = load_digits(n_class=3, return_X_y=True)
    small = pixels.reshape(-1, 4, 2, 4, 2).mean(axis=(2, 4)).reshape(-1, 16) / 8
    rows = np.arange(400, len(labels)) if number == NODES else np.arange(number, 400, NODES)
    inputs = torch.tensor(small[rows], dtype=torch.float32)
    return inputs - inputs.mean(dim=0), torch.tensor(labels[rows])


def fit(model: torch.nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> float:
    """Five gradient steps. Returns the last loss."""
    for _ in range(5):
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        model.weight.data -= torch.autograd.grad(loss, model.weight)[0]
    return loss.item()


def accuracy(model: torch.nn.Module) -> float:
    inputs, labels = load_share(NODES)
    return (model(inputs).argmax(1) == labels).float().mean().item()
