"""The quick ways to take local steps follow from what a model computes, and equal the loop."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedpriv.data.clients.client_data import ClientData
from fedpriv.data.clients.partitions import Listed
from fedpriv.data.examples import Examples, Schema
from fedpriv.updates.algorithms.schedules import LocalEpochs
from fedpriv.updates.kernels import products
from fedpriv.updates.learner import Learner
from fedpriv.updates.methods.dense_chain import dense_chain

IMAGES = Schema("classification", (3, 16, 16), (0, 1, 2))
EPOCH = LocalEpochs(epochs=1, max_examples=17, batch_size=8, rate=0.05)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, values: values)
    backward = staticmethod(lambda _, grads: -grads)


class Written(nn.Module):
    """`between(self, hidden)` is all that differs."""

    def __init__(self, between):
        super().__init__()
        self.between, self.calls = between, 0
        self.first, self.head = nn.Linear(768, 90), nn.Linear(90, 3)

    def forward(self, images):
        return self.head(self.between(self, self.first(images.view(images.size(0), -1))))


def counting(model, hidden):
    model.calls += 1
    return hidden.relu() if model.calls > 1 else hidden


def hooked(model, hidden):
    if hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return hidden


CHAINS = {
    "relu": (lambda m, x: functional.dropout(torch.relu(x), 0.5, False), "compiled"),
    "relu in place": (lambda m, x: functional.relu(x, inplace=True), "compiled"),
    "constants": (lambda m, x: functional.leaky_relu(x / 2, 0.3).tanh_() - 1, "batched"),
    "gelu": (lambda m, x: functional.gelu(x, approximate="tanh").log_softmax(1), "batched"),
}
NO_CHAINS = {
    "branches on data": lambda m, x: -x if x.max() > 1e3 else x,
    "branches at random": lambda m, x: -x if random.random() < 1e-9 else x,
    "counts": counting,
    "skips a layer": lambda m, x: x + x.relu(),
    "mixes rows": lambda m, x: x.log_softmax(0),
    "mixes rows by shape": lambda m, x: x.view(1, -1).log_softmax(1).view(-1, 90),
    "counts rows": lambda m, x: x / len(x),
    "reuses a weight": lambda m, x: x * m.first.bias,
    "has its own backward pass": lambda m, x: Reversed.apply(x),
    "has a hook": hooked,
}


def updates(model, method=None):
    """Each client's last batch is short, and the first one's holds a single image."""
    rng = np.random.default_rng(0)
    examples = Examples(rng.standard_normal((30, 3, 16, 16), np.float32), np.arange(30) % 3)
    data = ClientData(IMAGES, examples, Listed(np.arange(30), np.array([0, 17, 30])))
    learner = Learner(model, IMAGES, EPOCH, method=method)
    chunks = learner.train(data, np.arange(2), rng).chunks()
    return learner, torch.cat([rows.clone() for rows in chunks])


def assert_equals_the_loop(model, method=None):
    (learner, found), (_, wanted) = updates(model, method), updates(model, "loop")
    assert ((found - wanted).norm(dim=1) < 1e-3 * wanted.norm(dim=1)).all()
    return learner


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_dense_layers_is_found_however_it_is_written(name):
    torch.manual_seed(0)
    between, method = CHAINS[name]
    learner = assert_equals_the_loop(Written(between).eval())
    assert dense_chain(learner.local) and learner.methods.names[0] == method


@pytest.mark.parametrize("name", NO_CHAINS)
def test_anything_else_ends_the_chain(name):
    model = Written(NO_CHAINS[name]).eval()
    assert not dense_chain(Learner(model, IMAGES, EPOCH, method="loop").local)


def convolutions(norm):
    width = 32
    layers = nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
    return [*layers, norm, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)]


def tokenwise():
    layers = nn.Flatten(), nn.Unflatten(1, (48, 16)), nn.Linear(16, 256), nn.Tanh()
    return [*layers, nn.Linear(256, 256), nn.Flatten(), nn.Linear(48 * 256, 3)]


@pytest.mark.parametrize(
    ("layers", "turns"),
    [
        (lambda: convolutions(nn.Identity()), True),
        (lambda: convolutions(nn.GroupNorm(4, 32)), True),
        (lambda: convolutions(nn.BatchNorm2d(32)), True),
        (tokenwise, False),
    ],
)
def test_the_loops_shortcuts_follow_from_the_calls(layers, turns, monkeypatch):
    monkeypatch.setattr(products, "_TUNED", torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    learner = assert_equals_the_loop(nn.Sequential(*layers()).eval(), "tuned-loop")
    assert learner.methods.alone.compute._shortcuts._turns == turns


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding", "groups", "as_dense"),
    [
        ((1, 1), 3, 1, 1, 1, True),
        ((2, 2), 3, 2, 1, 1, True),
        ((2, 1), (3, 5), 2, (1, 2), 1, True),
        ((4, 3), 3, 2, 0, 1, True),
        ((2, 2), 3, 1, 1, 1, False),
        ((1, 1), 3, 1, 1, 2, False),
        ((1, 1), 3, 9, 3, 1, False),
    ],
)
def test_a_convolution_that_gives_one_pixel_is_a_dense_layer(
    image, kernel, stride, padding, groups, as_dense
):
    torch.manual_seed(0)
    large = nn.Conv2d(256, 256, kernel, stride, padding, groups=groups)
    layers = nn.AdaptiveAvgPool2d(image), nn.Conv2d(3, 256, 1), large, nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 3)).eval()
    learner = assert_equals_the_loop(model, "tuned-loop")
    assert (learner.methods.names[0] == "tuned-loop") == as_dense


@pytest.mark.parametrize(
    "layers",
    [
        lambda: convolutions(nn.InstanceNorm2d(32)),
        lambda: [nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40), nn.Flatten(), nn.Linear(40 * 14 * 14, 3)],
        lambda: [nn.Conv2d(3, 64, 16), nn.Flatten(), nn.Linear(64, 3)],
    ],
)
def test_no_shortcut_is_taken_for_other_norms_or_small_images(layers):
    model = nn.Sequential(*layers()).eval()
    assert Learner(model, IMAGES, EPOCH, method="tuned-loop").methods.names == ("loop",)
