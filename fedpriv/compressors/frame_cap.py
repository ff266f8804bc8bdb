"""frame-cap: PrivUnit's cap, restricted to the 2N signed rows of a public rotation.

The client rotates its vector by one of G public frames. Exactly k of the 2N signed coordinates, the
largest, get e^ε times the weight of the others, and one is drawn and named.

Guarantee: ε-LDP, exactly, since the weights' sum never depends on the data. Cost: log₂G + log₂N + 1
bits and two or three transforms of length N ≈ d a report. It is unbiased only on average over
frames, so they change every round.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
from scipy.special import bdtr, gammaln, ndtr, ndtri

from fedpriv.compressors import packing
from fedpriv.compressors.channels import Floats, Integers, RandomizedResponse
from fedpriv.compressors.protocol import Chunked, checked_chunks, public_words, whole_number
from fedpriv.errors import PayloadError
from fedpriv.numerics.clipping import clip_row
from fedpriv.numerics.hadamard import CHUNK, absorb, next_power_of_two
from fedpriv.numerics.jit import Array, kernel, scratch
from fedpriv.numerics.simd import LANES, count_bits, lanes_above, load, negate, store

SMALLEST_SIZE = 1024
"""Short vectors are padded, so that the rotated coordinates are close to normal."""

_SMALL_CAP = 32
"""Two layers leave a very sparse row's coordinates in equal pairs, which biases a smaller cap."""

Picker = Callable[[Integers, Integers], tuple[Integers, Floats]]
"""From each row's frame and a rank below k: that member of its cap, and the row's clipped norm."""


@dataclass(frozen=True)
class FrameCap(Chunked):
    """Output 2j is coordinate j with a plus sign, and 2j + 1 with a minus sign."""

    dim: int
    epsilon: float
    seed: int
    round_number: int
    frames: int
    response: RandomizedResponse
    mean: float
    delta = 0.0
    gain = 1.0

    @property
    def size(self) -> int:
        return self.response.outputs // 2

    @property
    def bits(self) -> int:
        return packing.index_bits(self.frames * 2 * self.size)

    @property
    def weights(self) -> Integers:
        return self.response.weights

    @property
    def error(self) -> float:
        return self.mean**-2 - 1 / self.dim

    @property
    def options(self) -> dict[str, Any]:
        return {"frames": self.frames}

    @property
    def flips(self) -> Array:
        """For each frame and each of its layers, a bit for each coordinate."""
        layers = 3 if self.response.favoured < _SMALL_CAP else 2
        return _public_flips(self.frames, layers, self.size, self.seed, self.round_number)

    def for_round(self, round_number: int) -> Self:
        return replace(self, round_number=round_number)

    def encode_chunks(self, chunks: Iterable[Array], n: int, rng: np.random.Generator) -> bytes:
        def pick(frames: Integers, ranks: Integers) -> tuple[Integers, Floats]:
            cap, flips, (work,) = self.response.favoured, self.flips, scratch(1, self.size)
            picked = [
                _pick(rows, flips, frames[span], ranks[span], cap, work)
                for span, rows in checked_chunks(chunks, self.dim)
            ]
            members, norms = map(np.concatenate, zip(*picked, strict=True))
            return members, norms

        return self.report(n, pick, rng)

    def report(self, n: int, pick: Picker, rng: np.random.Generator) -> bytes:
        frames = rng.integers(self.frames, size=n)
        favoured, drawn = self.response.draw(n, rng)
        members, norms = pick(frames, np.where(favoured, drawn, 0))
        # A shorter row is its direction or the opposite, with chances that give the right mean.
        members ^= 2 * rng.random(n) >= 1 + norms
        return packing.pack(frames * 2 * self.size + np.where(favoured, members, drawn), self.bits)

    def decode_sum(self, payload: bytes, n: int) -> Floats:
        codes = np.sort(packing.unpack(payload, n, self.bits))
        if n and codes[-1] >= self.frames * 2 * self.size:
            raise PayloadError(f"a report names a frame beyond the {self.frames} that exist")
        total = np.zeros(self.dim)
        _add_rows(codes, self.flips, scratch(1, self.size)[0], total)
        total /= math.sqrt(self.size) ** (self.flips.shape[1] - 1) * self.mean
        return total


def frame_cap(dim: int, epsilon: float, seed: int, *, frames: int | None = None) -> FrameCap:
    size = max(SMALLEST_SIZE, next_power_of_two(dim))
    response = RandomizedResponse.at(epsilon, 2 * size, _best_cap(size, epsilon))
    if frames is None:
        # A narrow cap leaves more bias in each frame. Long vectors' frames cost too much to add.
        frames = 256 if response.favoured < size / 25 and size <= 2**16 else 64
    frames = whole_number("frames", frames, 1, 1024)
    mean = response.signal * _mean_of_largest(response.favoured, size)
    return FrameCap(dim, epsilon, seed, 0, frames, response, mean)


