"""`fedpriv reproduce`. All twelve quick forms run together in test_packaging.py."""

import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedpriv
from fedpriv.data.images import built_in
from fedpriv.experiments.papers import bisr_errors, catalogue, fastmix_claims, judging, sstq_errors
from fedpriv.experiments.papers.claims import Criterion, OverSeeds
from fedpriv.experiments.papers.record import Record
from fedpriv.experiments.papers.workbench import Workbench
from fedpriv.server import simulation

PAGE = Path(__file__).parents[2] / "docs/papers.md"


@pytest.fixture
def no_data(tmp_path, monkeypatch):
    monkeypatch.setattr(built_in, "_DEBIAN_FOLDER", tmp_path / "none")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def checks(name, folder):
    (claim,) = catalogue.chosen([name])
    folder.mkdir(exist_ok=True)
    evidence = claim.measure(Workbench(folder, Record(quick=True)))
    return [check.holds for check in judging.judged(claim, evidence, quick=True).checks]


def test_without_a_name_it_lists_twelve_claims_and_writes_nothing(cli, tmp_path):
    claims = cli("reproduce", "--json", "--out", tmp_path / "out").json["claims"]
    assert [claim["number"] for claim in claims] == [*range(1, 13)]
    assert all(c["paper"] and c["ours"] is None and c["holds"] is None for c in claims)
    assert "bisr-cifar10" in cli("reproduce").out and not (tmp_path / "out").exists()


def test_claims_are_chosen_by_name_number_or_paper_and_once_each():
    names = [claim.name for claim in catalogue.chosen(["FastMix", "12", "sstq-codebook", "2"])]
    assert names == ["sstq-codebook", "fastmix-noise", "fastmix-speed"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bisr-rms"], "did you mean 'bisr-rmse'"),
        (["13"], "unknown claim"),
        (["7", "--data", "cifar10"], "--data cifar10=DIR"),
        (["7", "--data", "cifar=."], "did you mean 'cifar10'"),
        (["7", "--data", "imdb=nowhere"], "nowhere, where IMDB is missing"),
        (["7", "--set", "rounds"], "table.key=value"),
        (["4"], "dataset-fashion-mnist.*--data cifar10=DIR.*--quick"),
        (["bisr-imdb", "--download"], "aclImdb_v1.tar.gz"),
    ],
)
def test_bad_input_and_missing_data_are_refused_with_a_remedy(
    arguments, words, cli, tmp_path, no_data
):
    assert re.search(words, cli("reproduce", *arguments, "--out", tmp_path / "out").refusal())
    assert not (tmp_path / "out").exists()


def test_a_missing_data_set_stops_no_other_claim(cli, tmp_path, no_data, monkeypatch):
    monkeypatch.setattr(bisr_errors, "_sizes", lambda bench: [64, 128])
    outcome = cli("reproduce", "7", "9", "--out", tmp_path / "out", "--json")
    ran, skipped = outcome.json["claims"]
    assert ran["holds"] is not None and skipped["holds"] is None
    for text in (outcome.err, skipped["reason"], (tmp_path / "out/papers.md").read_text()):
        assert "--data cifar10=DIR" in text


def test_a_failing_claim_is_shown_with_its_reason_and_figure(cli, tmp_path):
    (claim,) = cli("reproduce", "bisr-bound", "--quick", "--out", tmp_path, "--json").json["claims"]
    assert claim["holds"] is False and [c["holds"] for c in claim["checks"]] == [True, False]
    assert "should be 0.33 to 3" in claim["reason"] and "upper bound" in claim["reason"]
    assert "lower bound, k = 16" in (tmp_path / claim["figure"]).read_text()
    for page in ("papers.md", "papers.html"):
        assert re.search("quick forms.*Fails.*upper bound", (tmp_path / page).read_text(), re.S)


def test_an_interrupted_claim_goes_on_where_it_stopped(cli, tmp_path, monkeypatch):
    plan, calls = bisr_errors.plan_noise, []

    def counted(*arguments, **keys):
        calls.append(keys)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return plan(*arguments, **keys)

    whole = cli("reproduce", "7", "--quick", "--out", tmp_path / "whole", "--json").json
    monkeypatch.setattr(bisr_errors, "plan_noise", counted)
    command = ("reproduce", "7", "--quick", "--out", tmp_path / "cut", "--json")
    assert cli(*command).status == 130
    assert cli(*command).json["claims"] == cli(*command).json["claims"] == whole["claims"]
    assert (
        len(calls) == len(json.loads((tmp_path / "cut/reproduce.json").read_text())["pieces"]) + 1
    )


def test_a_folder_gathers_claims_and_refuses_what_would_spoil_it(cli, tmp_path):
    for name in ("11", "7"):
        assert cli("reproduce", name, "--quick", "--out", tmp_path).status == 0
    assert re.findall(r"### (\d+)", (tmp_path / "papers.md").read_text()) == ["7", "11"]
    assert "add --quick" in cli("reproduce", "7", "--out", tmp_path).refusal()
    assert "not an empty" in cli("reproduce", "7", "--out", tmp_path / "img").refusal()
    for content, words in (('{"format": 2}', "newer"), ('{"format": 1}', "damaged")):
        (tmp_path / "reproduce.json").write_text(content)
        assert words in cli("reproduce", "7", "--quick", "--out", tmp_path).refusal()


