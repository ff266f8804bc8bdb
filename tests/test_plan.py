import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpriv.config import load_config, preset_names
from fedpriv.errors import InputError
from fedpriv.numerics.randomness import Key
from fedpriv.plan.defaults import make_plan
from fedpriv.trust import resolve_trust


def plan_for(clients=1000, dim=50, **keys):
    overrides = {key.replace("__", "."): value for key, value in keys.items()}
    return make_plan(load_config({"privacy": {"epsilon": 4}}, overrides), clients=clients, dim=dim)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 12))
def test_a_client_in_k_rounds_spends_a_kth_in_each(clients, cohort, rounds):
    plan = plan_for(
        clients, training__clients_per_round=min(cohort, clients), training__rounds=rounds
    )
    key, spent = Key.from_seed(0), np.zeros(clients)
    # The cost comes from the compressor that a node builds from the request.
    cost = plan.terms(key).encoding.compressor(plan.dim).epsilon
    visits = np.zeros(clients, int)
    for round in range(1, rounds + 1):
        np.add.at(visits, plan.sampler(key).cohort(round), 1)
        spent = visits * cost
        assert plan.privacy.epsilon_after(round) == pytest.approx(spent.max(), rel=1e-6)
    assert cost == pytest.approx(4 / visits.max(), rel=1e-6)
    assert spent.max() <= 4 * (1 + 1e-12)


def test_epsilon_per_report_adds_up_to_the_stated_epsilon():
    plan = plan_for(
        privacy__epsilon_per_report=0.5, training__rounds=30, training__clients_per_round=100
    )
    assert plan.privacy.guarantee.epsilon == pytest.approx(1.5)


@pytest.mark.parametrize("mechanism", ["sstq", "gaussian-local", "bisr", "blt", "dp-sgd", "none"])
def test_a_filled_config_plans_to_itself(mechanism):
    plan = plan_for(privacy__mechanism=mechanism)
    again = make_plan(plan.config, clients=plan.clients, dim=plan.dim)
    assert again.config == plan.config
    assert again.privacy.guarantee == plan.privacy.guarantee


def test_keys_of_another_mechanism_are_ignored_with_a_notice(notices):
    plan = plan_for(privacy__sampling="balls-in-bins", privacy__bands=4)
    assert not plan.secret_schedule
    assert "privacy.bands is ignored" in notices()


def test_swamping_noise_names_the_setting_that_helps(notices):
    plan_for(clients=100_000, dim=650)
    assert "swamp" not in notices()
    plan_for(clients=200, dim=7850)
    assert "swamp" in notices() and "data.clients" in notices()


def test_another_workload_is_pointed_out(notices):
    plan_for(privacy__mechanism="bisr", training__momentum=0.9)
    assert "another workload" not in notices()
    plan_for(privacy__mechanism="bisr", training__optimizer="adam")
    assert "another workload" in notices()


def test_validation_does_not_make_clients_report_twice():
    plan = plan_for(
        clients=900, data__clients=1000, training__rounds=10, training__clients_per_round=100
    )
    assert (plan.clients_per_round, plan.privacy.sampler.turns_after(10)) == (90, 1)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"privacy__epsilon": None}, "epsilon is not set"),
        ({"privacy__mechanism": "bsir"}, "did you mean"),
        ({"privacy__mechanism": "bisr", "privacy__delta": 0}, "delta above 0"),
        ({"privacy__mechanism": "bisr", "privacy__sampling": "poisson"}, "poisson"),
        ({"training__learning_rate": 2, "training__weight_decay": 0.5}, "below 1"),
    ],
)
def test_a_plan_without_a_valid_analysis_is_refused(keys, cause):
    with pytest.raises(InputError, match=f"(?i){cause}"):
        plan_for(**keys)


def test_the_request_reveals_no_key_and_frames_differ_between_runs():
    plan = plan_for()
    keys = [Key.from_seed(None) for _ in range(2)]
    assert len({plan.terms(key).encoding.frame_seed for key in keys}) == 2
    assert keys[0].material.hex()[:16] not in plan.terms(keys[0]).model_dump_json()


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_names_a_mechanism(preset):
    assert resolve_trust(load_config(preset).privacy).adjacency
