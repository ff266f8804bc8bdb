import csv
import itertools
import json
import statistics
import tomllib
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedpriv
from fedpriv.errors import FedprivError
from fedpriv.experiments.sweep.figures import plots_against
from fedpriv.experiments.sweep.grid_cells import Sweep, checked_grid, parse_grid
from fedpriv.experiments.sweep.outcomes import Outcome, SweepResult
from fedpriv.experiments.sweep.tables import latex_table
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


def test_a_run_that_fails_lets_the_others_finish_and_is_tried_again(
    sweep, started, monkeypatch, no_figures
):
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


def made_up(grid, score, tune=()):
    """A result in which `score(*values)` gives each setting's validation and test accuracy."""
    outcomes = []
    for values in itertools.product(*grid.values()):
        validation, test = score(*values)
        summary = {"accuracy": test, "validation": {"accuracy": validation}, "uplink_bytes": 1}
        summary["privacy"] = {"trust": "local", "epsilon": 1}
        outcomes.append(Outcome("", dict(zip(grid, values, strict=True)), 0, "finished", summary))
    return SweepResult(grid, outcomes, tune)


def test_tuning_chooses_on_validation_for_each_setting_and_warns_at_the_edges():
    best = {"low": 0.01, "middle": 1, "high": 30}
    grid = {"privacy.mechanism": list(best), RATES: [1, 10, 0.1]}
    result = made_up(grid, lambda name, rate: (-abs(np.log(rate / best[name])), rate), [RATES])
    tuned = result.to_json()["tuned"]
    assert [row["setting"][RATES] for row in tuned] == [0.1, 1, 10]
    assert [row["at_edge"] for row in tuned] == [{RATES: "smallest"}, {}, {RATES: "largest"}]
    assert [text.split(",")[0][-4:] for text in result.warnings()] == ["=low", "high"]
    (plot,) = plots_against("privacy.mechanism", result)
    assert [one.y for one in plot.series] == [[0.1, 1, 10]] and "best learning rate" in plot.title
    assert latex_table(result.to_json()).count("1 of 1") == 3
    key = "training.momentum"
    assert not list(made_up({key: [0, 0.9]}, lambda value: (-value, 0), [key]).warnings())


@given(st.lists(st.integers(1, 14), min_size=1, max_size=3))
def test_every_setting_is_plotted_and_no_panel_is_crowded(sizes):
    keys = ["privacy.epsilon", "training.local_steps", RATES]
    grid = {key: list(range(1, size + 1)) for key, size in zip(keys, sizes, strict=False)}
    plots = plots_against("privacy.epsilon", made_up(grid, lambda *values: (0, 0)))
    assert sum(len(one.y) for plot in plots for one in plot.series) == np.prod(sizes)
    assert all(len({one.label for one in plot.series}) == len(plot.series) <= 11 for plot in plots)
    words = [text for p in plots for text in (p.title, p.x.label, *(s.label for s in p.series))]
    assert not any("_" in text or "privacy." in text for text in words)


@pytest.mark.slow
@pytest.mark.draws
def test_from_python_with_tuning_many_curves_and_one_run_without_privacy(
    tmp_path, started, notices, cli
):
    grid = {
        "privacy.mechanism": ("none", "frame-cap"),
        "privacy.epsilon": np.array([2, 4, 8, 16]),
        RATES: [0.001, 0.5],
    }
    config, out = tomllib.loads(CONFIG), tmp_path / "out"
    found = fedpriv.sweep(config, {"training.rounds": 2}, grid=grid, tune=RATES, out=out, workers=0)
    assert json.loads(json.dumps(found)) == found
    assert (len(found["cells"]), len(started), len(found["tuned"])) == (16, 10, 8)
    assert len({row["test"] for row in found["tuned"][:4]}) == 1
    assert f"the best {RATES} is 0.5, the largest" in notices()
    curves = csv.DictReader((out / "curves.csv").read_text().splitlines())
    assert len({(line["plot"], line["series"]) for line in curves}) == 16
    assert (out / "curves.svg").read_text().count("learning rate 0.5") == 8
    assert (out / "by-privacy.epsilon.pdf").read_bytes().startswith(b"%PDF")
    for wrong in ({"grid": {RATES: []}}, {"grid": [1]}, {"seeds": 0}, {"seeds": 1, "workers": -1}):
        with pytest.raises(fedpriv.InputError):
            fedpriv.sweep(config, out=tmp_path / "other", **wrong)


