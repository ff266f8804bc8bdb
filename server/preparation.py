"""Loading what a simulation's config names: the data, its division and the model."""

from typing import Any

from torch import nn

from fedpriv.config import Config
from fedpriv.data.client_data import ClientData
from fedpriv.data.examples import Dataset
from fedpriv.data.federation import federate
from fedpriv.data.sources import load_dataset
from fedpriv.errors import notice
from fedpriv.learning.isolation import private_copy
from fedpriv.learning.learner import Learner
from fedpriv.learning.models import OBJECT, build_model, checked
from fedpriv.numerics.randomness import Key
from fedpriv.server.calibration.in_run import checked_calibration
from fedpriv.server.session import Task
from fedpriv.trust import resolve_trust


def prepare(
    config: Config, model: nn.Module | None = None, dataset: Dataset | None = None, rows: Any = None
) -> tuple[Task, ClientData]:
    """The server's part and the clients' part. A `model` that is passed in is left untouched."""
    resolve_trust(config.privacy, quiet=True)  # a mistyped name should not wait for the data
    if model is not None:
        config = config.replace({"model.name": OBJECT, "model.options": {}})
    federation = federate(dataset or load_dataset(config, rows), config)
    schema = federation.schema
    config = checked_calibration(
        config.replace(federation.defaults), schema, federation.calibration
    )
    if model is None:
        seed = Key.from_seed(config.seed).public_seed("model")
        model = build_model(config.model.name, config.model.options, schema, seed)
    else:
        model = checked(private_copy(model), schema)
    training = config.training
    reason = Learner(model, schema, training.local_steps, training.local_learning_rate).loop_reason
    if reason:
        notice(f"torch.func cannot vectorise this model, so clients run in a loop ({reason})")
    task = Task(
        config,
        federation.train.clients,
        schema,
        model,
        federation.test,
        federation.validation,
        federation.calibration,
        federation.caveats,
        federation.fingerprint(),
    )
    return task, federation.train
