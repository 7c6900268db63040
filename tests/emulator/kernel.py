"""Stands for `cupy.RawModule` and its kernels, with the checks that CuPy leaves out."""

import ctypes
import itertools
import math
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tests.emulator.array import POINTED_TO
from tests.emulator.build import SOURCE_NAME, build_kernel
from tests.emulator.errors import KernelFault
from tests.emulator.isolation import IsolatedArrays
from tests.emulator.memory import Work
from tests.emulator.structures import Fault, Launch, Parameter

Order: TypeAlias = Literal["forward", "reverse", "shuffled"]

WARP_SIZE = 32
MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_SHARED_BYTES = 48 << 10
# Not a power of two, or the tops of all stacks would compete for the same cache lines.
STACK_BYTES = (64 << 10) + 320

_stacks = np.empty(MAX_THREADS * STACK_BYTES, np.uint8)
# All kernels share the stacks and the isolation arena.
_one_launch_at_a_time = threading.Lock()


class RawModule:
    def __init__(
        self,
        *,
        code: str,
        options: tuple[str, ...] = (),
        name_expressions: Sequence[str] = (),
        checked: bool,
        order: Order,
        work: Work,
    ) -> None:
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self._code = code
        self._names = tuple(name_expressions)
        self._checked = checked
        self._order = order
        self._work = work

    def get_function(self, name: str) -> "Kernel":
        if name not in self._names:
            raise ValueError(f"{name} is not among the module's name expressions")
        return Kernel(self._code, name, checked=self._checked, order=self._order, work=self._work)


