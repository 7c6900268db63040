"""Accounts for an emulated device's memory, the bytes that enter and leave it, and its work."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.emulator.allocators import Block, Current, MemoryPool
from tests.emulator.errors import CUDARuntimeError, OutOfMemoryError

# CuPy's pool rounds every allocation up to this.
ALLOCATION_UNIT = 512


@dataclass
class Transfers:
    """Bytes copied so far."""

    to_device: int = 0
    to_host: int = 0
    #: The part of `to_device` that came from our pinned buffers, while the host went on.
    pinned: int = 0
    #: The part that came from pageable memory. Each such copy waits for all queued work.
    pageable: int = 0


@dataclass
class Work:
    """Calls so far, each of which costs microseconds however small its arrays are."""

    #: Of our own kernels.
    launches: int = 0
    #: CuPy's functions, operators, and indexing by arrays.
    operations: int = 0
    #: Copies to the host, and operations whose result has a size that the host must wait for.
    synchronizations: int = 0
    uploads: int = 0


class Memory:
    """Two GPUs share it. Each array belongs to the one that was current when it was made."""

    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.used_bytes = 0
        self.peak_bytes = 0
        self.transfers = Transfers()
        self.work = Work()
        self.n_allocations = 0
        self.current = Current()
        self.default_pool = MemoryPool(self.malloc, keeps_blocks=False)
        self.allocator = self.default_pool.malloc
        #: For each allocation: a reference that frees it, its block and its GPU.
        self._owners: dict[int, tuple[weakref.ref, Block, int]] = {}

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.used_bytes

    def count_upload(self, size: int) -> None:
        self.transfers.to_device += size
        self.work.uploads += 1

    def count_download(self, size: int) -> None:
        self.transfers.to_host += size
        self.work.synchronizations += 1

    def require(self, size: int) -> None:
        if size > self.total_bytes:
            raise OutOfMemoryError(
                f"Out of memory allocating {size:,} bytes "
                f"(allocated so far: {self.used_bytes:,} bytes)."
            )

    def malloc(self, size: int) -> Block:
        """Stands for `cudaMalloc`."""
        if size > self.free_bytes:
            raise CUDARuntimeError("out of memory")
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        self.n_allocations += 1

        def release() -> None:
            self.used_bytes -= size

        return Block(size, release, self.current.gpu)

    def get_allocator(self) -> Callable[[int], Block]:
        return self.current.allocator or self.allocator

    def set_allocator(self, allocator: Callable[[int], Block] | None) -> None:
        self.allocator = allocator or self.malloc

    def track(self, storage: np.ndarray) -> None:
        """Count the allocation behind an array, once, for as long as any view of it lives."""
        if (key := id(owner := _owner_of(storage))) not in self._owners:
            block = self.get_allocator()(-(-owner.nbytes // ALLOCATION_UNIT) * ALLOCATION_UNIT)
            reference = weakref.ref(owner, lambda _: self._owners.pop(key))
            self._owners[key] = reference, block, self.current.gpu

    def gpu_of(self, storage: np.ndarray) -> int:
        return self._owners[id(_owner_of(storage))][2]


def _owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
