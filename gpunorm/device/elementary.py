"""Logarithms and exponentials made of plain arithmetic, so that Numba's loops vectorize.

Calls into the C library do not, and take five to ten times as long. Each function works in the
precision of its argument, to within a few units in the last place. They exist only inside kernels.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from gpunorm.device.jit import INLINED, inlined

f32 = np.float32
LOG_2 = float(np.log(2))
# Adding a small integer to the bits of one of these floats adds it to its value.
CARRIER_64, CARRIER_32 = 1.5 * 2.0**52, 1.5 * 2.0**23


def log(x: Any) -> Any:
    """For positive, normal x."""
    raise NotImplementedError


@overload(log, jit_options=INLINED, strict=False)
def _log_for(x: Any) -> Any:
    return _log_32 if x == types.float32 else _log_64


def _log_64(x: float) -> Any:
    bits = np.float64(x).view(np.int64)
    exponent = (bits - np.float64(0.5**0.5).view(np.int64)) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # from sqrt(1/2) to sqrt(2)
    carried = np.int64(np.float64(CARRIER_64).view(np.int64) + exponent).view(np.float64)
    # log m = 2 artanh(s)
    s = (mantissa - 1) / (mantissa + 1)
    s2 = s * s
    s4 = s2 * s2
    even = 2 / 3 + s4 * (2 / 7 + s4 * (2 / 11 + s4 * (2 / 15 + s4 * (2 / 19))))
    odd = 2 / 5 + s4 * (2 / 9 + s4 * (2 / 13 + s4 * (2 / 17)))
    return (carried - CARRIER_64) * LOG_2 + (2 * s + s * s2 * (even + s2 * odd))


def _log_32(x: float) -> Any:
    bits = f32(x).view(np.int32)
    scale_bits = np.int32((bits - f32(0.5**0.5).view(np.int32)) & -(1 << 23))  # exponent * 2^23
    mantissa = np.int32(bits - scale_bits).view(np.float32)
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    s2 = s * s
    series = f32(2) + s2 * (f32(2 / 3) + s2 * (f32(2 / 5) + s2 * (f32(2 / 7) + s2 * f32(2 / 9))))
    return f32(scale_bits) * f32(LOG_2 / 2**23) + s * series


@inlined
def log1p(x: Any) -> Any:
    """For x > -1."""
    rounded = f32(1) + x
    return log(rounded) + (x - (rounded - f32(1))) / rounded


@inlined
def exp(x: Any) -> Any:
    """For float32 x from -80 to 80."""
    carried = x * f32(1 / LOG_2) + f32(CARRIER_32)
    power = carried - f32(CARRIER_32)
    # log 2 in two parts, the first so short that its multiples are exact.
    r = x - power * f32(0.693359375) - power * f32(LOG_2 - 0.693359375)
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail)))
    scale_bits = np.int32(f32(carried).view(np.int32) << 23)
    return np.int32(f32(series).view(np.int32) + scale_bits).view(np.float32)


@intrinsic
def add_in_any_order(typing_context: Any, total: Any, term: Any) -> Any:
    """Lets a sum vectorize, in a loop whose other arithmetic must keep its order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=["reassoc", "nsz"])

    return total(total, total), generate