class Kernel:
    def __init__(self, source: str, name: str, *, checked: bool, order: Order, work: Work) -> None:
        self._source = source
        self._name = name
        self._checked = checked
        self._order = order
        self._work = work
        self._path = build_kernel(source, name, checked=checked)
        self._library = ctypes.CDLL(str(self._path))
        self._library.run_grid.restype = ctypes.POINTER(Fault)
        self._library.kernel_parameters.restype = ctypes.POINTER(Parameter)
        listed = self._library.kernel_parameters()
        self._parameters = list(itertools.takewhile(lambda parameter: parameter.size, listed))
        #: Of each argument. A scalar or a pointer is laid out as a structure of one field.
        self._layouts = [
            np.dtype([("", field.stored_dtype) for field in fields], align=True)
            for _, fields in itertools.groupby(self._parameters, lambda each: each.position)
        ]
        with _one_launch_at_a_time:
            self._static_shared_bytes = self._library.static_shared_bytes() if checked else 0

    def __call__(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: tuple[Any, ...],
        *,
        shared_mem: int = 0,
    ) -> None:
        self._check_sizes(grid, block, shared_mem)
        self._work.launches += 1
        values = self._host_values(args)
        orders = [self._turns(n) for n in (math.prod(grid), block[0] // WARP_SIZE, WARP_SIZE)]
        launch = Launch(
            grid=(*grid, 1, 1)[:3],
            threads=block[0],
            shared_bytes=shared_mem,
            block_order=orders[0].ctypes.data,
            warp_order=orders[1].ctypes.data,
            lane_order=orders[2].ctypes.data,
            stacks=_stacks.ctypes.data,
            stack_bytes=STACK_BYTES,
        )
        with _one_launch_at_a_time:
            if self._checked:
                self._run_isolated(launch, values)
            else:
                arrays = [value for value in values if isinstance(value, np.ndarray)]
                self._run(launch, values, [array.ctypes.data for array in arrays])

    def _check_sizes(self, grid: tuple[int, ...], block: tuple[int, ...], shared: int) -> None:
        within_limits = all(0 < size <= limit for size, limit in zip(grid, MAX_GRID, strict=False))
        if not (1 <= len(grid) <= 3 and within_limits):
            raise ValueError(f"{self._name}: invalid grid {grid}")
        if math.prod(block[1:]) != 1 or block[0] not in range(32, MAX_THREADS + 1, WARP_SIZE):
            raise ValueError(f"{self._name}: invalid block {block}; it must be 1 to 32 whole warps")
        if not 0 <= shared <= MAX_SHARED_BYTES - self._static_shared_bytes:
            raise ValueError(
                f"{self._name}: {self._static_shared_bytes} static and {shared} dynamic bytes of "
                f"shared memory do not fit in {MAX_SHARED_BYTES}"
            )

    def _host_values(self, arguments: tuple[Any, ...]) -> list[np.ndarray | np.generic]:
        """Each array's storage and each scalar, once it is seen to match its parameter."""
        if len(arguments) != len(self._layouts):
            raise TypeError(
                f"{self._name} takes {len(self._layouts)} arguments, not {len(arguments)}"
            )
        values, fields = [], [self._fields(*each) for each in enumerate(arguments)]
        for parameter in self._parameters:
            where = f"{self._name}: argument {parameter.position}"
            value = arguments[parameter.position]
            if parameter.is_field:
                value = next(fields[parameter.position])
                if parameter.is_pointer and (value := POINTED_TO.get(int(value))) is None:
                    raise ValueError(f"{where} points to no living device array")
            if parameter.is_pointer:
                if not getattr(value, "is_on_current_gpu", True):
                    raise ValueError(f"{where} is on another GPU than the current one")
                value = getattr(value, "_storage", None)
                if value is None or not value.flags.c_contiguous:
                    raise TypeError(f"{where} must be a C-contiguous device array")
            elif not isinstance(value, np.generic):
                raise TypeError(f"{where} must be a NumPy scalar, whose width is plain")
            if value.dtype != parameter.dtype:
                raise TypeError(f"{where} must be {parameter.dtype}, not {value.dtype}")
            values.append(value)
        return values

    def _fields(self, position: int, structure: Any) -> Iterator[np.generic]:
        layout = self._layouts[position]
        if (
            not isinstance(structure, np.ndarray)
            or structure.size != 1
            or structure.dtype != layout
        ):
            raise TypeError(
                f"{self._name}: argument {position} must be a host array of one {layout}"
            )
        yield from structure.flat[0]

    def _turns(self, count: int) -> np.ndarray:
        if self._order == "shuffled":
            return np.random.default_rng(count).permutation(count)
        return np.arange(count) if self._order == "forward" else np.arange(count - 1, -1, -1)

    def _run_isolated(self, launch: Launch, values: list[Any]) -> None:
        isolated = IsolatedArrays(
            [value for value in values if isinstance(value, np.ndarray)],
            [parameter.is_writable for parameter in self._parameters if parameter.is_pointer],
        )
        launch.buffers = ctypes.addressof(isolated.buffers)
        launch.buffer_count = len(isolated.buffers)
        launch.cell_count = isolated.cell_count
        self._run(launch, values, [buffer.begin for buffer in isolated.buffers])
        isolated.copy_back()

    def _run(self, launch: Launch, values: list[Any], array_addresses: list[int]) -> None:
        addresses = iter(array_addresses)
        words = (next(addresses) if isinstance(value, np.ndarray) else value for value in values)
        packed = [
            np.array(tuple(itertools.islice(words, len(each))), each) for each in self._layouts
        ]
        arguments = (ctypes.c_void_p * len(packed))(*(each.ctypes.data for each in packed))
        launch.arguments = ctypes.addressof(arguments)
        if fault := self._library.run_grid(ctypes.byref(launch)):
            raise KernelFault(self._describe(fault.contents))

    def _describe(self, fault: Fault) -> str:
        message = (
            f"{self._name}: {fault.what.decode()} "
            f"(block {tuple(fault.block)}, thread {fault.thread})"
        )
        lines = self._lines_of(fault.instruction) if fault.instruction else [fault.line]
        source = dict(enumerate(self._source.splitlines(), start=1))
        return message + "".join(f"\n  {n}: {source[n].strip()}" for n in lines if n in source)

    def _lines_of(self, return_address: int) -> list[int]:
        """The source line of a call, then those of the calls into which it was inlined."""
        command = ["addr2line", "--inlines", "--exe", self._path, hex(return_address - 1)]
        places = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return [int(line) for line in re.findall(rf"{re.escape(SOURCE_NAME)}:(\d+)", places)]
