"""The regression behind the calibration job: one-hot labels on a model's probabilities."""

import math

import numpy as np
from numpy.typing import NDArray

from fedpriv.numerics.randomness import Key
from fedpriv.regression import solvers
from fedpriv.regression.problem import Floats, Map, Problem
from fedpriv.regression.solvers import Settings


def calibration_problem(probabilities: Floats, labels: NDArray[np.int64]) -> Problem:
    """Both sides have rows of norm at most 1, so nothing is lost to clipping.

    A record without a label (a negative one) keeps its place, as a row of zeros.
    """
    features = np.where(labels[:, None] >= 0, probabilities, 0.0)
    return Problem(features, labels[:, None] == np.arange(probabilities.shape[1]))


def calibration_settings(
    classes: int, epsilon: float, delta: float, inner_size: int | None
) -> Settings:
    """Start from the model as it is. No two probability vectors are more than √2 apart."""
    return Settings(epsilon, delta, inner_size, residual_clip=math.sqrt(2), start=np.eye(classes))


def fit_map(
    problem: Problem, settings: Settings, key: Key, map_shards: Map
) -> tuple[Floats, float]:
    """FastIHM's map, shrunk towards the identity, and the share of its change that was kept.

    With few records the change is mostly noise, of a size that the private sketches tell. So the
    James–Stein rule applies, as post-processing, and the job does little harm where it cannot help.
    """
    share, classes = solvers.FAST_GRADIENT_SHARE, problem.targets.shape[1]
    sketches = list(solvers.fast_ihm_sketches(problem, settings, key, map_shards))
    rows = [sketch.rows for sketch in sketches]
    change = solvers.descend(problem, rows, settings, share, key, map_shards) - np.eye(classes)
    change -= change.mean(axis=1, keepdims=True)  # the projection ignores this part

    moment, damping = solvers.pool_sketches(rows)
    values, vectors = np.linalg.eigh(moment)
    ridge = np.mean([sketch.ridge for sketch in sketches])
    # In each direction, a step adds noise and keeps this fraction of the earlier steps' noise.
    carried = np.minimum(1, 1 - damping * (1 - ridge / values))
    memory = sum(carried ** (2 * age) for age in range(settings.step_count))
    variances = memory * (solvers.gradient_scale(settings, share) * damping / values) ** 2
    energy = float(((vectors.T @ change) ** 2 / variances[:, None]).sum())
    noise_energy = classes * (classes - 1)
    kept = 1 - noise_energy / energy if energy > noise_energy else 0.0
    return np.eye(classes) + kept * change, kept
