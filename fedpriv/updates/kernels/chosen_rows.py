"""A matrix product for chosen rows only, such as the tokens that are not padding.

Each output is one chain of multiply-adds in the order of its inputs. So a row has the same bits
whichever other rows are chosen, which no library's product promises. Sizes come in sixteens.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fedpriv.numerics.jit import Array, kernel, lined
from fedpriv.numerics.simd import (
    ARRAY,
    LANES,
    emit_load,
    emit_splat,
    emit_store,
    instruction,
    load,
    store,
)

_ROWS = 6  # of a tile, whose sums stay in registers
_STRIPS = 4  # of sixteen outputs each, in a panel of weights that stays in a core's cache
_DEPTH = 384
_STRIP = (_DEPTH + 1) * LANES  # the gap keeps the strips out of one cache set


def _tile(strips: int) -> Callable[..., None]:
    """Six chosen rows times so many strips, added to `start`. Each `step` is from row to row."""

    def multiply(builder: Any, *given: Any) -> None:
        inputs, top, input_step, chosen, first, depth, panel, strip, column = given[:9]
        starts, start_step, outputs, output_step = given[9:]
        places = (builder.add(first, first.type(row)) for row in range(_ROWS))
        numbers = [builder.load(builder.gep(chosen[0], [place])) for place in places]

        def rows_of(array: Any, at: Any, step: Any) -> list[tuple[Any, Any]]:
            places = (builder.add(at, builder.mul(number, step)) for number in numbers)
            return [(builder.gep(array[0], [place]), array[1]) for place in places]

        rows, start = rows_of(inputs, top, input_step), rows_of(starts, column, start_step)
        out = rows_of(outputs, column, output_step)
        across = [first.type(place * LANES) for place in range(strips)]
        sums = [
            [cgutils.alloca_once_value(builder, emit_load(builder, row, at)) for at in across]
            for row in start
        ]
        with cgutils.for_range(builder, depth) as loop:
            at = builder.add(strip, builder.mul(loop.index, first.type(LANES)))
            lines = (builder.add(at, first.type(place * _STRIP)) for place in range(strips))
            weights = [emit_load(builder, panel, line) for line in lines]
            for (row, _), own in zip(rows, sums, strict=True):
                value = emit_splat(builder, builder.load(builder.gep(row, [loop.index])))
                for weight, total in zip(weights, own, strict=True):
                    builder.store(_fused(builder, value, weight, builder.load(total)), total)
        for row, own in zip(out, sums, strict=True):
            for at, total in zip(across, own, strict=True):
                emit_store(builder, row, at, builder.load(total))

    whole = types.intp
    parameters = (ARRAY, whole, whole) * 3 + (ARRAY, whole) * 2
    return instruction(types.none, *parameters)(multiply)


def _fused(builder: Any, *vectors: Any) -> Any:
    kind = ir.FunctionType(vectors[0].type, [vectors[0].type] * 3)
    fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{LANES}f32")
    return builder.call(fused, vectors)


_narrow_tile, _wide_tile = _tile(1), _tile(_STRIPS)


@instruction(types.none, ARRAY, types.intp, types.intp, ARRAY, types.intp)
def _transpose(builder: Any, source: Any, at: Any, step: Any, target: Any, to: Any) -> None:
    """A square of sixteen vectors. Interleaving its two halves four times turns it."""
    places = (builder.add(at, builder.mul(step, at.type(row))) for row in range(LANES))
    vectors, half = [emit_load(builder, source, place) for place in places], LANES // 2
    order = ir.VectorType(ir.IntType(32), LANES)
    zips = [order([own + i // 2 + i % 2 * LANES for i in range(LANES)]) for own in (0, half)]
    for _ in range(4):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [builder.shuffle_vector(*pair, lanes) for pair in pairs for lanes in zips]
    for row, vector in enumerate(vectors):
        emit_store(builder, target, builder.add(to, to.type(row * LANES)), vector)


@kernel
def _pack(
    weight: Array, turned: bool, column: int, strips: int, top: int, depth: int, panel: Array
) -> None:
    step = weight.shape[1]
    if turned:
        for row in range(depth):
            for strip in range(strips):
                lanes = load(weight, (top + row) * step + column + strip * LANES)
                store(panel, strip * _STRIP + row * LANES, lanes)
        return
    for strip in range(strips):
        for row in range(0, depth, LANES):
            at = (column + strip * LANES) * step + top + row
            _transpose(weight, at, step, panel, strip * _STRIP + row * LANES)


@kernel
def multiply(
    rows: Array, wanted: Array, weight: Array, turned: bool, bias: Array, wide: bool, out: Array
) -> None:
    """`out` = `rows`·`weight`ᵀ + `bias` in the `wanted` rows, and zero in the others.

    A `turned` weight is shaped (inputs, outputs). `wide` tiles need 32 registers of 64 bytes.
    """
    inputs, outputs, found = rows.shape[1], out.shape[1], np.flatnonzero(wanted)
    panel = lined(1, _STRIPS * _STRIP)[0]
    for row in np.flatnonzero(~wanted):
        out[row] = 0
    # The last tile is filled up with copies of its last row.
    chosen = found[np.minimum(np.arange(-(-len(found) // _ROWS) * _ROWS), len(found) - 1)]
    for top in range(0, inputs, _DEPTH):
        depth = min(_DEPTH, inputs - top)
        start, step = (out.ravel(), outputs) if top else (bias, 0)
        for column in range(0, outputs, _STRIPS * LANES):
            strips = min(_STRIPS, (outputs - column) // LANES)
            _pack(weight, turned, column, strips, top, depth, panel)
            for first in range(0, len(chosen), _ROWS):
                left = rows, top, inputs, chosen, first, depth
                if wide and strips == _STRIPS:
                    _wide_tile(*left, panel, 0, column, start, step, out, outputs)
                    continue
                for strip in range(strips):
                    at = column + strip * LANES
                    _narrow_tile(*left, panel, strip * _STRIP, at, start, step, out, outputs)
