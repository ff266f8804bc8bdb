"""The low bits of a continuous report say nothing of the data."""

import math

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from randomgen import UserBitGenerator
from scipy.stats import binom

from fedpriv import make_compressor
from fedpriv.clients import PrivacyMod
from fedpriv.compressors.continuous import PrivUnit
from fedpriv.compressors.on_device import encode_tensor
from fedpriv.numerics.rounding import grid_step
from fedpriv.runtime.pool_grid import server_identity
from fedpriv.wire import Encoding, Request, Terms

BITS, WEIGHTS_A_BIT, ROUNDS, EPSILON = 200, 100, 60, 1e-4
DIM = BITS * WEIGHTS_A_BIT


def reports_of_a_default_mod(secret, ledger):
    """Each secret bit says whether training moves one block of the weights."""
    app = ClientApp(mods=[PrivacyMod(1.0, ledger=ledger)])

    def weights(values):
        return RecordDict({"arrays": ArrayRecord({"w": Array(values.astype(np.float32))})})

    @app.train()
    def train(message, context):
        return Message(weights(secret.repeat(WEIGHTS_A_BIT)), reply_to=message)

    encoding = Encoding(trust="local", mechanism="privunit", clip=1.0, epsilon=EPSILON)
    for round in range(1, ROUNDS + 1):
        content = weights(np.zeros(DIM))
        request = Request(Terms(run="r", encoding=encoding), round, np.array([0]))
        content["fedpriv"] = ConfigRecord(request.to_record())
        with server_identity():
            reply = app(Message(content, 5, "train"), Context(1, 5, {}, RecordDict(), {}))
        yield np.frombuffer(reply.content["fedpriv"]["payload"], "<f4")


def guess_bits(reports):
    """A float32 normal is a whole multiple of one of 256 widths, and few tiny floats are.

    So a block whose tiny values are all such multiples had nothing added to its noise.
    """
    coins = (UserBitGenerator(lambda _, word=512 + i: word, bits=32) for i in range(256))
    widths = np.float32([np.random.Generator(c).standard_normal(dtype=np.float32) for c in coins])
    scale = make_compressor("privunit", dim=DIM, epsilon=EPSILON).scale
    sizes = np.abs(reports)
    tiny = sizes < 2e-3 * scale
    multiples = np.rint(sizes[tiny][:, None] / scale / widths.astype(float)).astype(np.float32)
    pure_noise = ((multiples * widths).astype(float) * scale).astype(np.float32)
    moved = (pure_noise != sizes[tiny][:, None]).all(axis=1)
    return np.bincount(tiny.nonzero()[1] // WEIGHTS_A_BIT, moved - 0.25, BITS) > 0


def bits_read(ledger):
    secret = np.random.default_rng(0).permutation(BITS) < BITS // 2
    guesses = guess_bits(np.array(list(reports_of_a_default_mod(secret, ledger))))
    return int((guesses == secret).sum())


def test_a_server_that_asks_for_a_tiny_epsilon_reads_no_more_bits_than_it_allows(tmp_path):
    best_chance = 1 / (1 + math.exp(-ROUNDS * EPSILON))
    assert bits_read(tmp_path / "ledger.sqlite") <= binom.isf(1e-8, BITS, best_chance)


def test_that_server_reads_the_bits_from_float32_normals_without_a_grid(tmp_path, monkeypatch):
    def encode(codec, x, rng):
        direction = x[0].astype(float) / np.linalg.norm(x[0])
        normals = rng.standard_normal(codec.dim, np.float32)
        # At this ε, the part along x is a standard normal to within 0.0001.
        report = normals + (rng.standard_normal() - normals @ direction) * direction
        return (report * codec.scale).astype("<f4").tobytes()

    monkeypatch.setattr(PrivUnit, "encode", encode)
    assert bits_read(tmp_path / "ledger.sqlite") >= 0.95 * BITS


@pytest.mark.parametrize("name", ["privunit", "fastprojunit", "gaussian-local"])
@pytest.mark.parametrize("epsilon", [1e-6, 1e-4, 1, 100, 1e6])
@pytest.mark.parametrize("delta", [1e-300, 0.999])
def test_the_wire_holds_every_step_of_the_grid_and_nothing_else(name, epsilon, delta):
    codec = make_compressor(name, dim=8, epsilon=epsilon, delta=delta)
    rows = np.tile(np.float32([[1, 0, 0, 0, 0, 0, 0, 0], [0, 1e-30, 0.3, 0, 0, 0, 0, 0]]), (999, 1))
    scale = getattr(codec, "inner", codec).scale
    step, rng = grid_step(scale), np.random.default_rng(0)
    assert codec.continuous and (1 + 40 * scale) / step < 2**24
    for payload in (codec.encode(rows, rng), encode_tensor(codec, torch.tensor(rows), rng)):
        values = np.frombuffer(payload, "<f4").reshape(len(rows), -1)
        steps = values.astype(float) / step
        assert (steps == np.rint(steps)).all() and not np.signbit(values[values == 0]).any()
        assert np.abs((steps % 2).mean(axis=0) - 0.5).max() < 0.06
