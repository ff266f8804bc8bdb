"""The last bits of a release say nothing about the data: every noisy value is on a public grid."""

import math

import numpy as np
import pytest

import fedpriv
from fedpriv.accounting.gaussian import gaussian_sigma
from fedpriv.numerics.rounding import grid_step
from fedpriv.regression import solvers


def on_grid(values, step):
    return bool((np.asarray(values) % step == 0).all())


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
