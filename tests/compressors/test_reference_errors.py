"""Errors against reference figures that were derived independently of this code."""

import numpy as np
import pytest

from fedpriv.compressors.registry import make_compressor

EPSILONS = (1, 2, 4, 8)
VALUE_BITS = (1, 2, 3, 4, 6)
SSTQ = {
    "uniform": [
        [18.7, 21.5, 51.2, 156, 1998],
        [6.90, 4.37, 7.23, 16.9, 163],
        [4.30, 1.57, 1.52, 1.92, 5.83],
        [4.01, 1.30, 1.07, 1.04, 1.07],
    ],
    "optimised": [
        [18.7, 20.4, 34.6, 63.1, 234],
        [6.90, 4.26, 5.77, 8.98, 28.2],
        [4.30, 1.55, 1.47, 1.65, 2.79],
        [4.01, 1.29, 1.07, 1.04, 1.05],
    ],
}
AT_25000 = {
    "privunit": ([6.33, 1.617, 0.435, 0.133], [800_000] * 4),
    "sqkr": ([16.3, 4.59, 1.46, 0.512], [17, 34, 68, 136]),
    "gaussian-local": ([55.7, 15.9, 4.68, 1.44], [800_000] * 4),
    "vqsgd": ([8.5e8, 6.1e7, 8.7e5, 316], [16] * 4),
}


def measured_error(codec, batches, size):
    """Rows of a batch are independent and symmetric, so their errors add up."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((size, codec.dim), np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    rounds = (codec.for_round(number) for number in range(batches))
    totals = np.array([one.decode_sum(one.encode(rows, rng), size) for one in rounds])
    return np.mean((totals - rows.sum(axis=0)) ** 2) / size


@pytest.mark.parametrize("codebook", SSTQ)
@pytest.mark.parametrize("row", range(4))
def test_sstq_matches_its_table(codebook, row):
    for bits, reference in zip(VALUE_BITS, SSTQ[codebook][row], strict=True):
        options = {"value_bits": bits, "codebook": codebook}
        codec = make_compressor("sstq", dim=250, epsilon=EPSILONS[row], **options)
        assert codec.bits == 9 + bits
        assert codec.error == pytest.approx(reference, rel=0.01)
        assert measured_error(codec, 100, 500) == pytest.approx(reference, rel=0.05)


@pytest.mark.parametrize("name", AT_25000)
def test_the_baselines_match_their_table(name):
    for epsilon, reference, bits in zip(EPSILONS, *AT_25000[name], strict=True):
        codec = make_compressor(name, dim=25_000, epsilon=epsilon, delta=1e-5)
        assert codec.bits == bits
        assert codec.error == pytest.approx(reference, rel=0.01)
        assert measured_error(codec, 2, 20) == pytest.approx(reference, rel=0.05)


@pytest.mark.parametrize(
    ("epsilon", "privunit"), list(zip(EPSILONS, AT_25000["privunit"][0], strict=True))
)
def test_frame_cap_has_privunits_error_in_about_twenty_bits(epsilon, privunit):
    codec = make_compressor("frame-cap", dim=7850, epsilon=epsilon)
    assert codec.bits == (22 if epsilon == 8 else 20)
    assert measured_error(codec, 4, 50) == pytest.approx(privunit, rel=0.02)


def test_the_value_bits_follow_epsilon():
    chosen = [make_compressor("sstq", dim=9, epsilon=e).options["value_bits"] for e in EPSILONS]
    assert chosen == [1, 2, 3, 4]


def test_only_the_papers_decoder_does_not_grow_with_the_value_bits():
    def error(name, bits, **options):
        codec = make_compressor(name, dim=250, epsilon=1, value_bits=bits, **options)
        found = measured_error(codec, 60, 500)
        assert found == pytest.approx(codec.error, rel=0.08)
        return found

    assert error("sstq", 6) > 5 * error("sstq", 2)
    assert error("sstq-laplace", 6, unbiased=True) > 5 * error("sstq-laplace", 2, unbiased=True)
    assert error("sstq-laplace", 6) < error("sstq-laplace", 2)
    shrinking = make_compressor("sstq-laplace", dim=250, epsilon=1, value_bits=6)
    assert shrinking.gain == pytest.approx(0.2, abs=0.03)
