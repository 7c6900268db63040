"""An NVIDIA GPU, through CuPy."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, TooLargeError
from gpunorm.base.settings import in_words, settings
from gpunorm.base.slices import slices_of
from gpunorm.device.base import Array, Device, Item, Result
from gpunorm.device.pools import BorrowedPool, current_pool
from gpunorm.device.signatures import kernel_source, signatures
from gpunorm.device.transfers import uploaded

#: The limit of a grid in its second dimension.
MOST_GRID_ROWS = 65_535
SMALLEST_BUDGET_LEFT = 1 << 18
#: Pinned memory is slow to allocate, and is never paged out.
MOST_BYTES_PER_PIECE, MOST_BYTES_STAGED_WHOLE = 64 << 20, 8 << 20
NO_ROOM = (
    "The GPU has no room for the result of this step, or for its work. Free some of its memory, "
    "or keep the matrix in host memory (see gpunorm.pp.to_host): results then go there too, and "
    "the GPU gets the matrix in parts."
)


class CudaDevice(Device):
    """CuPy's current GPU. `cupy` and `sparse` are the modules `cupy` and `cupyx.scipy.sparse`."""

    kind = "cuda"

    def __init__(self, cupy: Any, sparse: Any) -> None:
        self.xp = cupy
        self.sparse = sparse
        self._compiled: dict[tuple[int, str, str], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process uses its own GPU."""
        from gpunorm.device.selection import resolve_device

        return resolve_device, ("cuda",)

    def describe(self) -> str:
        runtime = self.xp.cuda.runtime
        properties = runtime.getDeviceProperties(runtime.getDevice())
        return f"{properties['name'].decode()} ({properties['totalGlobalMem'] / 2**30:.0f} GiB)"

    def holds(self, matrix: object) -> bool:
        return isinstance(matrix, self.xp.ndarray) or self.sparse.issparse(matrix)

    def number_of(self, matrix: Any) -> int:
        """Of the GPU that holds the matrix."""
        return (matrix.data if self.sparse.issparse(matrix) else matrix).device.id

    def current_number(self) -> int:
        return self.xp.cuda.runtime.getDevice()

    @contextmanager
    def in_use(self, number: int | None) -> Iterator[None]:
        with ExitStack() as stack:
            if number is not None and number >= 0:  # an empty array may be on none
                stack.enter_context(self.xp.cuda.Device(number))
            if current_pool(self.xp) is None:
                stack.enter_context(self.xp.cuda.using_allocator(BorrowedPool(self.xp).malloc))
            try:
                yield
            except self.xp.cuda.memory.OutOfMemoryError as error:
                raise TooLargeError(f"{NO_ROOM} CuPy reports: {error}") from None

    def release(self) -> None:
        """Hands the pool's free blocks back, on each GPU that has worked."""
        for number in {self.current_number(), *(number for number, *_ in self._compiled)}:
            with self.xp.cuda.Device(number):
                for pool in filter(
                    None, (self.xp.get_default_memory_pool(), current_pool(self.xp))
                ):
                    pool.free_all_blocks()

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        if isinstance(array, self.xp.ndarray):
            return self.xp.asarray(array, dtype, order="C")
        host = np.asarray(array, dtype, order="C")
        # `cupy.asarray` does not wait for the GPU, as a plain copy does. But it stages the whole
        # array in pinned host memory, and keeps that pooled.
        if host.nbytes <= MOST_BYTES_STAGED_WHOLE:
            return self.xp.asarray(host, order="C")
        copy = self.xp.empty(host.shape, host.dtype)
        self.write(copy, host)
        return copy

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()

    def write(self, target: Array, values: Array) -> None:
        if isinstance(values, self.xp.ndarray):
            target[...] = values
        else:
            target.set(values)

    def download(self, array: Array, target: np.ndarray) -> None:
        array.get(out=target)

    def upload(self, array: np.ndarray, dtype: Any) -> Array:
        copy = self.xp.empty(array.shape, dtype)
        # Three pieces are on the GPU at a time.
        most = min(MOST_BYTES_PER_PIECE, self.chunk_bytes())
        parts = slices_of(len(array), most // max(copy[:1].nbytes, 1))
        pieces = self.stream((np.asarray(array[part], dtype),) for part in parts)
        for part, (piece,) in zip(parts, pieces, strict=True):
            copy[part] = piece
        return copy

    def stream(self, chunks: Iterable[tuple[np.ndarray, ...]]) -> Iterator[tuple[Array, ...]]:
        return uploaded(self.xp, chunks)

    def free_bytes(self) -> int:
        pool = current_pool(self.xp) or BorrowedPool(self.xp)
        free, used = self.xp.cuda.runtime.memGetInfo()[0], pool.used_bytes()
        if isinstance(pool, BorrowedPool):
            free = max(free, pool.spare_bytes())
        free += pool.free_bytes()
        for limit, name, remedy in (
            (settings.gpu_memory, "GPU memory budget", "gn.settings.gpu_memory (--gpu-memory)"),
            (
                pool.get_limit(),
                "limit of CuPy's pool",
                "it with set_limit or CUPY_GPU_MEMORY_LIMIT",
            ),
        ):
            if limit and limit - used < SMALLEST_BUDGET_LEFT:
                raise InputError(
                    f"The {name} of {in_words(limit)} is too small, with {in_words(used)} in use. "
                    f"Raise {remedy}."
                )
            free = min(free, limit - used) if limit else free
        return free

    def chunk_bytes(self) -> int:
        return min(self.free_bytes() // 4, 1 << 30)

    def tile_bytes(self) -> int:
        return min(self.free_bytes() // 4, 2 << 30)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return [function(item) for item in items]

    def launch(
        self,
        file: str,
        kernel: str,
        *arguments: Any,
        blocks: int | tuple[int, ...],
        threads: int,
        shared_bytes: int = 0,
        **constants: int,
    ) -> None:
        """Run a kernel of `kernels/<file>`, after checking the arguments against its signature.

        Template types are deduced from the arrays; `constants` are the integer template arguments.
        """
        name, typed = signatures(file)[kernel].bind(arguments, constants, self.xp.ndarray)
        grid = tuple(int(size) for size in np.atleast_1d(blocks))
        if math.prod(grid) == 0:  # CuPy would run one block
            return
        if (key := (self.current_number(), file, name)) not in self._compiled:
            module = self.xp.RawModule(
                code=kernel_source(file), options=("--std=c++17",), name_expressions=[name]
            )
            self._compiled[key] = module.get_function(name)
        self._compiled[key](grid, (int(threads),), typed, shared_mem=int(shared_bytes))
