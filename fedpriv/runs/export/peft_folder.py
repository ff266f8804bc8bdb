"""A LoRA adapter's folder, as peft saves one."""

import copy
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save
from torch import Tensor, nn

from fedpriv.errors import InputError
from fedpriv.models.checks.probes import varied_inputs
from fedpriv.models.isolation import LibraryModel, borrowed_generators, private_copy
from fedpriv.models.pretrained import HEAD_GAIN
from fedpriv.models.traits import scores_of
from fedpriv.models.weights import stored_state
from fedpriv.runs.export import peft_cards
from fedpriv.runs.export.pipeline import TOLERANCE, converting
from fedpriv.runs.export.trained import TrainedRun

_ADAPTER, _WRAPPED = "default", "base_model.model."


def write(trained: TrainedRun, path: Path) -> str:
    model, record = trained.model, trained.record
    of_hub = isinstance(model, LibraryModel)
    if not hasattr(base := _base(model), "peft_config"):
        raise InputError(
            "this run has no [model.lora], so it has no adapter. Use --format torch or onnx"
        )
    settings = copy.deepcopy(base.peft_config[_ADAPTER])
    settings.inference_mode, settings.base_model_name_or_path = True, None
    if of_hub and record:
        settings.base_model_name_or_path, settings.revision = record.name, record.revision
        settings.task_type = "CAUSAL_LM" if trained.schema.form.sequences else None
    # Besides the adapters, all that the run has changed: peft loads any weight that it is given.
    prefix = "base." if of_hub else ""
    changed = {
        n.removeprefix(prefix): v for n, v in stored_state(model).items() if n.startswith(prefix)
    }
    settings.save_pretrained(path)
    renamed = {_WRAPPED + _without_adapter(name): value for name, value in changed.items()}
    _save(renamed, path / "adapter_model.safetensors")
    with converting("A PEFT adapter", "Use --format torch"), borrowed_generators():
        _check(trained, path, list(changed))
    if not (of_hub and record):
        return peft_cards.of_own_model(trained)
    if trained.schema.form.sequences:
        return peft_cards.of_language_model(trained, record)
    head: Any = model.head
    tensors = {"weight": HEAD_GAIN * head.weight, "bias": head.bias}
    if trained.calibration is not None:
        tensors["calibration"] = torch.tensor(trained.calibration)
    _save(tensors, path / peft_cards.HEAD_FILE)
    return peft_cards.with_head(trained, record)


def _base(model: nn.Module) -> Any:
    return model.base if isinstance(model, LibraryModel) else model


def _without_adapter(name: str) -> str:
    return name.replace(f".{_ADAPTER}", "") if ".lora_" in f".{name}" else name


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    whole = {name: value.detach().contiguous().clone() for name, value in tensors.items()}
    path.write_bytes(save(whole, {"format": "pt"}))  # `save_file` would let only its owner read it


def _check(trained: TrainedRun, path: Path, changed: list[str]) -> None:
    """Let peft load the folder into a model that has none of it."""
    base = _base(fresh := private_copy(trained.model))
    state = base.state_dict()
    for name in changed:
        state[name].zero_()
    _unwrap(base)
    del base.peft_config
    peft.PeftModel.from_pretrained(base, str(path)).eval()
    inputs = varied_inputs(trained.model, trained.schema)[2]
    torch.backends.mha.set_fastpath_enabled(True)  # as it will be, where it skips an adapter
    found, wanted = (scores_of(model, inputs.clone()) for model in (fresh, trained.model))
    if not (gap := (found - wanted).abs().max()) <= TOLERANCE * wanted.abs().max().clamp(min=1):
        raise ValueError(f"once peft has loaded it, its scores differ by {gap:.2g}")


def _unwrap(module: nn.Module) -> None:
    for name, child in module.named_children():
        bare = child.get_submodule("base_layer") if isinstance(child, BaseTunerLayer) else child
        setattr(module, name, bare)
        _unwrap(bare)
