"""A trained model with its preprocessing and calibration, read back from its run folder."""

import copy
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv import plugins
from fedpriv.config import ModelConfig
from fedpriv.data.conversion import convert_held_out, convert_inputs, feature_columns
from fedpriv.data.examples import Schema
from fedpriv.data.federation import federate
from fedpriv.data.rows import as_rows
from fedpriv.data.sources import load_dataset
from fedpriv.errors import InputError, describe
from fedpriv.files import read_bytes
from fedpriv.learning import metrics
from fedpriv.learning.models import OBJECT, build_model, checked
from fedpriv.runs.description import MODEL_FILE, read_description
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.probability_map import apply_map


@dataclass(frozen=True, eq=False)
class Predictor:
    """Predicts for new rows, in the units and labels of the training data.

    `rows` is a CSV, Parquet, .npz or .npy file; for a model of a table, also a data frame, a
    mapping of names to columns or a list of records; for any other model, an array or a tensor.
    `model` is the bare torch module, which takes preprocessed inputs.
    """

    model: nn.Module
    _schema: Schema
    _calibration: NDArray[np.float64] | None
    _folder: RunFolder

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels of `predict_proba`'s columns. Empty for regression."""
        return self._schema.classes

    def predict(self, rows: Any, *, calibrated: bool = True) -> NDArray[Any]:
        """Each row's most probable class or, for regression, its value."""
        if self.classes:
            best = self.predict_proba(rows, calibrated=calibrated).argmax(1)
            return np.asarray(np.array(self.classes)[best])
        scaled = self._scores(rows)[:, 0].numpy()
        return np.asarray(scaled * self._schema.target_scale + self._schema.target_shift)

    def predict_proba(self, rows: Any, *, calibrated: bool = True) -> NDArray[np.float64]:
        """A probability for each row and class; calibrated, if the run has been."""
        if not self.classes:
            raise InputError("a regression model has no probabilities: call predict instead")
        found: NDArray[np.float64] = self._scores(rows).softmax(-1).numpy()
        if calibrated and self._calibration is not None:
            return apply_map(self._calibration, found)
        return found

    def evaluate(self, rows: Any = None) -> dict[str, float | None]:
        """The summary's metrics, without calibration: on labelled `rows`, or the run's test set.

        The run's test set is read again from where its config says that the data is.
        """
        if rows is not None:
            given = as_rows(rows, feature_columns(self._schema))
            examples = convert_held_out(given, self._schema).held_out()
            return metrics.evaluate(self.model, self._schema, examples)
        config = self._folder.read_config()
        federation = federate(load_dataset(config), config)
        if federation.schema != self._schema:
            raise InputError(
                f"the data or its bounds have changed since the run in {self._folder.path}. "
                "Restore them, or pass the rows to evaluate"
            )
        return metrics.evaluate(self.model, self._schema, federation.test)

    def _scores(self, rows: Any) -> Tensor:
        given = as_rows(rows, feature_columns(self._schema))
        inputs = convert_inputs(given, self._schema, strict=True)
        try:
            scores = metrics.predict_scores(self.model, self._schema, inputs).double()
        except Exception as error:
            raise InputError(
                f"the model fails on these rows ({describe(error)}). Check their values"
            ) from error
        if not (finite := scores.isfinite().all(1)).all():
            raise InputError(
                f"{given.table.where(int(finite.int().argmin()))}: the model's output is not "
                "finite. Look for a huge value in that row"
            )
        return scores


def load_predictor(run_dir: Path, model: nn.Module | None = None) -> Predictor:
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
    module = _rebuilt(folder, architecture, schema) if model is None else copy.deepcopy(model)
    module = checked(module, schema)
    folder.read_weights(module)
    return Predictor(module, schema, matrix, folder)


def _rebuilt(folder: RunFolder, architecture: ModelConfig, schema: Schema) -> nn.Module:
    if architecture.name == OBJECT:
        raise InputError(
            f"the model of {folder.path} was a Python object, so its code is not known. In Python, "
            "call fedpriv.load(folder, model=...) with one like it"
        )
    if plugins.is_reference(architecture.name):
        if folder.config_file.exists():
            folder.read_config()  # which says where the code was
        plugins.add_folder(Path.cwd())
    return build_model(architecture.name, architecture.options, schema)
