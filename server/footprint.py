"""The least memory that a simulation takes, from public sizes, and what to change if it lacks it.

The figures stay below what `benchmarks/footprint.py` measures, so that a run that fits may start.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedpriv.config import Config, ModelConfig, is_pretrained
from fedpriv.data.examples import Schema
from fedpriv.errors import InputError, notice
from fedpriv.features.record import record_of
from fedpriv.machine_memory import check_room, gigabytes, room
from fedpriv.models.built_in import MODELS
from fedpriv.models.checks.probes import blank_inputs
from fedpriv.models.isolation import Snapshot, borrowed_generators
from fedpriv.models.padding import PaddedModel
from fedpriv.models.sizes import count_weights
from fedpriv.models.traits import outputs_of
from fedpriv.plan.frozen import Plan
from fedpriv.plan.recipe import local_training
from fedpriv.runtime.pool import usable_cores
from fedpriv.updates.algorithms.schedules import algorithm_for

_COPIES = 3  # of a model that computes updates: its own, a working one, and one to restore from
# Bytes for each trained value beyond those: sums, gradients, messages and the checkpoint.
_ON_THE_SERVER, _ON_A_WORKER = 24, 12
_A_WORKER = 100_000_000
_A_CLIENT = 32  # of a round's cohort
_TRIED_ROWS = 2  # every model's checks take a step with these
_NARROW = 256  # no narrower layer is worth the half second that counting weights takes
_SMALLER = "Choose a smaller model, in model.name or [model.options]"


class Need(NamedTuple):
    size: int
    purpose: str
    remedy: str
    by_each_worker: bool = False


def check_before_building(config: Config, schema: Schema, build: Callable[[], nn.Module]) -> None:
    """A built-in model's size is known without its weights, and a hub model's from its files."""
    name, size = config.model.name, 0
    options = config.model.options
    sizes = (n for own in options.values() for n in (own if isinstance(own, list) else [own]))
    if count := count_weights(ModelConfig(name=name, options=options), schema):
        size = 4 * count
    elif name in MODELS and any(isinstance(n, int) and n > _NARROW for n in sizes):
        with torch.device("meta"):
            size = _weight_bytes(build())
    elif is_pretrained(name) and schema.transform:
        size = sum(file.stat().st_size for file in record_of(schema).hub_model().weight_files)
    check_room(f"the model {name}", _COPIES * size, _SMALLER)


def check_before_trials(config: Config, schema: Schema, model: nn.Module) -> int:
    """Choosing an update method copies the model and takes a step. Returns that step's bytes."""
    check_room("the model", (_COPIES - 1) * _weight_bytes(model), _SMALLER)
    rows = algorithm_for(local_training(config)).batch_size
    # How much of a padded text is computed follows from private lengths.
    if rows <= _TRIED_ROWS or config.training.device != "cpu" or isinstance(model, PaddedModel):
        return 0
    fewer, more = (_kept_bytes(model, schema, count) for count in (_TRIED_ROWS, _TRIED_ROWS + 1))
    step = rows * max(more - fewer, 4 * math.prod(schema.input_shape))
    check_room(f"a step of {rows:,} examples", step, _smaller_step(config))
    return step


def _smaller_step(config: Config) -> str:
    copies = " or training.augment_copies" * bool(config.training.augment_copies)
    return f"Lower training.batch_size{copies}, or the inputs' size"


def _weight_bytes(model: nn.Module) -> int:
    return sum(value.numel() * value.element_size() for value in model.parameters())


def _kept_bytes(model: nn.Module, schema: Schema, rows: int) -> int:
    """What a forward pass on blank rows keeps for the backward pass."""
    kept, snapshot = dict[int, Any](), Snapshot(model)

    def keep(value: Tensor) -> None:
        with suppress(RuntimeError):  # a sparse tensor has no storage
            kept[value.untyped_storage().data_ptr()] = value.untyped_storage()

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0))
    # A model that fails here is refused by the trials, with that cause.
    with suppress(Exception), torch.enable_grad(), borrowed_generators(), hooks:
        outputs_of(model, torch.from_numpy(blank_inputs(schema, rows)))
    snapshot.restore()
    return sum(storage.nbytes() for storage in kept.values())


def needs_of(plan: Plan, model: nn.Module, step_bytes: int) -> list[Need]:
    privacy, dim = plan.privacy, plan.dim
    fewer = "Train fewer weights: a smaller model, model.features, model.train or [model.lora]"
    senders = "training.clients_per_round" if plan.trust.sends_reports else "data.nodes"
    vectors = privacy.stored.memory if privacy.stored else 0
    copies = (_COPIES - 1) * _weight_bytes(model) + _ON_A_WORKER * dim
    replies = privacy.round_bytes // (plan.nodes if plan.workers_add else 1)
    return [
        Need(_ON_THE_SERVER * dim, f"{dim:,} trained weights", fewer),
        Need(replies, "a round's replies", f"Lower {senders}"),
        Need(
            8 * vectors * dim,
            f"{vectors:,} vectors of past noise",
            "Lower privacy.noise_memory_mb or privacy.bands",
        ),
        Need(
            _A_CLIENT * plan.clients_per_round,
            "a round's clients",
            "Lower training.clients_per_round",
        ),
        Need(copies, "copies of the model", _SMALLER, True),
        Need(step_bytes, "a client's step", _smaller_step(plan.config), True),
    ]


def workers_that_fit(needs: list[Need], workers: int | None, most: int) -> int | None:
    """`workers`, or fewer if the user has left that open. Results do not depend on their number."""
    left = room()
    here = sum(need.size for need in needs if not need.by_each_worker)
    each = sum(need.size for need in needs if need.by_each_worker)
    in_one = here + each if workers == 0 else max(here, each)
    if in_one > left.alone or here + each > left.together:
        largest = max(needs)
        raise InputError(
            f"the simulation needs at least {gigabytes(here + each)} of memory, and "
            f"{gigabytes(left.alone)} is left. {gigabytes(largest.size)} is for {largest.purpose}. "
            f"{largest.remedy}"
        )
    wanted = min(usable_cores(), most) if workers is None else workers
    fitting = int((left.together - here) // (each + _A_WORKER))
    if wanted <= fitting:
        return workers
    cause = (
        f"{wanted} workers need at least {gigabytes(here + wanted * (each + _A_WORKER))} of "
        f"memory, and {gigabytes(left.together)} is left"
    )
    if workers is not None:
        raise InputError(f"{cause}. Set --workers to {fitting}{' or fewer' * bool(fitting)}")
    # Half as many, since the figures are lower bounds.
    notice(f"{cause}, so the run takes --workers {fitting // 2}")
    return fitting // 2
