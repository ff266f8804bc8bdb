"""An LSTM's recurrence for one small batch, forwards and backwards, with its weights in cache.

Gates are in torch's order: input, forget, cell, output. The hidden size is a multiple of 16.
"""

import numpy as np
from numpy.polynomial import Polynomial

from fedpriv.numerics.jit import Array, kernel
from fedpriv.numerics.simd import LANES, load, splat, store

_ONE, _HALF, _FLAT = np.float32(1), np.float32(0.5), np.float32(9)


def _tanh_fraction(terms: int) -> tuple[Array, Array]:
    """tanh x ÷ x = 1 ÷ (1 + x² ÷ (3 + x² ÷ (5 + ...))), as two polynomials in x², highest first."""
    above, below = Polynomial([0]), Polynomial([1])
    for odd in range(2 * terms - 1, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return tuple((p.coef[::-1] / below.coef[0]).astype(np.float32) for p in (above, below))


_ABOVE, _BELOW = map(tuple, _tanh_fraction(13))


@kernel
def _tanh(x: np.float32) -> np.float32:
    """Within 5e-7, and free of library calls, which would keep a loop from vectorising."""
    x = _FLAT if x > _FLAT else -_FLAT if x < -_FLAT else x
    square, above, below = x * x, np.float32(0), np.float32(0)
    for power in range(7):
        above, below = above * square + _ABOVE[power], below * square + _BELOW[power]
    return x * above / below


@kernel
def _add_product(left: Array, panels: Array, start: Array, out: Array) -> None:
    """out = start + left @ matrix, for a matrix cut into panels of 16 columns."""
    (rows, depth), width = left.shape, out.shape[1]
    for panel in range(len(panels)):
        column = panel * LANES
        for r0 in range(0, rows, 5):  # five rows' sums fit the registers; the last may repeat
            r1, r2 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1)
            r3, r4 = min(r0 + 3, rows - 1), min(r0 + 4, rows - 1)
            s0, s1 = load(start, r0 * width + column), load(start, r1 * width + column)
            s2, s3 = load(start, r2 * width + column), load(start, r3 * width + column)
            s4 = load(start, r4 * width + column)
            a0, a1, a2, a3, a4 = left[r0], left[r1], left[r2], left[r3], left[r4]
            for k in range(depth):
                line = load(panels, (panel * depth + k) * LANES)
                s0, s1 = s0 + splat(a0[k]) * line, s1 + splat(a1[k]) * line
                s2, s3 = s2 + splat(a2[k]) * line, s3 + splat(a3[k]) * line
                s4 = s4 + splat(a4[k]) * line
            store(out, r0 * width + column, s0)
            store(out, r1 * width + column, s1)
            store(out, r2 * width + column, s2)
            store(out, r3 * width + column, s3)
            store(out, r4 * width + column, s4)


@kernel
def _squash(values: Array, scale: np.float32) -> None:
    """In place: tanh for a scale of 1, and the logistic function for ½."""
    for i in range(len(values)):
        values[i] = _ONE - scale + scale * _tanh(scale * values[i])


@kernel
def forwards(seen: Array, panels: Array, gates: Array, cells: Array) -> None:
    """A row of `seen` holds the hidden state, then whatever else the gates read at that time.

    From the first time's state in `seen` and `cells`, it fills in the later ones and the gates.
    """
    size, nothing = cells.shape[2], np.zeros_like(gates[0])
    for time in range(len(gates)):
        _add_product(seen[time], panels, nothing, gates[time])
        for row in range(gates.shape[1]):
            own = gates[time, row]
            _squash(own[: 2 * size], _HALF)
            _squash(own[2 * size : 3 * size], _ONE)
            _squash(own[3 * size :], _HALF)
            keep, new, show = own[size:], own[2 * size :], own[3 * size :]
            before, cell, output = cells[time, row], cells[time + 1, row], seen[time + 1, row]
            for i in range(size):
                cell[i] = keep[i] * before[i] + own[i] * new[i]
            for i in range(size):
                output[i] = show[i] * _tanh(cell[i])


@kernel
def backwards(
    panels: Array, gates: Array, cells: Array, of_seen: Array, of_cell: Array, out: Array
) -> None:
    """`out` gets the gates' slopes, and `of_seen` gains those of what the gates read.

    `of_cell` runs back from the last time to the first.
    """
    size = cells.shape[2]
    squashed = np.empty(size, np.float32)
    for time in range(len(gates) - 1, -1, -1):
        for row in range(gates.shape[1]):
            own, found = gates[time, row], out[time, row]
            keep, new, show = own[size:], own[2 * size :], own[3 * size :]
            of_keep, of_new, of_show = found[size:], found[2 * size :], found[3 * size :]
            hidden, cell, before = of_seen[time + 1, row], of_cell[row], cells[time, row]
            after = cells[time + 1, row]
            for i in range(size):
                squashed[i] = _tanh(after[i])
            for i in range(size):
                of_show[i] = hidden[i] * squashed[i] * show[i] * (_ONE - show[i])
            for i in range(size):
                cell[i] += hidden[i] * show[i] * (_ONE - squashed[i] * squashed[i])
            for i in range(size):
                found[i] = cell[i] * new[i] * own[i] * (_ONE - own[i])
            for i in range(size):
                of_new[i] = cell[i] * own[i] * (_ONE - new[i] * new[i])
            for i in range(size):
                cell[i] *= keep[i]
                of_keep[i] = cell[i] * before[i] * (_ONE - keep[i])
        _add_product(out[time], panels, of_seen[time], of_seen[time])