def test_a_run_that_was_made_by_hand_is_opened_and_not_trained_again(small, tmp_path, monkeypatch):
    tables = small().as_dict()
    run = fedpriv.run(tables, {"seed": 0}, out=tmp_path / "runs/mine-0", workers=0)
    monkeypatch.setattr(simulation, "open_session", None)
    bench = Workbench(tmp_path, Record(quick=False))
    (found,) = bench.train("mine", tables, {}, seeds=1)
    assert found.accuracy == found.accuracies[-1] == run.summary["accuracy"]
    with pytest.raises(fedpriv.InputError, match="config has changed"):
        bench.train("mine", tables, {"training.learning_rate": 0.1}, seeds=1)


def test_a_claim_is_judged_as_far_as_its_runs_have_finished(cli, tmp_path):
    short = ("--set", "training.rounds=4", "--set", "privacy.sampling=fixed")
    command = ("reproduce", "10", "--quick", "--seeds", 1, "--out", tmp_path, "--json", *short)
    (before,) = cli(*command, "--finished-only").json["claims"]
    assert before["holds"] is before["ours"] is None and "reviews-bisr-0" in before["reason"]
    (whole,) = cli(*command).json["claims"]
    (_, own), (_, rival) = (row[::2] for row in whole["table"][1:])
    assert whole["checks"][0]["value"] == pytest.approx(float(own) - float(rival), abs=0.11)
    assert "4 rounds" in whole["method"] and "privacy.sampling = fixed" in whole["method"]
    shutil.rmtree(tmp_path / "runs/reviews-dp-sgd-0")
    (half,) = cli(*command, "--finished-only").json["claims"]
    assert half["holds"] is None and half["table"] == whole["table"][:2]
    assert "**Incomplete.**" in (tmp_path / "papers.md").read_text()


@pytest.mark.parametrize(
    ("name", "swap", "expected"),
    [
        ("sstq-dimension", {"compressor": "vqsgd"}, [False, True]),
        ("sstq-codebook", {"options": {"codebook": "uniform"}}, [True, False]),
        ("sstq-channel", {"compressor": "sstq"}, [False]),
    ],
)
def test_the_wrong_compressor_fails_a_claim(name, swap, expected, tmp_path, monkeypatch):
    def swapped(case, rows, measure=sstq_errors.measure):
        options = case.options | swap.get("options", {})
        changed = replace(case, **swap | {"options": options}, reports=case.reports // 4)
        return measure(changed, rows[:32])

    monkeypatch.setattr(sstq_errors, "measure", swapped)
    assert checks(name, tmp_path)[: len(expected)] == expected


@pytest.mark.parametrize("name", ["bisr-rmse", "bisr-bound", "bisr-bands"])
def test_independent_noise_fails_bisrs_claims(name, tmp_path, monkeypatch):
    def swapped(mechanism, plan=bisr_errors.plan_noise, **keys):
        if mechanism in ("bisr", "band-inv-mf"):
            return plan("dp-sgd", **keys | {"bands": None})
        return plan("bsr", **keys)

    monkeypatch.setattr(bisr_errors, "plan_noise", swapped)
    assert not any(checks(name, tmp_path))


def test_fastmixs_variance_is_the_ridge_of_a_real_sketch():
    """Less what the private bound finds of the matrix's own least eigenvalue: here nothing."""
    rows, delta = 2**10, 1e-6
    features = fastmix_claims.random_problem(rows, 32, 1.0).features
    ridges = [
        fedpriv.fastmix(
            features, epsilon=1, delta=delta, sketch_size=192, inner_size=rows // 2, seed=seed
        ).ridge
        for seed in range(10)
    ]
    ours = [fastmix_claims.fastmix_variances(rows, delta, 2, seed)[1] for seed in range(10)]
    assert np.mean(ours) == pytest.approx(np.mean(ridges), rel=0.15)


@given(st.integers(1, 8), st.integers(1, 12), st.sampled_from(["bisr", "bsr", "dp-sgd"]))
def test_the_lower_bound_is_that_of_the_matrix_and_below_every_error(turns, separation, mechanism):
    rounds = turns * separation
    workload = np.tri(rounds)
    parts = (
        np.linalg.norm(workload, "nuc") / math.sqrt(separation),
        np.linalg.norm(workload[:, ::separation].sum(axis=1)),
    )
    bound = bisr_errors.lower_bound(rounds, turns)
    assert bound == pytest.approx(max(parts) / math.sqrt(rounds))
    assert bound <= bisr_errors.error_and_bands(mechanism, rounds, turns, (0, 1), None)[0] + 1e-9


def test_a_figure_that_is_no_number_meets_no_criterion():
    assert not Criterion("any", "any", high=1).is_met_by(OverSeeds(math.nan))
    assert f"{OverSeeds.of([-1, -3]):.1f}" == "−2.0 ± 1.4"


def test_the_manual_shows_every_claim_under_todays_criteria():
    page = PAGE.read_text()
    for verdict in map(judging.unjudged, catalogue.CLAIMS):
        assert f"### {verdict.number}. {verdict.statement}\n" in page
        for check in verdict.checks:
            figure, paper, rule = map(re.escape, (check.figure, check.paper, check.rule))
            assert re.search(rf"\| {figure} \| {paper} \| .* \| {rule} \|", page), check.figure
