"""Runs the product's CUDA path, kernels and CuPy calls alike, on the CPU.

`namespace`, `array` and `sparse` put NumPy storage behind CuPy's rules. `build` compiles an
unchanged `.cu` file with g++ against the headers in `native/`, where each CUDA thread is a fiber,
and `kernel` launches it. `streams` delays asynchronous copies, and `allocators` has the pools and
the choice between two GPUs.
Not emulated: GPU rounding and flushing to zero, and speed.
"""

import platform
import shutil
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpunorm.device import CudaDevice
from tests.emulator.errors import CompileError, KernelFault, OutOfMemoryError

if TYPE_CHECKING:  # it imports CuPy, without which the other tests must still run
    from tests.emulator.kernel import Order

__all__ = [
    "CompileError",
    "KernelFault",
    "OutOfMemoryError",
    "emulated_device",
    "unavailable_reason",
]


def unavailable_reason() -> str | None:
    """Why the emulator cannot run here, or None if it can."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the CUDA emulator needs Linux on x86-64"
    if shutil.which("g++") is None:
        return "the CUDA emulator needs g++"
    if find_spec("cupy") is None:
        return "the CUDA emulator needs CuPy, against which it checks names and keywords"
    return None


def emulated_device(
    *, checked: bool = True, free_bytes: int = 8 << 30, order: "Order" = "forward"
) -> CudaDevice:
    """A new CUDA device with empty memory.

    With `checked`, kernels raise `KernelFault` on a race, a stray access or undefined behaviour.
    Without, they are many times faster, and a stray access can crash Python. `order` is the order
    in which blocks, warps and lanes take their turns, and so the order of atomics.
    """
    # Imported here because they import CuPy.
    from tests.emulator.namespace import EmulatedCupy
    from tests.emulator.sparse import sparse_module

    cupy = EmulatedCupy(checked=checked, free_bytes=free_bytes, order=order)
    return CudaDevice(cupy, sparse_module(cupy.memory))
