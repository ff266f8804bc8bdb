"""Shifting and scaling inputs in one pass, where NumPy takes three."""

import numpy as np

from fedpriv.numerics.jit import Array, kernel


@kernel
def standardise(stored: Array, shift: Array, factor: Array, out: Array) -> None:
    """out = (stored − shift) × factor, for arrays shaped (examples, channels, values)."""
    for example in range(len(stored)):
        for channel in range(len(shift)):
            values, target = stored[example, channel], out[example, channel]
            own_shift, own_factor = shift[channel], factor[channel]
            for i in range(len(values)):
                target[i] = (np.float32(values[i]) - own_shift) * own_factor
