"""The manual's study of four hospitals, on made-up records in the form of the real ones."""

import random
import re
import runpy
import shlex
import shutil
import sys
import zipfile

import pytest


def record(rng, cholesterol):
    ill = rng.random() < 0.5
    pain, angina = 4 if rng.random() < 0.2 + 0.6 * ill else 2, int(rng.random() < 0.2 + 0.4 * ill)
    rate = "?" if rng.random() < 0.05 else rng.randint(110, 190) - 25 * ill
    cells = [f"{rng.randint(30, 75)}.0", rng.randint(0, 1), pain, 130, cholesterol, "?", 0, rate]
    return ",".join(map(str, [*cells, angina, rng.choice([".5", 1, 2]), "?", "?", "?", 3 * ill]))


@pytest.mark.slow
def test_the_pages_commands_run_the_whole_study(cli, examples, tmp_path, monkeypatch):
    page = (examples.parent / "docs/heart.md").read_text().replace("\\\n", "")
    home = shutil.copytree(examples / "heart", tmp_path / "examples/heart")
    monkeypatch.chdir(tmp_path)
    prepare, rng = runpy.run_path(home / "prepare.py"), random.Random(0)
    with zipfile.ZipFile("heart+disease.zip", "w") as archive:
        for name, file in prepare["HOSPITALS"].items():
            lines = [
                record(rng, (name != "switzerland") * rng.randint(150, 350)) for _ in range(230)
            ]
            archive.writestr(file, "\n".join(lines) + "\n")
    monkeypatch.setattr(sys, "argv", ["prepare.py", "heart+disease.zip"])
    prepare["main"]()

    (command,) = re.findall(r"\$ fedpriv (deploy trial .*)", page)
    words = [
        found for word in shlex.split(command) for found in sorted(tmp_path.glob(word)) or [word]
    ]
    result = cli(*words, "--set=training.rounds=5", "--json").json
    jobs = result["jobs"]
    assert list(jobs) == ["survey", "stats", "fit", "train", "test"]
    assert jobs["stats"]["columns"]["cholesterol"]["mean"] == pytest.approx(250, abs=25)
    assert jobs["fit"]["coefficients"]["exercise_angina=yes"]["low"] > 0
    assert jobs["test"]["auc"] > 0.7
    spent = sum(jobs[job]["privacy"]["epsilon"] for job in ("survey", "stats", "fit", "train"))
    assert [site["epsilon"] for site in result["sites"].values()] == pytest.approx([spent] * 4)
