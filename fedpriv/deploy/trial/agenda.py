"""Which jobs a trial runs, in which order, and each one's config."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from fedpriv.config import Config, DataConfig
from fedpriv.data import schemas
from fedpriv.data.examples import form_of
from fedpriv.data.tables.bounds import Bounds
from fedpriv.deploy.operator.design import read_source
from fedpriv.deploy.operator.orders import JobOrder
from fedpriv.errors import InputError
from fedpriv.wire.jobs import TRAINING, Job


@dataclass(frozen=True)
class PlannedJob:
    order: JobOrder
    config: Config


def _is_of_a_table(data: DataConfig) -> bool:
    form = form_of(data.task)
    return not (
        data.text_column
        or data.image_size
        or data.label_columns
        or data.inputs
        or form.masks
        or form.sequences
    )


def needs_survey(data: DataConfig, by: str | None) -> bool:
    """A bounds file that declares any input says which columns there are."""
    bounds = schemas.declared_bounds(data) or Bounds()
    special = filter(None, (data.target, data.client_column, by))
    return _is_of_a_table(data) and not bounds.without(*special).names


def usual_jobs(data: DataConfig, by: str | None) -> list[str]:
    if not _is_of_a_table(data):
        return [TRAINING, "test"]
    of_target = ["fit", TRAINING, "test"] if data.target else []
    return ["survey"] * needs_survey(data, by) + ["stats", *of_target]


def steps(
    source: str, overrides: dict[str, Any], jobs: Sequence[str], orders: Mapping[str, JobOrder]
) -> list[PlannedJob]:
    """Each of the `jobs` is `NAME` or `NAME=EPSILON`. `orders` has those with more to say."""
    found: dict[str, PlannedJob] = {}
    for entry in jobs:
        name, has_budget, budget = (part.strip() for part in entry.lower().partition("="))
        if name in found:
            raise InputError(f"--jobs names {name} twice. A trial runs each job once")
        order = orders.get(name) or JobOrder(cast(Job, name))
        own = {"privacy.epsilon": _epsilon(entry, budget)} if has_budget else {}
        config, _ = read_source(source, overrides | own, trains=order.trains)
        found[name] = PlannedJob(order, config)
    return list(found.values())


def _epsilon(entry: str, text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"--jobs: cannot read {entry!r}. Give a job its own ε as in fit=0.5")
