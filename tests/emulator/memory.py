"""Accounts for an emulated device's memory, the bytes that enter and leave it, and its work."""

import weakref
from dataclasses import dataclass

import numpy as np

from tests.emulator.errors import OutOfMemoryError

# CuPy's pool rounds every allocation up to this.
ALLOCATION_UNIT = 512


@dataclass
class Transfers:
    """Bytes copied so far."""

    to_device: int = 0
    to_host: int = 0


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
    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.used_bytes = 0
        self.peak_bytes = 0
        self.transfers = Transfers()
        self.work = Work()
        self._owners: dict[int, weakref.ref] = {}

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
        if size > self.free_bytes:
            raise OutOfMemoryError(
                f"Out of memory allocating {size:,} bytes "
                f"(allocated so far: {self.used_bytes:,} bytes)."
            )

    def track(self, storage: np.ndarray) -> None:
        """Count the allocation behind an array, once, for as long as any view of it lives."""
        owner = storage
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        key = id(owner)
        if key in self._owners:
            return
        size = -(-owner.nbytes // ALLOCATION_UNIT) * ALLOCATION_UNIT
        self.require(size)
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        self._owners[key] = weakref.ref(owner, lambda _: self._release(key, size))

    def _release(self, key: int, size: int) -> None:
        del self._owners[key]
        self.used_bytes -= size
