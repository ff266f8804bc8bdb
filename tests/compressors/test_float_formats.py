"""The low bits of a continuous report say nothing of the data."""

import numpy as np
import pytest
import torch

from fedpriv import make_compressor
from fedpriv.compressors.on_device import encode_tensor
from fedpriv.numerics.rounding import grid_step


@pytest.mark.parametrize("name", ["privunit", "fastprojunit", "gaussian-local"])
@pytest.mark.parametrize("epsilon", [1e-6, 1e-4, 1, 100, 1e6])
@pytest.mark.parametrize("delta", [1e-300, 0.999])
def test_the_wire_holds_every_step_of_the_grid_and_nothing_else(name, epsilon, delta):
    codec = make_compressor(name, dim=8, epsilon=epsilon, delta=delta)
    rows = np.tile(np.float32([[1, 0, 0, 0, 0, 0, 0, 0], [0, 1e-30, 0.3, 0, 0, 0, 0, 0]]), (999, 1))
    scale = getattr(codec, "inner", codec).scale
    step, rng = grid_step(scale), np.random.default_rng(0)
    assert codec.continuous and (1 + 40 * scale) / step < 2**24
    for payload in (codec.encode(rows, rng), encode_tensor(codec, torch.tensor(rows), rng)):
        values = np.frombuffer(payload, "<f4").reshape(len(rows), -1)
        steps = values.astype(float) / step
        assert (steps == np.rint(steps)).all() and not np.signbit(values[values == 0]).any()
        assert np.abs((steps % 2).mean(axis=0) - 0.5).max() < 0.06
