import gc
import weakref

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message
from scipy.linalg import toeplitz

from fedpriv.clients.app import read_request, reply_to
from fedpriv.errors import FedprivError
from fedpriv.numerics.randomness import Key
from fedpriv.plan.defaults import make_plan
from fedpriv.runtime.pool_grid import server_identity
from fedpriv.strategies.rounds import strategy_for
from fedpriv.wire import RECORD_KEY, Reply

CENTRAL = {"privacy.mechanism": "bisr", "privacy.bands": 3, "privacy.clip": 0.5}
TWO_NODES = {10: np.arange(60), 11: np.arange(40)}


@pytest.fixture(autouse=True)
def identity():
    with server_identity():
        yield


def payloads(*by_node):
    """Nodes that answer with these payloads; None stays silent."""

    def respond(messages):
        return [
            reply_to(
                message, {RECORD_KEY: Reply(read_request(message)[0].round, bytes(p)).to_record()}
            )
            for message, p in zip(messages, by_node, strict=False)
            if p is not None
        ]

    return respond


def train(plan, respond, rounds=1):
    strategy = strategy_for(plan, Key.from_seed(0), lambda *_: TWO_NODES)
    arrays, models = ArrayRecord({"weights": Array(np.zeros(plan.dim, np.float32))}), []
    for round in range(1, rounds + 1):
        messages = strategy.configure_train(round, arrays, ConfigRecord(), None)
        arrays, counts = strategy.aggregate_train(round, respond(messages))
        models.append(arrays["weights"].numpy())
    return np.array(models), dict(counts), strategy


def lower(coefficients):
    return np.tril(toeplitz(coefficients))


def test_the_noise_in_the_model_has_the_planned_covariance(small):
    rounds, momentum, decay = 8, 0.5, 1 - 0.5 * 0.1
    keys = {"training.rounds": rounds, "training.momentum": momentum, "training.weight_decay": 0.1}
    plan = make_plan(small(CENTRAL | keys), clients=400, dim=40_000)
    models, counts, _ = train(plan, payloads(), rounds)
    assert counts["reports"] == 0  # empty rounds still get their noise

    # From the definitions: A is the workload, and C⁻¹ the first 3 terms of its inverse root.
    steps = np.arange(rounds)
    workload = lower(np.convolve(decay**steps, momentum**steps)[:rounds])
    root = np.array([1, -1 / 2, -1 / 8])
    inverse = np.convolve(root * decay ** steps[:3], root * momentum ** steps[:3])[:3]
    scale = (
        plan.privacy.noise.noise_multiplier * 0.5 * 0.5 / 100
    )  # × clip × rate ÷ the planned cohort
    planned = scale * workload @ lower(np.pad(inverse, (0, rounds - 3)))

    def fits(mixing):
        white = np.linalg.solve(mixing, models)
        return np.abs(white @ white.T / plan.dim - np.eye(rounds)).max() < 0.03

    assert fits(planned)
    assert not fits(2 * planned) and not fits(planned / 2)
    assert not fits(scale * workload)  # independent noise


def test_a_short_round_keeps_its_noise_and_its_denominator(small):
    plan = make_plan(small(CENTRAL), clients=400, dim=4)
    nobody, _, _ = train(plan, payloads())
    some, counts, _ = train(plan, payloads(None, np.float32([20, 0, 0, 0]).tobytes()))
    assert (some - nobody)[0] == pytest.approx([0.5 * 20 / 100, 0, 0, 0], abs=1e-5)
    assert counts == {"reports": 40, "bytes": 16, "dropped": 0, "absent": 1}
    zero, counts, _ = train(plan, payloads(bytes(16), bytes(16)))
    assert np.array_equal(zero, nobody) and counts["reports"] == 100


@pytest.mark.parametrize("bad", [[20.01, 0, 0, 0], [np.nan, 0, 0, 0], [3e38] * 4, [1, 1, 1]])
def test_a_sum_that_the_clips_cannot_explain_is_dropped(small, bad):
    plan = make_plan(small(CENTRAL), clients=400, dim=4)
    honest = np.float32([1, 2, 3, 4]).tobytes()
    models, counts, _ = train(plan, payloads(honest, np.float32(bad).tobytes()))
    assert np.array_equal(models, train(plan, payloads(honest))[0])
    assert (counts["dropped"], counts["reports"]) == (1, 60)


@pytest.mark.parametrize(
    ("mechanism", "spoil"),
    [
        ("sstq", lambda payload: payload[:-1]),
        ("sstq", lambda payload: payload + b"\0"),
        ("vqsgd", lambda payload: b"\xff" * len(payload)),  # an index out of range
    ],
)
def test_a_bad_payload_is_dropped_and_counted(small, mechanism, spoil):
    plan = make_plan(small({"privacy.mechanism": mechanism}), clients=400, dim=5)
    codec = plan.terms(Key.from_seed(0)).encoding.compressor(5).for_round(1)
    good, other = (codec.encode(np.eye(5)[[0] * n], np.random.default_rng(n)) for n in (60, 40))
    models, counts, _ = train(plan, payloads(good, spoil(other)))
    assert models[0] == pytest.approx(0.5 * codec.decode_sum(good, 60) / 60, abs=1e-6)
    assert (counts["dropped"], counts["reports"]) == (1, 60)


def test_repeats_errors_and_stale_replies_do_not_count(small):
    plan = make_plan(small(CENTRAL), clients=400, dim=4)
    honest = payloads(np.float32([1, 2, 3, 4]).tobytes())

    def noisy(messages):
        stale = reply_to(
            messages[1], {RECORD_KEY: Reply(2, np.ones(4, "f4").tobytes()).to_record()}
        )
        return [Message(Error(0, "x"), reply_to=messages[1]), stale, *honest(messages) * 2]

    assert np.array_equal(train(plan, noisy)[0], train(plan, honest)[0])


@pytest.mark.parametrize("keys", [CENTRAL, {}])
def test_no_round_runs_twice_or_past_the_plan(small, keys):
    _, _, strategy = train(make_plan(small(keys), clients=400, dim=4), payloads(), rounds=4)
    with pytest.raises(FedprivError, match="past the 4"):
        strategy.configure_train(5, ArrayRecord(), ConfigRecord(), None)
    with pytest.raises(FedprivError, match="out of turn"):
        strategy.aggregate_train(4, [])


def test_a_rounds_replies_are_freed_without_the_collector(small):
    plan, seen = make_plan(small(CENTRAL), clients=400, dim=4), []

    def respond(messages):
        replies = payloads(bytes(16), bytes(16))(messages)
        seen.extend(weakref.ref(reply.content[RECORD_KEY]) for reply in replies)
        return replies

    gc.disable()
    try:
        train(plan, respond)
        assert [record() for record in seen] == [None, None]
    finally:
        gc.enable()
