"""The server's default learning rate."""

import math

from fedpriv.config import Config
from fedpriv.data.examples import Schema
from fedpriv.plan.recipe import Recipe
from fedpriv.trust.seams import PrivacyPlan

# How far, in norm, the weights are expected to have to move.
_DISTANCE = 8.0


def default_rate(
    config: Config, recipe: Recipe, privacy: PrivacyPlan, schema: Schema | None
) -> float:
    """For gradients, the step of SGD's classic bound: distance ÷ (noisy norm × √rounds)."""
    if recipe.rule.default_rate is not None:
        return recipe.rule.default_rate
    if recipe.algorithm.sends_change:
        return 1.0
    rounds, momentum = privacy.shape.rounds, config.training.momentum or 0
    inputs = math.prod(schema.input_shape) if schema else 1
    # Without a fixed clip, a gradient is about as long as an input.
    size = recipe.clip.bound if recipe.clip.gives_scale else math.sqrt(inputs)
    norm = size * math.hypot(1, privacy.noise_to_signal * rounds**0.5)
    rate = _DISTANCE * (1 - momentum) / norm / rounds**0.5
    if schema and recipe.objective and schema.curvature:
        stable = 1.8 * (1 + momentum) / schema.curvature  # SGD oscillates from a factor of 2
        rate = min(rate * recipe.objective.table_distance, stable)
    return float(f"{rate:.2g}")
