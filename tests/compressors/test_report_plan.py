import json
import math
import pickle
import subprocess
import sys

import pytest
from dp_accounting.pld.privacy_loss_mechanism import GaussianPrivacyLoss
from hypothesis import given
from hypothesis import strategies as st

from fedpriv import InputError
from fedpriv.accounting.composition import composed_epsilon
from fedpriv.compressors.registry import LOCAL_MECHANISMS
from fedpriv.compressors.report_plan import plan_reports


def plan(mechanism="sstq", reports=1, **arguments):
    return plan_reports(mechanism, dim=100, reports_per_client=reports, **arguments)


@given(st.floats(0.01, 50), st.integers(1, 1000))
def test_a_client_in_k_rounds_spends_a_kth_in_each(epsilon, reports):
    planned = plan("vqsgd", reports, epsilon=epsilon)
    assert planned.compressor(0).epsilon == pytest.approx(epsilon / reports, rel=1e-14)
    assert planned.epsilon_per_report * reports <= planned.epsilon == epsilon
    assert planned.delta == planned.delta_per_report == planned.epsilon_after(0) == 0
    assert planned.epsilon_after(1) == pytest.approx(epsilon / reports)


def test_a_delta_buys_optimal_composition():
    planned = plan(reports=100, epsilon=4, delta=1e-5)
    assert planned.epsilon_per_report > 2 * 4 / 100
    assert 3.999 < composed_epsilon(planned.epsilon_per_report, 100, 1e-5) <= 4
    assert (planned.delta, planned.delta_per_report) == (1e-5, 0)
    spent = [planned.epsilon_after(reports) for reports in range(0, 101, 10)]
    assert spent == sorted(spent) and spent[-1] == 4
    back = plan(reports=100, epsilon_per_report=planned.epsilon_per_report, delta=1e-5)
    assert back.epsilon == pytest.approx(4)


def test_a_delta_that_gains_nothing_is_not_spent(notices):
    planned = plan(epsilon=4, delta=1e-5)
    assert (planned.epsilon_per_report, planned.delta) == (4, 0)
    assert "delta is ignored" in notices()


@given(st.floats(0.01, 50), st.sampled_from([1, 2, 30, 1000]), st.booleans())
def test_gaussian_reports_compose_to_the_runs_budget(epsilon, reports, whole_run):
    budget = {"epsilon" if whole_run else "epsilon_per_report": epsilon}
    planned = plan("gaussian-local", reports, delta=1e-5, **budget)
    together = planned.compressor(0).scale / 2 / math.sqrt(reports)
    assert 0.9e-5 < GaussianPrivacyLoss(together).get_delta_for_epsilon(planned.epsilon) <= 1e-5
    assert planned.delta_per_report * reports <= planned.delta == 1e-5


@pytest.mark.parametrize("mechanism", LOCAL_MECHANISMS)
def test_a_plan_travels_and_makes_the_same_compressor(mechanism, notices):
    planned = pickle.loads(pickle.dumps(plan(mechanism, 2, epsilon=4, delta=1e-5, value_bits=4)))
    assert json.loads(json.dumps(planned.options)) == planned.options
    codec = planned.compressor(1)
    assert (codec.bits, codec.error, codec.epsilon) == (
        planned.bits,
        planned.error,
        planned.epsilon_per_report,
    )
    assert notices().count("does not use value_bits") == (not mechanism.startswith("sstq"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "exactly one"),
        ({"epsilon": 1, "epsilon_per_report": 1}, "exactly one"),
        ({"epsilon": -1}, "epsilon must be"),
        ({"epsilon": 0.01, "reports": 10**6}, "fewer rounds"),
        ({"epsilon": 1, "value_bits": 2, "options": {"value_bits": 3}}, "set twice"),
        ({"epsilon": 1, "options": {"epsilon": 9}}, "not an option"),
    ],
)
def test_a_budget_that_cannot_be_planned_is_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        plan(**arguments)


def test_the_registry_loads_no_heavy_library():
    code = "import sys, fedpriv.compressors.registry; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
