import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.updates.kernels import chosen_rows


def product(rows, wanted, weight, turned, bias, wide):
    out = np.full((len(rows), len(bias)), np.nan, "f4")
    stored = np.ascontiguousarray(weight.T) if turned else weight
    chosen_rows.multiply(rows, wanted, stored, turned, bias, wide, out)
    return out


@settings(deadline=None)
@given(
    st.lists(st.booleans(), min_size=1, max_size=20),
    st.sampled_from([16, 48, 384, 400, 784]),
    st.sampled_from([16, 64, 80, 176]),
    st.booleans(),
    st.booleans(),
)
def test_a_wanted_row_is_right_and_has_the_bits_that_it_has_alone(
    wanted, inputs, outputs, turned, wide
):
    rng, wanted = np.random.default_rng(0), np.array(wanted)
    shapes = (len(wanted), inputs), (outputs, inputs), outputs
    rows, weight, bias = (rng.standard_normal(shape, "f4") for shape in shapes)
    rows[~wanted] = np.nan
    found = product(rows, wanted, weight, turned, bias, wide)
    expected = np.where(wanted[:, None], rows.astype(float) @ weight.T + bias, 0)
    np.testing.assert_allclose(found, expected, atol=2e-4)
    for row in np.flatnonzero(wanted):
        alone = product(rows[[row]], wanted[[row]], weight, not turned, bias, not wide)
        assert np.array_equal(alone[0], found[row])
