"""One vector instruction pattern that numba does not find by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _weighted_rows(width: int) -> Any:
    """Makes `f(out, at, table, base, stride, rows, scales, first, last)`, on flat arrays:

        for k in range(first, last):
            out[at : at + width] += scales[k] * table[base + rows[k] * stride :][:width]

    with the sum held in registers. It checks no bounds. Leaving zeros out of `rows` is what makes
    sparse observations cheap.
    """
    vector = ir.VectorType(ir.FloatType(), width)
    lane = ir.IntType(32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def data(position: int) -> Any:
            array = context.make_array(signature.args[position])
            return array(context, builder, arguments[position]).data

        def vector_at(position: int, offset: Any) -> Any:
            return builder.bitcast(builder.gep(data(position), [offset]), vector.as_pointer())

        _, at, _, base, stride, _, _, first, last = arguments
        total = cgutils.alloca_once(builder, vector)
        builder.store(builder.load(vector_at(0, at), align=4), total)
        with cgutils.for_range(builder, last, start=first) as loop:
            row = builder.sext(builder.load(builder.gep(data(5), [loop.index])), stride.type)
            scale = builder.load(builder.gep(data(6), [loop.index]))
            one_lane = builder.insert_element(vector(ir.Undefined), scale, lane(0))
            spread = builder.shuffle_vector(one_lane, one_lane, ir.VectorType(lane, width)(None))
            values = builder.load(
                vector_at(2, builder.add(base, builder.mul(row, stride))), align=4
            )
            product = builder.fmul(spread, values, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        builder.store(builder.load(total), vector_at(0, at), align=4)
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


WIDE, NARROW = 64, 16
add_wide = _weighted_rows(WIDE)
add_narrow = _weighted_rows(NARROW)