def _best_cap(size: int, epsilon: float) -> int:
    caps = np.unique(np.geomspace(1, size, 2048).round())
    share, excess = caps / (2 * size), math.expm1(min(epsilon, 50.0))
    return int(caps[np.argmax(np.exp(-(ndtri(share) ** 2) / 2) / (1 + share * excess))])


def _mean_of_largest(cap: int, size: int) -> float:
    """The mean of the `cap` largest magnitudes of a uniform point on the sphere of radius √size.

    The normal tail's mean, which this tends to, is some percent off for the small caps of large ε.
    """
    levels, step = np.linspace(0, 9, 9001, retstep=True)
    in_cap = bdtr(cap - 1, size - 1, 2 * ndtr(-levels))
    density = 2 * np.exp(-(levels**2) / 2) / math.sqrt(2 * math.pi)
    normal_radius = math.sqrt(2 / size) * math.exp(gammaln((size + 1) / 2) - gammaln(size / 2))
    return float((levels * density) @ in_cap * step * size / cap / normal_radius)


@lru_cache(maxsize=4)
def _public_flips(frames: int, layers: int, size: int, seed: int, round_number: int) -> Array:
    words = public_words(frames * layers * size // 64, seed, "rotations", round_number)
    return words.astype("<u8", copy=False).view("<u2").reshape(frames, layers, size // LANES)


@kernel
def _flip_and_transform(work: Array, flips: Array) -> None:
    chunk = min(CHUNK, len(work))
    for start in range(0, len(work), chunk):
        for block in range(np.uint64(start // LANES), np.uint64((start + chunk) // LANES)):
            store(work, block * LANES, negate(load(work, block * LANES), flips[block]))
        absorb(work, start, start + chunk)


@kernel
def _pick(
    rows: Array, flips: Array, frames: Integers, ranks: Integers, cap: int, work: Array
) -> tuple[Integers, Floats]:
    members, norms = np.empty(len(rows), np.int64), np.empty(len(rows))
    for row in range(len(rows)):
        norms[row] = clip_row(rows[row], 1.0, work)
        work[rows.shape[1] :] = 0.0
        for layer in range(flips.shape[1]):
            _flip_and_transform(work, flips[frames[row], layer])
        index = member_of_cap(work, cap, ranks[row])
        members[row] = 2 * index + (work[index] < 0)
    return members, norms


@kernel
def member_of_cap(values: Array, cap: int, rank: int) -> int:
    """Ranks 0 to cap − 1 give the `cap` largest magnitudes, once each. Ties go by index."""
    # Bisect on the floats' bit patterns: at least `cap` lie above `low`, and fewer above `high`.
    low, high, above_high = -1, 2**31 - 1, 0
    while high - low > 1:
        middle, count = (low + high) // 2, 0
        for i in range(0, len(values), LANES):
            count += count_bits(lanes_above(load(values, i), middle))
        if count == cap:
            return _find(values, middle, 2**31 - 1, rank)
        if count > cap:
            low = middle
        else:
            high, above_high = middle, count
    if rank < above_high:
        return _find(values, high, 2**31 - 1, rank)
    return _find(values, low, high, rank - above_high)


@kernel
def _find(values: Array, low: int, high: int, rank: int) -> int:
    """The position of number `rank` among the magnitudes above `low` and not above `high`."""
    for i in range(0, len(values), LANES):
        vector = load(values, i)
        mask = lanes_above(vector, low) & ~lanes_above(vector, high)
        if rank < count_bits(mask):
            for _ in range(rank):
                mask &= mask - 1
            return int(i + count_bits((mask & -mask) - 1))
        rank -= count_bits(mask)
    return 0


@kernel
def _add_rows(codes: Integers, flips: Array, work: Array, total: Floats) -> None:
    """Add up the rows that sorted codes name, with one rotation for each frame in use."""
    outputs, done = 2 * len(work), 0
    unflipped = np.zeros_like(flips[0, 0])
    while done < len(codes):
        frame = codes[done] // outputs
        work[:] = 0.0
        # Float32 counts exactly up to 2^24, so a frame's reports are taken that many at a time.
        stop = min(np.searchsorted(codes, (frame + 1) * outputs), done + 2**24)
        for code in codes[done:stop]:
            work[code % outputs >> 1] += 1 - 2 * (code & 1)
        done = stop
        _flip_and_transform(work, unflipped)
        for layer in range(flips.shape[1] - 1, 0, -1):
            _flip_and_transform(work, flips[frame, layer])
        for block in range(len(unflipped)):
            store(work, block * LANES, negate(load(work, block * LANES), flips[frame, 0, block]))
        for i in range(len(total)):
            total[i] += work[i]
