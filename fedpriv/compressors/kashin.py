"""SSTQ's public tight frame, and coefficients in it that are all small (Kashin's representation).

The frame U (N × d) places a vector at d random positions among N, flips random signs, and applies
the Walsh–Hadamard transform. Coefficients here are √N·y, so those of a unit vector have mean
square 1 and the bound is Kashin's constant K itself.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fedpriv.compressors.protocol import public_words, real_number
from fedpriv.numerics.clipping import clip_row
from fedpriv.numerics.hadamard import CHUNK, absorb, hadamard_rows, next_power_of_two
from fedpriv.numerics.jit import Array, kernel, scratch
from fedpriv.numerics.simd import (
    LANES,
    clamp,
    count_bits,
    keep,
    load,
    load_spread,
    negate,
    splat,
    store,
    total,
)

DEFAULT_TOLERANCE = 0.01
MAX_ITERATIONS = 40
LONG_STEPS = 28
"""Later steps have length 1, which never lets the residual grow, even where no solution exists."""
MAX_STEP = 8.0
STRETCH_ITERATIONS = 8
LAST_STEP_GAIN = 3.0
"""The last step goes unchecked. It divides the residual by about this, or more."""


@dataclass(frozen=True)
class Kashin:
    """The bound K on the coefficients, and the relative residual to aim for. Both are public."""

    bound: float
    tolerance: float

    @classmethod
    def checked(cls, bound: float, tolerance: float) -> "Kashin":
        return cls(
            real_number("kashin_bound", bound, 1.5, 1e3),
            real_number("tolerance", tolerance, 1e-6, 1),
        )

    @property
    def options(self) -> dict[str, float]:
        return {"kashin_bound": self.bound, "tolerance": self.tolerance}


def frame_size(dim: int) -> int:
    return max(LANES, next_power_of_two(2 * dim))


@dataclass(frozen=True, eq=False)
class Frame:
    """`positions` are sorted. `occupied` and `flipped` hold a bit for each of the N positions."""

    size: int
    positions: Array
    signs: Array
    occupied: Array
    flipped: Array

    def coefficients(self, rows: Array, indices: Array, kashin: Kashin) -> Array:
        """For each row, clipped to norm 1, its coefficients at that row of `indices`."""
        values = np.empty(indices.shape)
        buffers = scratch(5, self.size)
        masks = self.occupied, self.flipped
        _sample(rows, indices, *masks, kashin.bound, kashin.tolerance, buffers, values)
        return values

    def synthesise(self, indices: Array, values: Array) -> Array:
        """Σ value·√N·u_index, by one transform however many terms there are."""
        bins = np.bincount(indices.ravel(), values.ravel(), self.size).astype(float, copy=False)
        hadamard_rows(bins)
        return np.asarray(bins[self.positions] * self.signs * math.sqrt(self.size))


@lru_cache(maxsize=4)
def public_frame(dim: int, seed: int, round_number: int) -> Frame:
    size = frame_size(dim)
    words = public_words(size, seed, "tight frame", round_number)
    positions = np.sort(np.argpartition(words, dim - 1)[:dim])
    occupied, flipped = np.zeros(size, bool), (words & np.uint64(1)).astype(bool)
    occupied[positions] = True
    masks = (np.packbits(flags, bitorder="little").view("<u2") for flags in (occupied, flipped))
    return Frame(size, positions, 1.0 - 2.0 * flipped[positions], *masks)


def gaussian_stretch(bound: float) -> float:
    """The factor that restores the gain which clipping at `bound` takes from a standard normal."""
    gain = 1.0
    for _ in range(STRETCH_ITERATIONS):
        gain = math.erf(bound / (math.sqrt(2) / gain))  # in this order, numba rounds as Python does
    return 1 / gain


# Planning calls the plain function, as a process's first kernel takes long to load.
_compiled_stretch = kernel(gaussian_stretch)


@kernel
def _sample(
    rows: Array,
    indices: Array,
    occupied: Array,
    flipped: Array,
    bound: float,
    tolerance: float,
    buffers: tuple[Array, ...],
    values: Array,
) -> None:
    work, dual, residual, target, clipped = buffers
    for row in range(len(rows)):
        norm = clip_row(rows[row], 1.0, clipped)
        # Below this a row is zero to float32's squares, and would crawl through denormals.
        if norm < 1e-15:
            values[row] = 0.0
            continue
        step = _compiled_stretch(bound / norm)
        _place(clipped, occupied, flipped, step, target, work)
        # The dual is `weight`·`base`. It starts as a multiple of the target, and is not stored.
        base, weight, previous, before = target, step, target, norm**2
        for iteration in range(MAX_ITERATIONS):
            if iteration:
                _ascend(base, weight, residual, step, dual, work)
                base, weight = dual, 1.0
            _clamp_and_transform(work, bound)
            after, overlap = _measure(target, work, occupied, previous, residual)
            # Barzilai–Borwein: the inverse of the curvature along the step just taken.
            step *= before / max(before - overlap, 1e-6 * before)
            step = min(max(step, 1.0), MAX_STEP) if iteration < LONG_STEPS else 1.0
            previous, before = residual, after
            if after <= (LAST_STEP_GAIN * tolerance * norm) ** 2:
                break
        if indices.shape[1] == 1:
            values[row, 0] = _one_coefficient(base, weight, residual, step, indices[row, 0])
        else:
            _ascend(base, weight, residual, step, dual, work)
            for i in range(indices.shape[1]):
                values[row, i] = work[indices[row, i]]
        for i in range(indices.shape[1]):
            values[row, i] = min(max(values[row, i], -bound), bound)


@kernel
def _place(
    row: Array, occupied: Array, flipped: Array, step: float, target: Array, work: Array
) -> None:
    """Spread the row over `target`, and transform `step` times that into `work`."""
    chunk, taken, factor = min(CHUNK, len(work)), 0, splat(step)
    for start in range(0, len(work), chunk):
        for block in range(np.uint64(start // LANES), np.uint64((start + chunk) // LANES)):
            i = block * LANES
            placed = negate(load_spread(row, taken, occupied[block]), flipped[block])
            taken += count_bits(occupied[block])
            store(target, i, placed)
            store(work, i, placed * factor)
        absorb(work, start, start + chunk)


@kernel
def _ascend(
    base: Array, weight: float, residual: Array, step: float, dual: Array, work: Array
) -> None:
    """Move the dual along the residual, and transform it into `work`."""
    chunk, factor = min(CHUNK, len(work)), splat(step)
    for start in range(0, len(work), chunk):
        for i in range(start, start + chunk, LANES):
            moved = load(base, i) * splat(weight) + load(residual, i) * factor
            store(dual, i, moved)
            store(work, i, moved)
        absorb(work, start, start + chunk)


@kernel
def _clamp_and_transform(work: Array, bound: float) -> None:
    chunk, low, high = min(CHUNK, len(work)), splat(-bound), splat(bound)
    for start in range(0, len(work), chunk):
        for i in range(start, start + chunk, LANES):
            store(work, i, clamp(load(work, i), low, high))
        absorb(work, start, start + chunk)


@kernel
def _measure(
    target: Array, work: Array, occupied: Array, previous: Array, residual: Array
) -> tuple[float, float]:
    """Write the new residual. Return its squared norm, and its product with the previous one."""
    scale, squares, overlap = splat(1 / len(work)), splat(0.0), splat(0.0)
    for block in range(len(occupied)):
        i = block * LANES
        missing = keep(load(target, i) - load(work, i) * scale, occupied[block])
        squares = squares + missing * missing
        overlap = overlap + missing * load(previous, i)
        store(residual, i, missing)
    return float(np.float64(total(squares))), float(np.float64(total(overlap)))


@kernel
def _one_coefficient(base: Array, weight: float, residual: Array, step: float, index: int) -> float:
    """One entry of what `_ascend` would give, as a signed sum: the last transform is spared."""
    factor, sums, lanes = splat(step), splat(0.0), 0
    for i in range(0, len(base), LANES):
        sign = splat(1 - 2 * (count_bits(i & index) & 1))
        sums = sums + (load(base, i) * splat(weight) + load(residual, i) * factor) * sign
    for lane in range(LANES):
        lanes |= (count_bits(lane & index) & 1) << lane
    return float(total(negate(sums, lanes)))
