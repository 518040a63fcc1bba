"""Vector instruction patterns that numba does not find by itself. None checks bounds."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from marl.kernels import Array, in_place, inline

WIDE, HALF, NARROW = 64, 32, 16
TILE_ROWS, _FULL_TILE_ROWS, TALL_TILE_ROWS = 4, 6, 8
WIDEST_TILE = WIDE if "+avx512f" in get_host_cpu_features() else NARROW
"""A tile of a matrix product must fit in the CPU's registers."""
Step = int | np.int64
"""Pass a constant as np.int64: numba would compile the callee again for each literal."""
_intrinsic: Callable[[Any], Any] = intrinsic
"""Callers give no `context`, which its declared type does not know."""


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

    def store(self, vector: Any, array: int, offset: Any) -> None:
        self._builder.store(vector, self._address(array, offset), align=4)

    def end_sum(self, total: Any, array: int, offset: Any) -> None:
        self.store(self._builder.load(total), array, offset)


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


def _product_tile(columns: int, height: int = TILE_ROWS) -> Any:
    """Makes a function for one `height` x `columns` tile of `out = start + left @ right`.

    `places` are where the tile begins in each of the four flat arrays. `strides` are those of a row
    of `out` and of `right`, of a row of `start`, and of a row and of a column of `left`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit, rows = _Emitter(context, builder, signature, values, columns), range(height)
        out_at, start_at, left_at, right_at = cgutils.unpack_tuple(builder, values[4])
        width, start_width, by_row, by_step = cgutils.unpack_tuple(builder, values[5])
        totals = [emit.start_sum(1, emit.offset(start_at, row, start_width)) for row in rows]
        with cgutils.for_range(builder, values[6]) as loop:
            vector = emit.vector(3, emit.offset(right_at, loop.index, width))
            column = emit.offset(left_at, loop.index, by_step)
            for row, total in enumerate(totals):
                emit.add_product(total, emit.scalar(2, emit.offset(column, row, by_row)), vector)
        for row, total in enumerate(totals):
            emit.end_sum(total, 0, emit.offset(out_at, row, width))
        return context.get_dummy_value()

    def typed(
        context: Any,
        out: Any,
        start: Any,
        left: Any,
        right: Any,
        places: Any,
        strides: Any,
        steps: Any,
    ) -> Any:
        four = types.UniTuple(types.int64, 4)
        return types.void(out, start, left, right, four, four, types.int64), generate

    return intrinsic(typed)


@_intrinsic
def transpose_tile(
    context: Any, out: Any, out_at: Any, out_width: Any, source: Any, at: Any, width: Any
) -> Any:
    """Copy a NARROW x NARROW tile between flat arrays, turning its rows into columns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit, half = _Emitter(context, builder, signature, values, NARROW), NARROW // 2
        rows = [emit.vector(3, emit.offset(values[4], row, values[5])) for row in range(NARROW)]
        lanes = [i // 2 + i % 2 * NARROW for i in range(2 * NARROW)]
        masks = [ir.VectorType(ir.IntType(32), NARROW)(lanes[i : i + NARROW]) for i in (0, NARROW)]
        for _ in range(half.bit_length()):  # Interleaving the halves log2(n) times transposes.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
        for row, vector in enumerate(rows):
            emit.store(vector, 0, emit.offset(values[1], row, values[2]))
        return context.get_dummy_value()

    index = types.int64
    return types.void(out, index, index, source, index, index), generate


@_intrinsic
def differences(context: Any, one: Any, at: Any, other: Any, other_at: Any) -> Any:
    """Bit i says whether `one[at + i] != other[other_at + i]`, for WIDE values of flat arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = _Emitter(context, builder, signature, values, WIDE)
        differ = builder.fcmp_unordered("!=", emit.vector(0, values[1]), emit.vector(2, values[3]))
        return builder.bitcast(differ, ir.IntType(WIDE))

    return types.uint64(one, types.int64, other, types.int64), generate


@_intrinsic
def half_dot(context: Any, one: Any, at: Any, other: Any, other_at: Any) -> Any:
    """The product of HALF values of two flat arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit, width = _Emitter(context, builder, signature, values, HALF), HALF
        sums = builder.fmul(emit.vector(0, values[1]), emit.vector(2, values[3]))
        while width := width // 2:
            halves = (
                ir.VectorType(ir.IntType(32), width)([*range(i, i + width)]) for i in (0, width)
            )
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, half) for half in halves))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float32(one, types.int64, other, types.int64), generate


