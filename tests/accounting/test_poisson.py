import dp_accounting
import pytest

from fedpriv.accounting.gaussian import gaussian_epsilon, gaussian_sigma
from fedpriv.accounting.poisson import poisson_sigma
from fedpriv.noise.solving import plan_noise


def finely_accounted(sigma, rate, rounds, delta):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-4)
    return accountant.compose(event, rounds).get_epsilon(delta)


def test_the_reference_multiplier_and_the_epsilon_on_the_way():
    plan = plan_noise(
        "dp-sgd", rounds=300, separation=60, epsilon=1, delta=1e-5, sampling="poisson"
    )
    assert plan.noise_multiplier == pytest.approx(1.369, abs=2e-3)
    assert plan.rmse == pytest.approx(16.8, abs=0.05)
    for round in (1, 50, 300):
        spent = finely_accounted(plan.noise_multiplier, 1 / 60, round, 1e-5)
        assert spent <= plan.epsilon_after(round) <= 1.15 * spent


def test_early_rounds_allow_for_a_client_who_is_drawn_twice():
    plan = plan_noise("dp-sgd", rounds=9, separation=1, epsilon=1, delta=1e-5, sampling="poisson")
    assert plan.noise_multiplier == pytest.approx(3 * gaussian_sigma(1, 1e-5))
    assert plan.epsilon_after(4) >= gaussian_epsilon(plan.noise_multiplier / 2, 1e-5) - 1e-9


def test_extreme_budgets_still_give_a_usable_multiplier():
    assert 1.369 < poisson_sigma(1 / 60, 300, 1, 1e-13) < 3
    assert 0 < poisson_sigma(0.1, 10, 1e6, 1e-5) <= 10**0.5 * gaussian_sigma(1e6, 1e-5)
