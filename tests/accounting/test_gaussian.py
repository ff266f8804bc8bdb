import math

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpriv.accounting.gaussian import gaussian_epsilon, gaussian_sigma
from fedpriv.errors import InputError


def exact_delta(sigma, epsilon):
    with mpmath.workdps(60):
        shift, half = mpmath.mpf(epsilon) * sigma, 1 / (2 * mpmath.mpf(sigma))
        return mpmath.ncdf(half - shift) - mpmath.exp(epsilon) * mpmath.ncdf(-half - shift)


@pytest.mark.parametrize("epsilon", [1e-3, 0.1, 1, 9, 1e3, 1e6])
@pytest.mark.parametrize("delta", [0.3, 1e-5, 1e-30])
def test_sigma_is_safe_and_tight_against_high_precision(epsilon, delta):
    sigma = gaussian_sigma(epsilon, delta)
    assert exact_delta(sigma, epsilon) <= delta < exact_delta(sigma * (1 - 1e-7), epsilon)


@given(st.floats(-3, 3), st.floats(-12, -4))
def test_epsilon_is_safe_and_tight(log_sigma, log_delta):
    sigma, delta = 10**log_sigma, 10**log_delta
    epsilon = gaussian_epsilon(sigma, delta)
    assert exact_delta(sigma, epsilon) <= delta < exact_delta(sigma, epsilon * (1 - 1e-7))


def test_the_ends_of_the_range():
    assert gaussian_epsilon(0, 1e-5) == math.inf
    assert gaussian_epsilon(1e9, 1e-5) == gaussian_epsilon(math.inf, 1e-5) == 0


@pytest.mark.parametrize(
    ("epsilon", "delta"), [(0, 1e-5), (math.nan, 1e-5), (math.inf, 1e-5), (1, 0), (1, 1)]
)
def test_impossible_budgets_are_refused(epsilon, delta):
    with pytest.raises(InputError):
        gaussian_sigma(epsilon, delta)
