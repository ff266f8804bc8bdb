import csv

import pytest

from fedpriv import hub
from fedpriv.errors import InputError

QUESTIONS = {
    "lost_card": ["I cannot find my card", "Somebody took my wallet,\nwith the card in it"],
    "exchange_rate": ["How many euros is a pound?", "Which rate applies to dollars today?"],
}


@pytest.mark.slow
def test_the_config_tunes_a_hub_model_and_predicts_from_raw_text(
    cli, examples, tmp_path, feature_cache
):
    try:
        hub.find("sentence-transformers/all-MiniLM-L6-v2")
    except InputError as error:
        pytest.skip(str(error))
    rows = [(text, intent) for intent, texts in QUESTIONS.items() for text in texts]
    for name, copies in (("train.csv", 4), ("test.csv", 1)):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *rows * copies])
    (config := tmp_path / "config.toml").write_bytes((examples / "text/config.toml").read_bytes())
    keys = ["training.rounds=1", "training.clients_per_round=16", "data.nodes=1"]
    keys += ["privacy.sampling=fixed", "training.learning_rate=0.01"]
    out = tmp_path / "run"
    summary = cli(
        "run", config, *(f"--set={k}" for k in keys), "--workers=0", "--out", out, "--json"
    )
    assert summary.json["parameters"] == 36_864 + 2 * 385
    assert sum(path.stat().st_size for path in out.rglob("*")) < 500_000

    (tmp_path / "new.txt").write_text("My card is missing\nWhat is a euro worth in dollars?\n")
    lines = cli("predict", out, tmp_path / "new.txt").out.splitlines()
    assert [line.split(",")[0] for line in lines[1:]] == ["lost_card", "exchange_rate"]
