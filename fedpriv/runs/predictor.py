"""A trained model with its preprocessing and calibration, read back from its run folder."""

import functools
import hashlib
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv import plugins
from fedpriv.config import ModelConfig, TableOptions
from fedpriv.data.conversion import convert_held_out, convert_inputs
from fedpriv.data.examples import CLIENTS, Schema
from fedpriv.data.python.objects import is_data_set, read_data_set
from fedpriv.data.rows import as_table
from fedpriv.data.schemas import reading_for, target_bounds
from fedpriv.data.sources import load_dataset
from fedpriv.data.tables.dates import from_days
from fedpriv.data.tables.table import Table
from fedpriv.data.text import chats, sequences, windows
from fedpriv.errors import InputError, describe, notice
from fedpriv.features.transform import FeatureTransform, Tokenized, with_transform
from fedpriv.files import read_bytes
from fedpriv.models.building import OBJECT, checked, create_model, uncompiled
from fedpriv.models.checks.trial import as_tokens
from fedpriv.models.isolation import private_copy
from fedpriv.plan.data_defaults import divided
from fedpriv.runs import generation
from fedpriv.runs.description import MODEL_FILE, read_description
from fedpriv.runs.fingerprint import warn_if_edited
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.predictions import Part
from fedpriv.tasks import metrics
from fedpriv.tasks.objectives import objective_for
from fedpriv.tasks.probabilities import apply_map
from fedpriv.tasks.scoring import Scoring
from fedpriv.workforce import Workforce, at_work, current_device, spread

_VALUES_AT_ONCE = 2_000_000
_TRANSFORMED_AT_ONCE = 256  # rows, so that many workers can share a file
_LINES_TO_NAME = 20

Working = Callable[[str], AbstractContextManager[None]]


def _in_this_process(device: str) -> AbstractContextManager[None]:
    return at_work(Workforce(device))


@dataclass(frozen=True, eq=False)
class Predictor:
    """Predicts for new rows, in the units and labels of the training data.

    `rows` is a table's file, or an .npz or .npy file; for a model of a table, also a data frame, a
    mapping of names to columns or a list of records; for any other model, an array or a tensor.
    A model of text also takes texts, and one of images takes Pillow's; either takes a folder.
    `model` is the bare torch module, which takes preprocessed inputs.
    """

    model: nn.Module
    _schema: Schema
    _calibration: NDArray[np.float64] | None
    _folder: RunFolder
    _loss: str | None = None
    _working: Working = _in_this_process
    # The run's guarantee in words, for a model that it covers.
    _account: Callable[[RunFolder], str] | None = None

    @functools.cached_property
    def device(self) -> str:
        """That of the run's training, if this machine has it."""
        known = torch.cuda.is_available() and self._folder.config_file.exists()
        return self._folder.read_config().training.device if known else "cpu"

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels of `predict_proba`'s columns. Empty for regression."""
        return self._tokens if self._schema.form.sequences else self._schema.classes

    @functools.cached_property
    def _tokens(self) -> tuple[Any, ...]:
        ids = range(self._schema.outputs)
        transform = self._transform
        if isinstance(transform, Tokenized):
            return tuple(transform.tokenizer.text([token]) for token in ids)
        return tuple(ids)

    def predict(
        self, rows: Any, *, calibrated: bool = True, threshold: float | None = None
    ) -> NDArray[Any]:
        """Each row's most probable class or next token; for regression, its value.

        With several labels, a row of booleans: one for each of `classes`. For segmentation, a mask.
        With a `threshold`, the second of two classes, or each label, is predicted where its
        probability is above that.
        """
        self._check_threshold(threshold)
        with self._working(self.device):
            parts = self._parts(self._read(rows), calibrated, threshold=threshold)
            return np.concatenate([part.values for part in parts])

    def predict_proba(self, rows: Any, *, calibrated: bool = True) -> NDArray[np.float64]:
        """A probability for each row and class; calibrated, if the run has been."""
        if not self.classes:
            raise InputError("a regression model has no probabilities: call predict instead")
        table = self._read(rows)
        found = np.empty((len(table), len(self.classes), *(self._schema.grid or ())))
        with self._working(self.device):
            for part in self._parts(table, calibrated):
                found[part.rows] = part.probabilities
        return found

    def generate(
        self,
        prompt: Any,
        *,
        max_tokens: int = 200,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        system: str | None = None,
        chat: bool | None = None,
    ) -> Any:
        """A next-token model's answer to `prompt`, or what it writes after it.

        A prompt is a text or a list of turns; a model of token ids takes and gives a list of ids.
        `chat` says whether a text is a user's turn, by default as in training. At a `temperature`
        of 0 each token is the most probable. Otherwise it is drawn, from the fewest tokens whose
        probabilities add up to `top_p`.
        """
        sampling = generation.Sampling(max_tokens, temperature, top_p, seed)
        writer = generation.Writer.of(self.model, self._schema, self._transform, self.device)
        return writer.write(prompt, sampling, system, chat)

    def export(self, path: str | Path, format: str = "onnx") -> Path:
        """Write the model for use without fedpriv, and return the path of its model card.

        "onnx" and "torch" give a file with the preprocessing and calibration inside. "peft" gives
        the folder of a LoRA adapter.
        """
        from fedpriv.runs.export import TrainedRun, export

        if self._account is None:
            raise InputError(
                "a client's own model is as private as its rows, and no ε covers it. Export the "
                "run's model, from fedpriv.load"
            )
        trained = TrainedRun(
            self.model, self._schema, self._calibration, self._account(self._folder)
        )
        return export(trained, self._folder.path, Path(path), format)

    def evaluate(self, rows: Any = None) -> dict[str, float | None]:
        """The summary's metrics, without calibration: on labelled `rows`, or the run's test set.

        They are exact, and no guarantee covers them: they are the caller's own look at the rows.
        The run's test set is read again from where its config says that the data is.
        """
        with self._working(self.device):
            return self._evaluated(rows)

    def _evaluated(self, rows: Any) -> dict[str, float | None]:
        if self._loss:
            _find_code(self._folder)
        objective = objective_for(self._schema, self._loss)
        if rows is not None:
            examples = convert_held_out(self._read(rows), self._schema.raw).held_out(public=True)
            if isinstance(self._transform, Tokenized):
                examples = self._transform.cached(examples)
            elif self._transform:
                examples = replace(examples, inputs=self._transform(examples.inputs[:]))
            return metrics.evaluate(self.model, self._schema, windows.unfolded(examples), objective)
        config = self._folder.as_begun(self._folder.read_config())
        dataset = load_dataset(config, None, lambda *_: self._folder.read_survey())
        _, federation = divided(with_transform(dataset, config, stored=self._schema), config)
        if self._schema not in (federation.schema, as_tokens(federation.schema)):
            raise InputError(
                f"the data or its bounds have changed since the run in {self._folder.path}. "
                "Restore them, or pass the rows to evaluate"
            )
        return metrics.evaluate(self.model, self._schema, federation.test, objective)

    @functools.cached_property
    def _transform(self) -> FeatureTransform | None:
        return FeatureTransform.of(self._schema) if self._schema.transform else None

    def _read(self, rows: Any, options: TableOptions | None = None) -> Table:
        reading = reading_for(self._schema.raw, options or TableOptions(), predicting=True)
        table = read_data_set(rows, reading) if is_data_set(rows) else as_table(rows, reading)
        if not len(table):
            raise InputError(f"{table.source} has no rows. Give at least one")
        if empty := table.empty_lines:
            lines = ", ".join(map(str, empty[:_LINES_TO_NAME])) + ", …" * (
                len(empty) > _LINES_TO_NAME
            )
            which = (
                f"{table.unit} {lines}"
                if len(empty) == 1
                else f"{len(empty):,} {table.unit}s ({lines})"
            )
            notice(
                f"{table.source}: skipped the empty {which}, so the predictions do not line up "
                "with the file. To join them to it, copy an id with --keep COLUMN"
            )
        return table

    def _check_threshold(self, threshold: float | None) -> None:
        if threshold is None:
            return
        if not (self._schema.labels or len(self._schema.classes) == 2):
            raise InputError(
                "a threshold needs a model of two classes, or of several labels a row. Leave it out"
            )
        if not (isinstance(threshold, numbers.Real) and 0 <= threshold <= 1):
            raise InputError(
                f"the threshold is {threshold!r}: give a probability from 0 to 1, such as 0.1"
            )

    def _parts(
        self,
        table: Table,
        calibrated: bool,
        keep: Sequence[str] = (),
        threshold: float | None = None,
    ) -> Iterator[Part]:
        """Cells are read as in training: one that is not understood counts as missing."""
        schema, labels = self._schema, np.array(self.classes)
        for rows, unchecked in self._scores(table, keep):
            scores = _finite(unchecked, table, rows.start)
            if schema.labels:
                found = scores.sigmoid().numpy()
                yield Part(rows, found > (0.5 if threshold is None else threshold), found)
            elif self.classes:
                found = scores.softmax(1).numpy()
                if calibrated and self._calibration is not None:
                    found = apply_map(self._calibration, found)
                chosen = found.argmax(1) if threshold is None else found[:, 1] > threshold
                yield Part(rows, labels[chosen.astype(int)], found)
            else:
                values = scores[:, 0].numpy() * schema.target_scale + schema.target_shift
                is_date = target_bounds(schema, schema.target).dates
                yield Part(rows, from_days(values) if is_date else values)

    def _scores(self, table: Table, keep: Sequence[str]) -> Iterator[tuple[slice, Tensor]]:
        schema, device = self._schema, current_device()
        sizes = (math.prod(each.input_shape) for each in (schema, schema.raw))
        scores_a_row = schema.outputs * math.prod(schema.grid or ())
        step = max(1, _VALUES_AT_ONCE // max(scores_a_row, *sizes))
        transform = None if schema.form.sequences else self._transform
        if transform:
            transform.check_memory()
            transform, step = transform.on(device), min(step, _TRANSFORMED_AT_ONCE)
        read, starts, failures = self._reader(table, keep), range(0, len(table), step), 0
        job = transform, Scoring(self.model, schema)
        parts = spread(_scored, job, lambda first: read(slice(first, first + step)), starts, device)
        for first, (scores, failed) in zip(starts, parts, strict=True):
            failures += failed
            yield slice(first, first + step), torch.tensor(scores)
        if transform:
            transform.report(failures, len(table))

    def _reader(self, table: Table, keep: Sequence[str]) -> Callable[[slice], Any]:
        schema, transform = self._schema, self._transform
        if not schema.form.sequences:
            return convert_inputs(table, schema.raw, [CLIENTS, *keep])
        prompts: list[NDArray[Any]]
        if isinstance(transform, Tokenized):
            texts = chats.read_texts(table, schema.raw, answered=False)
            prompts = [generation.tokens_of(transform.tokenizer, text) for text in texts]
        else:
            prompts = sequences.prompts(table, schema)
        return lambda rows: windows.last_windows(prompts[rows], schema.input_shape[0])


def _scored(job: tuple[FeatureTransform | None, Scoring], rows: Any) -> tuple[NDArray[Any], int]:
    """Some rows' scores, and on how many of them the transform failed."""
    transform, scoring = job
    inputs, failed = transform.compute(np.asarray(rows)) if transform else (rows, 0)
    try:
        windowed = scoring.schema.form.sequences
        scores = scoring.at(*inputs) if windowed else scoring.joined(np.asarray(inputs))
    except Exception as error:
        raise InputError(
            f"the model fails on these rows ({describe(error)}). Check their values"
        ) from error
    return scores.double().numpy(), failed


def _finite(scores: Tensor, table: Table, start: int) -> Tensor:
    if not (finite := scores.flatten(1).sum(1).isfinite()).all():
        raise InputError(
            f"{table.where(start + int(finite.int().argmin()))}: the model's output is not "
            "finite. Look for a huge value in that row"
        )
    return scores


def predict_file(
    predictor: Predictor,
    file: Path,
    options: TableOptions,
    keep: Sequence[str],
    threshold: float | None = None,
) -> tuple[Table, Iterator[Part], Sequence[Any]]:
    """The file's rows, which must have the columns to `keep`, and their predictions in parts.

    Last come the classes whose probabilities are written. A vocabulary has too many.
    """
    predictor._check_threshold(threshold)
    table = predictor._read(file, options)
    for name in keep:
        table.position(name)
    return table, predictor._parts(table, True, keep, threshold), predictor._schema.classes


def predicts_masks(predictor: Predictor) -> bool:
    return predictor._schema.form.masks


def load_predictor(
    run_dir: Path, model: nn.Module | None = None, working: Working = _in_this_process
) -> Predictor:
    folder, description = RunFolder(run_dir), read_description(run_dir)
    try:
        schema = Schema.from_json(description["schema"])
        architecture = ModelConfig.model_validate(description["architecture"])
        digest, matrix = description["weights_sha256"], description["calibration_map"]
        if matrix is not None:
            matrix = np.array(matrix, np.float64).reshape(schema.outputs, schema.outputs)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{run_dir / MODEL_FILE} is damaged. Restore it from a copy") from None
    if hashlib.sha256(read_bytes(folder.weights_file)).hexdigest() != digest:
        raise InputError(
            f"{folder.weights_file} is damaged, or is another run's. Restore it from a copy"
        )
    if plugins.is_reference(architecture.features or ""):
        _find_code(folder)
    module = _rebuilt(folder, architecture, schema) if model is None else private_copy(model)
    module = checked(uncompiled(module), schema, adaptation=architecture.adaptation, trains=False)
    folder.read_weights(module)
    return Predictor(module, schema, matrix, folder, architecture.loss, working)


def _rebuilt(folder: RunFolder, architecture: ModelConfig, schema: Schema) -> nn.Module:
    if architecture.name == OBJECT:
        raise InputError(
            f"the model of {folder.path} was a Python object, so its code is not known. In Python, "
            "call fedpriv.load(folder, model=...) with one like it"
        )
    if plugins.is_reference(architecture.name):
        _find_code(folder)
        warn_if_edited(folder, architecture.name)
    return create_model(architecture.name, architecture.options, schema, 0)


def _find_code(folder: RunFolder) -> None:
    if folder.config_file.exists():
        folder.read_config()  # which says where the code was
    plugins.add_folder(Path.cwd())
