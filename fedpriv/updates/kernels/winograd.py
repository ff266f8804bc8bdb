"""3 × 3 convolutions in a quarter of the multiplications: F(4 × 4, 3 × 3) of arXiv 1509.09308.

A tile of 6 × 6 inputs and a kernel are each turned into 36 numbers, whose products give 4 × 4
outputs. Images are laid out as (image, row, column, channel), and kernels as (row, column, input
channel, output channel). Channels come in sixteens. No image's arithmetic involves another image.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numba import types
from numpy.polynomial.polynomial import polyfromroots

from fedpriv.numerics.jit import Array, kernel, lined
from fedpriv.numerics.simd import (
    ARRAY,
    LANES,
    VECTOR,
    emit_load,
    emit_splat,
    emit_store,
    instruction,
    load,
    splat,
    store,
)

TILE = 4
_SIDE = TILE + 2
_TERMS = _SIDE * _SIDE
_ROW = _TERMS * LANES
_PITCH = _SIDE * LANES
_NOTHING = -0.0  # adding it changes no number, so the compiler leaves that out
_HELD = 32  # tiles whose terms stay in a core's cache
# Besides infinity. These round less than half as much as the paper's ±1 and ±2.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])


def _powers(count: int) -> Array:
    """From a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_LAGRANGE = [polyfromroots(np.delete(_POINTS, place)) for place in range(len(_POINTS))]
_SCALES = [*(own @ at for own, at in zip(_LAGRANGE, _powers(5)[:-1], strict=True)), 1]
_OF_INPUTS = np.array([*(np.append(own, 0) for own in _LAGRANGE), polyfromroots(_POINTS)])
_OF_KERNELS = _powers(3) / np.array(_SCALES)[:, None]


def _on_both_sides(matrix: Array) -> Callable[..., None]:
    """M·X·Mᵀ + a vector, for a square X of vectors.

    X and then the result are each given as an array, a position and the steps down and across.
    """

    def turn(builder: Any, *given: Any) -> None:
        source, target, shift = given[:4], given[4:8], given[8]

        def place(square: Any, row: int, column: int) -> tuple[Any, Any]:
            array, at, down, across = square
            moves = builder.mul(down, at.type(row)), builder.mul(across, at.type(column))
            return array, reduce(builder.add, moves, at)

        def mixed(weights: Array, vectors: Any, *first: Any) -> Any:
            pairs = sorted(zip(weights, vectors, strict=True), key=lambda pair: pair[0] != 1)
            terms = [builder.fmul(x, x.type(float(w)), flags=["contract"]) for w, x in pairs if w]
            return reduce(partial(builder.fadd, flags=["contract"]), [*first, *terms])

        side = range(matrix.shape[1])
        halfway = []
        for row in side:
            loaded = [emit_load(builder, *place(source, row, column)) for column in side]
            halfway.append([mixed(weights, loaded) for weights in matrix])
        for column, vectors in enumerate(zip(*halfway, strict=True)):
            for row, weights in enumerate(matrix):
                emit_store(builder, *place(target, row, column), mixed(weights, vectors, shift))

    return instruction(types.none, *(ARRAY, *[types.intp] * 3) * 2, VECTOR)(turn)


_from_inputs = _on_both_sides(_OF_INPUTS)
_from_kernel, _to_kernel = _on_both_sides(_OF_KERNELS), _on_both_sides(_OF_KERNELS.T)
_from_outputs, _to_outputs = _on_both_sides(_powers(TILE)), _on_both_sides(_powers(TILE).T)


@instruction(VECTOR, ARRAY, types.intp)
def _in_every_lane(builder: Any, array: Any, position: Any) -> Any:
    return emit_splat(builder, builder.load(builder.gep(array[0], [position])))


@kernel
def _multiply(left: Array, steps: tuple[int, ...], right: Array, depth: int, out: Array) -> None:
    """For each term, a product of matrices. `right` is shaped (term, depth, lane), and `out` (row,
    term, lane). `steps` are those of `left` for a term, a row and the depth."""
    by_term, by_row, by_depth = steps
    for term in range(_TERMS):
        for row in range(0, len(out), 4):
            at = term * by_term + row * by_row
            first = second = third = fourth = splat(0)
            for place in range(term * depth, (term + 1) * depth):
                lanes = load(right, place * LANES)
                first = first + _in_every_lane(left, at) * lanes
                second = second + _in_every_lane(left, at + by_row) * lanes
                third = third + _in_every_lane(left, at + 2 * by_row) * lanes
                fourth = fourth + _in_every_lane(left, at + 3 * by_row) * lanes
                at += by_depth
            at = row * _ROW + term * LANES
            store(out, at, first)
            store(out, at + _ROW, second)
            store(out, at + 2 * _ROW, third)
            store(out, at + 3 * _ROW, fourth)


