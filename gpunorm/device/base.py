"""What every algorithm may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numba
import numpy as np

from gpunorm.device.transfers import ahead

# A NumPy or a CuPy array, whichever the device uses.
Array: TypeAlias = Any
Item = TypeVar("Item")
Result = TypeVar("Result")


class Device(ABC):
    #: The kind of device: "cpu" or "cuda".
    kind: str
    #: The array namespace: NumPy or CuPy.
    xp: Any
    #: The matching sparse module: SciPy's or cupyx's.
    sparse: Any

    @abstractmethod
    def describe(self) -> str:
        """The device, in words."""

    @abstractmethod
    def asarray(self, array: Array, dtype: Any = None) -> Array:
        """A host array, or one of this device's, as a C-contiguous array on this device."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """One of this device's arrays as a NumPy array. Synchronizes."""

    @abstractmethod
    def write(self, target: Array, values: Array) -> None:
        """Copy a host array, or one of this device's, into a contiguous array of the same dtype."""

    @abstractmethod
    def download(self, array: Array, target: np.ndarray) -> None:
        """Copy one of this device's arrays into a contiguous host array of the same dtype."""

    @abstractmethod
    def free_bytes(self) -> int:
        """The memory that can still be allocated."""

    @abstractmethod
    def chunk_bytes(self) -> int:
        """The size of the row chunks in which counts are copied or converted."""

    @abstractmethod
    def tile_bytes(self) -> int:
        """The size of the scratch arrays that one item of `map` should aim for."""

    @abstractmethod
    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function to independent items, side by side where that is faster."""

    def current_number(self) -> int | None:
        """Which of the machine's GPUs this thread works on."""
        return None

    def in_use(self, number: int | None) -> AbstractContextManager[object]:
        """During a call or a task, a GPU is current and pools its memory; the CPU keeps threads."""
        return nullcontext()

    def upload(self, array: np.ndarray, dtype: Any) -> Array:
        """As `asarray`, for a large host array."""
        return self.asarray(array, dtype)

    def stream(self, chunks: Iterable[tuple[np.ndarray, ...]]) -> Iterator[tuple[Array, ...]]:
        """Chunks of host arrays as this device's, fetched while earlier ones are in use."""
        return ahead(chunks)

    def launch(self, file: str, kernel: str, *arguments: Any, **options: Any) -> None:
        """Run a CUDA kernel, as `CudaDevice.launch` says. Only `_cuda` modules call this."""
        raise NotImplementedError(f"{self.describe()} runs no CUDA kernels")

    def kernels(self, cpu: ModuleType, cuda: ModuleType) -> Any:
        """This device's half of a pair of modules whose functions have the same signatures."""
        return cuda if self.kind == "cuda" else cpu

    def fetch(self, array: Array, source: "Device") -> Array:
        """An array of the device `source` as one of this device's."""
        return array if source.kind == self.kind else self.asarray(source.to_host(array))


def sum_over(
    device: Device, function: Callable[[Item], Any], items: Sequence[Item], per_thread: int = 1
) -> Any:
    """`sum(device.map(function, items))` for large results: in order, and a few at a time."""
    total, at_once = None, per_thread * numba.get_num_threads()
    for first in range(0, len(items), at_once):
        for result in device.map(function, items[first : first + at_once]):
            if total is None:
                total = result
            else:
                total += result
    return total
