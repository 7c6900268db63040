"""What every algorithm may ask of a device, and how work is split into slices and read ahead."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numba
import numpy as np

from gpunorm.base.settings import ThreadPool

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


def ahead(items: Iterable[Item]) -> Generator[Item, None, None]:
    """The items, none of which is None. While one is in use, a thread produces the next."""
    remaining = iter(items)
    with background() as pool:
        pending = pool.submit(next, remaining, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, remaining, None)
            yield item


def background() -> ThreadPool:
    """One more thread, which maps on as many threads as its caller. Each has its own number."""
    return ThreadPool(1, initializer=numba.set_num_threads, initargs=(numba.get_num_threads(),))


def slices_of(n_items: int, most: int) -> list[slice]:
    """The fewest slices of at most `most` items, of nearly equal length."""
    n_slices = -(-n_items // max(most, 1))
    return [slice(i * n_items // n_slices, (i + 1) * n_items // n_slices) for i in range(n_slices)]


def slices_within(costs: np.ndarray, budget: float, most: int | None = None) -> list[slice]:
    """Slices of at most `most` items, whose costs add up to at most the budget.

    An item over the budget stands alone.
    """
    return slices_by_spending(offsets_of(costs).item, len(costs), budget, most)


def slices_by_spending(
    spent: Callable[[int], int], n_items: int, budget: float, most: int | None = None
) -> list[slice]:
    """As `slices_within`, where the first n items cost `spent(n)` together."""
    slices, start = [], 0
    while start < n_items:
        stops = range(start + 2, min(n_items, start + (most or n_items)) + 1)
        stop = start + 1 + bisect_right(stops, spent(start) + budget, key=spent)
        slices.append(slice(start, stop))
        start = stop
    return slices


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of the consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets
