"""A program of `torch.export`, which needs neither fedpriv nor the model's code."""

from pathlib import Path

import torch

from fedpriv.runs.export.pipeline import Pipeline, converting, described
from fedpriv.runs.export.trained import TrainedRun, python_block

_REMEDY = (
    "Its code must not branch on a tensor's values. Use --format peft for LoRA, or load "
    "model.safetensors into the model's own class"
)


def write(trained: TrainedRun, path: Path) -> str:
    pipeline = Pipeline(trained)
    inputs = pipeline.front.inputs
    card = trained.card(
        "It needs torch alone. The inputs are tensors, in the order of the table.",
        python_block(
            "import torch",
            "",
            'model = torch.export.load("model.pt2").module()',
            f"{pipeline.output} = model(*inputs)",
        ),
        pipeline.table(list(map(described, inputs))),
    )
    with converting("torch.export", _REMEDY):
        program = pipeline.traced()
        pipeline.check(program.module())
        torch.export.save(program, path, extra_files={"README.md": card})
    pipeline.tell_limits()
    return card
