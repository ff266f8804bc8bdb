"""The parts that one mechanism has to itself."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard
from scipy.stats import chisquare, kstest, norm

from fedpriv.compressors import packing
from fedpriv.compressors.caps import member_of_cap
from fedpriv.compressors.channels import Channel, RandomizedResponse
from fedpriv.compressors.codebook import optimised_codebook
from fedpriv.compressors.kashin import Kashin, public_frame
from fedpriv.compressors.registry import make_compressor
from fedpriv.numerics.clipping import clip_rows, float_rows
from fedpriv.numerics.hadamard import hadamard_rows


class EveryTicket:
    """Stands in for a generator, and draws each whole number once."""

    def integers(self, total, size):
        assert size == total
        return np.arange(total)


def test_the_samplers_give_each_output_exactly_its_weight():
    response = RandomizedResponse(outputs=4, favoured=1, low=3, high=10)
    outputs = response.respond(np.full(response.total, 2), EveryTicket())
    assert np.bincount(outputs).tolist() == [3, 3, 10, 3]

    cap = RandomizedResponse(outputs=6, favoured=2, low=3, high=10)
    draws = Counter(zip(*cap.draw(cap.total, EveryTicket()), strict=True))
    assert draws == {(False, k): 3 for k in range(6)} | {(True, k): 7 for k in range(2)}

    channel = Channel(np.array([[5, 2, 1], [1, 3, 4]]), np.zeros(3))
    assert np.bincount(channel.respond(np.ones(8, int), EveryTicket())).tolist() == [1, 3, 4]


def all_coefficients(frame, rows, kashin):
    indices = np.tile(np.arange(frame.size), (len(rows), 1))
    return frame.coefficients(float_rows(rows), indices, kashin)


def test_the_frame_is_tight_and_its_rows_are_equally_long():
    frame = public_frame(100, 0, 0)
    rows = np.array([frame.synthesise(np.array([j]), np.ones(1)) for j in range(frame.size)])
    np.testing.assert_allclose(rows, hadamard(256)[:, frame.positions] * frame.signs)
    np.testing.assert_allclose(rows.T @ rows, 256 * np.eye(100), atol=1e-9)
    assert len(np.unique(rows, axis=0)) == 256


@pytest.mark.parametrize("tolerance", [0.01, 1e-4])
@pytest.mark.parametrize("dim", [650, 7850])
def test_kashin_coefficients_are_small_and_give_the_vector_back(dim, tolerance):
    frame, rng = public_frame(dim, 1, 2), np.random.default_rng(0)
    rows = clip_rows(
        rng.normal(size=(4, dim)) * (rng.random((4, dim)) < [[1], [0.5], [0.1], [0.01]])
    )
    values = all_coefficients(frame, rows, Kashin(2.0, tolerance))
    assert np.abs(values).max() <= 2.0
    for row, found in zip(rows, values, strict=True):
        rebuilt = frame.synthesise(np.arange(frame.size), found) / frame.size
        assert np.linalg.norm(rebuilt - row) < 3 * tolerance
    indices = rng.integers(frame.size, size=(4, 1))
    single = frame.coefficients(float_rows(rows), indices, Kashin(2.0, tolerance))
    np.testing.assert_allclose(single, np.take_along_axis(values, indices, 1), atol=1e-4)


@pytest.mark.parametrize(("bound", "residual"), [(1.5, 0.3), (2.0, 0.1), (2.5, 0.02)])
def test_a_row_of_the_frame_costs_bias_and_never_exceeds_the_bound(bound, residual):
    frame = public_frame(7850, 0, 0)
    row = clip_rows(frame.synthesise(np.array([3]), np.ones(1))[None])
    (values,) = all_coefficients(frame, row, Kashin(bound, 0.01))
    assert np.abs(values).max() == bound
    rebuilt = frame.synthesise(np.arange(frame.size), values) / frame.size
    assert np.linalg.norm(rebuilt - row) < residual


def test_sstqs_index_is_uniform_and_ignores_the_data():
    codec = make_compressor("sstq", dim=8, epsilon=4, value_bits=3)
    payloads = (codec.encode(np.tile(x, (4000, 1)), np.random.default_rng(0)) for x in np.eye(2, 8))
    first, second = (packing.unpack(payload, 4000, codec.bits) >> 3 for payload in payloads)
    assert (first == second).all() and chisquare(np.bincount(first)).pvalue > 0.001


@given(st.integers(1, 8), st.floats(1.5, 20), st.floats(0, 100))
def test_a_codebook_is_symmetric_ordered_and_reaches_the_bound(bits, bound, penalty):
    codewords = optimised_codebook(2**bits, bound, penalty)
    assert len(codewords) == 2**bits and codewords[-1] == bound
    assert (codewords == -codewords[::-1]).all() and (np.diff(codewords) > 0).all()


@given(st.integers(1, 64), st.sampled_from([0, 0.3, 2, 1e4]), st.integers(0, 99))
def test_a_cap_has_exactly_k_members_whatever_the_ties(cap, spread, seed):
    values = np.random.default_rng(seed).normal(0, spread, 64).round().astype(np.float32)
    members = sorted(member_of_cap(values, cap, rank) for rank in range(cap))
    assert members == sorted(np.argsort(-np.abs(values), kind="stable")[:cap])


@pytest.mark.parametrize("epsilon", [1, 2, 4, 8, 50])
@pytest.mark.parametrize("nonzeros", [1, 2, 7850])
def test_frame_caps_gain_is_within_two_percent_of_one(epsilon, nonzeros):
    codec, x = make_compressor("frame-cap", dim=7850, epsilon=epsilon), np.zeros(7850)
    x[:nonzeros] = 1
    x /= np.linalg.norm(x)
    assert frame_cap_mean(codec, x) @ x == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("frames", "bias"), [(1, 0.96), (64, 0.12)])
def test_frame_caps_bias_falls_with_the_root_of_the_frames(frames, bias):
    codec = make_compressor("frame-cap", dim=7850, epsilon=4, frames=frames)
    x = np.full(7850, 7850**-0.5)
    assert np.linalg.norm(frame_cap_mean(codec, x) - x) == pytest.approx(bias, rel=0.1)


def frame_cap_mean(codec, x):
    """The exact mean estimate, from every member of each frame's cap, found by a plain sort."""
    cap, padded, codes = codec.response.favoured, np.pad(x, (0, codec.size - codec.dim)), []
    signs = 1.0 - 2 * np.unpackbits(codec.flips.view(np.uint8), axis=-1, bitorder="little")
    rotated = np.tile(padded, (codec.frames, 1))
    for layer in range(signs.shape[1]):
        rotated *= signs[:, layer]
        hadamard_rows(rotated)
    for frame, values in enumerate(rotated):
        largest = np.argpartition(-np.abs(values), cap - 1)[:cap]
        codes.append(2 * (frame * codec.size + largest) + (values[largest] < 0))
    total = codec.decode_sum(packing.pack(np.array(codes), codec.bits), cap * codec.frames)
    return total * codec.response.signal / (cap * codec.frames)


def test_privunit_draws_from_the_tilted_normal():
    codec = make_compressor("privunit", dim=2, epsilon=2)
    assert codec.threshold == pytest.approx(0.78648, abs=1e-5)
    payload = codec.encode(np.tile([0.0, 1.0], (20_000, 1)), np.random.default_rng(0))
    across, along = np.frombuffer(payload, "<f4").reshape(-1, 2).T / codec.scale

    def distribution(epsilon):
        def mass(t):
            return norm.cdf(t) + math.expm1(epsilon) * np.maximum(norm.cdf(t) - 0.784207, 0)

        return lambda t: mass(t) / mass(np.inf)

    assert kstest(across, norm.cdf).pvalue > 0.001
    assert kstest(along, distribution(2)).pvalue > 0.001
    assert kstest(along, distribution(2.2)).pvalue < 1e-6
