"""What every shipped compressor promises."""

import math
import pickle
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fedpriv import InputError, PayloadError
from fedpriv.compressors import packing
from fedpriv.compressors.protocol import at_report
from fedpriv.compressors.registry import LOCAL_MECHANISMS, make_compressor

every = pytest.mark.parametrize("name", LOCAL_MECHANISMS)
FINITE = ["sstq", "sstq-laplace", "frame-cap", "sqkr", "shared-cap", "rrsc", "vqsgd"]
DIMS = st.sampled_from([1, 2, 7, 8, 9, 63, 64, 65, 127, 129, 1023, 1024, 1025, 2049])
EPSILONS = st.floats(math.log(0.01), math.log(50)).map(math.exp)


def make(name, dim, epsilon=4.0, **options):
    return make_compressor(name, dim=dim, epsilon=epsilon, delta=1e-5, **options)


def rng(seed=0):
    return np.random.default_rng(seed)


def awkward_rows(dim):
    rows = rng().normal(size=(9, dim))
    rows[0], rows[1], rows[2, 0], rows[3, -1] = 0, np.eye(1, dim), np.nan, np.inf
    rows[4], rows[5], rows[6] = 1e308, 1e-320, rows[6] * 1e-30
    return rows


def bias_in_standard_errors(codec, x, expected, distort=lambda estimate: estimate):
    """Along x, and the root mean square over all coordinates. Each batch has its own frame."""
    rows, coins = np.tile(x.astype(np.float32), (500, 1)), rng(5)
    rounds = (codec.for_round(number) for number in range(60))
    means = [distort(one.decode_sum(one.encode(rows, coins), 500) / 500) for one in rounds]
    misses = np.array(means) - expected
    misses = np.column_stack([misses @ np.nan_to_num(x), misses])
    scores = misses.mean(axis=0) * len(misses) ** 0.5 / np.maximum(misses.std(axis=0), 1e-30)
    return abs(scores[0]), np.sqrt(np.mean(scores[1:] ** 2))


@every
@given(dim=DIMS, epsilon=EPSILONS)
@example(dim=1, epsilon=0.01)
@example(dim=1, epsilon=50.0)
def test_any_size_budget_and_rows_give_a_payload_that_decodes(name, dim, epsilon):
    codec, rows = make(name, dim, epsilon).for_round(3), awkward_rows(dim)
    payload = codec.encode(rows, rng())
    assert len(payload) == math.ceil(len(rows) * codec.bits / 8)
    total = codec.decode_sum(payload, len(rows))
    assert total.shape == (dim,) and np.isfinite(total).all()
    reports = enumerate(packing.split(payload, 9, codec.bits))
    singles = [at_report(codec, i).decode_sum(report.tobytes(), 1) for i, report in reports]
    np.testing.assert_allclose(sum(singles), total, atol=1e-5 * np.abs(singles).max())
    for damaged in (payload[:-1], payload + b"\0", b""):
        with pytest.raises(PayloadError):
            codec.decode_sum(damaged, len(rows))
    assert codec.encode(rows[:0], rng()) == b"" and not codec.decode_sum(b"", 0).any()


@pytest.mark.parametrize("name", FINITE)
@given(dim=DIMS, epsilon=EPSILONS)
@example(dim=3, epsilon=50.0)
@example(dim=3, epsilon=1e-6)
@example(dim=3, epsilon=1e6)
def test_the_integer_weights_are_within_epsilon_and_use_it(name, dim, epsilon):
    weights = make(name, dim, epsilon).weights.tolist()
    assert len({sum(row) for row in weights}) == 1
    ratio = max(Fraction(max(c), min(c)) for c in zip(*weights, strict=True) if max(c))
    with mpmath.workdps(50):
        exact = mpmath.log(mpmath.mpf(ratio.numerator) / ratio.denominator)
    assert 0.999 * min(epsilon, 30) <= exact <= epsilon


