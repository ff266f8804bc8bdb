"""Loading what a simulation's config names: the data, its division and the model."""

from typing import Any

from torch import nn

from fedpriv.config import Config
from fedpriv.data.client_data import ClientData
from fedpriv.data.examples import Dataset
from fedpriv.data.federation import Federation
from fedpriv.errors import notice
from fedpriv.learning.isolation import private_copy
from fedpriv.learning.learner import Learner
from fedpriv.learning.models import OBJECT, build_model, checked
from fedpriv.learning.objectives import objective_for
from fedpriv.numerics.randomness import Key
from fedpriv.plan.recipe import local_training
from fedpriv.server.division import divide
from fedpriv.server.session import Task


def prepare(
    config: Config, model: nn.Module | None = None, dataset: Dataset | None = None, rows: Any = None
) -> tuple[Task, ClientData]:
    """The server's part and the clients' part. A `model` that is passed in is left untouched."""
    if model is not None:
        config = config.replace({"model.name": OBJECT, "model.options": {}})
    config, federation = divide(config, dataset, rows)
    return task_for(config, federation, model), federation.train


def task_for(config: Config, federation: Federation, model: nn.Module | None = None) -> Task:
    schema = federation.schema
    if model is None:
        # Public, and the same when an unseeded run resumes: frozen weights may be drawn from it.
        seed = Key.from_seed(config.seed or 0).public_seed("model")
        model = build_model(config.model.name, config.model.options, schema, seed)
    else:
        model = checked(private_copy(model), schema)
    algorithm, objective = (
        local_training(config).algorithm(),
        objective_for(schema, config.model.loss),
    )
    if reason := Learner(model, schema, algorithm, objective).methods.loop_reason:
        notice(f"torch.func cannot vectorise this model, so clients run in a loop ({reason})")
    return Task(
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
