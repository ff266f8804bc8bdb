"""The server's default learning rate."""

import math

from fedpriv.config import Config, is_pretrained
from fedpriv.data.examples import Schema
from fedpriv.plan.recipe import Recipe
from fedpriv.trust.seams import PrivacyPlan

# How far, in norm, the weights are expected to have to move.
_DISTANCE = 8.0
_LANGUAGE_DISTANCE = 128.0


def learns_language(config: Config, schema: Schema | None) -> bool:
    """From scratch, which takes momentum and far longer steps than a classifier."""
    has_start = is_pretrained(config.model.name) or config.model.weights is not None
    return schema is not None and schema.predicts_tokens and not has_start


def default_rate(
    config: Config,
    recipe: Recipe,
    privacy: PrivacyPlan,
    schema: Schema | None,
    examples: int | None = None,
) -> float:
    """For gradients, the step of SGD's classic bound: distance ÷ (noisy norm × √rounds).

    `examples` is the number in a client's gradient, if not the config's.
    """
    if recipe.rule.default_rate is not None:
        return recipe.rule.default_rate
    if recipe.algorithm.sends_change:
        return 1.0
    rounds, momentum = privacy.shape.rounds, config.training.momentum or 0
    inputs = math.prod(schema.input_shape) if schema else 1
    # Without a fixed clip, a gradient is about as long as an input.
    size = recipe.clip.bound if recipe.clip.gives_scale else math.sqrt(inputs)
    # Clipped means of many examples point one way, so their mean is longer and overshoots sooner.
    # A table's rate has a bound of its own, below.
    examples = examples or min(
        recipe.algorithm.batch_size, config.data.examples_per_client or 2**62
    )
    agreement = (
        math.sqrt(examples) if recipe.clip.gives_scale and not (schema and schema.curvature) else 1
    )
    norm = size * math.hypot(agreement, privacy.noise_to_signal * rounds**0.5)
    distance = _LANGUAGE_DISTANCE if learns_language(config, schema) else _DISTANCE
    rate = distance * (1 - momentum) / norm / rounds**0.5
    if schema and recipe.objective and schema.curvature:
        stable = 1.8 * (1 + momentum) / schema.curvature  # SGD oscillates from a factor of 2
        rate = min(rate * recipe.objective.table_distance, stable)
    return float(f"{rate:.2g}")