@_intrinsic
def half_add(context: Any, out: Any, at: Any, scale: Any, other: Any, other_at: Any) -> Any:
    """`out[at:][:HALF] += scale * other[other_at:][:HALF]`, for flat arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = _Emitter(context, builder, signature, values, HALF)
        total = emit.start_sum(0, values[1])
        emit.add_product(total, values[2], emit.vector(3, values[4]))
        emit.end_sum(total, 0, values[1])
        return context.get_dummy_value()

    return types.void(out, types.int64, types.float32, other, types.int64), generate


@_intrinsic
def half_maximum(context: Any, out: Any, at: Any, other: Any, other_at: Any) -> Any:
    """Raise HALF values of `out` to those of `other`. Bit i says whether value i was raised."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = _Emitter(context, builder, signature, values, HALF)
        old, new = emit.vector(0, values[1]), emit.vector(2, values[3])
        larger = builder.fcmp_ordered(">", new, old)
        emit.store(builder.select(larger, new, old), 0, values[1])
        return builder.bitcast(larger, ir.IntType(HALF))

    return types.uint32(out, types.int64, other, types.int64), generate


@_intrinsic
def half_add_where(context: Any, out: Any, at: Any, bits: Any, other: Any, other_at: Any) -> Any:
    """Add those of HALF values of `other` whose bit is set."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = _Emitter(context, builder, signature, values, HALF)
        old, chosen = emit.vector(0, values[1]), ir.VectorType(ir.IntType(1), HALF)
        new = builder.fadd(old, emit.vector(3, values[4]))
        emit.store(builder.select(builder.bitcast(values[2], chosen), new, old), 0, values[1])
        return context.get_dummy_value()

    return types.void(out, types.int64, types.uint32, other, types.int64), generate


@_intrinsic
def float_pointer(context: Any, address: Any) -> Any:
    """For `numba.carray`, so that one call can reach any number of arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.uint64), generate


add_wide = _weighted_rows(WIDE)
add_narrow = _weighted_rows(NARROW)
wide_tile, half_tile, narrow_tile = map(_product_tile, (WIDE, HALF, NARROW))
full_tile, tall_tile = (_product_tile(NARROW, rows) for rows in (_FULL_TILE_ROWS, TALL_TILE_ROWS))


@inline
def add_rows(
    out: Array,
    at: Step,
    table: Array,
    width: int,
    rows: Array,
    scales: Array,
    first: Step,
    last: Step,
) -> None:
    """`add_wide` and `add_narrow` over a width that is a multiple of NARROW."""
    done = 0
    while width - done >= WIDE:
        add_wide(out, at + done, table, done, width, rows, scales, first, last)
        done += WIDE
    while done < width:
        add_narrow(out, at + done, table, done, width, rows, scales, first, last)
        done += NARROW


@in_place
def multiply(
    out: Array,
    start: Array,
    left: Array,
    right: Array,
    shape: tuple[Step, Step, Step],
    strides: tuple[Step, Step, Step],
) -> None:
    """out [rows, width] = start + left [rows, steps] @ right [steps, width], in whole tiles.

    `strides` are those of a row of `start`, and of a row and of a column of `left`.
    A tile has TILE_ROWS rows, or up to TALL_TILE_ROWS if the width is NARROW.
    """
    (rows, steps, width), (by_start, by_row, by_step) = shape, strides
    every = width, by_start, by_row, by_step
    if width == NARROW < WIDEST_TILE:  # With fewer sums, each would wait for its last addition.
        for row in range(0, rows, TALL_TILE_ROWS):
            places = row * width, row * by_start, row * by_row, 0
            tall_tile(out, start, left, right, places, every, steps)
        return
    done = 0
    if WIDEST_TILE == NARROW:  # Six rows fill AVX2's registers, and a pair of them is whole tiles.
        done = int(rows - rows % (2 * _FULL_TILE_ROWS))
        for column in range(0, width, NARROW):
            for row in range(0, done, _FULL_TILE_ROWS):
                places = row * width + column, row * by_start + column, row * by_row, column
                full_tile(out, start, left, right, places, every, steps)
    for panel in range(0, width, WIDE):  # Its part of `right` stays in the cache.
        end = min(panel + WIDE, width)
        for row in range(done, rows, TILE_ROWS):
            column = panel
            while column < end:
                room = min(end - column, WIDEST_TILE)
                places = row * width + column, row * by_start + column, row * by_row, column
                if room >= WIDE:
                    wide_tile(out, start, left, right, places, every, steps)
                    column += WIDE
                elif room >= HALF:
                    half_tile(out, start, left, right, places, every, steps)
                    column += HALF
                else:
                    narrow_tile(out, start, left, right, places, every, steps)
                    column += NARROW


@inline
def first_aligned(room: Array) -> np.int64:
    """Where its first cache line starts. A vector load across two lines costs double."""
    return -np.int64(room.ctypes.data) % 64 // 4


def aligned_zeros(rows: int, width: int) -> Array:
    """Starts on a cache line."""
    room = np.zeros(rows * width + NARROW, np.float32)
    skip = -room.ctypes.data % 64 // 4
    return room[skip : skip + rows * width].reshape(rows, width)
