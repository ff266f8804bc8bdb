"""Preprocessing, the model and its calibration as one torch module, and tracing that."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.data.schemas import target_bounds
from fedpriv.errors import InputError, describe, notice, stop_for_machine_fault
from fedpriv.models.checks.probes import mixes_rows
from fedpriv.models.isolation import LibraryModel, private_copy
from fedpriv.models.layers import layer_stack
from fedpriv.models.padding import PaddedModel
from fedpriv.models.traits import scores_of
from fedpriv.runs.export.fronts import Input, front_for
from fedpriv.runs.export.trained import TrainedRun, code
from fedpriv.tasks.scoring import predict_scores

TOLERANCE = 1e-4
ROWS = "rows"

Described = tuple[str, str, tuple[int, ...], str]  # an input's name, type, shape and meaning


class Pipeline(nn.Module):
    def __init__(self, trained: TrainedRun) -> None:
        super().__init__()
        model, schema, matrix = trained.model, trained.schema, trained.calibration
        self._trained, self.front = trained, front_for(schema, trained.record)
        self.model = private_copy(model)
        if isinstance(self.model, PaddedModel):
            self.model.sorts = False
        self.map = None if matrix is None else nn.Buffer(torch.tensor(matrix).float())
        known = isinstance(model, LibraryModel) or layer_stack(model, len(schema.input_shape))
        # `predict` scores each row alone, so a model that mixes a batch's rows gets only one.
        self.one_row = not known and mixes_rows(model, schema)
        self.output = "prediction" if schema.form.quantity else "probabilities"
        self.requires_grad_(False).eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        scores = scores_of(self.model, self.front(*inputs))
        return self._finished(scores.reshape(-1, *self._trained.schema.output_shape))

    def _finished(self, scores: Tensor) -> Tensor:
        schema = self._trained.schema
        if schema.form.quantity:
            return scores[:, 0].double() * schema.target_scale + schema.target_shift
        if schema.labels:
            return scores.float().sigmoid()
        found = scores.float().softmax(schema.form.class_axis)
        return found if self.map is None else _onto_simplex(found @ self.map)

    def invented(self, rows: int) -> tuple[Tensor, ...]:
        """Nobody's inputs, since a traced program keeps those that it was traced with."""
        rng, count = np.random.default_rng(rows), 1 if self.one_row else rows
        return tuple(own.invented(count, rng) for own in self.front.inputs)

    def traced(self) -> torch.export.ExportedProgram:
        inputs = self.invented(2)
        free = None if self.one_row else (({0: torch.export.Dim.DYNAMIC},) * len(inputs),)
        program = torch.export.export(self, inputs, dynamic_shapes=free, strict=False)
        for part in program.graph_module.modules():
            for node in getattr(getattr(part, "graph", None), "nodes", ()):
                node.meta.pop("stack_trace", None)  # it names this machine's files
        return program

    def check(self, exported: Callable[..., Any]) -> None:
        """Against the way that `predict` scores, on other rows than those that were traced."""
        unscaled = replace(self._trained.schema, shift=(), scale=())
        unit = unscaled.target_scale if unscaled.form.quantity else 1
        for inputs in map(self.invented, (1, 3)):
            scores = predict_scores(self._trained.model, unscaled, self.front(*inputs).numpy())
            gap = float((torch.as_tensor(exported(*inputs)) - self._finished(scores)).abs().max())
            if not gap <= TOLERANCE * unit:
                raise ValueError(f"on invented rows, its results differ by {gap:.2g}")

    def table(self, inputs: Sequence[Described]) -> str:
        """For a card: the inputs, and then the output."""
        schema, rows = self._trained.schema, "1" if self.one_row else ROWS
        about, shape, kind = "Of each class", schema.output_shape, "float32"
        if schema.form.quantity:
            is_date = target_bounds(schema, schema.target).dates
            about = "In days since 1970 began" if is_date else "In the target's own units"
            shape, kind = (), "float64"
        elif schema.form.sequences:
            about = "At each position, of each token that may follow"
        elif self.map is not None:
            about += ", calibrated"
        ends = [*(("Input", *own) for own in inputs), ("Output", self.output, kind, shape, about)]
        lines = [
            f"| {end} {code(name)} | {kind} | {' × '.join(map(str, (rows, *shape)))} | {about} |"
            for end, name, kind, shape, about in ends
        ]
        return "\n".join(["| | Type | Shape | Holds |", "|---|---|---|---|", *lines])

    def tell_limits(self) -> None:
        if self.front.outside:
            notice(
                f"the model's {self.front.outside} is not in the file: its card names the inputs"
            )
        if self.one_row:
            notice("the model mixes the rows of a batch, so the file takes one row at a time")


def described(own: Input) -> Described:
    return own.name, str(own.dtype).removeprefix("torch."), own.shape, own.about


def _onto_simplex(rows: Tensor) -> Tensor:
    descending = rows.sort(1, descending=True).values
    thresholds = (descending.cumsum(1) - 1) / torch.arange(1, rows.shape[1] + 1)
    return (rows - thresholds.amax(1, keepdim=True)).clamp(0, 1)


@contextlib.contextmanager
def converting(name: str, remedy: str) -> Iterator[None]:
    """Another library's failure becomes one line, and its reports stay unseen."""
    fused, level = torch.backends.mha.get_fastpath_enabled(), logging.root.manager.disable
    torch.backends.mha.set_fastpath_enabled(False)  # that path is one operation, and torch's alone
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except (InputError, OSError):
        raise
    except Exception as error:
        stop_for_machine_fault(error)
        cause = describe(error.__cause__ or error)[:200]
        raise InputError(f"{name} cannot hold this model ({cause}). {remedy}") from error
    finally:
        logging.disable(level)
        torch.backends.mha.set_fastpath_enabled(fused)
