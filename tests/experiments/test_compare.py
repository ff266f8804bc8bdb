import csv
import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest

import fedpriv
from fedpriv.compressors.registry import LOCAL_MECHANISMS
from fedpriv.experiments.compare.cases import plan_cases
from fedpriv.experiments.compare.measure import measure
from fedpriv.experiments.compare.vectors import INPUTS, unit_rows


@pytest.fixture
def compare(cli, tmp_path):
    return lambda *more: cli("compare", "--out", tmp_path / "out", "--workers", 0, *more)


def test_the_measurements_agree_with_theory_and_reach_the_page(compare, tmp_path):
    sizes = ["--epsilon", 2, "--dim", "250,1000", "--value-bits", "2,4"]
    results = compare(*sizes, "--inputs", "gradient", "--reports", 1500, "--json").json["results"]
    assert {one["compressor"] for one in results} == set(LOCAL_MECHANISMS)
    for one in results:
        assert one["epsilon_per_report"] == 2 and one["encode_seconds"] > 0 < one["decode_seconds"]
        assert one["report_coins"] == (one["compressor"] in ("shared-cap", "rrsc", "fastprojunit"))
        assert abs(one["mse"] - one["mse_predicted"]) < 4 * one["mse_se"] + 0.02 * one["mse"]
        if one["compressor"] == "sstq-laplace":
            assert one["gain"] < 0.7
        else:
            assert abs(one["gain"] - 1) < 4 * one["gain_se"]
    stored = csv.DictReader((tmp_path / "out" / "compare.csv").read_text().splitlines())
    assert [float(row["mse"]) for row in stored] == [one["mse"] for one in results]

    page = (tmp_path / "out" / "compare.html").read_text()
    assert page.count("<svg") == 4 and "sstq-laplace (gain" in page
    caption = re.search("two largest dimensions: (.*?)<", page)[1]
    powers = {name: float(power) for name, power in re.findall(r"(\S+) (\d\.\d)", caption)}
    assert powers == pytest.approx(dict.fromkeys(LOCAL_MECHANISMS, 1) | {"vqsgd": 3}, abs=0.11)
    assert not re.findall(r"ε = [\d.]+(?![\d.]| per report)", page)


@pytest.mark.slow
@pytest.mark.draws
def test_from_python_with_the_bound_intervals_and_figures_for_print(tmp_path):
    found = fedpriv.compare(
        compressors=["shared-cap", "sstq"],
        epsilon=[1, 4],
        dim=np.array([200]),
        inputs="random",
        all_sizes=True,
        reports=100,
        seeds=8,
        out=tmp_path,
        workers=0,
    )
    assert json.loads(json.dumps(found)) == found and found["training"] is None
    ours = [one for one in found["results"] if one["compressor"] == "shared-cap"]
    assert [one["bits"] for one in ours[:6]] == [8, 1, 2, 4, 6, 12]
    assert (ours[0]["seeds"], ours[0]["reports"]) == (8, 100)
    assert ours[0]["mse_bound"] == pytest.approx(6.33, rel=0.002)

    names = ["error-by-epsilon", "error-by-bits-epsilon-4", "times", "overview"]
    assert all((tmp_path / f"plots/{n}.{k}").exists() for n in names for k in ("svg", "pdf", "csv"))
    lines = list(csv.DictReader((tmp_path / f"plots/{names[0]}.csv").read_text().splitlines()))
    assert {line["series"] for line in lines} == {"shared-cap †", "sstq", "PrivUnit's bound"}
    drawn = float(lines[0]["y"]), float(lines[0]["plus_minus"])
    assert drawn == (ours[0]["mse"], ours[0]["mse_interval"])
    assert "† needs public coins for each report" in (tmp_path / "plots/overview.svg").read_text()


