import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.csv
import pytest

import fedpriv
from fedpriv.runs.probability_map import read_calibration
from fedpriv.tasks.probabilities import apply_map

QUICK = {"seed": 0, "data.public": True, "privacy.mechanism": "bisr", "training.rounds": 10}
NEW = {
    "total": [80.0, 12.5],
    "channel": ["web", "shop"],
    "note": ["unused", "=1"],
    "category": ["shoes", "books"],
    "discount": [50, 0],
    "items": [4, 1],
    "age": [20, 70],
}


@pytest.fixture(scope="module")
def trained(orders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    settings = QUICK | {"calibration.records": 300, "calibration.epsilon": 8}
    settings |= {"training.learning_rate": 0.2}  # too low, which leaves something to calibrate
    return fedpriv.run(orders(folder, 4000), settings, out=folder / "run", workers=0)


def saved(path, columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


@pytest.mark.slow
def test_a_fresh_process_reproduces_the_summary_without_ray_or_flower(trained):
    script = (
        "import fedpriv, json, sys; metrics = fedpriv.load(sys.argv[1]).evaluate();"
        "print(json.dumps([metrics, [name for name in ('ray', 'flwr') if name in sys.modules]]))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, trained.folder])
    metrics, heavy = json.loads(output)
    names = ("accuracy", "loss", "auc", "precision", "recall")
    assert metrics == pytest.approx({name: trained.summary[name] for name in names})
    assert heavy == []


def test_every_form_of_rows_gives_the_same_answer(trained, tmp_path):
    predictor, path = fedpriv.load(trained.folder), saved(tmp_path / "new.csv", NEW)
    expected = predictor.predict_proba(NEW)
    records = [dict(zip(NEW, row, strict=True)) for row in zip(*NEW.values(), strict=True)]
    structured = np.rec.fromarrays(list(NEW.values()), names=list(NEW))
    for rows in (path, str(path), records, pyarrow.csv.read_csv(path), structured):
        np.testing.assert_array_equal(predictor.predict_proba(rows), expected)
    np.testing.assert_allclose(predictor.predict_proba(records[1]), expected[1:], atol=1e-6)
    assert predictor.predict(NEW).tolist() == ["yes", "no"]
    with pytest.raises(fedpriv.InputError, match="Give named columns: 'age'"):
        predictor.predict(np.zeros((2, 11)))


def test_the_latest_calibration_is_applied(trained, cli, tmp_path):
    copy = shutil.copytree(trained.folder, tmp_path / "copy")
    first = fedpriv.load(copy).predict_proba(NEW)
    assert cli("calibrate", copy, "--epsilon", 3, "--delta", 1e-5, "--workers", 0).status == 0
    predictor = fedpriv.load(copy)
    raw, second = (predictor.predict_proba(NEW, calibrated=flag) for flag in (False, True))
    np.testing.assert_allclose(second, apply_map(read_calibration(copy)["map"], raw))
    assert not np.allclose(second, raw) and not np.allclose(second, first)
    assert "has spent ε = 11" in (copy / "report.html").read_text()


def test_the_command_writes_labels_and_probabilities(trained, cli, tmp_path):
    path, out = saved(tmp_path / "new.csv", NEW), tmp_path / "out.csv"
    result = cli("predict", trained.folder, path, "--out", out, "--json").json
    header, *rows = csv.reader(io.StringIO(out.read_text()))
    assert header == ["prediction", "probability_no", "probability_yes"]
    assert [row[0] for row in rows] == result["predictions"] == ["yes", "no"]
    assert [list(map(float, row[1:])) for row in rows] == result["probabilities"]
    assert cli("predict", trained.folder, path).out == out.read_text()
    for precious in (path, trained.folder / "model.json"):
        assert "destroy" in cli("predict", trained.folder, path, "--out", precious).refusal()


def test_a_missing_column_is_named(trained, cli, tmp_path):
    path = saved(tmp_path / "new.csv", {k: v for k, v in NEW.items() if k != "items"})
    assert "has no column 'items'" in cli("predict", trained.folder, path).refusal()


@pytest.mark.parametrize(("name", "cell"), [("channel", "fax"), ("age", "old")])
def test_a_cell_that_training_takes_as_missing_is_missing_here(trained, cli, tmp_path, name, cell):
    odd, empty = (
        cli("predict", trained.folder, saved(tmp_path / "new.csv", NEW | {name: [NEW[name][0], v]}))
        for v in (cell, "")
    )
    assert odd.status == 0 and odd.out == empty.out
    assert f"line 3: '{cell}' in column '{name}'" in odd.err


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.json", '{"format": 2}', "Upgrade fedpriv"),
        ("model.json", '{"format": 1, "schema": {}}', "damaged"),
        ("model.safetensors", "cut short", "damaged"),
    ],
)
def test_damaged_files_are_named(trained, tmp_path, name, content, words):
    copy = shutil.copytree(trained.folder, tmp_path / "copy")
    (copy / name).write_text(content)
    with pytest.raises(fedpriv.InputError, match=words):
        fedpriv.load(copy)


def test_regression_predicts_in_the_files_units(orders, tmp_path):
    config = orders(tmp_path, 4000)
    test = orders(tmp_path / "test", 300, lambda columns: columns.pop("customer")).parent
    settings = QUICK | {"data.target": "total", "data.test": test / "orders.csv"}
    result = fedpriv.run(config, settings | {"training.rounds": 40}, out=tmp_path / "r", workers=0)
    predictor = fedpriv.load(result.folder)
    truth = pyarrow.csv.read_csv(test / "orders.csv")["total"].to_numpy()
    rmse = np.sqrt(np.mean((predictor.predict(test / "orders.csv") - truth) ** 2))
    assert rmse == pytest.approx(result.summary["rmse"], rel=1e-5) and rmse < 0.6 * truth.std()
    assert predictor.evaluate(test / "orders.csv")["rmse"] == pytest.approx(rmse, rel=1e-5)
    with pytest.raises(fedpriv.InputError, match="no probabilities"):
        predictor.predict_proba(NEW)


def test_labels_stay_text_in_the_csv(orders, cli, tmp_path):
    labels = {"books": "=SUM(A1)", "clothes": "-1", "electronics": '<b>"a,b"</b>', "shoes": "007"}

    def relabel(columns):
        columns["kind"] = [labels[name] for name in columns["category"]]

    settings = QUICK | {"data.bounds": None, "data.target": "kind"}
    run = fedpriv.run(orders(tmp_path, 2000, relabel), settings, out=tmp_path / "r", workers=0)
    header, *rows = csv.reader(io.StringIO(cli("predict", run.folder, tmp_path / "orders.csv").out))
    assert {row[0] for row in rows} == {"'=SUM(A1)", "-1", '<b>"a,b"</b>', "007"}
    assert sorted(header[1:]) == sorted(f"probability_{label}" for label in labels.values())


def test_skipped_lines_are_named_and_a_column_is_kept_to_join_on(trained, cli, tmp_path):
    path = saved(tmp_path / "new.csv", NEW)
    header, first, second = path.read_text().splitlines()
    path.write_text("\n".join([header, first, ",,,,,,", "", second, ""]))
    outcome = cli("predict", trained.folder, path, "--keep", "note", "--keep", "Age")
    rows = [row[:3] for row in csv.reader(io.StringIO(outcome.out))]
    assert rows == [["note", "Age", "prediction"], ["unused", "20", "yes"], ["'=1", "70", "no"]]
    assert "skipped the empty 2 lines (3, 4)" in outcome.err
    kept = cli("predict", trained.folder, path, "--keep", "note", "--json").json["kept"]
    assert kept == {"note": ["unused", "=1"]}
    broken = saved(tmp_path / "broken.csv", NEW | {"note": ["two\nlines", "one"]})
    output = cli("predict", trained.folder, broken, "--keep", "note").out
    assert [row[:2] for row in csv.reader(io.StringIO(output))][1:] == [
        ["two\nlines", "yes"],
        ["one", "no"],
    ]
    assert "no column 'id'" in cli("predict", trained.folder, path, "--keep", "id").refusal()


def test_rows_are_read_with_the_options_of_training_or_as_they_are_now_written(cli, tmp_path):
    rows = [(f"0{1 + n % 9}/02/2024", "кот" if n % 2 else "пёс", n % 2) for n in range(200)]
    path = tmp_path / "rows.txt"
    path.write_bytes("".join(f"{day}:{pet}:{y}\n" for day, pet, y in rows).encode("cp1251"))
    options = {"encoding": "cp1251", "separator": ":", "date_order": "day-first"}
    data = {"dataset": path, "target": "y", "columns": ["day", "pet", "y"], **options}
    config = {"data": data, "privacy": {"epsilon": 8.0}}
    run = fedpriv.run(config, QUICK, out=tmp_path / "run", workers=0).folder
    expected = cli("predict", run, path, "--json").json
    assert expected["predictions"] == [str(y) for *_, y in rows]

    path.write_bytes("".join(f"{day}:{pet}\n" for day, pet, _ in rows).encode("cp1251"))
    assert cli("predict", run, path, "--json").json == expected
    path.write_text("pet,day\n" + "".join(f"{pet},{day}\n" for day, pet, _ in rows), "utf-8")
    assert cli("predict", run, path, "--json").json == expected
    path.write_text("".join(f"{pet};02/{day[:2]}/2024\n" for day, pet, _ in rows), "koi8-r")
    flags = ("--encoding", "koi8-r", "--columns", "pet, day", "--table", "date_order=month-first")
    assert cli("predict", run, path, *flags, "--json").json == expected
    assert "did you mean 'sheet'" in cli("predict", run, path, "--table", "shet=1").refusal()


def test_many_classes_are_written_in_parts(cli, tmp_path, monkeypatch):
    rows = {"x": np.arange(600) / 600, "y": np.arange(600) % 150}
    config = {"data": {"target": "y", "task": "classification"}, "privacy": {"epsilon": 8.0}}
    run = fedpriv.run(config, QUICK, data=rows, out=tmp_path / "run", workers=0).folder
    whole, path = fedpriv.load(run).predict_proba(rows), saved(tmp_path / "new.csv", rows)
    monkeypatch.setattr("fedpriv.runs.predictor._VALUES_AT_ONCE", 10_000)
    written = np.loadtxt(io.StringIO(cli("predict", run, path).out), delimiter=",", skiprows=1)
    np.testing.assert_allclose(written[:, 1:], whole, atol=1e-8)
    assert written[:, 0].tolist() == whole.argmax(axis=1).tolist()
    monkeypatch.setattr("fedpriv.runs.predictions._MOST_JSON_VALUES", 10_000)
    assert "pass --json's limit" in cli("predict", run, path, "--json").refusal()


def test_a_date_is_predicted_as_a_date(cli, tmp_path):
    days = np.arange(400)
    rows = {"x": days, "y": np.datetime64("2024-01-01") + days}
    settings = {"seed": 0, "privacy.mechanism": "none", "training.rounds": 60}
    run = fedpriv.run({"data": {"target": "y"}}, settings, data=rows, out=tmp_path / "r", workers=0)
    error = fedpriv.load(run.folder).predict(rows) - rows["y"]
    assert np.abs(error).max() < np.timedelta64(10, "D")
    output = cli("predict", run.folder, saved(tmp_path / "new.csv", {"x": [197]})).out
    assert output.startswith("prediction\n2024-07-")


def test_a_bad_byte_that_training_took_is_taken_here(orders, cli, tmp_path):
    config, path = orders(tmp_path), tmp_path / "orders.csv"
    path.write_bytes(path.read_bytes().replace(b"shoes", b"sho\x81s", 1))
    run = fedpriv.run(config, QUICK | {"data.encoding": "utf-8"}, out=tmp_path / "r", workers=0)
    outcome = cli("predict", run.folder, path, "--json")
    assert outcome.json["rows"] == 600 and "a byte is not valid utf-8" in outcome.err
