"""The server's default learning rate and momentum."""

import math
from dataclasses import replace

from fedpriv.config import Config, is_pretrained
from fedpriv.data.examples import Schema
from fedpriv.optimisers.server_optimizer import Sgd
from fedpriv.plan.recipe import Recipe
from fedpriv.plan.table_defaults import TableDefaults, stable_rate
from fedpriv.tasks.objectives import Pace
from fedpriv.trust.seams import PrivacyPlan, TrustModel


def default_momentum(
    config: Config, recipe: Recipe, trust: TrustModel, table: TableDefaults | None
) -> float | None:
    """Tables are badly conditioned, which momentum suits. A node's own steps have none."""
    if recipe.rule.linear and config.training.node_steps:
        return 0.0
    if recipe.rule.linear and table:
        return 0.5 if trust.sends_reports else 0.8  # reports have too few rounds for more
    if recipe.rule.linear and not recipe.algorithm.sends_change:
        return _pace(config, recipe).momentum or recipe.rule.default_momentum
    return recipe.rule.default_momentum


def default_rate(
    config: Config,
    recipe: Recipe,
    privacy: PrivacyPlan,
    schema: Schema | None,
    table: TableDefaults | None,
    *,
    plain: bool = False,
) -> float:
    """`plain` steps have no momentum, whatever the server's is."""
    momentum = 0.0 if plain else config.training.momentum or 0.0
    if recipe.rule.default_rate is not None:
        return recipe.rule.default_rate
    if table:
        clip = recipe.clip.bound if recipe.clip.gives_scale else table.clip(privacy.noise_to_signal)
        rate = table.rate(privacy, clip, momentum)
    elif recipe.algorithm.sends_change:
        rate = 1
    else:
        rate = _classic(config, recipe, privacy, schema, momentum)
    return float(f"{rate:.2g}")


def node_rate(
    config: Config,
    recipe: Recipe,
    privacy: PrivacyPlan,
    schema: Schema | None,
    table: TableDefaults | None,
    server_rate: float,
) -> float:
    """Under SGD it is the server's, whose step then ends at the mean of the nodes' models."""
    if recipe.rule.linear:
        return server_rate
    return default_rate(config, replace(recipe, rule=Sgd()), privacy, schema, table, plain=True)


def _classic(
    config: Config, recipe: Recipe, privacy: PrivacyPlan, schema: Schema | None, momentum: float
) -> float:
    """The step of SGD's classic bound: distance ÷ (noisy norm × √rounds)."""
    rounds = privacy.shape.steps
    inputs = math.prod(schema.input_shape) if schema else 1
    quantity = schema is not None and schema.form.quantity
    # Without a fixed clip, a gradient is about as long as an input.
    size = recipe.clip.bound if recipe.clip.gives_scale else math.sqrt(inputs)
    # Clipped means of many examples point one way, so their mean is longer and overshoots sooner.
    examples = min(recipe.algorithm.examples, config.data.examples_per_client or 2**62)
    agreement = math.sqrt(examples) if recipe.clip.gives_scale and not quantity else 1
    norm = size * math.hypot(agreement, privacy.noise_to_signal * rounds**0.5)
    rate = (1 - momentum) / norm / rounds**0.5 * _pace(config, recipe).distance
    return float(min(rate, stable_rate(1 + inputs, momentum)) if quantity else rate)


def _pace(config: Config, recipe: Recipe) -> Pace:
    has_start = is_pretrained(config.model.name) or config.model.weights is not None
    return recipe.objective.pace(from_scratch=not has_start) if recipe.objective else Pace()
