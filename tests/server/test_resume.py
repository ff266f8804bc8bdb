import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedpriv.clients.app import read_request
from fedpriv.errors import FedprivError, InputError
from fedpriv.runs.folder import RunFolder
from fedpriv.runtime.pool_grid import PoolGrid
from fedpriv.server import simulation
from fedpriv.server.simulation import simulate

LONG = {"training.rounds": 200, "training.clients_per_round": 20, "training.momentum": 0.9}
CENTRAL = {"privacy.mechanism": "bsr", "privacy.bands": 4, "training.dropout": 0.1}
UNSEEDED = CENTRAL | {"seed": None, "training.rounds": 8}


class Killed(BaseException):
    pass


def interrupted(config, out, after_round):
    def stop(line, _):
        if line["round"] == after_round:
            raise Killed

    with pytest.raises(Killed):
        simulate(config, out, workers=0, on_round=stop)


def timeless(folder):
    return [line | {"seconds": 0} for line in RunFolder(folder).read_metrics()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"training.optimizer": "adam"}, CENTRAL], ids=["local", "central"]
)
def test_twenty_kills_change_nothing(small, tmp_path, keys):
    config = small(LONG | keys)
    (tmp_path / "config.toml").write_text(config.to_toml())
    script = Path(__file__).with_name("kill_and_resume.py")
    arguments = [script, tmp_path / "config.toml", tmp_path / "killed", "20"]
    subprocess.run([sys.executable, *arguments], check=True, timeout=600)
    unbroken = simulate(config, tmp_path / "unbroken", workers=0).summary
    killed = RunFolder(tmp_path / "killed").read_summary()
    for key in ("model_sha256", "privacy", "reports", "uplink_bytes"):
        assert killed[key] == unbroken[key]
    assert timeless(tmp_path / "killed") == timeless(tmp_path / "unbroken")
    assert not list((tmp_path / "killed" / "state").iterdir())


@pytest.mark.parametrize("mechanism", ["bsr", "sstq"])
def test_an_unseeded_run_broadcasts_the_same_model_again(small, tmp_path, monkeypatch, mechanism):
    broadcasts = []

    class Watched(PoolGrid):
        def send_and_receive(self, messages, **options):
            request, weights = read_request(messages[0])
            broadcasts.append((request.round, weights))
            if len(broadcasts) == 5:
                raise Killed
            # After the kill, a node that had always answered drops out.
            return super().send_and_receive(messages[: 1 if len(broadcasts) > 5 else None])

    monkeypatch.setattr(simulation, "PoolGrid", Watched)
    config = small(UNSEEDED | {"privacy.mechanism": mechanism})
    with pytest.raises(Killed):
        simulate(config, tmp_path, workers=0)
    simulate(config, tmp_path, workers=0, resume=True)
    assert [round for round, _ in broadcasts] == [1, 2, 3, 4, 5, 5, 6, 7, 8]
    assert np.array_equal(broadcasts[4][1], broadcasts[5][1])
    assert not np.array_equal(broadcasts[3][1], broadcasts[4][1])


def test_a_full_disk_leaves_the_last_checkpoint_whole(small, tmp_path, monkeypatch):
    def fill_the_disk(line, _):
        def no_room(_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if line["round"] == 3:
            monkeypatch.setattr(os, "fsync", no_room)

    with pytest.raises(FedprivError, match=r"No space left.*--resume"):
        simulate(small(UNSEEDED), tmp_path, workers=0, on_round=fill_the_disk)
    monkeypatch.undo()
    rounds = []
    watch = lambda line, _: rounds.append(line["round"])  # noqa: E731
    simulate(small(UNSEEDED), tmp_path, workers=0, resume=True, on_round=watch)
    assert rounds == [4, 5, 6, 7, 8]


def test_a_changed_config_is_refused_and_the_run_still_resumes(small, cli, tmp_path):
    interrupted(small(UNSEEDED), tmp_path, 3)
    resume = ("run", "--resume", "--out", tmp_path, "--workers", 0, "--json")
    assert "privacy.epsilon was 8.0, is 9.0" in cli(*resume, "--set", "privacy.epsilon=9").refusal()
    assert "training.rounds" in cli(*resume, "--set", "training.rounds=9").refusal()
    finished = cli(*resume).json
    assert finished["rounds"] == 8
    assert cli(*resume).json == finished


def test_changed_data_is_refused(small, tmp_path, monkeypatch):
    interrupted(small(UNSEEDED), tmp_path, 3)
    monkeypatch.setattr("fedpriv.data.images.built_in._DIGITS_TEST_SIZE", 361)
    with pytest.raises(InputError, match="data or the model has changed"):
        simulate(small(UNSEEDED), tmp_path, workers=0, resume=True)


@pytest.mark.parametrize("lost", ["secrets.json", "checkpoint.safetensors"])
def test_lost_state_never_restarts_the_run(small, tmp_path, lost):
    interrupted(small(UNSEEDED), tmp_path, 3)
    (tmp_path / "state" / lost).unlink()
    with pytest.raises(FedprivError, match="spend the privacy budget again"):
        simulate(small(UNSEEDED), tmp_path, workers=0, resume=True)


def test_an_older_checkpoint_is_refused(small, tmp_path):
    checkpoint, backups = tmp_path / "state" / "checkpoint.safetensors", []

    def back_up(line, _):
        backups.append(checkpoint.read_bytes())
        if line["round"] == 4:
            raise Killed

    with pytest.raises(Killed):
        simulate(small(UNSEEDED), tmp_path, workers=0, on_round=back_up)
    checkpoint.write_bytes(backups[2])
    with pytest.raises(FedprivError, match="twice with the same noise"):
        simulate(small(UNSEEDED), tmp_path, workers=0, resume=True)
    assert len(RunFolder(tmp_path).read_metrics()) == 4


def test_two_runs_cannot_share_a_folder(small, tmp_path):
    refusals = []

    def intrude(*_):
        with pytest.raises(InputError, match="another fedpriv process") as caught:
            simulate(small(), tmp_path, workers=0, resume=True)
        refusals.append(caught)

    simulate(small(), tmp_path, workers=0, on_round=intrude)
    assert len(refusals) == 4
