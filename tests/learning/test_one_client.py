"""Whatever one client holds, the others' updates stay, and the sum moves by one clip at most."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from fedpriv.clients.node import Node
from fedpriv.clients.simulated import SimulatedNodes
from fedpriv.config import load_config
from fedpriv.data.client_data import Batch, ClientData
from fedpriv.data.examples import Examples, Schema
from fedpriv.data.partitions import Listed
from fedpriv.learning.learner import Learner
from fedpriv.learning.models import build_model, checked
from fedpriv.learning.weights import get_weights
from fedpriv.numerics.randomness import Key
from fedpriv.server.preparation import prepare
from fedpriv.wire import RECORD_KEY, Encoding, LocalTraining, Request, Terms

IMAGES = Schema("classification", (1, 8, 8), (0, 1, 2))
CLIENTS = 9


class Own(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.peak = kind, 1.0
        self.first = nn.GRU(8, 64, batch_first=True) if kind == "recurrent" else nn.Linear(64, 64)
        self.head = nn.Linear(64, 3)

    def forward(self, images):
        if self.kind == "recurrent":
            return self.head(self.first(images[:, 0])[0][:, -1])
        if self.kind == "remembers" and images.max() > 1e6:
            self.peak = float(images.max())
        flat = images.flatten(1) / self.peak
        return self.head(self.first(flat - flat.mean(0) / 2).relu())


def model_named(name):
    torch.manual_seed(0)
    if name in ("mixes", "remembers", "recurrent"):
        return checked(Own(name), IMAGES)
    return build_model(name, {"hidden": 64} if name == "mlp" else {}, IMAGES)


MODELS = ["linear", "mlp", "convnet", "mixes", "remembers", "recurrent"]
TRAININGS = [{}, {"local_steps": 3}]
MECHANISMS = ["sstq", "sqkr", "frame-cap", "privunit", "vqsgd"]


def answer(data, model, encoding, training):
    training = LocalTraining(model="m", batch_size=4, **training)
    request = Request(Terms(run="r", encoding=encoding, training=training), 1, np.arange(CLIENTS))
    nodes = SimulatedNodes(Node(data, model), Key.from_seed(0))
    return nodes(request, get_weights(model))[RECORD_KEY]["payload"]


def check(worlds, model, training, mechanism, client, clip=0.01):
    """`worlds` are the data with the client as it was, changed, and holding nothing."""
    local = Encoding(trust="local", mechanism=mechanism, clip=clip, epsilon=4.0)
    bits = local.compressor(len(get_weights(model))).bits
    reports = [
        np.unpackbits(np.frombuffer(answer(data, model, local, training), np.uint8))
        for data in worlds[:2]
    ]
    before, after = (own[: CLIENTS * bits].reshape(CLIENTS, bits) for own in reports)
    assert np.array_equal(np.delete(before, client, 0), np.delete(after, client, 0))
    plain = Encoding(trust="none", mechanism="none", clip=clip)
    changed, without = (np.frombuffer(answer(d, model, plain, training), "<f4") for d in worlds[1:])
    assert without.any() and np.linalg.norm(changed - without) <= clip


def population(client, size, value=None, label=None):
    """The others hold pairs of large examples that cancel, where every shortcut differs most."""
    rng, parts = np.random.default_rng(0), []
    for own in range(CLIENTS):
        inputs = rng.standard_normal((1 + own, *IMAGES.input_shape), np.float32)
        if own % 3 == 2:
            inputs = 1e3 * inputs[:1] + inputs
        parts.append((inputs, np.arange(len(inputs)) % 3))
    inputs = rng.standard_normal((size, *IMAGES.input_shape), np.float32)
    with np.errstate(all="ignore"):
        inputs *= np.float32(1 if value is None else value)
    parts[client] = (inputs, np.full(size, label or 0))
    offsets = np.cumsum([0, *(len(targets) for _, targets in parts)])
    examples = Examples(*map(np.concatenate, zip(*parts, strict=True)))
    return ClientData(IMAGES, examples, Listed(np.arange(offsets[-1]), offsets))


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=10, phases=[Phase.generate])
@given(
    training=st.sampled_from(TRAININGS),
    mechanism=st.sampled_from(MECHANISMS),
    client=st.integers(0, CLIENTS - 1),
    size=st.sampled_from([3, 0, 1, 30, 70]),
    value=st.sampled_from([1e9, np.nan, np.inf, 3e38, 1e20, 1e-30, 0.0]) | st.floats(width=32),
    label=st.sampled_from([1, 1, 1, -1, 99]),
)
def test_one_client_cannot_move_another(name, training, mechanism, client, size, value, label):
    worlds = [population(client, 2), population(client, size, value, label), population(client, 0)]
    check(worlds, model_named(name), training, mechanism, client)


CELLS = st.sampled_from(
    [b"1e300", b"nan", b"-inf", b'"1,5"', b"1.234", b"1 000", b"12%", b""]
) | st.text(max_size=6).map(lambda cell: cell.encode().translate(None, b'",\r\n\0'))


@settings(max_examples=15, phases=[Phase.generate])
@given(cells=st.lists(CELLS, min_size=3, max_size=3), mechanism=st.sampled_from(MECHANISMS))
def test_one_persons_cells_cannot_move_another_from_the_file_on(tmp_path_factory, cells, mechanism):
    folder = tmp_path_factory.mktemp("table")
    (folder / "bounds.toml").write_text(
        '[bounds]\nsize = [0, 5000]\n[categories]\ntown = ["Köln", "Århus"]\ny = ["no", "sí"]\n',
        "utf-8",
    )
    others = [
        f"é{row % (CLIENTS - 1)},{row % 4}.{234 + row},{('Köln', 'Århus')[row % 2]},"
        f"{('no', 'sí')[row % 3 == 0]}\n"
        for row in range(24)
    ]
    header = "who,size,town,y\n"
    (folder / "test.csv").write_text(f"{header}z,1.5,Köln,no\n", "utf-8")

    def world(own):
        lines = (header + "".join(others)).encode() + b",".join([b"a", *own]) + b"\n"
        (folder / "train.csv").write_bytes(lines)
        data = {"dataset": folder / "train.csv", "test": folder / "test.csv", "target": "y"}
        data |= {"bounds": folder / "bounds.toml", "client_column": "who"}
        return prepare(load_config({"seed": 0, "data": data, "model": {"name": "mlp"}}))

    plain = [b"2", "Köln".encode(), b"no"]
    tasks, worlds = zip(*map(world, (plain, cells, [b"", b"", b""])), strict=True)
    client = worlds[0].partition.sizes(np.arange(CLIENTS)).argmin()
    check(worlds, tasks[0].model, {}, mechanism, client)


def test_one_huge_input_leaves_the_norms_of_clients_whose_examples_cancel():
    schema = Schema("classification", (64,), (0, 1))
    large, gap = np.random.default_rng(0).standard_normal((2, 200, 1, 1, 64), np.float32)
    inputs = np.concatenate([1e4 * large, 1e4 * large + gap], 2)
    batch = Batch(inputs, np.tile([0, 1], (200, 1, 1)), np.full((200, 1, 2), 0.5, np.float32))
    learner = Learner(build_model("linear", {}, schema), schema, 1, 0.01)
    without = learner.clipped_sum(batch.take(np.arange(1, 200)), 1.0)
    batch.inputs[0, 0, 0] = 1e9
    assert 0.99 < (learner.clipped_sum(batch, 1.0) - without).norm() <= 1.001


def test_the_clip_holds_when_torch_is_told_to_round_coarsely():
    learner, data = Learner(model_named("mlp"), IMAGES, 1, 0.01), population(0, 2)
    for client in range(CLIENTS):
        batch = data.batch(np.array([client]), 1, 2, np.random.default_rng(0))
        with torch.autocast("cpu", torch.bfloat16):
            assert learner.clipped_sum(batch, 0.01).double().norm() <= 0.01
