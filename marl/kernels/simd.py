"""Two vector instruction patterns that numba does not find by itself. Neither checks bounds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from marl.kernels import Array

WIDE, NARROW = 64, 16
TILE_ROWS = 4


class _Emitter:
    """Writes operations on vectors of `width` floats, over an intrinsic's array arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any, width: int) -> None:
        self._builder, self._width = builder, width
        self._vector = ir.VectorType(ir.FloatType(), width)
        self._data = {
            place: context.make_array(kind)(context, builder, values[place]).data
            for place, kind in enumerate(signature.args)
            if isinstance(kind, types.Array)
        }

    def offset(self, start: Any, count: Any, stride: Any) -> Any:
        count = stride.type(count) if isinstance(count, int) else count
        return self._builder.add(start, self._builder.mul(count, stride))

    def scalar(self, array: int, offset: Any) -> Any:
        return self._builder.load(self._builder.gep(self._data[array], [offset]))

    def _address(self, array: int, offset: Any) -> Any:
        first = self._builder.gep(self._data[array], [offset])
        return self._builder.bitcast(first, self._vector.as_pointer())

    def vector(self, array: int, offset: Any) -> Any:
        return self._builder.load(self._address(array, offset), align=4)

    def start_sum(self, array: int, offset: Any) -> Any:
        return cgutils.alloca_once_value(self._builder, self.vector(array, offset))

    def add_product(self, total: Any, scale: Any, vector: Any) -> None:
        builder, lane = self._builder, ir.IntType(32)
        one = builder.insert_element(self._vector(ir.Undefined), scale, lane(0))
        spread = builder.shuffle_vector(one, one, ir.VectorType(lane, self._width)(None))
        product = builder.fmul(spread, vector, flags=["contract"])
        builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)

    def end_sum(self, total: Any, array: int, offset: Any) -> None:
        self._builder.store(self._builder.load(total), self._address(array, offset), align=4)


def _weighted_rows(width: int) -> Any:
    """Makes a function that does this on flat arrays, with the sum held in registers:

        for k in range(first, last):
            out[at : at + width] += scales[k] * table[base + rows[k] * stride :][:width]

    Leaving zeros out of `rows` is what makes sparse observations cheap.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = _Emitter(context, builder, signature, values, width)
        _, at, _, base, stride, _, _, first, last = values
        total = emit.start_sum(0, at)
        with cgutils.for_range(builder, last, start=first) as loop:
            row = builder.sext(emit.scalar(5, loop.index), stride.type)
            vector = emit.vector(2, emit.offset(base, row, stride))
            emit.add_product(total, emit.scalar(6, loop.index), vector)
        emit.end_sum(total, 0, at)
        return context.get_dummy_value()

    def typed(
        context: Any,
        out: Any,
        at: Any,
        table: Any,
        base: Any,
        stride: Any,
        rows: Any,
        scales: Any,
        first: Any,
        last: Any,
    ) -> Any:
        index = types.int64
        return types.void(out, index, table, index, index, rows, scales, index, index), generate

    return intrinsic(typed)


def _generate_tile(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    emit = _Emitter(context, builder, signature, values, NARROW)
    _, at, width, _, left_at, by_row, by_step, _, right_at, steps = values
    places = [emit.offset(at, row, width) for row in range(TILE_ROWS)]
    totals = [emit.start_sum(0, place) for place in places]
    with cgutils.for_range(builder, steps) as loop:
        vector = emit.vector(7, emit.offset(right_at, loop.index, width))
        column = emit.offset(left_at, loop.index, by_step)
        for row, total in enumerate(totals):
            emit.add_product(total, emit.scalar(3, emit.offset(column, row, by_row)), vector)
    for total, place in zip(totals, places, strict=True):
        emit.end_sum(total, 0, place)
    return context.get_dummy_value()


def _typed_tile(
    context: Any,
    out: Any,
    at: Any,
    width: Any,
    left: Any,
    left_at: Any,
    by_row: Any,
    by_step: Any,
    right: Any,
    right_at: Any,
    steps: Any,
) -> Any:
    """One TILE_ROWS x NARROW tile of a matrix product, on flat arrays:

    for k in range(steps):
        for row in range(TILE_ROWS):
            scale = left[left_at + row * by_row + k * by_step]
            out[at + row * width :][:NARROW] += scale * right[right_at + k * width :][:NARROW]
    """
    index = types.int64
    signature = types.void(out, index, index, left, index, index, index, right, index, index)
    return signature, _generate_tile


add_wide = _weighted_rows(WIDE)
add_narrow = _weighted_rows(NARROW)
add_tile: Any = intrinsic(_typed_tile)


def aligned_zeros(rows: int, width: int) -> Array:
    """Starts on a cache line, since a vector load across two lines costs double."""
    room = np.zeros(rows * width + NARROW, np.float32)
    skip = -room.ctypes.data % 64 // 4
    return room[skip : skip + rows * width].reshape(rows, width)
