"""Models that are large enough for their dense layers to leave padding out."""

import numpy as np
import pytest
import torch
import transformers

from fedpriv import hub
from fedpriv.config import load_config
from fedpriv.plan.recipe import local_training
from fedpriv.server.preparation import prepare
from fedpriv.updates.algorithms.schedules import algorithm_for
from fedpriv.updates.kernels import products
from fedpriv.updates.learner import Learner
from fedpriv.updates.methods.ghost import layer_rules
from fedpriv.updates.methods.ghost.by_length import ByLength

pytestmark = [
    pytest.mark.usefixtures("feature_cache"),
    pytest.mark.skipif(not products.SKIPS, reason="this processor computes the padding"),
]
SIZES = {"vocab_size": 16, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
INNER = SIZES | {"intermediate_size": 144}
NEXT_TOKEN = {"data.task": "next-token", "data.target": None}
MODELS = {
    "bert": (lambda: transformers.BertModel(transformers.BertConfig(**INNER)), {}),
    "gpt": (
        lambda: transformers.GPT2LMHeadModel(
            transformers.GPT2Config(bos_token_id=2, eos_token_id=3, **SIZES)
        ),
        NEXT_TOKEN,
    ),
    "llama": (lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**INNER)), NEXT_TOKEN),
}
CLIENTS = 45


def prepared(folder, tiny_models, name, keys=None):
    build, own = MODELS[name]
    torch.manual_seed(0)
    build().save_pretrained(folder / name)
    hub.find(str(tiny_models / "bert")).tokenizer().save_pretrained(folder / name)
    rng, words = np.random.default_rng(0), ["good", "bad", "film", "a"]
    lines = [f"{' '.join(rng.choice(words, rng.integers(2, 11)))},{n % 2}\n" for n in range(200)]
    (folder / "texts.csv").write_text("text,mood\n" + "".join(lines))
    data = {"dataset": folder / "texts.csv", "text_column": "text", "target": "mood"}
    tables = {
        "seed": 0,
        "data": data | {"public": True},
        "model": {"name": folder / name, "max_tokens": 12, "lora": {"rank": 2}},
        "privacy": {"mechanism": "none"},
    }
    return prepare(load_config(tables, own | (keys or {})))


def learner_of(task):
    learner = Learner(task.model, task.schema, algorithm_for(local_training(task.config)))
    learner.load(np.random.default_rng(0).normal(0, 0.05, task.dim).astype(np.float32))
    return learner


def updates(learner, data, clients):
    cohort = learner.train(data, np.asarray(clients), np.random.default_rng(0))
    return cohort, torch.cat([rows.clone() for rows in cohort.chunks()])


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("bert", {}),
        (
            "bert",
            {"model.train": ["*.1.output.dense"], "data.clients": 50, "training.batch_size": 4},
        ),
        ("gpt", {}),
        ("llama", {}),
    ],
)
def test_updates_are_the_loops_and_owe_no_bit_to_the_others(
    tmp_path, tiny_models, monkeypatch, name, keys
):
    def watched(wanted, *arguments):
        shares.append(wanted.mean())
        return products.linear_of(wanted, *arguments)

    task, data = prepared(tmp_path, tiny_models, name, keys)
    learner, shares = learner_of(task), []
    cohort, rows = updates(learner, data, range(CLIENTS))
    for client, row in enumerate(rows):
        alone = cohort._alone(client).blocks[0].updates[0]
        assert (row - alone).norm() <= 1e-4 * alone.norm()
    monkeypatch.setattr(layer_rules, "linear_of", watched)
    for some in ([7], [3, 7, 20], range(5, 30)):
        assert torch.equal(updates(learner, data, some)[1], rows[list(some)])
    assert shares and min(shares) < 0.5


def test_a_model_that_reads_its_padding_has_it_computed(tmp_path, tiny_models):
    def mix(layer, inputs, outputs):
        return outputs + 1e-3 * outputs.roll(-1, 1)

    local = learner_of(prepared(tmp_path, tiny_models, "bert")[0]).local
    assert ByLength(local, 256).lanes(8).skips
    local.model.base.encoder.layer[1].intermediate.register_forward_hook(mix)
    local.snapshot = type(local.snapshot)(local.model)
    assert not ByLength(local, 256).lanes(8).skips


def test_a_width_that_rounds_otherwise_is_not_used(tmp_path, tiny_models, monkeypatch):
    def uneven(self, batch, tokens):
        rows = torch.ones(len(batch), 3)
        return rows + (len(batch) == 24) * 2e-7, None

    local = learner_of(prepared(tmp_path, tiny_models, "bert")[0]).local
    monkeypatch.setattr(ByLength, "_rows", uneven)
    lanes = ByLength(local, 256).lanes(8)
    assert [lanes.holding(clients) for clients in (1, 12, 13, 48, 49)] == [12, 12, 48, 48, 96]


def test_rows_are_written_over_only_once_nobody_holds_them(tmp_path, tiny_models):
    method = ByLength(learner_of(prepared(tmp_path, tiny_models, "bert")[0]).local, 256)
    held = method._zeros(5).fill_(1)[2:].detach()
    address = held.untyped_storage().data_ptr()
    other = method._zeros(5)
    assert held.all() and other.data_ptr() != address
    del held
    again = method._zeros(4)
    assert again.data_ptr() == address and not again.any()