def test_the_interval_over_seeds_covers_the_truth_as_often_as_it_says():
    rows, covered = unit_rows("random", 30, 0), []
    for first in range(0, 300, 3):
        (case,) = plan_cases({"gaussian-local": {}}, [1], [30], inputs=["random"], delta=0.01)
        found = measure(replace(case, seeds=range(first, first + 3), reports=6), rows[:2])
        covered.append(abs(found.mse - found.mse_predicted) / found.mse_interval)
    assert np.mean(np.less(covered, 1)) > 0.88 > np.mean(np.less(covered, 0.4))


def test_training_shows_each_compressor_at_its_own_best_rate(compare, tmp_path):
    small = ["--set", "data.clients=2000", "--set", "training.clients_per_round=500"]
    rates = ["--grid", "training.learning_rate=1e-9,1", "--tune", "training.learning_rate"]
    sizes = ["--dim", 10, "--inputs", "random", "--reports", 10, "--set", "training.rounds=4"]
    outcome = compare(
        "--compressors", "rrsc,sqkr", "--train", "digits-sstq", *small, *rates, *sizes
    )
    assert outcome.status == 0 and outcome.out.count("1 of 1") == 2
    assert outcome.err.count("at the grid's edge") == 2
    numbers = (tmp_path / "out/plots/accuracy-by-bits-epsilon-4.csv").read_text().splitlines()
    assert [line["series"] for line in csv.DictReader(numbers)] == ["rrsc †", "sqkr"]


@pytest.mark.parametrize("epsilon", [1e-6, 1e6])
def test_every_default_compressor_takes_any_budget_and_dimension(epsilon):
    cases = plan_cases({name: {} for name in LOCAL_MECHANISMS}, [epsilon], [1], inputs=["random"])
    rows = unit_rows("random", 1, 0)[:2]
    assert all(math.isfinite(measure(replace(case, reports=2), rows).mse) for case in cases)


def test_measuring_goes_on_until_it_is_precise():
    (case,) = plan_cases({"sstq": {}}, [4], [100], inputs=["sparse"])
    found = measure(case, unit_rows("sparse", 100, 0))
    assert found.mse_se < 0.0125 * found.mse and found.gain_se < 0.015
    assert found.mse == pytest.approx(1.47, rel=0.05) and (found.value_bits, found.bits) == (3, 11)


def test_a_gain_that_no_report_happened_to_show_is_not_called_certain():
    (case,) = plan_cases({"vqsgd": {}}, [1], [20_000], inputs=["sparse"], reports=50)
    found = measure(case, unit_rows("sparse", 20_000, 0))
    assert abs(found.gain) < 1e-3 and found.gain_se > 1


def test_by_default_dimensions_inputs_and_value_bits_are_all_explored():
    cases = plan_cases({"sstq": {}, "sqkr": {}}, [4])
    assert {case.dim for case in cases} == {100, 1000, 7850}
    assert {case.input for case in cases} == set(INPUTS)
    assert {case.build().bits - 14 for case in cases[:9] if case.dim == 7850} == {1, 2, 3, 4, 6}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("dim", [1, 76, 5000])
def test_inputs_are_unit_vectors(kind, dim):
    rows = unit_rows(kind, dim, 0)
    assert rows.shape == (128, dim)
    assert all(math.isclose(np.linalg.norm(row), 1, rel_tol=1e-5) for row in rows)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--compressors", "sstq,sqrk"], "did you mean 'sqkr'"),
        (["--epsilon", "1,x"], "between commas"),
        (["--epsilon", "0"], "epsilon"),
        (["--dim", "-3"], "dim"),
        (["--value-bits", "12"], "from 1 to 8"),
        (["--inputs", "gradients"], "did you mean 'gradient'"),
        (["--dim", 10**9], "from 1 to 16,777,216"),
        (["--tune", "training.learning_rate"], "add --train"),
        (["--train", "digits-ssqt"], "digits-sstq"),
        (["--train", "digits-sstq", "--grid", "privacy.mechanism=none"], "--compressors"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(compare, tmp_path, more, words):
    assert words in compare("--compressors", "sstq", "--epsilon", 1, *more).refusal()
    assert not (tmp_path / "out").exists()
