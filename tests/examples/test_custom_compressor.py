"""The example's class works in all four commands, from another folder, and on Ray workers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CONFIG = Path(__file__).parents[2] / "examples" / "custom_compressor" / "config.toml"
NAME = "hemisphere:Hemisphere"
SMALL = ["--set", "training.rounds=10", "--set", "privacy.options.direction_bits=8"]


def test_it_trains(cli, tmp_path):
    more = ["--set", "data.clients=20000", "--workers", 0, "--out", tmp_path / "run", "--json"]
    summary = cli("run", CONFIG, *SMALL, *more).json
    assert summary["accuracy"] > 0.5
    assert (summary["bits_per_report"], summary["uplink_bytes"]) == (9, 20_000 * 9 // 8)


def test_it_passes_the_audit(cli):
    more = ["--config", CONFIG, "--option", "direction_bits=4", "--trials", 5000, "--json"]
    found = cli("audit", "--compressor", NAME, "--epsilon", 1, *more).json
    assert found["passed"] and found["options"] == {"direction_bits": 4}
    assert 0.8 < found["epsilon_lower_bound"] < found["epsilon_exact"] == pytest.approx(1, 1e-5)


def test_its_options_are_swept_and_never_reach_another_mechanism(cli, tmp_path):
    def bits(name, grid):
        more = ["--set", "data.clients=100", "--set", "training.rounds=2", "--workers", 0]
        found = cli("sweep", CONFIG, "--grid", grid, *more, "--out", tmp_path / name, "--json").json
        return [row["bits_per_report"] for row in found["results"]]

    assert bits("a", "privacy.options.direction_bits=3,5") == [4, 6]
    assert bits("b", f"privacy.mechanism={NAME},vqsgd") == [11, 11]


@pytest.mark.slow
def test_it_is_compared_and_trained_on_ray_workers(tmp_path):
    """In a new process, so that only the config can have told the workers where the class is."""
    command = [Path(sys.executable).with_name("fedpriv"), "compare", "--train", CONFIG, *SMALL]
    command += ["--compressors", f"{NAME},frame-cap", "--epsilon", "4", "--dim", "64"]
    command += ["--inputs", "random", "--set", "data.clients=500", "--workers", "1", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    own, shipped = found["results"]
    assert own["bits"] == 9 and abs(own["gain"] - 1) < 0.06 and own["mse"] > 3 * shipped["mse"]
    assert [row["bits_per_report"] for row in found["training"]["results"]] == [9, 17]
    page = (tmp_path / found["folder"] / "compare.html").read_text()
    assert page.count("<svg") == 3 and "Accuracy against bits" in page
