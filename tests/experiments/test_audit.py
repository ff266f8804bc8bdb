"""The audit passes every shipped compressor, and fails ones that are broken on purpose."""

import math
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fedpriv.compressors.custom import Custom, make_custom
from fedpriv.compressors.registry import LOCAL_MECHANISMS, make_compressor
from fedpriv.experiments.audit.compressor import audit

HERE = Path(__file__).parent


@pytest.fixture
def run_audit(cli, monkeypatch):
    monkeypatch.chdir(HERE)
    return lambda name, *more: cli("audit", "--compressor", name, "--trials", 10_000, *more)


@pytest.mark.parametrize("name", LOCAL_MECHANISMS)
def test_every_shipped_compressor_passes(run_audit, name):
    fewer = ["--trials", 3000] * (name in ("shared-cap", "rrsc", "fastprojunit"))
    found = run_audit(name, "--epsilon", 1, "--dim", 4, *fewer, "--json").json
    assert found["passed"] and found["rows_independent"] and found["epsilon_claimed"] == 1
    continuous = name in ("privunit", "fastprojunit", "gaussian-local")
    assert found["epsilon_exact"] == (None if continuous else pytest.approx(1))
    # The attack has teeth. Gaussian noise reaches its ε only in tails that this few never see.
    assert (
        (0.15 if name in ("gaussian-local", "vqsgd") else 0.5) < found["epsilon_lower_bound"] <= 1
    )


@pytest.mark.parametrize("name", ["TwiceEpsilon", "ChosenIndex", "LeaksNorm", "PrivUnitTwice"])
@pytest.mark.parametrize("epsilon", [1, 3])
def test_a_broken_compressor_fails_by_its_reports_alone(run_audit, name, epsilon):
    outcome = run_audit(f"broken_compressors:{name}", "--epsilon", epsilon, "--json")
    assert outcome.status == 1 and "Do not rely on it" in outcome.err
    found = replace(outcome, status=0).json
    assert not found["passed"] and found["epsilon_lower_bound"] > epsilon
    assert found["epsilon_exact"] in (None, pytest.approx(epsilon))


@pytest.mark.parametrize(
    "name", ["SeedEachCall", "SeedOnce", "SeedsNumpy", "SeedFlipsTheCoin", "SeedDrawsMostNoise"]
)
@pytest.mark.slow
def test_coins_from_the_public_seed_fail(run_audit, name):
    outcome = run_audit(f"broken_compressors:{name}", "--epsilon", 1, "--dim", 4, "--delta", 1e-3)
    assert outcome.status == 1 and "knows its public seed" in outcome.err


@pytest.mark.slow
def test_a_compressor_that_ignores_rng_fails_at_any_epsilon(run_audit):
    outcome = run_audit("broken_compressors:SeedOnce", "--epsilon", 20, "--dim", 4)
    assert outcome.status == 1 and "draws no coin from `rng`" in outcome.err


@pytest.mark.slow
def test_public_coins_that_protect_nothing_pass(run_audit):
    name = "broken_compressors:SeedPicksTheAxis"
    found = run_audit(name, "--epsilon", 1, "--dim", 4, "--json").json
    assert found["passed"] and found["epsilon_lower_bound"] > 0.3


def test_weights_refute_an_excess_too_small_to_observe():
    codec = replace(make_compressor("sqkr", dim=4, epsilon=1.001), epsilon=1.0)
    found = audit(codec, trials=1000)
    assert found.epsilon_lower_bound < 1 and found.epsilon_exact == pytest.approx(1.001)
    assert not found.passed


def test_gaussian_noise_fails_at_a_third_of_its_scale():
    codec = make_compressor("gaussian-local", dim=2, epsilon=1, delta=1e-3)
    assert not audit(replace(codec, scale=codec.scale / 3), trials=10_000).passed


def test_the_bound_holds_with_its_confidence():
    codec = make_compressor("vqsgd", dim=1, epsilon=math.log(3))
    found = [audit(codec, trials=400, confidence=0.8, seed=seed) for seed in range(30)]
    bounds = np.array([one.epsilon_lower_bound for one in found])
    assert np.median(bounds) > 0.8 and np.mean(bounds > codec.epsilon) <= 0.2


def test_what_the_audit_cannot_show_is_said(run_audit):
    outcome = run_audit("sqkr", "--epsilon", 20, "--dim", 2)
    assert outcome.status == 0 and "passed" in outcome.out
    assert "cannot refute this claim" in outcome.err


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ErrorFeedback", "changes `residual`"),
        ("TracksNorms", "changes `seen.norms[0]`"),
        ("RemembersInItsClass", "keeps state between clients"),
        ("RemembersInAClosure", "keeps state between clients"),
        ("OwnEntropy", "not from `rng`"),
        ("SharesScale", "others in its batch"),
        ("CarriesOver", "others in its batch"),
    ],
)
def test_a_compressor_that_ties_clients_together_is_refused(run_audit, cli, tmp_path, name, cause):
    name = f"broken_compressors:{name}"
    assert cause in run_audit(name, "--epsilon", 2, "--dim", 4).refusal()
    run = cli("run", "--set", f"privacy.mechanism={name}", "--out", tmp_path / "run")
    assert cause in run.refusal()


def test_an_object_that_keeps_state_fails_its_audit():
    codec = runpy.run_path(HERE / "broken_compressors.py")["ErrorFeedback"](dim=4, epsilon=1)
    codec = Custom("own", codec, dim=4, bits=codec.bits, epsilon=1, delta=0)
    found = audit(codec, trials=200)
    assert not found.passed and not found.rows_independent


@pytest.mark.parametrize("name", LOCAL_MECHANISMS)
def test_a_class_that_wraps_a_shipped_compressor_is_accepted(name):
    def wrapping(dim):
        return make_compressor(name, dim=dim, epsilon=2, delta=1e-5)

    assert make_custom("own", wrapping, {"dim": 70}, dim=70, epsilon=2, delta=1e-5).bits


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--epsilon", 0], "epsilon"),
        (["--epsilon", 1, "--dim", 0], "dim"),
        (["--epsilon", 1, "--confidence", 1], "confidence"),
        (["--epsilon", 1, "--option", "value_bit=2"], "did you mean 'value_bits'"),
        (["--epsilon", 1, "--option", "value_bits"], "key=value"),
    ],
)
def test_bad_arguments_are_refused(run_audit, more, words):
    assert words in run_audit("sstq", *more).refusal()
