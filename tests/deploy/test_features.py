"""A node computes its own features, with nothing but what its owner's policy names."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fedpriv.deploy.containers.node.node_service import build_app
from fedpriv.deploy.owner.consent import change_policy
from fedpriv.errors import InputError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("feature_cache")]


def test_nodes_scatter_their_own_images(init, serve):
    deployment = init({"model.features": "scattering", "privacy.mechanism": "bisr"})
    node = deployment.node("a")
    assert np.load(node.data / "clients.npz")["x"].shape[1:] == (1, 8, 8)
    assert serve(deployment)["accuracy"] > 0.4
    assert list((node.state / "features").glob("*.features"))

    (node.code).mkdir()
    (node.code / "scattering.py").write_text("raise SystemExit")
    stored = json.loads(node.schema.read_text())
    stored["schema"]["transform"]["kind"] = "function"
    node.schema.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="damaged"):
        build_app(node)


def test_a_function_runs_only_once_the_policy_lists_it(cli, operator, enrol, serve, tmp_path):
    mark = tmp_path / "called"
    (tmp_path / "node_features.py").write_text(
        f"def f(x):\n    open({str(mark)!r}, 'w').close()\n    return x.repeat(3)\n"
    )
    deployment = operator("--set=model.features=node_features:f")
    mark.unlink()
    owner = enrol(deployment, "north", range(120))
    node = owner.node("north")
    assert (node.code / "node_features.py").exists()
    change_policy(node, {"features": []})
    with pytest.raises(InputError, match="does not list"):
        build_app(node)
    assert not mark.exists()
    change_policy(node, {"features": ["node_features:f"]})
    assert serve(deployment, owners=[owner])["reports"] == 120 and mark.exists()


def test_a_node_reads_a_pretrained_model_from_its_own_folder(init, tiny_models, tmp_path):
    source = shutil.copytree(tiny_models / "resnet", tmp_path / "encoder")
    node = init({"model.features": str(source)}).node("a")
    shutil.rmtree(source)
    build_app(node)
    kept = node.path / "models/encoder"
    shutil.copy(tiny_models / "bert/model.safetensors", kept)
    with pytest.raises(InputError, match="its hash begins"):
        build_app(node)
    shutil.rmtree(kept)
    with pytest.raises(InputError, match="needs the model"):
        build_app(node)


def test_a_pretrained_model_is_tuned_from_each_partys_own_copy(init, serve, tiny_models, tmp_path):
    source = shutil.copytree(tiny_models / "resnet", tmp_path / "base")
    keys = {"model.name": str(source), "model.lora.targets": ["convolution"], "model.lora.rank": 1}
    keys |= {"privacy.mechanism": "bisr", "data.clients": 60, "training.clients_per_round": 20}
    deployment = init(keys | {"training.rounds": 2})
    shutil.rmtree(source)
    summary = serve(deployment)
    stored = load_file(deployment.run / "model.safetensors")
    assert summary["reports"] == 40 and all("lora" in n or "head" in n for n in stored)
    assert summary["parameters"] == sum(value.size for value in stored.values())

    change_policy(deployment.node("a"), {"models": ["linear"]})
    with pytest.raises(InputError, match="does not list under `models`"):
        build_app(deployment.node("a"))


def test_a_study_starts_from_weights_that_only_the_server_has(init, serve, tmp_path):
    start = {"1.weight": np.full((32, 64), 0.01, "f4"), "1.bias": np.full(32, 5, "f4")}
    save_file(start, file := tmp_path / "public.safetensors")
    keys = {"model.name": "mlp", "model.weights": str(file), "training.learning_rate": 1e-6}
    with pytest.raises(AssertionError, match=r"error: .*only trained values reach the nodes"):
        init(keys | {"model.train": ["3"]})
    deployment = init(keys)
    file.unlink()
    assert any("builds on public" in text for text in serve(deployment)["privacy"]["caveats"])
    assert np.allclose(load_file(deployment.run / "model.safetensors")["1.bias"], 5, atol=0.01)