OWN_NOISE = """
class Halves:
    def __init__(self, share):
        self.share = share

    def inverse_coefficients(self, rounds, separation, momentum, decay):
        return [1, -self.share]
"""


def settings_run(tmp_path, privacy, grid):
    (tmp_path / "sweep_noise.py").write_text(OWN_NOISE)
    config = tomllib.loads(CONFIG) | {"code_folder": str(tmp_path)}
    config["privacy"] |= privacy
    found = fedpriv.sweep(config, {"training.rounds": 2}, grid=grid, out=tmp_path / "o", workers=0)
    assert {cell["status"] for cell in found["cells"]} == {"finished"}
    return [(row["trust"], row["mechanism"]) for row in found["results"]], found


def test_one_config_serves_own_noise_and_mechanisms_of_other_trust(tmp_path, notices, no_figures):
    own = {"mechanism": "sweep_noise:Halves", "trust": "distributed", "options": {"share": 0.5}}
    grid = {"privacy.mechanism": ["sweep_noise:Halves", "bisr", "shared-cap", "none"]}
    ran, found = settings_run(tmp_path, own, grid)
    assert [trust for trust, _ in ran] == ["distributed", "distributed", "local", "none"]
    assert [row["report_coins"] for row in found["results"]] == [False, False, True, False]
    assert "trust & " in latex_table(found) and "coins per report" in latex_table(found)
    assert "not equal protection" in notices()


def test_a_grid_over_trust_gives_each_a_mechanism_that_fits(tmp_path, no_figures):
    grid = {"privacy.trust": ["local", "shuffle", "distributed", "central", "none"]}
    ran, found = settings_run(tmp_path, {"mechanism": "sqkr", "options": {"samples": 2}}, grid)
    assert [trust for trust, _ in ran] == grid["privacy.trust"]
    assert [mechanism for _, mechanism in ran] == ["sqkr", "sqkr", "bisr", "bisr", "none"]
    assert "& mechanism &" in latex_table(found)


def test_pairs_that_do_not_fit_are_left_out_and_ignored_options_cost_no_run(notices):
    grid = {"privacy.trust": ["local", "central"], "privacy.mechanism": ["sqkr", "dp-sgd", "none"]}
    cells = Sweep(tomllib.loads(CONFIG), {}, grid | {"privacy.options.frames": [1, 2]}).cells()
    assert len(cells) == 8 and "privacy.trust=central, privacy.mechanism=sqkr" in notices()
    shared = [cell for cell in cells if cell.config.privacy.mechanism != "dp-sgd"]
    assert len({cell.identity for cell in shared}) == 2


def test_data_in_memory_is_swept_and_checked_on_resuming(tmp_path, no_figures):
    x = np.random.default_rng(0).normal(size=200)
    config = {"data": {"target": "y", "bounds": "from-data"}, "privacy": {"mechanism": "none"}}
    call = partial(fedpriv.sweep, config, seeds=1, out=tmp_path, workers=0)
    assert call(data={"x": x, "y": np.where(x > 0, "up", "down")})["results"][0]["test"] > 0.8
    with pytest.raises(fedpriv.InputError, match="changed since"):
        call(data={"x": x, "y": np.where(x > 1, "up", "down")}, resume=True)


def test_text_stays_text_in_latex():
    table = latex_table(
        SweepResult({"model.name": []}, [outcome(r"a_b&\input{x}%", 1, 1)]).to_json()
    )
    assert r"a\_b\&\textbackslash{}input\{x\}\%" in table


def test_a_grid_reads_numbers_text_lists_and_gaps():
    axes = ["a=1,2.5,1", "b=sstq, my:Own", "c=[8,8],[4]", "d=,true", 'e="x,y"']
    expected = [[1, 2.5], ["sstq", "my:Own"], [[8, 8], [4]], [None, True], ["x,y"]]
    assert list(checked_grid(parse_grid(axes)).values()) == expected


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
        (["--grid", f"{RATES}=1,2", "--tune", "training.learning_rat"], f"or tune {RATES}"),
        (["--grid", f"{RATES}=1,2", "--tune", RATES, "--set", "data.validation=0"], "above 0"),
        (["--seeds", 10**6], "keep it within"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(sweep, tmp_path, more, words):
    assert words in sweep(*more).refusal()
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_left_alone(sweep, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.csv").write_text("mine")
    assert "not an empty folder" in sweep("--seeds", 1).refusal()
    assert (tmp_path / "out" / "results.csv").read_text() == "mine"
