"""A memory pool over another allocator than CuPy's own, such as RMM in rapids-singlecell."""

import gc
import math
import weakref
from dataclasses import dataclass
from typing import Any

from gpunorm.base.settings import settings

CUDA_ERROR_MEMORY_ALLOCATION = 2
ALLOCATION_UNIT, SMALLEST_PROBE = 512, 1 << 20
#: A result keeps the whole of the block that it gets.
MOST_OVERSIZE = 1.25


def current_pool(cupy: Any) -> Any:
    """The pool behind this thread's allocator, or None if that is a plain function."""
    pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
    return pool if hasattr(pool, "get_limit") else None


@dataclass(eq=False)
class _Block:
    size: int
    #: The allocator takes the memory back when this is dropped.
    pointer: Any


@dataclass
class _Loan:
    """An array's hold on a block, which outlasts the pool if the array is a result."""

    block: _Block
    pool: "weakref.ref[BorrowedPool]"

    def __del__(self) -> None:
        if (pool := self.pool()) is not None:
            pool.free_blocks.append(self.block)


class BorrowedPool:
    """Keeps freed blocks for one call, since each allocation could otherwise wait for the GPU.

    CuPy's own pool would not do: when dropped it frees nothing, and it splits blocks, so that a
    small result would hold on to a large one.
    """

    def __init__(self, cupy: Any) -> None:
        self._cuda, self._allocate = cupy.cuda, cupy.cuda.get_allocator()
        self._capacity: int | None = None
        self._total_bytes = 0
        self.free_blocks: list[_Block] = []

    def malloc(self, size: int) -> Any:
        size, gpu = -(-size // ALLOCATION_UNIT) * ALLOCATION_UNIT, self._cuda.runtime.getDevice()
        fitting = [
            block
            for block in self.free_blocks
            if size <= block.size <= MOST_OVERSIZE * size and block.pointer.device_id == gpu
        ]
        if fitting:
            self.free_blocks.remove(block := min(fitting, key=lambda each: each.size))
        else:
            block = _Block(size, self._new_pointer(size))
            self._total_bytes += size
        loan = _Loan(block, weakref.ref(self))
        memory = self._cuda.UnownedMemory(block.pointer.ptr, size, loan, gpu)
        return self._cuda.MemoryPointer(memory, 0)

    def free_all_blocks(self) -> None:
        while self.free_blocks:
            self._total_bytes -= self.free_blocks.pop().size

    def free_bytes(self) -> int:
        return sum(block.size for block in self.free_blocks)

    def used_bytes(self) -> int:
        return self._total_bytes - self.free_bytes()

    def get_limit(self) -> int:
        return 0

    def spare_bytes(self) -> int:
        """What the allocator can still give from a pool of its own, unseen by the driver."""
        if self._capacity is None:
            self._capacity = self._largest_block() + self._total_bytes
        return max(self._capacity - self._total_bytes, 0)

    def _new_pointer(self, size: int) -> Any:
        if self._total_bytes + size > (settings.gpu_memory or math.inf):
            self.free_all_blocks()
        if (pointer := self._pointer_if_room(size)) is None:
            gc.collect()
            self.free_all_blocks()
            if (pointer := self._pointer_if_room(size)) is None:
                raise self._cuda.memory.OutOfMemoryError(size, self._total_bytes)
        return pointer

    def _pointer_if_room(self, size: int) -> Any:
        try:
            return self._allocate(size)
        except MemoryError:
            return None
        except self._cuda.runtime.CUDARuntimeError as error:
            if error.status != CUDA_ERROR_MEMORY_ALLOCATION:
                raise
            return None

    def _largest_block(self) -> int:
        """No allocator tells, so on a nearly full card, blocks of doubling size are tried."""
        free, total = self._cuda.runtime.memGetInfo()
        largest, size = 0, max(2 * free, SMALLEST_PROBE)
        while free < total // 4 and size <= min(total, settings.gpu_memory or total):
            try:
                self._allocate(size)
            except (MemoryError, RuntimeError):
                break
            largest, size = size, 2 * size
        return largest
