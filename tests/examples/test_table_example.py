import csv
import shutil
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_200_000_rows_train_under_both_trust_models_and_predict(examples, cli, tmp_path):
    for name in ("make_data.py", "config.toml", "bounds.toml"):
        shutil.copy(examples / "table" / name, tmp_path)
    subprocess.run([sys.executable, tmp_path / "make_data.py"], check=True)
    assert len((tmp_path / "orders.csv").read_text().splitlines()) == 200_001

    for trust, switch in (("local", ()), ("central", ("--set", "privacy.mechanism=bisr"))):
        out = tmp_path / trust
        run = cli("run", tmp_path / "config.toml", *switch, "--out", out, "--workers", 0, "--json")
        assert run.json["privacy"]["trust"] == trust and run.json["privacy"]["epsilon"] == 4
        assert run.json["auc"] > 0.83
        predicted = cli("predict", out, tmp_path / "new-orders.csv").out.splitlines()
        assert [row["prediction"] for row in csv.DictReader(predicted)][:2] == ["no", "no"]
