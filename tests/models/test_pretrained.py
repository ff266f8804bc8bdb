"""Fine-tuning hub models, and starting from earlier weights."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

import fedpriv
from fedpriv import hub
from fedpriv.config import load_config
from fedpriv.errors import InputError
from fedpriv.models.padding import cut_lengths
from fedpriv.plan.recipe import local_training
from fedpriv.server.preparation import prepare
from fedpriv.updates.algorithms.schedules import algorithm_for
from fedpriv.updates.learner import Learner
from fedpriv.updates.methods.ghost.by_length import ByLength, _Lanes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("feature_cache")]


@pytest.fixture
def reviews(tmp_path, tiny_models):
    """A config for LoRA on a tiny BERT, in a folder of its own."""
    rng = np.random.default_rng(0)
    moods = rng.choice(["good", "bad"], 120)
    lines = [f"{'a film ' * rng.integers(9)}{f'{mood} ' * 4},{mood}\n" for mood in moods]
    (tmp_path / "reviews.csv").write_text("text,mood\n" + "".join(lines))
    shutil.copytree(tiny_models / "bert", tmp_path / "bert")
    (tmp_path / "config.toml").write_text(
        'seed = 0\n[data]\ndataset = "reviews.csv"\ntext_column = "text"\ntarget = "mood"\n'
        'public = true\n[model]\nname = "bert"\nmax_tokens = 24\n[model.lora]\nrank = 2\n'
        "[training]\nrounds = 6\nclients_per_round = 32\nlearning_rate = 0.02\neval_every = 6\n"
        '[privacy]\nmechanism = "bisr"\nepsilon = 8.0\nsampling = "fixed"\n'
    )
    return tmp_path / "config.toml"


def run(source, out, keys=None, **options):
    return fedpriv.run(source, keys, out=out, workers=0, **options)


def test_lora_trains_from_a_config_and_its_base_is_named_not_stored(reviews, tmp_path, notices):
    keys = {"training.rounds": 9, "training.learning_rate": 0.1, "training.momentum": 0.8}
    result = run(reviews, tmp_path / "run", keys)
    stored = load_file(tmp_path / "run/model.safetensors")
    assert result.summary["accuracy"] > 0.9 and "loop" not in notices()
    assert all("lora_" in name or name.startswith("head.") for name in stored)
    assert all(value.any() for value in stored.values())
    assert sum(map(torch.numel, stored.values())) == result.summary["parameters"] == 4 * 32 + 34
    described = json.loads((tmp_path / "run/model.json").read_text())["schema"]["transform"]
    assert described["sha256"] == hub.find(str(tmp_path / "bert")).sha256

    predictor = fedpriv.load(tmp_path / "run")
    assert predictor.predict(["good good good", "A BAD bad bad film"]).tolist() == ["good", "bad"]
    assert predictor.evaluate()["loss"] == pytest.approx(result.summary["loss"])
    weights = load_file(tmp_path / "bert/model.safetensors")
    save_file({k: v + 1 for k, v in weights.items()}, tmp_path / "bert/model.safetensors")
    with pytest.raises(InputError, match="its hash begins"):
        fedpriv.load(tmp_path / "run")
    with pytest.raises(InputError, match="pretrained model has changed"):
        run(reviews, tmp_path / "run", keys, resume=True)


def test_a_language_model_learns_the_next_token_with_its_own_tokenizer(reviews, tmp_path, notices):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    settings = transformers.GPT2Config(vocab_size=12, bos_token_id=2, eos_token_id=3, **sizes)
    transformers.GPT2LMHeadModel(settings).save_pretrained(tmp_path / "gpt")
    hub.find(str(tmp_path / "bert")).tokenizer().save_pretrained(tmp_path / "gpt")
    keys = {"data.task": "next-token", "data.target": None, "privacy.mechanism": "none"}
    with pytest.raises(InputError, match=r"no weights for|later tokens"):
        prepare(load_config(reviews, keys))
    keys |= {"model.name": tmp_path / "gpt", "model.train": ["*.mlp"], "training.rounds": 12}
    result = run(reviews, tmp_path / "run", keys | {"training.learning_rate": 0.5})
    assert result.summary["perplexity"] < 3 and "loop" not in notices()
    assert fedpriv.load(result.folder).predict(["a film a", "good good"]).tolist() == [
        "film",
        "good",
    ]


@pytest.mark.parametrize("alike", [True, False])
def test_sorting_by_length_gives_each_client_its_update_from_alone(reviews, monkeypatch, alike):
    monkeypatch.setattr(ByLength, "_tried", lambda _, width, *more: _Lanes(width, alike))
    task, data = prepare(load_config(reviews))
    learner = Learner(task.model, task.schema, algorithm_for(local_training(task.config)))
    learner.load(np.random.default_rng(0).normal(0, 0.3, task.dim).astype(np.float32))
    cohort = learner.train(data, np.arange(50), np.random.default_rng(0))
    assert learner.methods.names == ("by-length",)
    for client, row in enumerate(torch.cat([rows.clone() for rows in cohort.chunks()])):
        alone = cohort._alone(client).blocks[0].updates[0]
        assert (row - alone).norm() <= 1e-4 * alone.norm()


@given(st.sets(st.integers(0, 40), min_size=1), st.integers(1, 7), st.booleans())
def test_each_client_gets_one_lane_and_its_own_unless_all_round_alike(chosen, width, alike):
    turns = list(_Lanes(width, alike).turns(np.array(sorted(chosen))))
    assert sorted(client for clients, _ in turns for client in clients) == sorted(chosen)
    assert all(len(set(lanes)) == len(lanes) for _, lanes in turns)
    if alike:
        assert len(turns) == -(-len(chosen) // width)
    else:
        assert all((clients % width == lanes).all() for clients, lanes in turns)


def test_a_kernel_that_rounds_by_lane_is_noticed(reviews, monkeypatch):
    task, _ = prepare(load_config(reviews))
    local = Learner(task.model, task.schema, algorithm_for(local_training(task.config))).local
    exact = ByLength._rows

    def uneven(self, batch, tokens):
        rows, losses = exact(self, batch, tokens)
        rows[:] = rows[0]
        rows[-1, 0] = rows[-1, 0].nextafter(torch.tensor(9.0))
        return rows, losses

    monkeypatch.setattr(ByLength, "_rows", uneven)
    assert not ByLength(local, 64).lanes(8).alike


@given(st.integers(1, 300).flatmap(lambda most: st.tuples(st.just(most), st.integers(0, most))))
def test_a_cut_keeps_every_token_and_little_padding(sizes):
    most, used = sizes
    length = cut_lengths(np.where(np.arange(most) < used, 0, -1))
    assert used <= length <= min(most, max(8, 1.5 * used))


@pytest.mark.parametrize(("name", "layer"), [("timm", "layer4"), ("resnet", "encoder.stages.*")])
def test_an_image_model_trains_one_block_with_its_batch_norm_frozen(
    tiny_models, tmp_path, name, layer
):
    rng = np.random.default_rng(0)
    for number in range(24):
        (folder := tmp_path / "pictures" / ("red", "blue")[number % 2]).mkdir(
            exist_ok=True, parents=True
        )
        pixels = rng.integers(0, 60, (20, 24, 3), np.uint8)
        pixels[..., 2 * (number % 2)] += 190
        Image.fromarray(pixels).save(folder / f"{number}.png")
    config = {
        "seed": 0,
        "data": {"dataset": tmp_path / "pictures", "image_size": 24},
        "model": {"name": tiny_models / name, "train": [layer], "dropout": True},
        "training": {"rounds": 3, "clients_per_round": 16, "learning_rate": 0.01},
        "privacy": {"mechanism": "none"},
    }
    result = run(config, tmp_path / "run", {"training.augment_flip": True})
    before = load_file(tiny_models / name / "model.safetensors")
    moved = {k for k, v in result.model.base.state_dict().items() if not torch.equal(v, before[k])}
    assert moved and all(key.startswith(layer[:6]) and "running" not in key for key in moved)
    predictor = fedpriv.load(result.folder)
    assert predictor.evaluate()["loss"] == pytest.approx(result.summary["loss"])
    red, blue = (predictor.predict_proba(tmp_path / "pictures" / own) for own in ("red", "blue"))
    assert red[:, predictor.classes.index("red")].min() > blue[:, 1].max()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.lora.targets=['qeury', 'value']", "no layer named 'qeury'.* query"),
        ("model.lora.rnak=2", "did you mean 'model.lora.rank'"),
        ("model.lora.rank=0", "model.lora.rank must be"),
        ("model.train=['encoder.layer.7']", "nearest is 'encoder.layer"),
        ("model.features=scattering", "not model.features"),
        ("model.options.hidden=3", "takes no"),
        ("model.weights=nowhere", "finished run's folder"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(cli, reviews, setting, message):
    assert re.search(message, cli("run", reviews, "--set", setting, "--dry-run").refusal())


def test_the_missing_extra_is_named(cli, reviews, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "fedpriv[lora]" in cli("run", reviews, "--dry-run").refusal()


def test_what_an_earlier_run_trained_is_kept_when_it_is_frozen(reviews, tmp_path):
    keys = {"model.lora": None, "training.rounds": 2}
    first = run(reviews, tmp_path / "first", keys | {"model.train": ["encoder.layer.0.output"]})
    second = run(reviews, tmp_path / "second", keys | {"model.weights": first.folder})
    shutil.rmtree(first.folder)
    kept = fedpriv.load(second.folder).model.base.state_dict()
    assert second.summary["parameters"] == 34
    assert all(torch.equal(kept[k], v) for k, v in first.model.base.state_dict().items())


def builds_on(result):
    return [text for text in result.summary["privacy"]["caveats"] if "builds on" in text]


def test_the_spends_of_every_earlier_run_are_stated(small, tmp_path):
    config = small({"privacy.mechanism": "bisr", "privacy.epsilon": 3.0, "privacy.delta": 1e-5})
    first = run(config.as_dict(), tmp_path / "first")
    still = {"training.learning_rate": 1e-9, "privacy.epsilon": 2.0}
    second = run(config.as_dict(), tmp_path / "second", still | {"model.weights": first.folder})
    assert second.summary["accuracy"] == first.summary["accuracy"] > 0.3
    assert second.summary["privacy"]["epsilon"] == pytest.approx(2)
    file = second.folder / "model.safetensors"
    later, earlier = builds_on(run(config.as_dict(), tmp_path / "third", {"model.weights": file}))
    assert "run second, which spent ε = 2 and δ = 1e-05" in later and "spends add up" in later
    assert "run first, which spent ε = 3 " in earlier

    plain = run(small({"privacy.mechanism": "none"}).as_dict(), tmp_path / "plain")
    after = run(config.as_dict(), tmp_path / "after", {"model.weights": plain.folder})
    assert "had no privacy" in builds_on(after)[0]


def test_public_weights_fit_but_for_their_head(small, tmp_path, notices):
    public = {"1.weight": torch.full((32, 64), 0.01), "1.bias": torch.ones(32)}
    save_file(public | {"3.weight": torch.ones(7, 32)}, file := tmp_path / "public.safetensors")
    keys = {"model.name": "mlp", "model.weights": file, "model.train": ["3"]}
    result = run(small(keys).as_dict(), tmp_path / "run")
    assert torch.equal(result.model[1].weight, public["1.weight"])
    assert "3.weight, 3.bias" in notices() and "says nothing" in builds_on(result)[0]

    save_file({"1.weight": public["1.weight"] * 2, "1.bias": public["1.bias"]}, file)
    with pytest.raises(InputError, match=r"model\.weights has changed"):
        run(small(keys).as_dict(), tmp_path / "run", resume=True)
    with pytest.raises(InputError, match=r"does not fit this model: it holds 1\.bias"):
        prepare(small({"model.weights": file}))
    torch.save(public, file)
    with pytest.raises(InputError, match="no safetensors file"):
        prepare(small(keys))
