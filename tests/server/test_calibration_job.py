import json
import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import fedpriv
from fedpriv.errors import InputError
from fedpriv.numerics.randomness import Key
from fedpriv.regression.problem import Problem
from fedpriv.regression.solvers import Settings, solve
from fedpriv.runs.probability_map import calibration_metrics, read_calibration
from fedpriv.runtime.pool import open_pool
from fedpriv.server.calibration import after_run as recalibration
from fedpriv.server.calibration import calibrating as calibration

BUDGET = ("--epsilon", 8, "--delta", 1e-5, "--workers", 0)
JOB = {"calibration.records": 1000, "calibration.epsilon": 8.0}


def people(path, ids):
    """A table with one row a person. `x` says who it is, and mostly what the label is."""
    x = np.asarray(ids) * 0.618034 % 1
    labels = np.where(x + np.random.default_rng(0).normal(0, 0.1, len(x)) > 0.5, "yes", "no")
    rows = (f"p{i},{value},{label}\n" for i, value, label in zip(ids, x, labels, strict=True))
    path.write_text("id,x,label\n" + "".join(rows))
    return x, (labels == "yes").astype(int)


def train(folder, overrides, resume=False):
    if not resume:
        people(folder / "people.csv", range(2500))
        (folder / "b.toml").write_text('[bounds]\nx = [0, 1]\n[categories]\nlabel = ["no", "yes"]')
    data = {"dataset": str(folder / "people.csv"), "bounds": str(folder / "b.toml")}
    data["public"] = True
    config = {
        "seed": 0,
        "data": {**data, "target": "label", "client_column": "id", "nodes": 1},
        "training": {"rounds": 4, "clients_per_round": 200, "learning_rate": 1.0},
        "privacy": {"mechanism": "dp-sgd", "epsilon": 8.0, "delta": 1e-5, "sampling": "fixed"},
    }
    return fedpriv.run(config, overrides, out=folder / "run", workers=0, resume=resume)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("calibrated"), JOB)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "copy")


def spent(folder):
    """The total ε, on which the record and the summary must agree."""
    in_summary = json.loads((folder / "summary.json").read_text())["calibration"]["privacy"]
    assert read_calibration(folder)["privacy"] == in_summary
    return in_summary["epsilon"]


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_a_run_leaves_the_map_the_metrics_and_the_diagram(trained):
    entry, record = trained.summary["calibration"], read_calibration(trained.folder)
    assert entry["before"]["accuracy"] == trained.summary["accuracy"]
    assert entry["after"]["brier"] < entry["before"]["brier"]
    assert spent(trained.folder) == 8 and trained.summary["privacy"]["epsilon"] <= 8
    assert entry["privacy"]["delta"] == 1e-5 and np.shape(record["map"]) == (2, 2)
    diagram = ElementTree.parse(trained.folder / "reliability.svg")
    assert f"after: ECE {entry['after']['ece']:.3f}" in "".join(diagram.getroot().itertext())


def test_the_job_runs_after_local_training_too(tmp_path):
    local = {"privacy.mechanism": "privunit", "privacy.delta": None, "privacy.sampling": None}
    summary = train(tmp_path, JOB | local).summary
    assert summary["privacy"]["trust"] == "local" and spent(tmp_path / "run") == 8


def test_calibrating_again_draws_fresh_noise_and_adds_up(cli, run):
    maps = [read_calibration(run)["map"]]
    for jobs in (2, 3):
        result = cli("calibrate", run, *BUDGET, "--json").json
        assert result["privacy"]["epsilon"] == spent(run) == 8 * jobs
        assert result["privacy"]["delta"] == pytest.approx(1e-5 * jobs)
        assert set(result["before"]) == set(result["after"]) == {"ece", "brier", "accuracy"}
        assert read_calibration(run)["map"] not in maps
        maps.append(read_calibration(run)["map"])
    assert json.loads((run / "model.json").read_text())["calibration_map"] == maps[-1]


def test_an_unseeded_run_is_calibrated_on_the_records_that_it_set_aside(cli, tmp_path, monkeypatch):
    seen, make = [], calibration.calibration_problem
    monkeypatch.setattr(calibration, "calibration_problem", lambda *a: seen.append(a) or make(*a))
    train(tmp_path, JOB | {"seed": None})
    outcome = cli("calibrate", tmp_path / "run", *BUDGET, "--inner-size", 512)
    assert "in 2 jobs: ε = 16" in outcome.out and "protects nobody" not in outcome.out
    np.testing.assert_array_equal(seen[0][0], seen[1][0])
    assert read_calibration(tmp_path / "run")["spends"][1]["inner_size"] == 512


