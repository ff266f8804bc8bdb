"""Both halves of `fedpriv cluster submit`, with the Jobs API left out. Containers test that."""

import io
import json
import subprocess
import tomllib
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from fedpriv import __version__
from fedpriv.errors import InputError
from fedpriv.runtime.cluster import job, submit

WEIGHTS = np.random.default_rng(0).bytes(200_000)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    folder = tmp_path / 'Zoë\'s "study"'
    for name in ("data/a.csv", "data/.env", "old/config.toml", "old/state/secrets.json", "x.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "head"))
    monkeypatch.setenv("RAY_ADDRESS", "the-head:1")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    return folder


@pytest.fixture
def submitted(here, tmp_path, monkeypatch, capsys):
    def carry_out(*arguments, status=0, more=(), version=__version__):
        def command(words, cwd, env, stdout):
            assert "RAY_JOB_CONFIG_JSON_ENV_VAR" not in env and (cwd / "data/a.csv").exists()
            out = Path(words[-2].removeprefix("--out="))
            (out / "state").mkdir(parents=True, exist_ok=True)
            for name in ("model.safetensors", "state/secrets.json", *more):
                (out / name).write_bytes(WEIGHTS)
            (out / "config.toml").write_text(f"dataset = {json.dumps(str(cwd / 'data'))}")
            print(end="a last word")
            printed = json.dumps({"folder": str(out)}).encode()
            return subprocess.CompletedProcess(words, status, printed)

        order = job.Submission(version, "name", ["run", *arguments], str(here), str(here / "back"))
        (tmp_path / job.ORDER_FILE).write_text(json.dumps(asdict(order)))
        submit.pack([Path("data")], tmp_path / job.FILES)
        monkeypatch.setattr(subprocess, "run", command)
        job.run(tmp_path)
        assert not (tmp_path / job.FILES).exists()
        text, log = capsys.readouterr().out, submit.Log(io.BytesIO())
        for start in range(0, len(text), 7001):
            log.read(text[start : start + 7001])
        log.unpack(here / "back")
        return log.ending, capsys.readouterr().err

    return carry_out


def test_the_folder_comes_back_with_this_machines_paths(submitted, here, tmp_path):
    ending, shown = submitted("--json")
    assert json.loads(ending["output"]) == {"folder": str(here / "back")}
    assert (ending["status"], shown) == (0, "a last word\n")
    assert Path("back/model.safetensors").read_bytes() == WEIGHTS
    assert tomllib.loads(Path("back/config.toml").read_text()) == {"dataset": str(here / "data")}
    assert Path("back/state").stat().st_mode & 0o077 == 0
    job.forget("name")
    assert not [path for path in (tmp_path / "head").rglob("*") if path.is_file()]


def test_an_unfinished_job_stays_on_the_head_and_only_resumes(submitted):
    assert "holds no job" in submitted("--resume")[1]
    assert "and not 0.0.1" in submitted(version="0.0.1")[1]
    assert submitted(status=1)[0]["status"] == 1 and not Path("back").exists()
    ending, shown = submitted()
    assert ending["status"] == 2 and "add --resume" in shown
    assert submitted("--resume")[0]["status"] == 0 and Path("back/config.toml").exists()


def test_a_sweep_with_a_failed_run_brings_its_results_but_no_key(submitted):
    submitted(status=1, more=["results.csv"])
    assert Path("back/results.csv").exists() and not Path("back/state").exists()


def test_hidden_files_and_other_runs_keys_are_not_sent(here, tmp_path):
    submit.pack([Path(), here / "x.py"], tmp_path / "sent.zip")
    names = zipfile.ZipFile(tmp_path / "sent.zip").namelist()
    assert names == ["x.py", "data/a.csv", "old/config.toml"]


def test_too_much_is_refused_before_it_is_read(tmp_path):
    with Path("data/huge").open("wb") as file:
        file.truncate(10**12)
    with pytest.raises(InputError, match="data/huge, the files to send pass the 100 MB"):
        submit.pack([Path("data")], tmp_path / "sent.zip")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("swep --out new", "did you mean 'sweep'"),
        ("run --out old", "is not empty"),
        ("run --out new --send ..", "within the current folder"),
        ("run --send absent.csv --set seed=1 --out new", "cannot send absent.csv"),
    ],
)
def test_bad_input_is_refused_before_any_contact(cli, words, cause):
    assert cause in cli("cluster", "submit", "unused", *words.split()).refusal()
