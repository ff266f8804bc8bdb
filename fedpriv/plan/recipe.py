"""How a run learns: the config's names for its loss, clients, clip and optimiser, as objects."""

from dataclasses import dataclass
from typing import Any

from fedpriv.config import Config
from fedpriv.data.examples import Schema
from fedpriv.errors import InputError, notice
from fedpriv.optimisers import rule_for
from fedpriv.optimisers.server_optimizer import Rule
from fedpriv.tasks.objectives import Objective, objective_for
from fedpriv.trust.seams import TrustModel
from fedpriv.updates.algorithms.protocol import ClientAlgorithm
from fedpriv.updates.algorithms.registry import FEDAVG, named_algorithm
from fedpriv.updates.algorithms.schedules import algorithm_for
from fedpriv.updates.algorithms.sgd import LocalSgd
from fedpriv.updates.clip_rules import Clip, clip_for
from fedpriv.wire import LocalTraining
from fedpriv.wire.ranges import MOST_WEIGHED, most_examples
from fedpriv.wire.terms import Spans


@dataclass(frozen=True)
class Recipe:
    """`training` tells nodes of it. There is no `objective` where they run their own code."""

    objective: Objective | None
    algorithm: LocalSgd
    clip: Clip
    rule: Rule
    training: LocalTraining
    client_algorithm: ClientAlgorithm


def recipe_for(config: Config, schema: Schema | None, personal: Spans = ()) -> Recipe:
    training = local_training(config, personal)
    objective = objective_for(schema, config.model.loss) if schema else None
    clip, rule = clip_for(config.privacy), rule_for(config.training)
    return Recipe(
        objective, algorithm_for(training), clip, rule, training, named_algorithm(training)
    )


def algorithm_name(config: Config) -> str | None:
    """None for FedAvg, which keeps no state and has every quick method."""
    return None if config.training.algorithm == FEDAVG else config.training.algorithm


def local_training(config: Config, personal: Spans = ()) -> LocalTraining:
    """`personal` is where the model has the layers that the config names."""
    algorithm = algorithm_name(config)
    training, size = config.training, config.training.batch_size or 1
    examples, copies = None, training.augment_copies or 1
    if epochs := training.local_epochs:
        most = most_examples(epochs, size, copies)
        if (examples := training.max_examples or most) > most:
            raise InputError(
                f"training.max_examples is {examples:,}, which is more work than a node does for "
                f"one client. Lower it to {most:,}, lower local_epochs, or raise batch_size"
            )
    return LocalTraining.planned(
        model=config.model.name,
        model_options=config.model.arguments,
        local_steps=training.local_steps,
        local_learning_rate=training.local_learning_rate,
        batch_size=size,
        local_epochs=epochs,
        max_examples=examples,
        full_weight=(training.max_examples or MOST_WEIGHED) if _by_examples(config) else None,
        local_momentum=training.local_momentum or 0.0,
        proximal=training.proximal or 0.0,
        method=None if training.method == "auto" else training.method,
        algorithm=algorithm,
        algorithm_options=(algorithm and training.algorithm_options) or {},
        personal=personal,
        loss=config.model.loss,
        dropout=bool(config.model.dropout),
        adaptive_clip=bool(clip_for(config.privacy).extra),
        augment_rotation=training.augment_rotation or 0.0,
        augment_shift=training.augment_shift or 0.0,
        augment_flip=bool(training.augment_flip),
        augment_erase=training.augment_erase or 0.0,
        augment_copies=copies,
    )


def _by_examples(config: Config) -> bool:
    return config.training.weighting == "examples"


def weighting_defaults(config: Config, trust: TrustModel) -> dict[str, Any]:
    """Without noise, the defaults are those of FedAvg's paper (arXiv 1602.05629)."""
    training = config.training
    if not trust.exact_mean:
        if _by_examples(config) and training.max_examples is None:
            raise InputError(
                'training.weighting = "examples" needs a public bound on what a client counts '
                "for. Set training.max_examples to about a large client's number of rows"
            )
        return {} if _by_examples(config) else {"training.weighting": None}
    unclipped = training.local_epochs and config.privacy.clip is None
    filled = {"privacy.clip": "none"} if unclipped and training.weighting != "planned" else {}
    is_plain = (filled or not clip_for(config.privacy).protects) and not algorithm_name(config)
    weighting = training.weighting or ("examples" if is_plain else "equal")
    return filled | {"training.weighting": weighting}


def recipe_defaults(config: Config, recipe: Recipe) -> dict[str, Any]:
    """The clip's defaults, and None for each key that is set but has no effect."""
    one_step = recipe.algorithm.most_steps == 1
    bounds = recipe.algorithm.sends_change or _by_examples(config)
    idle = {
        "training.max_examples": not bounds and 'local_epochs, or weighting = "examples"',
        "training.local_momentum": one_step and "local_epochs, or local_steps above 1",
        "training.proximal": one_step and "local_epochs, or local_steps above 1",
        "privacy.initial_clip": not recipe.clip.extra and 'clip = "adaptive"',
        "privacy.clip_quantile": not recipe.clip.extra and 'clip = "adaptive"',
    }
    filled: dict[str, Any] = {f"privacy.{k}": value for k, value in recipe.clip.defaults.items()}
    for key, value in config.dotted().items():
        if value and idle.get(key):
            notice(f"{key} is ignored: it needs {idle[key]}")
            filled[key] = None
    return filled
