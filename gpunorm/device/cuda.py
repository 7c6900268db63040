"""An NVIDIA GPU, through CuPy."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpunorm.device.base import Array, Device, Item, Result
from gpunorm.device.signatures import kernel_source, signatures
from gpunorm.device.transfers import uploaded
from gpunorm.errors import InputError
from gpunorm.settings import in_words, settings

#: The limit of a grid in its second dimension.
MOST_GRID_ROWS = 65_535
SMALLEST_BUDGET_LEFT = 1 << 18


class CudaDevice(Device):
    """CuPy's current GPU. `cupy` and `sparse` are the modules `cupy` and `cupyx.scipy.sparse`."""

    kind = "cuda"

    def __init__(self, cupy: Any, sparse: Any) -> None:
        self.xp = cupy
        self.sparse = sparse
        self._compiled: dict[tuple[str, str], Any] = {}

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

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        if isinstance(array, self.xp.ndarray):
            return self.xp.asarray(array, dtype, order="C")
        host = np.asarray(array, dtype, order="C")
        # `cupy.asarray` would stage the whole array in pinned host memory and keep that pooled.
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

    def stream(self, batches: Iterable[tuple[np.ndarray, ...]]) -> Iterator[tuple[Array, ...]]:
        return uploaded(self.xp, batches)

    def free_bytes(self) -> int:
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        if settings.gpu_memory is None:
            return free
        if (left := settings.gpu_memory - pool.used_bytes()) < SMALLEST_BUDGET_LEFT:
            raise InputError(
                f"The GPU memory budget of {in_words(settings.gpu_memory)} is too small, with "
                f"{in_words(pool.used_bytes())} in use. Raise gn.settings.gpu_memory "
                "(--gpu-memory on the command line)."
            )
        return min(free, left)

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
        if (file, name) not in self._compiled:
            module = self.xp.RawModule(
                code=kernel_source(file), options=("--std=c++17",), name_expressions=[name]
            )
            self._compiled[file, name] = module.get_function(name)
        self._compiled[file, name](grid, (int(threads),), typed, shared_mem=int(shared_bytes))
