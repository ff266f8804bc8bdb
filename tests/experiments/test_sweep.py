import csv
import json
import statistics
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpriv.errors import FedprivError
from fedpriv.experiments.sweep.cells import Sweep, parse_grid
from fedpriv.experiments.sweep.outcomes import Outcome, SweepResult
from fedpriv.experiments.sweep.page import latex_table
from fedpriv.server import simulation

CONFIG = """seed = 5
[data]
clients = 600
partition = "resample"
[training]
rounds = 6
[privacy]
mechanism = "frame-cap"
epsilon = 8.0
"""
RATES = "training.learning_rate"


@pytest.fixture
def sweep(cli, tmp_path):
    (tmp_path / "tiny.toml").write_text(CONFIG)
    common = [tmp_path / "tiny.toml", "--out", tmp_path / "out", "--workers", 0]
    return lambda *more: cli("sweep", *common, *more)


@pytest.fixture
def started(monkeypatch):
    """The learning rate and seed of every run that is started."""
    runs, real = [], simulation.simulate

    def simulate(config, *arguments, **keywords):
        runs.append((config.training.learning_rate, config.seed))
        return real(config, *arguments, **keywords)

    monkeypatch.setattr(simulation, "simulate", simulate)
    return runs


def test_a_sweep_records_divergence_writes_its_files_and_resumes(sweep, started, tmp_path):
    out = tmp_path / "out"
    found = sweep("--grid", f"{RATES}=1e300,0.001,1", "--seeds", 2, "--json").json
    assert [cell["status"] for cell in found["cells"]] == ["diverged"] * 2 + ["finished"] * 4
    folders = [out / cell["folder"] for cell in found["cells"][4:]]
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in folders]
    row = list(csv.DictReader((out / "results.csv").read_text().splitlines()))[2]
    accuracies = [summary["accuracy"] for summary in summaries]
    assert float(row["test_accuracy"]) == pytest.approx(statistics.mean(accuracies))
    assert float(row["test_accuracy_spread"]) == pytest.approx(statistics.stdev(accuracies))
    assert summaries[0]["model_sha256"] != summaries[1]["model_sha256"]
    assert found["best"]["validation"] == max(one["validation"] or 0 for one in found["results"])
    assert len((out / "runs.csv").read_text().splitlines()) == 7
    assert r"$\pm$" in (out / "table.tex").read_text()
    for name in (f"by-{RATES}.svg", "curves.svg"):
        ElementTree.parse(out / name)

    assert "--resume" in sweep("--grid", f"{RATES}=1").refusal()
    assert "have changed" in sweep("--resume", "--set", "training.rounds=3").refusal()
    started.clear()
    assert sweep("--resume", "--json").json == found and not started
    sweep("--resume", "--grid", f"{RATES}=1,2", "--seeds", 2)
    assert started == [(2, 5), (2, 6)]


def test_a_run_that_fails_lets_the_others_finish_and_is_tried_again(sweep, started, monkeypatch):
    real = simulation.simulate

    def full_disk(config, *arguments, **keywords):
        if config.seed == 5:
            raise FedprivError("no space left")
        return real(config, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(simulation, "simulate", full_disk)
        outcome = sweep("--seeds", 2)
    assert outcome.status == 1 and "no space left" in outcome.err and "1 of 2" in outcome.out
    assert "2 of 2" in sweep("--resume").out
    assert [seed for _, seed in started] == [6, 5]


def outcome(name, test, validation, metric="accuracy"):
    summary = {metric: test, "validation": {metric: validation}, "uplink_bytes": 1}
    return Outcome("", {"model.name": name}, 0, "finished", summary)


def test_the_best_is_chosen_on_validation_among_settings_that_never_diverged():
    unstable = [outcome("c", 0.9, 0.9), Outcome("", {"model.name": "c"}, 1, "diverged")]
    result = SweepResult({}, [outcome("a", 0.9, 0.5), outcome("b", 0.1, 0.6), *unstable])
    assert result.best(result.rows()).setting == {"model.name": "b"}
    errors = SweepResult({}, [outcome("a", 9, 0.5, "rmse"), outcome("b", 1, 0.6, "rmse")])
    assert errors.best(errors.rows()).setting == {"model.name": "a"}
    assert SweepResult({}, []).best(SweepResult({}, [outcome("a", 1, None)]).rows()) is None


def test_text_stays_text_in_latex():
    table = latex_table(SweepResult({"model.name": []}, [outcome(r"a_b&\input{x}%", 1, 1)]))
    assert r"a\_b\&\textbackslash{}input\{x\}\%" in table


def test_a_grid_reads_numbers_text_lists_and_gaps():
    axes = ["a=1,2.5,1", "b=sstq, my:Own", "c=[8,8],[4]", "d=,true", 'e="x,y"']
    expected = [[1, 2.5], ["sstq", "my:Own"], [[8, 8], [4]], [None, True], ["x,y"]]
    assert list(parse_grid(axes).values()) == expected


@given(st.lists(st.text(), unique=True, min_size=1, max_size=5))
def test_every_cell_has_its_own_plain_folder_name(values):
    names = [c.name for c in Sweep({"seed": 0}, {}, {"data.target": values}, 2).cells()]
    assert len(set(names)) == 2 * len(values)
    assert all(name.isascii() and "/" not in name and len(name) < 200 for name in names)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ([], "needs --grid"),
        (["--grid", RATES], "table.key=a,b,c"),
        (["--grid", f"{RATES}=1", "--grid", f"{RATES}=2"], "twice"),
        (["--grid", "training.learning_rat=1,2"], f"did you mean '{RATES}'"),
        (["--grid", "privacy.epsilon=1,-1"], "privacy.epsilon"),
        (["--grid", "privacy.epsilon=1,nan"], "NaN"),
        (["--grid", "privacy.mechanism=sstq,sqrk"], "with privacy.mechanism=sqrk: unknown"),
        (["--grid", "seed=1,2", "--seeds", 2], "keep one"),
        (["--seeds", 10**6], "keep it within"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(sweep, tmp_path, more, words):
    assert words in sweep(*more).refusal()
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_left_alone(sweep, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.csv").write_text("mine")
    assert "not an empty folder" in sweep("--seeds", 1, "--resume").refusal()
    assert (tmp_path / "out" / "results.csv").read_text() == "mine"