def test_a_file_of_other_people_calibrates_a_run_that_set_none_aside(cli, tmp_path):
    folder = train(tmp_path, {}).folder
    assert "set no records aside" in cli("calibrate", folder, *BUDGET).refusal()
    with (folder / "config.toml").open("a") as file:
        file.write("\n[calibration]\nrecords = 500\n")  # these people trained the model
    assert "set no records aside" in cli("calibrate", folder, *BUDGET).refusal()

    shutil.copy(tmp_path / "people.csv", tmp_path / "same.csv")
    people(tmp_path / "overlap.csv", range(2400, 3000))
    for name, message in (
        ("same", "trained this model"),
        ("overlap", "share 100"),
        ("no", "no file"),
    ):
        assert (
            message
            in cli("calibrate", folder, *BUDGET, "--data", tmp_path / f"{name}.csv").refusal()
        )
    assert read_calibration(folder) is None

    _, labels = people(tmp_path / "others.csv", range(3000, 6000))
    raw = fedpriv.load(folder).predict_proba(tmp_path / "others.csv")
    result = cli("calibrate", folder, *BUDGET, "--data", tmp_path / "others.csv", "--json").json
    assert result["spends"][0]["records"] is None
    calibrated = fedpriv.load(folder).predict_proba(tmp_path / "others.csv")
    assert calibration_metrics(calibrated, labels)["ece"] < calibration_metrics(raw, labels)["ece"]


def test_changes_that_would_move_the_records_are_refused(cli, run, tmp_path):
    config = run / "config.toml"
    config.write_text(config.read_text().replace("records = 1000", "records = 1500"))
    assert "has changed since the run" in cli("calibrate", run, *BUDGET).refusal()

    folder = train(tmp_path, {"calibration.records": 1000}).folder
    people(tmp_path / "people.csv", range(1, 2501))
    assert "has changed" in cli("calibrate", folder, *BUDGET).refusal()


def test_a_rewritten_file_is_refused_when_the_test_set_cannot_show_it(cli, tmp_path):
    people(tmp_path / "test.csv", range(5000, 5100))
    folder = train(tmp_path, {"calibration.records": 9, "data.test": tmp_path / "test.csv"}).folder
    os.utime(folder / "config.toml", (0, 0))
    assert "written after the run began" in cli("calibrate", folder, *BUDGET).refusal()


def test_a_killed_job_stays_on_the_record(cli, run, monkeypatch):
    old_map = read_calibration(run)["map"]
    with monkeypatch.context() as patch:
        patch.setattr(calibration, "fit_map", interrupt)
        assert cli("calibrate", run, *BUDGET).status == 130
    assert spent(run) == 16 and read_calibration(run)["map"] == old_map
    assert cli("calibrate", run, *BUDGET, "--epsilon", 1).status == 0
    assert spent(run) == 17


@pytest.mark.parametrize("step", ["fit_map", "reliability_plot"])
def test_a_run_killed_in_its_job_resumes_to_the_same_map_at_the_same_cost(
    cli, trained, tmp_path, monkeypatch, step
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(calibration, step, interrupt)
        train(tmp_path, JOB)
    assert spent(tmp_path / "run") == 8
    assert "cut short" in cli("calibrate", tmp_path / "run", *BUDGET).refusal()
    assert (
        train(tmp_path, JOB, resume=True).summary["calibration"] == trained.summary["calibration"]
    )
    assert (tmp_path / "run" / "reliability.svg").exists()


@pytest.mark.parametrize("content", [None, "{", '{"format": 1, "spends": [], "map": null}'])
def test_a_lost_or_damaged_record_never_resets_the_total(run, content):
    path = run / "calibration.json"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match="Restore it"):
        recalibration.calibrate(run, epsilon=1, delta=1e-5, workers=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"calibration.epsilon": 1.0}, "needs records"),
        (JOB | {"data.target": "x", "data.task": "regression"}, "only a classifier"),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_training(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_shards_on_ray_actors_give_the_same_bits_as_one_process():
    rng = np.random.default_rng(0)
    problem = Problem(rng.normal(size=(10_000, 10)), rng.normal(size=(10_000, 3)))
    with open_pool(2) as pool:
        on_actors = calibration.pool_map(pool, problem)
        for inner_size in (None, 2048):
            arguments = problem, "fast-ihm", Settings(1.0, 1e-5, inner_size), Key.from_seed(0)
            np.testing.assert_array_equal(solve(*arguments, on_actors), solve(*arguments))


def test_a_deployments_run_is_calibrated_on_the_servers_own_records(cli, trained, tmp_path):
    config, deployment = trained.folder / "config.toml", tmp_path / "deployment"
    assert cli("deploy", "init", config, "--out", deployment, "--nodes", "a").status == 0
    shutil.copytree(trained.folder, deployment / "run", dirs_exist_ok=True)
    # A deployment drops the seed that chose the records, so its config cannot choose them again.
    (deployment / "run" / "config.toml").write_text(config.read_text().replace("seed = 0", ""))
    result = cli("calibrate", deployment / "run", *BUDGET, "--json").json
    assert result["spends"][1] == result["spends"][0] | {"seeded": False}
    people(tmp_path / "others.csv", range(3000, 3050))
    outcome = cli("calibrate", deployment / "run", *BUDGET, "--data", tmp_path / "others.csv")
    assert "cannot see who trained" in outcome.err and spent(deployment / "run") == 24
