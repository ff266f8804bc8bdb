"""Three models that papers on private federated learning often train, and data for each."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

CLASSES, TOKENS, LENGTH = 10, 80, 60


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 200), nn.ReLU(), nn.Linear(200, CLASSES))


def convnet():
    """The layers of pfl's CIFAR-10 benchmark, without its dropout."""
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Linear(128, CLASSES)),
    )


class lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(TOKENS, 32)
        self.cells = nn.LSTM(32, 128, batch_first=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, tokens):
        return self.head(self.cells(self.table(tokens))[0][:, -1])


def _split(inputs, labels):
    tensors = torch.from_numpy(inputs), torch.from_numpy(labels)
    return tuple(TensorDataset(*(t[part] for t in tensors)) for part in np.s_[1000:, :1000])


def images():
    """Invented images of CIFAR-10's size: a coarse pattern for each class, under noise."""
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((CLASSES, 3, 4, 4), np.float32).repeat(8, 2).repeat(8, 3)
    labels = rng.integers(CLASSES, size=11_000)
    noise = rng.standard_normal((len(labels), 3, 32, 32), np.float32)
    return _split((128 + 16 * patterns[labels] + 50 * noise).clip(0, 255).astype(np.uint8), labels)


def texts():
    """Invented token sequences, in which each class favours tokens of its own."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=11_000)
    tokens = rng.integers(TOKENS, size=(len(labels), LENGTH))
    favoured = tokens - tokens % CLASSES + labels[:, None]
    return _split(np.where(rng.random(tokens.shape) < 0.5, favoured, tokens), labels)
