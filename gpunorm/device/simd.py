"""Pieces that let Numba's loops vectorize and make the most of the processor's cache.

The logarithms and the exponential are plain arithmetic, since calls into the C library do not
vectorize, and take five to ten times as long. Each works in the precision of its argument, to
within a few units in the last place. They exist only inside kernels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, overload

from gpunorm.device.base import Array
from gpunorm.device.jit import INLINED, inlined, kernel

f32 = np.float32
LOG_2 = float(np.log(2))
# Adding a small integer to the bits of one of these floats adds it to its value.
CARRIER_64, CARRIER_32 = 1.5 * 2.0**52, 1.5 * 2.0**23
CACHE_LINE = 64
#: A cache line holds so many of a row's genes, and most often of its values.
ENTRIES_PER_LINE = CACHE_LINE // 4


@inlined
def log_ratio(above: Any, below: Any, difference: Any) -> Any:
    """log(above / below) in one division, for normal numbers of one sign. Near 0, it is as accurate
    as the caller's `difference`, which is above - below."""
    scaled, log_scale = _scaled_toward(above, below)
    s = (difference if log_scale == f32(0) else above - scaled) / (above + scaled)
    return log_scale + _twice_artanh(s)


@inlined
def log(x: Any) -> Any:
    """The natural logarithm of a positive, normal x."""
    return log_ratio(x, f32(1), x - f32(1))


@inlined
def log1p(x: Any) -> Any:
    """log(1 + x), for x > -1."""
    return log_ratio(f32(1) + x, f32(1), x)


@inlined
def exp(x: Any) -> Any:
    """The exponential of a float32 x from -80 to 80."""
    carried = x * f32(1 / LOG_2) + f32(CARRIER_32)
    power = carried - f32(CARRIER_32)
    # log 2 in two parts, the first so short that its multiples are exact.
    r = x - power * f32(0.693359375) - power * f32(LOG_2 - 0.693359375)
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail)))
    scale_bits = np.int32(f32(carried).view(np.int32) << 23)
    return np.int32(f32(series).view(np.int32) + scale_bits).view(np.float32)


def _scaled_toward(target: Any, value: Any) -> Any:
    """The value times the power of 2 that brings it nearest the target, and that power's log."""
    raise NotImplementedError


def _twice_artanh(s: Any) -> Any:
    """log((1 + s) / (1 - s)), for |s| up to 0.2."""
    raise NotImplementedError


@overload(_scaled_toward, jit_options=INLINED, strict=False)
def _scaled_toward_for(target: Any, value: Any) -> Any:
    return _scaled_toward_32 if target == value == types.float32 else _scaled_toward_64


@overload(_twice_artanh, jit_options=INLINED, strict=False)
def _twice_artanh_for(s: Any) -> Any:
    return _twice_artanh_32 if s == types.float32 else _twice_artanh_64


def _scaled_toward_64(target: float, value: float) -> Any:
    bits = np.float64(value).view(np.int64)
    exponent = (np.float64(target).view(np.int64) - bits + (1 << 51)) >> 52
    carried = np.int64(np.float64(CARRIER_64).view(np.int64) + exponent).view(np.float64)
    return np.int64(bits + (exponent << 52)).view(np.float64), (carried - CARRIER_64) * LOG_2


def _scaled_toward_32(target: float, value: float) -> Any:
    bits = f32(value).view(np.int32)
    shift = np.int32((f32(target).view(np.int32) - bits + (1 << 22)) & -(1 << 23))
    return np.int32(bits + shift).view(np.float32), f32(shift) * f32(LOG_2 / 2**23)


def _twice_artanh_64(s: float) -> Any:
    s2 = s * s
    s4 = s2 * s2
    even = 2 / 3 + s4 * (2 / 7 + s4 * (2 / 11 + s4 * (2 / 15 + s4 * (2 / 19))))
    odd = 2 / 5 + s4 * (2 / 9 + s4 * (2 / 13 + s4 * (2 / 17 + s4 * (2 / 21))))
    return 2 * s + s * s2 * (even + s2 * odd)


def _twice_artanh_32(s: float) -> Any:
    s2 = s * s
    tail = f32(2 / 5) + s2 * (f32(2 / 7) + s2 * f32(2 / 9))
    return s * (f32(2) + s2 * (f32(2 / 3) + s2 * tail))


