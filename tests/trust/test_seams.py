from pathlib import Path

import pytest

import fedpriv
from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.config import load_config, preset_names
from fedpriv.errors import InputError, Refusal
from fedpriv.numerics.randomness import Key
from fedpriv.plan.defaults import make_plan
from fedpriv.plan.statement import privacy_statement
from fedpriv.trust import accept
from fedpriv.wire import Encoding, Terms

CENTRAL = {"privacy.mechanism": "bisr", "privacy.bands": 2, "training.rounds": 8}


def test_a_trust_model_in_one_file_trains(small, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    keys = {"privacy.trust": "toy_trust:TOY", "privacy.mechanism": "signs", "privacy.epsilon": 2000}
    summary = fedpriv.run(small(keys).as_dict(), out=tmp_path, workers=0).summary
    assert summary["accuracy"] > 0.5 and summary["privacy"]["trust"] == "toy_trust:TOY"
    assert "not part of fedpriv" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("trust", "mechanism"),
    [("secure", "bisr"), ("", "none"), ("Central", "bisr"), ("os:name", "bisr"), ("none", "sstq")],
)
def test_an_unknown_or_unfitting_name_on_the_wire_is_refused(trust, mechanism):
    with pytest.raises(Refusal):
        accept(Terms(run="r", encoding=Encoding(trust=trust, mechanism=mechanism, clip=1.0)), 4)


@pytest.mark.parametrize("mechanism", ["bisr", "blt", "none", "frame-cap"])
@pytest.mark.parametrize("preset", ["fashion-sstq", "digits-bisr"])
def test_one_setting_switches_the_mechanism(preset, mechanism):
    assert preset in preset_names()
    config = load_config(preset, {"privacy.mechanism": mechanism})
    plan = make_plan(config, clients=config.data.clients, dim=8)
    assert plan.terms(Key.from_seed(0)).encoding.mechanism == mechanism


def test_options_of_the_mechanism_that_was_switched_from_get_a_notice(small, examples, notices):
    make_plan(small({"privacy.options": {"buffers": 2, "gamma": 0.5}}), clients=400, dim=8)
    assert "sstq does not use buffers" in notices()
    config = load_config(examples / "custom_compressor/config.toml", {"privacy.mechanism": "bisr"})
    assert make_plan(config, clients=config.data.clients, dim=8).trust.name == "central"
    with pytest.raises(InputError, match="did you mean 'buffers'"):
        make_plan(small(CENTRAL | {"privacy.options": {"bufers": 2}}), clients=400, dim=8)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"privacy.sampling": "balls-in-bins"},
        {"privacy.sampling": "poisson", "privacy.mechanism": "dp-sgd"},
    ],
)
def test_a_noise_multiplier_gives_the_epsilon_that_would_have_asked_for_it(small, clinic, keys):
    keys = CENTRAL | keys | {"privacy.trust": "distributed"}
    asked = make_plan(small(keys | {"privacy.epsilon": 2.0}), clients=400, dim=8).privacy.noise
    given = small(keys | {"privacy.noise_multiplier": asked.noise_multiplier})
    plan = make_plan(given, clients=400, dim=8)
    assert given.privacy.epsilon is None
    assert plan.privacy.noise.noise_multiplier == asked.noise_multiplier
    assert 1.96 < plan.privacy.guarantee.epsilon < 2.1
    if not plan.secret_schedule:
        sigma = asked.noise_multiplier / asked.sensitivity
        assert plan.privacy.guarantee.epsilon == gaussian_epsilon(sigma, 1e-5)
    clinic(epsilon=plan.privacy.guarantee.epsilon).ask(plan.terms(Key.from_seed(0)))


def test_a_noise_cohort_scales_the_noise_and_claims_no_guarantee(small, clinic):
    real, simulated = (
        make_plan(small(CENTRAL | {"privacy.noise_cohort": cohort}), clients=400, dim=8)
        for cohort in (None, 1000)
    )
    noise = [
        plan.privacy.server(Key.from_seed(0)).estimate(1, []).mean for plan in (real, simulated)
    ]
    assert noise[1] == pytest.approx(noise[0] / 10, abs=1e-3 * float(abs(noise[1]).max()))
    statement = privacy_statement(simulated)
    assert statement["epsilon"] is statement["delta"] is simulated.privacy.epsilon_after(3) is None
    assert statement["simulated"] == {
        "clients": 4000,
        "clients_per_round": 1000,
        "epsilon": 8,
        "delta": 1e-5,
    }
    assert "claims no guarantee" in statement["caveats"][0]
    with pytest.raises(Refusal, match="cap"):
        clinic(trust="central", epsilon=99.0).ask(
            simulated.terms(Key.from_seed(0)), 1, real.sampler(Key.from_seed(0)).cohort(1)[:5]
        )


@pytest.mark.parametrize(("delta", "weak"), [(0.9, True), (1e-2, True), (1e-5, False)])
def test_a_large_delta_gets_a_notice_and_a_caveat(small, notices, delta, weak):
    plan = make_plan(small(CENTRAL | {"privacy.delta": delta}), clients=400, dim=8)
    assert ("is too large" in " ".join(privacy_statement(plan)["caveats"])) == weak
    assert ("is too large" in notices()) == weak


def test_plan_ranks_the_trust_models_and_a_swamped_run_points_to_it(cli, small, notices):
    command = ("plan", "--clients", 60_000, "--dim", 7850, "--epsilon", 1, "--json")
    three, ten = (
        {row["trust"]: row["noise_to_signal"] for row in cli(*command, *nodes).json["results"]}
        for nodes in [(), ("--nodes", 10)]
    )
    assert list(three) == ["central", "distributed", "shuffle", "local"]
    assert three["distributed"] == pytest.approx(3**0.5 * three["central"])
    assert ten["distributed"] == pytest.approx(10**0.5 * ten["central"])
    assert ten["shuffle"] > three["shuffle"] and ten["local"] == three["local"]
    assert "--dim" in cli("plan", "--clients", 10, "--epsilon", 1).refusal()
    assert "dim must be" in cli("plan", "--clients", 10, "--dim", 2**31, "--epsilon", 1).refusal()
    make_plan(small({"privacy.epsilon": 0.5}), clients=400, dim=7850)
    assert "fedpriv plan --clients 400 --dim 7850 --epsilon 0.5" in notices()
