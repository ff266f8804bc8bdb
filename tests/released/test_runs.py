"""Run folders and a sweep of release 0.1.0 open whole, predict, and resume."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedpriv
from fedpriv.noise.streams import NoiseStream
from fedpriv.server import app
from fedpriv.wire import Request

EXPECTED = Path(__file__).parent / "0.1.0/expected"
FINISHED, UNFINISHED, SWEEP = (
    json.loads((EXPECTED / f"{name}.json").read_text("utf-8"))
    for name in ("finished", "unfinished", "sweep")
)
STOPPED_AFTER = 7


def read(path):
    return json.loads(path.read_text("utf-8"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds(new, old):
    """Everything in `old` is in `new`, which may have gained keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for now, before in zip(new, old, strict=True):
            assert_holds(now, before)
    else:
        assert new == (pytest.approx(old, rel=1e-5, abs=1e-9) if isinstance(old, float) else old)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_opens_and_is_left_as_it_was(released, cli, name):
    folder, expected = released / "runs" / name, FINISHED[name]
    before, summary = contents(folder), read(folder / "summary.json")

    predicted = cli("predict", folder, released / expected["rows"], "--json").json
    assert_holds(predicted, expected["predicted"])
    assert fedpriv.load(folder).evaluate()["loss"] == pytest.approx(summary["loss"], rel=1e-5)
    assert fedpriv.run(out=folder, resume=True, workers=0).summary == summary
    assert contents(folder) == before


def test_finished_runs_get_their_pages(released, cli):
    page, folders = released / "page.html", [released / "runs" / name for name in FINISHED]
    assert cli("report", *folders, "--out", page).status == 0
    assert all(name in page.read_text("utf-8") for name in FINISHED)
    assert cli("report", released / "runs/central-calibrated", "--out", page).status == 0
    assert "Brier" in page.read_text("utf-8")


@pytest.mark.parametrize(("name", "spent"), [("local", [8]), ("central", [8, 4])])
def test_calibrating_again_adds_to_the_stored_spends(released, cli, name, spent):
    folder = released / f"runs/{name}-calibrated"
    outcome = cli("calibrate", folder, "--epsilon", 1, "--delta", 1e-6, "--workers", 0)
    assert outcome.status == 0, outcome.err
    entry = read(folder / "summary.json")["calibration"]
    assert [spend["epsilon"] for spend in entry["spends"]] == [*spent, 1]
    assert entry["privacy"]["epsilon"] == sum(spent) + 1


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_resumes(released, monkeypatch, name):
    folder, expected = released / "runs" / name, UNFINISHED[name]
    past = (folder / "metrics.jsonl").read_text()
    stopped = load_file(folder / "state/checkpoint.safetensors")["weights"]
    asked, to_record = [], Request.to_record
    monkeypatch.setattr(Request, "to_record", lambda self: asked.append(self) or to_record(self))

    result = fedpriv.run(out=folder, resume=True, workers=0)

    # A deployed node's ledger knows a run by these bytes, and the noise assumes this schedule.
    assert {to_record(request)["terms"] for request in asked} == {expected["terms"]}
    assert asked[0].round == STOPPED_AFTER + 1
    cohort = np.concatenate([r.slots for r in asked if r.round == STOPPED_AFTER + 1])
    assert sorted(cohort) == list(map(int, expected["next_cohort"].split()))
    lines = (folder / "metrics.jsonl").read_text()
    assert lines.startswith(past) and lines.count("\n") == expected["summary"]["rounds"]
    privacy = {k: v for k, v in expected["summary"]["privacy"].items() if k != "caveats"}
    assert_holds(result.summary["privacy"], privacy)
    assert result.summary["reports"] == expected["summary"]["reports"]
    assert result.summary.keys() >= expected["summary"].keys()
    assert not (folder / "state/secrets.json").exists()

    final = load_file(EXPECTED / f"{name}.safetensors")["final"]
    weights = np.concatenate([p.detach().ravel() for p in result.model.parameters()])
    missed = np.linalg.norm(weights - final) / np.linalg.norm(stopped - final)
    # Central noise for the rounds to come may be drawn in another way. Local reports may not.
    assert missed < (0.75 if privacy["trust"] == "central" else 1e-3)


def test_an_unfinished_run_still_notices_changed_data(released):
    table = released / "orders.csv"
    table.write_text(table.read_text("utf-8").replace(",yes\n", ",no\n", 40), "utf-8")
    with pytest.raises(fedpriv.InputError, match="has changed"):
        fedpriv.run(out=released / "runs/table-unfinished", resume=True, workers=0)


def test_a_sweep_opens_and_grows(released, cli):
    folder = released / "sweep"
    before = contents(folder / "cells")
    resume = ("sweep", released / "sweep.toml", "--out", folder, "--resume", "--workers", 0)
    assert_holds(cli(*resume, "--json").json, {k: v for k, v in SWEEP.items() if k != "folder"})

    grown = cli(*resume, "--grid", "training.learning_rate=0.3,1,2", "--json").json
    assert [cell["status"] for cell in grown["cells"]] == ["finished"] * 3
    assert before.items() < contents(folder / "cells").items()


@pytest.mark.parametrize("name", ["central-unfinished", "bsr-unfinished", "blt-unfinished"])
def test_a_central_run_keeps_the_noise_that_it_drew_through_any_number_of_resumes(
    released, monkeypatch, name
):
    folder, streams, draw = released / "runs" / name, [], NoiseStream.draw

    def once(stream, round):
        streams.append(stream)
        if len(streams) % 2 == 0:
            raise KeyboardInterrupt
        return draw(stream, round)

    monkeypatch.setattr(NoiseStream, "draw", once)
    monkeypatch.setattr(app, "_SEEDED_COMMIT_SECONDS", 0)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fedpriv.run(out=folder, resume=True, workers=0)
    drawn = load_file(EXPECTED / f"{name}.safetensors")["noise"]
    for stream in streams[::2]:
        past = np.array([draw(stream, round) for round in range(1, STOPPED_AFTER + 2)])
        np.testing.assert_allclose(past[:-1], drawn, rtol=1e-6, atol=1e-6)
        assert (past[-1] != past[-1].astype(np.float32)).all()
