"""CuPy's memory pools, and what each thread has made current: a GPU and an allocator."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tests.emulator.errors import CUDARuntimeError, OutOfMemoryError


@dataclass(eq=False)
class Block:
    """Memory that is given back when nothing refers to it."""

    size: int
    release: Callable[[], None]
    device_id: int = 0
    ptr = 0

    def __del__(self) -> None:
        self.release()


@dataclass
class UnownedMemory:
    ptr: int
    size: int
    owner: Any
    device_id: int


@dataclass
class MemoryPointer:
    mem: UnownedMemory
    offset: int


#: A pool of CuPy's that is dropped frees nothing. Only `free_all_blocks` does.
_POOLS_WITH_BLOCKS: list["MemoryPool"] = []


class MemoryPool:
    """Hands a freed block out again whole, where CuPy's would also split it."""

    def __init__(self, allocator: Callable[[int], Block], *, keeps_blocks: bool = True) -> None:
        self._allocator, self._keeps_blocks = allocator, keeps_blocks
        self._free: list[Block] = []
        self._used = self._limit = 0
        if keeps_blocks:
            _POOLS_WITH_BLOCKS.append(self)

    def malloc(self, size: int) -> Block:
        if self._limit and self._used + size > self._limit:
            raise OutOfMemoryError(
                f"Out of memory allocating {size:,} bytes: the limit is reached."
            )
        if fitting := [block for block in self._free if size <= block.size <= 2 * size]:
            self._free.remove(block := fitting[0])
        else:
            block = self._new_block(size)
        self._used += block.size

        def release() -> None:
            self._used -= block.size
            self._free += [block] * self._keeps_blocks

        return Block(size, release, block.device_id)

    def _new_block(self, size: int) -> Block:
        for _ in range(2):
            try:
                return self._allocator(size)
            except CUDARuntimeError:
                self.free_all_blocks()
        raise OutOfMemoryError(
            f"Out of memory allocating {size:,} bytes (allocated so far: {self._used:,} bytes)."
        )

    def free_all_blocks(self) -> None:
        self._free = []

    def free_bytes(self) -> int:
        return sum(block.size for block in self._free)

    def used_bytes(self) -> int:
        return self._used

    def total_bytes(self) -> int:
        return self._used + self.free_bytes()

    def get_limit(self) -> int:
        return self._limit

    def set_limit(self, size: int) -> None:
        self._limit = size


class Current(threading.local):
    gpu = 0
    allocator: Any = None

    @contextmanager
    def using(self, name: str, value: Any) -> Iterator[None]:
        previous = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, previous)
