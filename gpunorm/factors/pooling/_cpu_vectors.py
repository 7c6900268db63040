"""The steps of the median that work on whole blocks, in portable vector IR.

Numba widens 32-bit shifts to 64 bits, and no loop that LLVM vectorizes yields a bit mask.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpunorm.device.vectors import repeated, vector_at

#: Keys are handled this many at a time, and their arrays are padded to a multiple of it.
KEY_BLOCK = 64
LARGEST_KEY = 2**15 - 1
RANK_BLOCK = 16

_KEYS = ir.VectorType(ir.IntType(16), KEY_BLOCK)
_SUMS = ir.VectorType(ir.IntType(32), KEY_BLOCK)
_VALUES = ir.VectorType(ir.DoubleType(), RANK_BLOCK)


@intrinsic
def pack_keys(
    typing_context: Any, sums: Any, before: Any, after: Any, shift: Any, keys: Any, first: Any
) -> Any:
    """keys[first + i] = (sums.flat[after + i] - sums.flat[before + i]) >> shift, clipped."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums, before, after, shift, keys, first = arguments
        earlier, later = (
            builder.load(vector_at(context, builder, signature.args[0], sums, at, _SUMS), align=4)
            for at in (before, after)
        )
        wide = builder.ashr(builder.sub(later, earlier), repeated(builder, shift, _SUMS))
        # Clipping at both ends is what the processor's saturating pack does.
        for comparison, limit in ("<", LARGEST_KEY), (">", -LARGEST_KEY - 1):
            limits = ir.Constant(_SUMS, [limit] * KEY_BLOCK)
            wide = builder.select(builder.icmp_signed(comparison, wide, limits), wide, limits)
        target = vector_at(context, builder, signature.args[4], keys, first, _KEYS)
        builder.store(builder.trunc(wide, _KEYS), target, align=2)

    return types.void(sums, types.int64, types.int64, types.int64, keys, types.int64), generate


@intrinsic
def keys_between(typing_context: Any, keys: Any, first: Any, low: Any, high: Any) -> Any:
    """Bit i is set where low <= keys[first + i] <= high."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        keys, first, low, high = arguments
        block = builder.load(
            vector_at(context, builder, signature.args[0], keys, first, _KEYS), align=2
        )
        above_low = builder.sub(block, repeated(builder, low, _KEYS))
        span = repeated(builder, builder.sub(high, low), _KEYS)
        return builder.bitcast(builder.icmp_unsigned("<=", above_low, span), ir.IntType(KEY_BLOCK))

    return types.uint64(keys, types.int64, types.int64, types.int64), generate


@intrinsic
def count_smaller(typing_context: Any, values: Any, first: Any, value: Any) -> Any:
    """How many of the RANK_BLOCK values from `first` on are below `value`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, first, value = arguments
        block = builder.load(
            vector_at(context, builder, signature.args[0], values, first, _VALUES), align=8
        )
        smaller = builder.fcmp_ordered("<", block, repeated(builder, value, _VALUES))
        count = builder.ctpop(builder.bitcast(smaller, ir.IntType(RANK_BLOCK)))
        return builder.zext(count, ir.IntType(64))

    return types.int64(values, types.int64, types.float64), generate
