import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.linalg import toeplitz

from fedpriv.errors import FedprivError
from fedpriv.noise.mechanisms import CENTRAL_MECHANISMS
from fedpriv.noise.solving import plan_noise
from fedpriv.numerics.randomness import Key

ROUNDS, DIM, KEY = 14, 20_000, Key.from_seed(3)


def planned(mechanism, **changes):
    run = {"rounds": ROUNDS, "separation": 5, "momentum": 0.5, "decay": 0.99, "bands": 7}
    return plan_noise(mechanism, epsilon=1, delta=1e-5, **run | changes)


def rows(plan, dim=DIM, key=KEY):
    stream = plan.stream(key, dim)
    return np.array([stream.draw(round) for round in range(1, ROUNDS + 1)])


def whitened(plan, noise):
    strategy = np.tril(toeplitz(plan.factorization.expand(ROUNDS)[0]))
    return strategy @ noise / plan.noise_multiplier


def has_planned_covariance(plan, noise):
    """The likelihood-ratio test that C·noise has the covariance σ²I."""
    white = whitened(plan, noise)
    covariance = white @ white.T / DIM
    statistic = DIM * (np.trace(covariance) - np.linalg.slogdet(covariance)[1] - ROUNDS)
    return stats.chi2.sf(statistic, ROUNDS * (ROUNDS + 1) // 2) > 1e-3


@pytest.mark.parametrize("mechanism", CENTRAL_MECHANISMS)
def test_noise_has_the_planned_covariance_and_wrong_noise_does_not(mechanism):
    plan = planned(mechanism)
    noise = rows(plan)
    assert noise.dtype == np.float64
    assert has_planned_covariance(plan, noise)
    assert not has_planned_covariance(plan, noise / 2)
    assert not has_planned_covariance(plan, noise * 0.97)
    independent = np.random.default_rng(0).normal(0, plan.noise_multiplier, noise.shape)
    assert has_planned_covariance(plan, independent) == (mechanism == "dp-sgd")


@pytest.mark.parametrize("mechanism", CENTRAL_MECHANISMS)
def test_the_accounted_matrix_takes_the_noise_back_to_the_keys_draws(mechanism):
    plan = planned(mechanism)
    generators = (KEY.generator("noise", round) for round in range(1, ROUNDS + 1))
    draws = [generator.standard_normal(DIM) for generator in generators]
    np.testing.assert_allclose(whitened(plan, rows(plan)), draws, atol=1e-11)


@pytest.mark.parametrize("mechanism", CENTRAL_MECHANISMS)
@pytest.mark.parametrize("memory_mb", [None, 0])
def test_later_rounds_cancel_the_float32_noise_that_a_run_began_with(mechanism, memory_mb):
    plan = replace(planned(mechanism), float32_rounds=6, **{"memory": 0} if memory_mb == 0 else {})
    kinds = [np.float32] * 6 + [np.float64] * (ROUNDS - 6)
    draws = [KEY.generator("noise", t).standard_normal(DIM, k) for t, k in enumerate(kinds, 1)]
    np.testing.assert_allclose(whitened(plan, rows(plan)), draws, atol=1e-5)
    assert plan.stream(KEY, DIM).draw(9).tobytes() == rows(plan)[8].tobytes()


@given(st.sampled_from(CENTRAL_MECHANISMS), st.lists(st.integers(1, ROUNDS), max_size=8))
def test_any_order_of_rounds_gives_the_same_bits(mechanism, order):
    plan = planned(mechanism)
    expected, stream = rows(plan, 37), plan.stream(KEY, 37)
    for round in order:
        noise = stream.draw(round)
        assert noise.tobytes() == expected[round - 1].tobytes()
        noise.fill(np.nan)


@pytest.mark.parametrize("mechanism", ["bisr", "band-inv-mf"])
def test_regenerating_gives_the_same_bits_as_buffering(mechanism):
    stored, regenerated = planned(mechanism), planned(mechanism, dim=DIM, memory_mb=0)
    assert (stored.memory, regenerated.memory) == (6, 0)
    assert rows(stored).tobytes() == rows(regenerated).tobytes()


@pytest.mark.parametrize(
    ("mechanism", "memory_mb"),
    [("bisr", 0), ("bisr", 99), ("bsr", 99), ("blt", 99), ("dp-sgd", 99)],
)
def test_a_stream_keeps_the_vectors_that_its_plan_says(mechanism, memory_mb):
    dim = 500_000
    plan = planned(mechanism, dim=dim, memory_mb=memory_mb)
    rows(plan, 1)
    tracemalloc.start()
    stream = plan.stream(KEY, dim)
    for round in range(1, 9):
        stream.draw(round)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak // (8 * dim) == plan.memory + 1


def test_another_key_gives_other_noise_and_the_plans_end_is_kept():
    plan = planned("bisr")
    assert abs(np.corrcoef(rows(plan)[3], rows(plan, key=Key.from_seed(4))[3])[0, 1]) < 0.03
    for round in (0, ROUNDS + 1):
        with pytest.raises(FedprivError, match="outside the privacy plan"):
            plan.stream(KEY, 5).draw(round)
