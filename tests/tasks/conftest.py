import json

import numpy as np
import pytest

_WORDS = ("abc ", "abd ", "cab ")


def _letters(rng):
    return {"said": "".join(rng.choice(_WORDS, rng.integers(1, 6)))}


def _tags(rng):
    p, q = rng.uniform(-1, 1, 2).round(3)
    return {"p": p, "q": q, "tags": ["east"] * bool(p > 0) + ["north"] * bool(q > 0)}


_TASKS = {
    "next-token": (
        _letters,
        {"text_column": "said", "vocabulary": "abcd "},
        {"max_tokens": 8, "options": {"hidden": 16, "embedding": 8}},
    ),
    "multi-label": (_tags, {"target": "tags", "bounds": "bounds.toml"}, {}),
}
_BOUNDS = '[bounds]\np = [-1, 1]\nq = [-1, 1]\n[categories]\ntags = ["east", "north"]\n'


@pytest.fixture
def study(tmp_path):
    """`study(task)` writes rows.jsonl with three rows a person, and gives a quick config's file."""
    from fedpriv.config import load_config

    def write(task, overrides=None):
        invent, data, model = _TASKS[task]
        rng, path = np.random.default_rng(0), tmp_path / "study.toml"
        rows = [invent(rng) | {"who": f"p{row // 3}"} for row in range(90)]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (tmp_path / "bounds.toml").write_text(_BOUNDS)
        files = {key: str(tmp_path / data[key]) for key in data.keys() & {"bounds"}}
        files["dataset"] = str(tmp_path / "rows.jsonl")
        tables = {
            "seed": 1,
            "data": {"task": task, "client_column": "who", **data, **files},
            "model": model,
            "training": {"rounds": 12, "clients_per_round": 4, "eval_every": 6},
            "privacy": {"mechanism": "none"},
        }
        quick = {"training.optimizer": "adam", "training.learning_rate": 0.1}
        path.write_text(load_config(tables, quick | (overrides or {})).to_toml())
        return path

    return write
