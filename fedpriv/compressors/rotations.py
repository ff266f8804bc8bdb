"""Fast public rotations: layers of sign flips, each followed by a Hadamard transform.

A rotation's flips are a row of 16-bit masks for each layer. Nothing here is normalised, so each
layer stretches a vector of length N by √N.
"""

from functools import lru_cache

import numpy as np

from fedpriv.compressors.channels import Floats, Integers
from fedpriv.compressors.protocol import public_words
from fedpriv.numerics.clipping import clip_row
from fedpriv.numerics.hadamard import CHUNK, absorb
from fedpriv.numerics.jit import Array, kernel
from fedpriv.numerics.simd import LANES, load, negate, store

SMALLEST_SIZE = 1024
"""Short vectors are padded, so that the rotated coordinates are close to normal."""


def as_flips(words: Array, layers: int, size: int) -> Array:
    """Random 64-bit words as the flips of as many rotations as they suffice for."""
    return words.astype("<u8", copy=False).view("<u2").reshape(-1, layers, size // LANES)


@lru_cache(maxsize=4)
def public_flips(frames: int, layers: int, size: int, seed: int, round_number: int) -> Array:
    """A round's frames."""
    words = public_words(frames * layers * size // 64, seed, "rotations", round_number)
    return as_flips(words, layers, size)


@kernel
def _flip_and_transform(work: Array, flips: Array) -> None:
    chunk = min(CHUNK, len(work))
    for start in range(0, len(work), chunk):
        for block in range(np.uint64(start // LANES), np.uint64((start + chunk) // LANES)):
            store(work, block * LANES, negate(load(work, block * LANES), flips[block]))
        absorb(work, start, start + chunk)


@kernel
def clip_and_rotate(row: Array, flips: Array, work: Array) -> float:
    """Leave the result in `work`, and return the clipped row's norm."""
    norm = clip_row(row, 1.0, work)
    work[len(row) :] = 0.0
    for layer in range(len(flips)):
        _flip_and_transform(work, flips[layer])
    return norm


@kernel
def add_rotated_back(work: Array, flips: Array, total: Floats) -> None:
    chunk = min(CHUNK, len(work))
    for start in range(0, len(work), chunk):
        absorb(work, start, start + chunk)
    for layer in range(len(flips) - 1, 0, -1):
        _flip_and_transform(work, flips[layer])
    for block in range(flips.shape[1]):
        store(work, block * LANES, negate(load(work, block * LANES), flips[0, block]))
    for i in range(len(total)):
        total[i] += work[i]


@kernel
def add_rows(codes: Integers, flips: Array, work: Array, total: Floats) -> None:
    """Add up the rows that sorted codes name, with one rotation for each frame in use.

    Code 2(gN + j) is row j of frame g, and the next code is its opposite.
    """
    outputs, done = 2 * len(work), 0
    while done < len(codes):
        frame = codes[done] // outputs
        work[:] = 0.0
        # Float32 counts exactly up to 2^24, so a frame's reports are taken that many at a time.
        stop = min(np.searchsorted(codes, (frame + 1) * outputs), done + 2**24)
        for code in codes[done:stop]:
            work[code % outputs >> 1] += 1 - 2 * (code & 1)
        done = stop
        add_rotated_back(work, flips[frame], total)
