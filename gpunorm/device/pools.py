"""A memory pool over another allocator than CuPy's own, such as RMM in rapids-singlecell."""

from typing import Any

CUDA_ERROR_MEMORY_ALLOCATION = 2
SMALLEST_PROBE = 1 << 20


def current_pool(cupy: Any) -> Any:
    """The pool behind this thread's allocator, or None if that is a plain function."""
    pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
    return pool if hasattr(pool, "get_limit") else None


class BorrowedPool:
    """Keeps freed blocks for one call, since each allocation could otherwise wait for the GPU.

    They go back to the allocator when the pool does.
    """

    def __init__(self, cupy: Any) -> None:
        self._cuda, self._allocate = cupy.cuda, cupy.cuda.get_allocator()
        self._capacity: int | None = None
        # Not a method of this object, which would keep the pool alive in a cycle.
        self._pool = cupy.cuda.MemoryPool(_failing_as_cupy_does(cupy, self._allocate))

    def malloc(self, size: int) -> Any:
        return self._pool.malloc(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def spare_bytes(self, most: float) -> int:
        """What the allocator can still give from a pool of its own, unseen by the driver."""
        if self._capacity is None:
            self._capacity = self._largest_block(most) + self._pool.total_bytes()
        return max(self._capacity - self._pool.total_bytes(), 0)

    def _largest_block(self, most: float) -> int:
        """No allocator tells, so on a nearly full card, blocks of doubling size are tried."""
        free, total = self._cuda.runtime.memGetInfo()
        largest, size = 0, max(2 * free, SMALLEST_PROBE)
        while free < total // 4 and size <= min(total, most):
            try:
                self._allocate(size)
            except (MemoryError, RuntimeError):
                break
            largest, size = size, 2 * size
        return largest


def _failing_as_cupy_does(cupy: Any, allocate: Any) -> Any:
    """On that error, a pool hands back its free blocks and tries again."""

    def malloc(size: int) -> Any:
        try:
            return allocate(size)
        except MemoryError as error:
            raise cupy.cuda.runtime.CUDARuntimeError(CUDA_ERROR_MEMORY_ALLOCATION) from error

    return malloc
