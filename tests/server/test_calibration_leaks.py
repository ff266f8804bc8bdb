"""What calibration publishes beside its map, and what it counts as spent."""

import json
import re
import shutil

import numpy as np
import pytest
from torch import nn

import fedpriv
from fedpriv.errors import InputError
from fedpriv.regression.problem import Problem, gradient, local_map
from fedpriv.runs.folder import RunFolder
from fedpriv.server.calibration import job
from fedpriv.server.calibration.spend_book import SpendBook

BUDGET = ("--epsilon", 2, "--delta", 1e-6, "--workers", 0)
CONFIG = {
    "seed": 0,
    "training": {"rounds": 2, "clients_per_round": 50},
    "privacy": {"mechanism": "dp-sgd", "epsilon": 8.0},
}


def write_people(path, ids, unlabelled=()):
    labels = ("" if i in unlabelled else ("no", "yes")[i % 2] for i in ids)
    rows = (f"p{i},{i * 0.618 % 1:.3f},{label}\n" for i, label in zip(ids, labels, strict=True))
    path.write_text("id,x,label\n" + "".join(rows))
    return path


def train(folder, out, overrides, unlabelled=()):
    (folder / "b.toml").write_text('[bounds]\nx = [0, 1]\n[categories]\nlabel = ["no", "yes"]')
    data = {
        "dataset": write_people(folder / "people.csv", range(400), unlabelled),
        "bounds": folder / "b.toml",
        "target": "label",
        "client_column": "id",
    }
    return fedpriv.run(CONFIG | {"data": data}, overrides, out=folder / out, workers=0)


@pytest.mark.parametrize("inner_size", [None, 10**6])
def test_a_files_number_of_records_appears_nowhere(tmp_path, notices, inner_size):
    def published(count):
        records = write_people(tmp_path / "records.csv", range(1000, 1000 + count))
        job = {"data": records, "epsilon": 0.01, "inner_size": inner_size}
        result = train(tmp_path, f"n{count}", {f"calibration.{k}": v for k, v in job.items()})
        texts = [p.read_text() for p in result.folder.glob("*.*") if p.suffix != ".safetensors"]
        written = rf"(?<![\d.\w])({count}|{count:,})(?![\d.\w])"
        assert not re.search(written, "".join([notices(), *texts]))
        entry = result.summary["calibration"]
        return entry["privacy"], entry["spends"], (result.folder / "config.toml").read_text()

    # The default δ used to fall tenfold between these two.
    assert published(10_000) == published(10_001)
    assert "use more records" in notices() and "large for this many records" in notices()


@pytest.mark.parametrize("source", ["records", "data"])
def test_a_record_without_a_label_moves_no_other(tmp_path, monkeypatch, source):
    problems, fit = [], job.fit_map
    monkeypatch.setattr(job, "fit_map", lambda p, *more: problems.append(p) or fit(p, *more))
    spends = []
    for unlabelled in ((), range(0, 2000, 7)):
        file = write_people(tmp_path / "records.csv", range(1000, 1100), unlabelled)
        overrides = {f"calibration.{source}": 100 if source == "records" else file}
        result = train(
            tmp_path, str(len(spends)), overrides | {"calibration.epsilon": 1}, unlabelled
        )
        spends.append(result.summary["calibration"]["spends"])
    whole, gapped = problems
    zeroed = ~gapped.targets.any(axis=1)
    assert spends[0] == spends[1] and 5 < zeroed.sum() < 30 and not gapped.features[zeroed].any()
    np.testing.assert_array_equal(whole.targets[~zeroed], gapped.targets[~zeroed])


class Centring(nn.Linear):
    """Subtracts its batch's mean; if `sly`, only where a trial on ordinary inputs cannot see it."""

    def __init__(self, sly):
        super().__init__(3, 2)
        self.sly = sly

    def forward(self, x):
        acts = (x.abs().max() > 1e5) | (not self.sly)
        return super().forward(x - acts * x.mean(0))