@every
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_row_changes_no_other_report_and_bad_rows_count_as_zero(name, dtype):
    codec, rows = make(name, 300), rng().normal(size=(12, 300)).astype(dtype)
    reports = []
    for value in (0, np.nan, np.inf, -np.inf, np.finfo(dtype).max, 1e-3):
        rows[4] = value
        reports.append(packing.split(codec.encode(rows, rng()), 12, codec.bits))
    assert (np.array(reports[:4]) == reports[0]).all()
    others = np.delete(reports, 4, axis=1)
    assert (others == others[0]).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"unbiased": True} if name == "sstq-laplace" else {}) for name in LOCAL_MECHANISMS],
)
@pytest.mark.parametrize(
    ("dim", "kind"), [(1, "long"), (33, "long"), (33, "short"), (31, "sparse"), (31, "zero")]
)
def test_the_estimate_is_unbiased(name, options, dim, kind):
    direction = rng().normal(size=dim)
    direction /= np.linalg.norm(direction)
    x = {"long": 7 * direction, "short": 0.4 * direction, "sparse": -np.eye(dim)[-1]}.get(
        kind, np.zeros(dim)
    )
    codec = make(name, dim, **options)
    along, overall = bias_in_standard_errors(codec, x, x / max(1, np.linalg.norm(x)))
    assert along < 4 and overall < (4 if dim == 1 else 1.5)


def test_that_check_rejects_sstq_without_its_debiasing_and_the_papers_decoder():
    x, signal = np.full(16, 0.25), math.expm1(4) / (math.exp(4) + 7)
    assert bias_in_standard_errors(make("sstq", 16), x, x, lambda e: e * signal)[0] > 8
    assert bias_in_standard_errors(make("sstq-laplace", 16), x, x)[0] > 8


@every
def test_the_seed_and_round_make_the_frame_and_it_survives_pickling(name):
    rows = rng().normal(size=(50, 40))
    codecs = [make(name, 40, seed=s).for_round(r) for s, r in [(1, 1), (2, 1), (1, 2)]]
    codecs.append(pickle.loads(pickle.dumps(codecs[0])))
    codecs.append(make(name, 40, seed=1, **codecs[0].options).for_round(7).for_round(1))
    payloads = [codec.encode(rows, rng()) for codec in codecs]
    assert payloads[0] == payloads[3] == payloads[4]
    assert len(set(payloads)) == (1 if name in ("vqsgd", "privunit", "gaussian-local") else 3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vqsgd", {}),
        ("frame-cap", {"frames": 3}),
        ("privunit", {}),
        ("fastprojunit", {}),
        ("gaussian-local", {}),
    ],
)
def test_an_index_out_of_range_or_a_nan_is_refused(name, options):
    codec = make(name, 5, **options)
    with pytest.raises(PayloadError):
        codec.decode_sum(b"\xff" * codec.bits, 8)


def test_a_float_that_no_client_sends_is_refused():
    with pytest.raises(PayloadError):
        make("privunit", 2).decode_sum(np.float32([0, 1e30]).tobytes(), 1)


@every
def test_rows_may_be_lists_integers_or_views_but_not_the_wrong_shape(name):
    codec, rows = make(name, 3), np.arange(12).reshape(3, 4).T
    expected = codec.encode(np.array(rows, float, order="C"), rng())
    assert codec.encode(rows, rng()) == codec.encode(rows.tolist(), rng()) == expected
    for wrong in (np.zeros(3), np.zeros((2, 4)), [["a", "b", "c"]], [[1, 2, 3], [1]], rows * 1j):
        with pytest.raises(InputError, match=r"\(n, 3\)"):
            codec.encode(wrong, rng())


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("ssqt", {}, "did you mean 'sstq'"),
        ("sstq", {"epsilon": 0}, "epsilon"),
        ("sstq", {"epsilon": math.nan}, "epsilon"),
        ("sstq", {"dim": 0}, "dim"),
        ("sstq", {"value_bits": 9}, "from 1 to 8"),
        ("sstq", {"value_bits": True}, "value_bits"),
        ("sstq", {"codebook": "optimized"}, "did you mean 'optimised'"),
        ("sstq", {"kashin": 2}, "did you mean 'kashin_bound'"),
        ("sstq-laplace", {"unbiased": "yes"}, "true or false"),
        ("sqkr", {"kashin_bound": 1}, "kashin_bound"),
        ("shared-cap", {"report_bits": 17}, "from 1 to 16"),
        ("rrsc", {"report_bits": 2.5}, "report_bits"),
        ("fastprojunit", {"projection": 0}, "projection"),
        ("vqsgd", {"colour": 1}, "takes no options"),
        ("gaussian-local", {}, "needs a delta"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(name, arguments, words):
    with pytest.raises(InputError, match=words):
        make_compressor(name, **{"dim": 4, "epsilon": 1.0, **arguments})


def test_another_compressors_option_is_ignored_with_a_notice(notices):
    assert make("vqsgd", 4, value_bits=3).bits == 3
    assert "vqsgd does not use value_bits" in notices()
