import sys

import numpy as np
import pytest

import fedpriv
from fedpriv.runs.folder import RunFolder
from fedpriv.server import session

LOCAL = {"training.rounds": 12}
CENTRAL = LOCAL | {"privacy.mechanism": "bisr"}
SECRET = LOCAL | {"privacy.mechanism": "dp-sgd", "privacy.sampling": "poisson", "seed": None}


@pytest.fixture
def run(small, tmp_path):
    def call(keys, **options):
        return fedpriv.run(small(keys).as_dict(), out=tmp_path / "run", workers=0, **options)

    return call


def at_five(line):
    return np.int64(line["round"]) == 5


@pytest.mark.parametrize("keys", [LOCAL, SECRET], ids=["seeded", "secret"])
def test_a_callback_gets_the_public_line_once_it_is_on_disk(run, tmp_path, keys):
    seen = []

    def watch(line):
        assert RunFolder(tmp_path / "run").read_metrics()[-1] == line
        seen.append(line)
        return "truthy, but not True"

    result = run(keys, callbacks=[dict.clear, watch])
    assert seen == result.history and len(seen) == result.summary["rounds"] == 12
    assert "planned_rounds" not in result.summary
    assert run(keys, resume=True).history == seen


@pytest.mark.parametrize("keys", [LOCAL, CENTRAL, SECRET], ids=["local", "central", "secret"])
def test_a_stopped_run_states_what_it_spent(run, keys):
    later = []
    result = run(keys, callbacks=[at_five, later.append])
    summary, privacy = result.summary, result.summary["privacy"]
    assert (summary["rounds"], summary["planned_rounds"], len(later)) == (5, 12, 5)
    assert summary["reports"] == 500
    assert 0 < privacy["epsilon"] == result.history[-1]["epsilon"] < 7
    assert privacy["reports_per_client"] == (5 if keys is SECRET else 2)
    assert any("round 5 of 12" in text and "ε = 8" in text for text in privacy["caveats"])
    assert f"ε = {privacy['epsilon']:.4g}" in (result.folder / "report.html").read_text()
    assert not (result.folder / "state/secrets.json").exists()
    assert run(keys, resume=True).summary == summary
    assert fedpriv.load(result.folder).evaluate()["loss"] == pytest.approx(summary["loss"])


def test_a_run_killed_as_it_stops_trains_no_further(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(session, "publish", lambda *_: 1 / 0)
        run(CENTRAL, callbacks=[at_five])
    result = run(CENTRAL, resume=True)
    assert len(result.history) == result.summary["rounds"] == 5


def test_what_is_not_a_function_is_refused(run, tmp_path):
    with pytest.raises(fedpriv.InputError, match="callbacks must be functions"):
        run(LOCAL, callbacks=["print"])
    assert not (tmp_path / "run").exists()


def test_tensorboard_shows_each_public_value_once_across_a_resume(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keys = SECRET | {"training.tensorboard": True}
    with pytest.raises(ZeroDivisionError):
        run(keys, callbacks=[lambda line: 1 / (line["round"] - 4)])
    result = run(keys, resume=True)
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) <= set(result.history[-1])
    for name in ("epsilon", "accuracy"):
        shown = [(event.step, event.value) for event in events.Scalars(name)]
        assert np.allclose(shown, [(line["round"], line[name]) for line in result.history])


def test_tensorboard_names_its_extra_where_it_is_missing(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(fedpriv.InputError, match="extra"):
        run({"training.tensorboard": True})
    assert not (tmp_path / "run").exists()
