"""The audit of a whole run passes every trust model, and fails one that is broken on purpose."""

import json
from dataclasses import fields

import numpy as np
import pytest

from fedpriv.experiments.audit.compressor import Audit
from fedpriv.experiments.audit.evidence import gaussian_bound
from fedpriv.noise.streams import NoiseStream
from fedpriv.numerics.randomness import Key
from fedpriv.sampling.fixed import Fixed
from fedpriv.sampling.sampler import Sampler
from fedpriv.trust import reporting, shuffle
from fedpriv.trust.summing.secure_sum import Masks
from fedpriv.updates.learner import UpdateBatch

pytestmark = pytest.mark.slow

SMALL = {"training.rounds": 12, "training.clients_per_round": 3000, "privacy.epsilon": 1}
DISTRIBUTED = {"privacy.trust": "distributed"}
POISSON = {"privacy.mechanism": "dp-sgd", "privacy.sampling": "poisson"}
BINS = {"privacy.sampling": "balls-in-bins", "privacy.bands": 3, "privacy.delta": 1e-3}
LOCAL = {"privacy.mechanism": "sqkr", "training.rounds": 4, "privacy.sampling": ""}
SHUFFLE = LOCAL | {"privacy.trust": "shuffle"}

OWN_CODE = """
class Noise:
    def inverse_coefficients(self, rounds, separation, momentum, decay):
        return [1, -0.6]

class Schedule:
    def cohort(self, round, clients, clients_per_round):
        return range(round % 4, clients, 4)
"""


@pytest.fixture
def audit(cli):
    """The JSON of an audit of digits-bisr with these settings, whose status must match it."""

    def call(settings=None, trials=12_000, small=SMALL):
        sets = (f"--set={key}={value}" for key, value in (small | (settings or {})).items())
        outcome = cli("audit", "digits-bisr", *sets, "--trials", trials, "--json")
        assert outcome.status in (0, 1) and outcome.out, outcome.err
        found = json.loads(outcome.out)
        assert found["passed"] == (outcome.status == 0) == ("Do not rely" not in outcome.err)
        return found

    return call


def failures(found):
    return " ".join(found["failures"])


def scale_noise(monkeypatch, share, which=lambda number: True):
    """`which` picks streams by their order of first use, which for nodes is the nodes' order."""
    draw, streams = NoiseStream.draw, []

    def scaled(self, round):
        streams.extend([self] * (self not in streams))
        return draw(self, round) * (share if which(streams.index(self)) else 1)

    monkeypatch.setattr(NoiseStream, "draw", scaled)


def test_the_bound_on_digits_bisr_is_within_a_factor_of_two(audit):
    found = audit({"privacy.epsilon": 1}, trials=10_000, small={})
    assert found["passed"] and found["confidence"] == 0.999
    assert 0.5 <= found["epsilon_lower_bound"] < found["epsilon_claimed"] == 1
    assert found.keys() >= {"compressor", "dim", "options", *(f.name for f in fields(Audit))}


@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ({"privacy.mechanism": "blt", "privacy.clip": 0.01, "training.optimizer": "adam"}, 0.5),
        (DISTRIBUTED, 0.3),
        (DISTRIBUTED | {"privacy.honest_nodes": 3}, 0.5),
        (POISSON | {"privacy.epsilon": 8}, 0.5),
        (BINS | {"privacy.epsilon": 8}, 1),
        (LOCAL, 0.4),
        (LOCAL | {"training.rounds": 8, "privacy.epsilon": 4}, 1),
        (SHUFFLE, 0),
    ],
    ids=str,
)
def test_a_sound_run_passes_a_test_with_teeth(audit, settings, least):
    found = audit(settings)
    assert found["passed"], failures(found)
    assert least <= found["epsilon_lower_bound"] < found["epsilon_claimed"]


def test_a_users_own_noise_and_schedule_are_audited(audit, tmp_path, monkeypatch):
    (tmp_path / "audited_code.py").write_text(OWN_CODE)
    monkeypatch.chdir(tmp_path)
    own = {"mechanism": "audited_code:Noise", "sampling": "audited_code:Schedule"}
    settings = {f"privacy.{key}": value for key, value in (own | {"trust": "central"}).items()}
    found = audit(settings)
    assert found["passed"] and found["epsilon_lower_bound"] > 0.5
    scale_noise(monkeypatch, 0.5)
    assert audit(settings)["epsilon_lower_bound"] > 1


def test_a_nodes_own_steps_are_audited(audit, monkeypatch):
    steps = DISTRIBUTED | {"training.rounds": 4, "training.node_steps": 3, "data.nodes": 2}
    found = audit(steps, trials=6000)
    assert found["passed"] and found["epsilon_lower_bound"] > 0.1, failures(found)
    draw = NoiseStream.draw
    monkeypatch.setattr(NoiseStream, "draw", lambda self, step: draw(self, step) * (step % 3 == 0))
    assert "the noise in node 1's answers" in failures(audit(steps | POISSON, trials=6000))


def test_half_the_noise_refutes_the_claim(audit, monkeypatch):
    scale_noise(monkeypatch, 0.5)
    found = audit()
    assert found["epsilon_lower_bound"] > 1.5 and "canaries show ε ≥" in failures(found)