@pytest.mark.parametrize("sly", [False, True])
def test_a_model_that_mixes_rows_keeps_one_records_bound(tmp_path, monkeypatch, sly):
    problems, fit = [], job.fit_map
    monkeypatch.setattr(job, "fit_map", lambda p, *more: problems.append(p) or fit(p, *more))
    x = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)
    y, model = (x[:, 0] > 0).astype(int), Centring(sly)
    for name, first in (("ordinary", 0), ("huge", 1e6), ("nan", np.nan)):
        records = np.vstack([np.full((1, 3), first, np.float32), x[301:]])
        arrays = {"x": x[:300], "y": y[:300], "x_calibration": records, "y_calibration": y[300:]}
        np.savez(tmp_path / "data.npz", **arrays)
        overrides = {"data.dataset": tmp_path / "data.npz", "calibration.epsilon": 1}
        fedpriv.run(CONFIG, overrides, model=model, out=tmp_path / name, workers=0)

    without = Problem(problems[0].features[1:], problems[0].targets[1:])
    sums = [gradient(p, np.eye(2), 2**0.5, local_map(p)) for p in (without, *problems)]
    for problem, total in zip(problems, sums[1:], strict=True):
        np.testing.assert_array_equal(problem.features[1:], without.features)
        assert np.linalg.norm(total - sums[0]) <= 2**0.5 + 1e-9


def test_a_large_delta_gets_a_caveat(tmp_path):
    job = {"calibration.records": 50, "calibration.epsilon": 1, "calibration.delta": 0.9}
    caveats = train(tmp_path, "run", job).summary["calibration"]["privacy"]["caveats"]
    assert "δ = 0.9 is too large" in " ".join(caveats)


def test_too_many_classes_are_refused_before_training(tmp_path):
    np.savez(tmp_path / "many.npz", x=np.zeros((3000, 1)), y=np.arange(3000) % 1001)
    config = CONFIG | {"data": {"dataset": tmp_path / "many.npz", "task": "classification"}}
    with pytest.raises(InputError, match="up to 1,000 classes"):
        fedpriv.run(config, {"calibration.records": 9}, out=tmp_path / "run", workers=0)


def test_a_deployments_second_run_adds_what_the_first_spent(cli, tmp_path):
    trained = train(tmp_path, "trained", {"calibration.records": 100}).folder
    deployment = tmp_path / "deployment"
    assert cli("deploy", "init", trained / "config.toml", "--out", deployment).status == 0
    totals = []
    for number, jobs in enumerate((2, 1, 1)):
        (deployment / "run").rename(tmp_path / f"moved-{number}")
        shutil.copytree(trained, deployment / "run")
        for _ in range(jobs):
            entry = cli("calibrate", deployment / "run", *BUDGET, "--json").json
            totals.append(entry["privacy"]["epsilon"])
    assert totals == [2, 4, 6, 8] and entry["privacy"]["delta"] == pytest.approx(4e-6)
    assert "includes ε = 6 from this deployment's other runs" in " ".join(
        entry["privacy"]["caveats"]
    )

    book = deployment / "server/state/calibration-spends.json"
    for damage in (lambda: book.write_text('{"format": 1, "runs": []}'), book.unlink):
        damage()
        assert "Restore it" in cli("calibrate", deployment / "run", *BUDGET).refusal()


def test_a_released_runs_spends_enter_the_book_once(released, tmp_path):
    book = SpendBook(tmp_path / "book.json")
    for name in ("central", "central", "local"):
        book.enter_run(RunFolder(released / f"runs/{name}-calibrated"))
    book.enter_run(RunFolder(released / "runs/local-finished"))
    runs = json.loads(book.path.read_text())["runs"].values()
    assert [[spend["epsilon"] for spend in run] for run in runs] == [[8, 4], [8]]