class Emitter:
    """Emits the instructions of one intrinsic, whose arguments it knows by number.

    Positions are flat ones, in contiguous arrays.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context, self.builder = context, builder
        self.types, self.arguments = signature.args, arguments

    def pointer(self, array: int, first: Any, kind: Any) -> Any:
        of_array = self.context.make_array(self.types[array])
        data = of_array(self.context, self.builder, self.arguments[array]).data
        return self.builder.bitcast(self.builder.gep(data, [first]), kind.as_pointer())

    def load(self, array: int, first: Any, kind: Any) -> Any:
        return self.builder.load(self.pointer(array, first, kind), align=1)

    def store(self, vector: Any, array: int, first: Any) -> None:
        self.builder.store(vector, self.pointer(array, first, vector.type), align=1)

    def add_product(self, target: Any, scalar: Any, vector: Any) -> None:
        """Adds to the vector at a pointer."""
        builder, fused = self.builder, ["contract"]
        product = builder.fmul(everywhere(builder, scalar, vector.type), vector, flags=fused)
        added = builder.fadd(builder.load(target, align=4), product, flags=fused)
        builder.store(added, target, align=4)

    def call(self, name: str, result: Any, *operands: Any) -> Any:
        kind = operands[0].type
        suffix = f"v{kind.count}{kind.element.intrinsic_name}"
        signature = ir.FunctionType(result, [each.type for each in operands])
        function = get_or_insert_function(self.builder.module, signature, f"llvm.{name}.{suffix}")
        return self.builder.call(function, operands)

    def less(self, left: Any, right: Any) -> Any:
        if isinstance(left.type.element, ir.IntType):
            return self.builder.icmp_signed("<", left, right)
        return self.builder.fcmp_ordered("<", left, right)

    def bits(self, flags: Any) -> Any:
        packed = self.builder.bitcast(flags, ir.IntType(flags.type.count))
        return self.builder.zext(packed, ir.IntType(64))


def written_by(write: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic's code, from `write(emitter, builder, *arguments)`."""
    return lambda *call: write(Emitter(*call), call[1], *call[3])


@intrinsic
def add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    """Lets a sum vectorize, in a loop whose other arithmetic must keep its order."""
    add = written_by(lambda _, builder, *terms: builder.fadd(*terms, flags=["reassoc", "nsz"]))
    return total(total, total), add


@intrinsic
def add_pair(_: Any, sums: Any, row: Any, first: Any, second: Any) -> Any:
    """sums[row] += first, second; as one vector of a table in float64."""

    def write(emit: Emitter, builder: Any, _: Any, row: Any, first: Any, second: Any) -> None:
        pair, at = ir.VectorType(ir.DoubleType(), 2), builder.add(row, row)
        terms = builder.insert_element(everywhere(builder, first, pair), second, row.type(1))
        emit.store(builder.fadd(emit.load(0, at, pair), terms), 0, at)

    return types.void(sums, types.uint64, types.float64, types.float64), written_by(write)


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.uint64), written_by(lambda _, builder, bits: builder.ctpop(bits))


def repeated(builder: Any, scalar: Any, kind: Any) -> Any:
    """A vector with the scalar, narrowed if need be, in every lane."""
    return everywhere(builder, builder.trunc(scalar, kind.element), kind)


def everywhere(builder: Any, scalar: Any, kind: Any) -> Any:
    """A vector with a scalar of the lanes' own type in every lane."""
    blank = ir.Constant(kind, None)
    single = builder.insert_element(blank, scalar, ir.IntType(32)(0))
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), kind.count), None)
    return builder.shuffle_vector(single, blank, first_lane)


@kernel
def aligned(length: int, dtype: Any) -> Array:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    spare = np.empty(length + CACHE_LINE, dtype)
    first = -np.int64(spare.ctypes.data) % CACHE_LINE // spare.itemsize
    return spare[first : first + length]


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Asks for an entry to be brought into the cache. It may lie beyond the array."""

    def write(emit: Emitter, builder: Any, _: Any, position: Any) -> None:
        address, word = emit.pointer(0, position, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, second_level, of_data = word(0), word(2), word(1)
        builder.call(function, [address, for_reading, second_level, of_data])

    return types.void(array, types.int64), written_by(write)