@kernel
def _corner(tile: int, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """A tile's image, and its first row and column, among outputs of this shape."""
    across = -(-shape[2] // TILE)
    image, own = divmod(tile, -(-shape[1] // TILE) * across)
    return image, own // across * TILE, own % across * TILE


@kernel
def _cut(images: Array, image: int, top: int, left: int, side: int, patch: Array) -> None:
    """A square of pixels, with zeros outside the image."""
    _, height, width, channels = images.shape
    for row in range(side):
        for column in range(side):
            inside = 0 <= top + row < height and 0 <= left + column < width
            at = ((image * height + top + row) * width + left + column) * channels
            for lane in range(0, channels, LANES):
                lanes = load(images, at + lane) if inside else splat(0)
                store(patch, (row * side + column) * channels + lane, lanes)


@kernel
def _turn_inputs(
    images: Array, shape: tuple[int, ...], first: int, patch: Array, terms: Array
) -> None:
    """Fills `terms`, shaped (tile, term and channel), from tile `first` on."""
    _, height, width, channels = images.shape
    pixel, row, none = channels, _SIDE * channels, splat(_NOTHING)
    for tile in range(len(terms)):
        image, top, left = _corner(first + tile, shape)
        top, left = top - (shape[1] + 2 - height) // 2, left - (shape[2] + 2 - width) // 2
        start, line = ((image * height + top) * width + left) * pixel, width * pixel
        if not (whole := 0 <= top <= height - _SIDE and 0 <= left <= width - _SIDE):
            _cut(images, image, top, left, _SIDE, patch)
        for lane in range(0, channels, LANES):
            to = tile * terms.shape[1] + lane
            if whole:
                _from_inputs(images, start + lane, line, pixel, terms, to, row, pixel, none)
            else:
                _from_inputs(patch, lane, row, pixel, terms, to, row, pixel, none)


@kernel
def _write_outputs(
    products: Array, first: int, bias: Array, lane: int, patch: Array, out: Array
) -> None:
    """Sixteen channels, from `lane` on, of the tiles from `first` on."""
    _, height, width, pixel = out.shape
    line, shift = width * pixel, load(bias, lane)
    for tile in range(len(products)):
        image, top, left = _corner(first + tile, out.shape)
        to = (image * height + top) * line + left * pixel + lane
        if top + TILE <= height and left + TILE <= width:
            _to_outputs(products, tile * _ROW, _PITCH, LANES, out, to, line, pixel, shift)
            continue
        _to_outputs(products, tile * _ROW, _PITCH, LANES, patch, 0, _PITCH, LANES, shift)
        for row in range(min(TILE, height - top)):
            for column in range(min(TILE, width - left)):
                lanes = load(patch, row * _PITCH + column * LANES)
                store(out, to + row * line + column * pixel, lanes)


@kernel
def convolve(images: Array, kernels: Array, bias: Array, out: Array) -> None:
    """The padding follows from the shape of `out`."""
    count, height, width, outputs = out.shape
    channels, tiles = images.shape[3], count * -(-height // TILE) * -(-width // TILE)
    turned, none = lined(outputs // LANES, _ROW * channels), splat(_NOTHING)
    tap, term = channels * outputs, channels * LANES
    for part in range(len(turned)):
        for channel in range(channels):
            at, to = channel * outputs + part * LANES, part * _TERMS * term + channel * LANES
            _from_kernel(kernels, at, 3 * tap, tap, turned, to, _SIDE * term, term, none)
    # The gap keeps the tiles out of one cache set.
    terms, products = lined(_HELD, _TERMS * channels + LANES), lined(_HELD, _ROW)
    patch, steps = lined(_TERMS, channels), (channels, terms.shape[1], 1)
    for first in range(0, tiles, _HELD):
        held = min(_HELD, tiles - first)
        _turn_inputs(images, out.shape, first, patch, terms[:held])
        for part in range(len(turned)):
            _multiply(terms.ravel(), steps, turned[part], channels, products[:held])
            _write_outputs(products[:held], first, bias, part * LANES, patch, out)


@kernel
def _turn_grads(grads: Array, first: int, held: int, patch: Array, turned: Array) -> None:
    """Fills `turned`, shaped (sixteen channels, term and tile and lane), from tile `first` on."""
    _, height, width, pixel = grads.shape
    line, term, none = width * pixel, held * LANES, splat(_NOTHING)
    for tile in range(held):
        image, top, left = _corner(first + tile, grads.shape)
        start = (image * height + top) * line + left * pixel
        if not (whole := top + TILE <= height and left + TILE <= width):
            _cut(grads, image, top, left, TILE, patch)
        for part in range(len(turned)):
            at, to = part * LANES, part * turned.shape[1] + tile * LANES
            if whole:
                _from_outputs(grads, start + at, line, pixel, turned, to, _SIDE * term, term, none)
            else:
                _from_outputs(patch, at, TILE * pixel, pixel, turned, to, _SIDE * term, term, none)


@kernel
def add_kernel_gradients(images: Array, grads: Array, out: Array) -> None:
    """The images are split evenly among the kernels of `out`, each of which gains its own."""
    count, height, width, outputs = grads.shape
    channels, own = images.shape[3], count // len(out) * -(-height // TILE) * -(-width // TILE)
    terms, turned = lined(_HELD, _TERMS * channels + LANES), lined(outputs // LANES, _ROW * _HELD)
    patch, products = lined(_TERMS, max(channels, outputs)), lined(LANES, _ROW)
    steps, none = (channels, 1, terms.shape[1]), splat(_NOTHING)
    for owner in range(len(out)):
        for first in range(owner * own, (owner + 1) * own, _HELD):
            held = min(_HELD, (owner + 1) * own - first)
            _turn_inputs(images, grads.shape, first, patch, terms[:held])
            _turn_grads(grads, first, held, patch, turned)
            for block in range(channels // LANES * len(turned)):
                some, part = block // len(turned) * LANES, block % len(turned)
                _multiply(terms.ravel()[some:], steps, turned[part], held, products)
                for row in range(LANES):
                    _to_kernel(
                        products, row * _ROW, _PITCH, LANES, patch, 0, 3 * LANES, LANES, none
                    )
                    at = (owner * 9 * channels + some + row) * outputs + part * LANES
                    for tap in range(9):
                        to = at + tap * channels * outputs
                        store(out, to, load(out, to) + load(patch, tap * LANES))