@pytest.mark.parametrize("settings", [{}, POISSON, BINS], ids=str)
def test_a_shortfall_too_small_for_the_bound_is_measured(audit, monkeypatch, settings):
    scale_noise(monkeypatch, 0.9)
    assert "of the plan's" in failures(audit(settings))


# A node trains its clients again, one by one, when their sum is too long.
@pytest.mark.parametrize(
    ("factor", "clients", "words"), [(1e9, 200, "took part 6 times"), (2, 12_000, "at least 1.")]
)
def test_a_missing_or_loose_clip_is_caught(audit, monkeypatch, factor, clients, words):
    clipped_sum = UpdateBatch.clipped_sum
    monkeypatch.setattr(
        UpdateBatch,
        "clipped_sum",
        lambda self, clip, *shares: clipped_sum(self, factor * clip, *shares),
    )
    sizes = {"data.clients": clients, "training.clients_per_round": clients // 4}
    assert words in failures(audit(sizes, trials=clients))


def test_a_sampler_that_breaks_the_separation_is_caught(audit, monkeypatch):
    draw, swapped = Fixed._draw, {4: 5, 5: 4}
    monkeypatch.setattr(Fixed, "_draw", lambda self, round: draw(self, swapped.get(round, round)))
    assert "3 rounds apart, not 4" in failures(audit())


def test_a_client_that_reports_too_often_is_caught(audit, monkeypatch):
    draw = Fixed._draw
    monkeypatch.setattr(Fixed, "_draw", lambda self, round: draw(self, min(round, 3)))
    assert "took part 2 times, not 1" in failures(audit(LOCAL, trials=3000))


def test_a_secret_schedule_that_ignores_its_key_is_caught(audit, monkeypatch):
    monkeypatch.setattr(Sampler, "_generator", lambda _, *labels: Key(b"known").generator(*labels))
    assert "no secret" in failures(audit(POISSON))


def test_one_node_with_half_its_noise_is_named(audit, monkeypatch):
    scale_noise(monkeypatch, 0.5, lambda number: number % 3 == 1)
    found = audit(DISTRIBUTED)
    assert found["epsilon_lower_bound"] > 1 and "node 2" in found["test"]
    assert "node 1" not in failures(found) and "node 3" not in failures(found)


def test_a_secure_sum_without_its_masks_is_caught(audit, monkeypatch):
    monkeypatch.setattr(Masks, "applied", lambda self, words, *asked: words)
    found = audit(DISTRIBUTED | {"privacy.honest_nodes": 3})
    assert found["epsilon_lower_bound"] > 1 and "answers" in found["test"]


def test_a_shuffler_that_keeps_the_order_is_caught(audit, monkeypatch):
    monkeypatch.setattr(shuffle, "secret_order", lambda membership, number: membership.slots)
    assert audit(SHUFFLE)["epsilon_lower_bound"] > 2


def test_a_shuffler_that_sorts_each_round_is_caught(audit, monkeypatch):
    encoded = reporting.encoded
    monkeypatch.setattr(reporting, "encoded", lambda *a: encoded(*a[:-1], np.sort(a[-1])))
    assert "in the order of their clients" in failures(audit(SHUFFLE, trials=3000))


def test_a_runs_own_compressor_is_audited_too(audit, monkeypatch, request):
    monkeypatch.chdir(request.path.parent)
    own = {"privacy.mechanism": "broken_compressors:SeedEachCall"}
    assert "draws no coin" in failures(audit(LOCAL | own, trials=3000))


def test_the_gaussian_bound_holds_with_its_confidence():
    rng, coins = np.random.default_rng(0), np.arange(400) % 2 == 0
    bounds = [
        gaussian_bound(3 * (rng.normal(size=400) + coins), coins, 0.1, 1e-5, "").epsilon
        for _ in range(1000)
    ]
    # Scores one deviation apart are those of a Gaussian mechanism with ε = 4.377.
    assert 0.07 < np.mean(np.array(bounds) > 4.377) < 0.13


def test_the_table_shows_the_claim_beside_the_bound(cli):
    outcome = cli("audit", "digits-bisr", "--set", "training.rounds=6", "--trials", 500)
    assert outcome.status == 0 and "claimed ε for the run" in outcome.out
    assert "with 99.9% confidence" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a config or a preset"),
        (["--compressor", "sstq"], "--epsilon"),
        (["digits-bisr", "--epsilon", 1], "--set privacy.epsilon=1"),
        (["--compressor", "sstq", "--epsilon", 1, "--dim", 10**9], "100000"),
        (["digit-bisr"], "nearest preset"),
        (["digits-bisr", "--trials", 5], "trials"),
        (["digits-bisr", "--set", "privacy.mechanism=none"], "claims no guarantee"),
    ],
)
def test_bad_arguments_are_refused(cli, arguments, words):
    assert words in cli("audit", *arguments).refusal()


def test_an_adaptive_clip_passes_and_its_missing_noise_does_not(audit, monkeypatch):
    adaptive = {"privacy.clip": "adaptive", "privacy.initial_clip": 0.02}
    found = audit(adaptive)
    assert found["passed"] and 0.4 < found["epsilon_lower_bound"] < 1
    assert audit(LOCAL | adaptive, trials=3000)["passed"]
    scale_noise(monkeypatch, 0.5)
    assert "noise" in failures(audit(adaptive))
