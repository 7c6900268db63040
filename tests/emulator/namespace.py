"""Stands for the `cupy` module: NumPy's functions under CuPy's names, keywords and rules."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, get_args

import cupy
import numpy as np

from tests.emulator.allocators import MemoryPointer, MemoryPool, UnownedMemory
from tests.emulator.array import DeviceArray, apply_ufunc, compute, operand, unwrap
from tests.emulator.calls import check_call
from tests.emulator.cublas import CUDA_R_32F, cublas_module
from tests.emulator.differences import REPLACEMENTS
from tests.emulator.errors import CUDARuntimeError, OutOfMemoryError
from tests.emulator.kernel import Order, RawModule
from tests.emulator.memory import Memory
from tests.emulator.streams import PinnedMemory, Stream

SUBMODULES = {"fft", "linalg"}
#: Their first argument is a shape.
ALLOCATORS = {"empty", "full", "ones", "zeros"}
#: Their first argument is a list of arrays.
JOINERS = {"column_stack", "concatenate", "dstack", "hstack", "stack", "vstack"}
#: What CuPy's `ufunc.at` has atomics for.
SCATTER_DTYPES = {
    "add": {"int32", "int64", "uint32", "uint64", "float16", "float32", "float64"},
    "maximum": {"int32", "uint32", "uint64", "float32", "float64"},
    "minimum": {"int32", "uint32", "uint64", "float32", "float64"},
}


class Ufunc:
    """Has no `reduceat`: CuPy's subtracts cumulative sums, losing precision and spreading NaN."""

    def __init__(self, real: Any, host: np.ufunc, memory: Memory) -> None:
        self._real = real
        self._host = host
        self._memory = memory

    def __call__(self, *operands: Any, **kwargs: Any) -> Any:
        check_call(self._real, operands, kwargs)
        return apply_ufunc(self._memory, self._host, *operands, **kwargs)

    def outer(self, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        return compute(self._memory, self._host.outer, operand(a), operand(b))

    def at(self, a: DeviceArray, indices: Any, b: Any) -> None:
        name = self._host.__name__
        if a.dtype.name not in SCATTER_DTYPES.get(name, ()):
            raise TypeError(f"CuPy's {name}.at does not support {a.dtype}")
        compute(self._memory, self._host.at, a, indices, operand(b))


class Namespace:
    """Has the names that a module of CuPy and its twin in NumPy both have."""

    def __init__(self, real: ModuleType, host: ModuleType, memory: Memory) -> None:
        self._real = real
        self._host = host
        self.memory = memory

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = self._emulate(name, getattr(self._real, name), getattr(self._host, name))
        setattr(self, name, member)
        return member

    def _emulate(self, name: str, real: Any, host: Any) -> Any:
        if isinstance(real, ModuleType):
            if name not in SUBMODULES:  # `random` above all: draws are made on the host
                raise AttributeError(f"cupy.{name} is not emulated")
            return Namespace(real, host, self.memory)
        if real is host or not callable(host):  # dtypes, constants, `finfo` and the like
            return host
        if isinstance(host, np.ufunc):
            return Ufunc(real, host, self.memory)
        path = f"{self._host.__name__}.{name}".removeprefix("numpy.")
        return partial(self._call, path, real, REPLACEMENTS.get(path, host))

    def _call(
        self, path: str, real: Any, host: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        check_call(real, args, kwargs)
        if path in ALLOCATORS:
            # Before NumPy tries, since the host may not have that much either.
            self.memory.require(_element_count(args[0] if args else kwargs["shape"]))
        elif path in JOINERS:
            if not all(isinstance(part, DeviceArray) for part in args[0]):
                raise TypeError(f"a host value in cupy.{path}")
        elif args and isinstance(args[0], list | tuple):
            raise TypeError(f"cupy.{path} takes an array, not a host {type(args[0]).__name__}")
        result = compute(self.memory, host, *args, **kwargs)
        if path == "linalg.eigh":  # cuSOLVER's workspace, which lives beside the result
            self.memory.track(np.empty(3 * args[0].nbytes, np.uint8))
        return result


class EmulatedCupy(Namespace):
    """`memory`, `transfers` and `work` are not CuPy's; they are there for tests to read."""

    ndarray = DeviceArray

    def __init__(self, *, checked: bool, free_bytes: int, order: Order) -> None:
        if order not in get_args(Order):
            raise ValueError(f"order must be one of {get_args(Order)}, not {order!r}")
        memory = Memory(free_bytes)
        super().__init__(cupy, np, memory)
        self.transfers, self.work = memory.transfers, memory.work
        self.RawModule = partial(RawModule, checked=checked, order=order, work=memory.work)
        properties = {"name": b"Emulated GPU", "totalGlobalMem": free_bytes}
        current_stream = Stream()
        self.cuda = SimpleNamespace(
            Device=partial(memory.current.using, "gpu"),
            MemoryPointer=MemoryPointer,
            MemoryPool=MemoryPool,
            UnownedMemory=UnownedMemory,
            cublas=cublas_module(memory),
            device=SimpleNamespace(get_compute_capability=lambda: "90", get_cublas_handle=int),
            get_allocator=memory.get_allocator,
            set_allocator=memory.set_allocator,
            using_allocator=partial(memory.current.using, "allocator"),
            Stream=Stream,
            alloc_pinned_memory=PinnedMemory,
            get_current_stream=lambda: current_stream,
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            runtime=SimpleNamespace(
                CUDA_R_32F=CUDA_R_32F,
                deviceSynchronize=lambda: None,
                getDevice=lambda: memory.current.gpu,
                setDevice=partial(setattr, memory.current, "gpu"),
                CUDARuntimeError=CUDARuntimeError,
                getDeviceProperties=lambda device: properties,
                memGetInfo=lambda: (memory.free_bytes, memory.total_bytes),
            ),
        )

    def get_default_memory_pool(self) -> MemoryPool:
        """A pool that hands every freed block straight back to the device."""
        return self.memory.default_pool

    def array(
        self, obj: Any, dtype: Any = None, copy: bool | None = True, order: Any = "K"
    ) -> DeviceArray:
        if isinstance(obj, DeviceArray) and not obj.is_on_current_gpu:  # CuPy makes a copy here
            return DeviceArray(np.array(unwrap(obj), dtype, order=order), self.memory)
        if _is_on_device(obj):
            return compute(self.memory, np.array, obj, dtype, copy=copy, order=order)
        return upload(np.asarray(obj, dtype, order), self.memory)

    def asarray(self, a: Any, dtype: Any = None, order: Any = None) -> DeviceArray:
        return self.array(a, dtype, copy=None, order=order or "K")

    def asnumpy(self, a: Any) -> np.ndarray:
        return a.get() if isinstance(a, DeviceArray) else np.asarray(a)


def upload(host: np.ndarray, memory: Memory) -> DeviceArray:
    copy = DeviceArray(host.copy("K"), memory)
    memory.count_upload(host.nbytes)
    return copy


def _is_on_device(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_is_on_device(part) for part in value)
    return isinstance(value, DeviceArray)


def _element_count(shape: Any) -> int:
    return math.prod(np.atleast_1d(unwrap(shape)).tolist())
