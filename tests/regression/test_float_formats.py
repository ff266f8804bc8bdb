"""The last bits of a release say nothing about the data: every noisy value is on a public grid."""

import math

import numpy as np
import pytest

import fedpriv
from fedpriv.accounting.gaussian import gaussian_sigma
from fedpriv.numerics.randomness import Key
from fedpriv.numerics.rounding import grid_step
from fedpriv.regression import solvers
from fedpriv.regression.problem import Problem, local_map
from fedpriv.regression.solvers import Settings
from fedpriv.server.calibration.fit import calibration_problem, calibration_settings, fit_map


def on_grid(values, step):
    return bool((np.asarray(values) % step == 0).all())


def test_small_outputs_do_not_show_what_the_noise_was_added_to(monkeypatch):
    """Mironov's attack. A float near zero has finer bits than 1 + noise can have.

    With an identity Hessian and one step, the result is the noisy gradient itself.
    """
    monkeypatch.setattr(solvers, "_inverse", lambda matrix: np.eye(len(matrix)))
    settings = Settings(10.0, 1e-5, steps=1, pooled=False)

    def fine_bits(value):
        problem = Problem(np.array([[value]]), np.array([[value]]))
        outputs = [solvers.solve(problem, "ihm", settings, Key.from_seed(s)) for s in range(150)]
        return sum(abs(out.item()) < 0.5 and out.item() % 2.0**-53 != 0 for out in outputs)

    # Without the grid, about 40 of these runs give a row of zeros away, and none errs.
    assert fine_bits(0.0) == fine_bits(1.0) == 0


@pytest.mark.parametrize("size", [0.0, 1e-9, 1.0])
@pytest.mark.parametrize("inner_size", [None, 64])
def test_a_sketch_lies_on_a_grid_that_only_the_budget_sets(size, inner_size):
    rows = size * np.random.default_rng(0).normal(size=(20_000, 3))
    sketch = fedpriv.fastmix(rows, epsilon=8, delta=1e-6, inner_size=inner_size)
    step = grid_step(math.sqrt(sketch.gamma))
    assert on_grid(sketch.rows, step) and not on_grid(sketch.rows, 2 * step)
    assert on_grid([sketch.leakage_bound, sketch.eigenvalue_bound], 2.0**-20)
    assert any("float64" in caveat for caveat in sketch.privacy["caveats"])


def test_adassp_solves_with_rounded_statistics_only(monkeypatch):
    matrices = []
    monkeypatch.setattr(solvers, "_inverse", lambda m: matrices.append(m) or np.eye(len(m)))
    rows = np.random.default_rng(0).normal(size=(20_000, 4))
    cross = fedpriv.ols(rows, rows[:, 0], epsilon=1, delta=1e-5, method="adassp").coefficients
    step = grid_step(gaussian_sigma(1 / 3, 1e-5 / 3))
    assert on_grid(cross, step) and on_grid(matrices[0], step)  # this many rows need no ridge


def fit_calibration(rows):
    problem = calibration_problem(np.abs(rows), (rows[:, 0] > 0).astype(int))
    settings = calibration_settings(2, 4.0, 1e-5, None)
    return fit_map(problem, settings, Key.from_seed(0), local_map(problem))[0]


def fit_by(method, **options):
    return lambda rows: (
        fedpriv.ols(
            rows, rows[:, 0], epsilon=4, delta=1e-5, method=method, seed=0, **options
        ).coefficients
    )


@pytest.mark.parametrize(
    "fit",
    [*map(fit_by, solvers.PRIVATE_METHODS), fit_by("fast-ihm", inner_size=64), fit_calibration],
)
def test_no_path_from_the_data_to_a_result_passes_the_grid_by(fit):
    """With the same noise, a change far below the grid's step changes no bit."""
    rows = np.random.default_rng(0).uniform(-0.7, 0.7, (3000, 2))
    nudged, moved = rows.copy(), rows.copy()
    nudged[0] *= 1 + 1e-8
    moved[:50] = 0
    assert fit(nudged).tobytes() == fit(rows).tobytes() != fit(moved).tobytes()
