"""An NVIDIA GPU, through CuPy: its memory, launches, matrix products and overlapped copies."""

import gc
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numba
import numpy as np

from gpunorm.base.errors import InputError, TooLargeError
from gpunorm.base.settings import ThreadPool, in_words, settings
from gpunorm.device.base import Array, Device, Item, Result, ahead, slices_of
from gpunorm.device.signatures import kernel_source, signatures

#: The limit of a grid in its second dimension.
MOST_GRID_ROWS = 65_535
SMALLEST_BUDGET_LEFT = 1 << 18
#: Pinned memory is slow to allocate, and is never paged out.
MOST_BYTES_PER_PIECE, MOST_BYTES_STAGED_WHOLE = 64 << 20, 8 << 20
CUDA_ERROR_MEMORY_ALLOCATION = 2
ALLOCATION_UNIT, SMALLEST_PROBE = 512, 1 << 20
#: A pooled block may be this much too large. A result keeps the whole of the block that it gets.
MOST_OVERSIZE = 1.25
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)
LEAST_CAPABILITY_FOR_TF32 = 80
NO_ROOM = (
    "The GPU has no room for the result of this step, or for its work. Free some of its memory, "
    "or keep the matrix in host memory (see gpunorm.pp.to_host): results then go there too, and "
    "the GPU gets the matrix in parts."
)
ALIGNMENT = 256
# One thread copies less in a second than PCIe carries.
MOST_COPYING_THREADS, BYTES_PER_THREAD = 4, 4 << 20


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
        """The number of the GPU that holds the matrix."""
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
                pools = self.xp.get_default_memory_pool(), current_pool(self.xp)
                for pool in filter(None, pools):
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
        if array.nbytes > MOST_BYTES_PER_PIECE and target.flags.c_contiguous:
            download_in_pieces(self.xp, array.ravel(), target.ravel(), MOST_BYTES_PER_PIECE)
        else:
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
        free, pool_limit = free + pool.free_bytes(), pool.get_limit()
        for limit, name, remedy in (
            (settings.gpu_memory, "GPU memory budget", "gn.settings.gpu_memory (--gpu-memory)"),
            (pool_limit, "limit of CuPy's pool", "it with set_limit or CUPY_GPU_MEMORY_LIMIT"),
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
    """A pool for one call over another allocator than CuPy's, such as RMM in rapids-singlecell.

    Each allocation could otherwise wait for the GPU. CuPy's own pool would not do: when dropped it
    frees nothing, and it splits blocks, so that a small result would hold on to a large one.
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
        """The largest block to be had on a nearly full card, found by trying doubling sizes."""
        free, total = self._cuda.runtime.memGetInfo()
        largest, size = 0, max(2 * free, SMALLEST_PROBE)
        while free < total // 4 and size <= min(total, settings.gpu_memory or total):
            try:
                self._allocate(size)
            except (MemoryError, RuntimeError):
                break
            largest, size = size, 2 * size
        return largest


def product(
    device: Device, a: Array, b: Array, out: Array | None = None, *, rough: bool = False
) -> Array:
    """`a @ b` for float32 matrices, into a C-contiguous `out` if given.

    With `rough`, a GPU with tensor cores may round the factors to 11 bits (TF32). cuBLAS is told so
    in the call, since CuPy's setting (CUPY_TF32) would reach the products of other threads.
    """
    xp = device.xp
    if device.kind == "cpu":
        return np.matmul(a, b, out=out)
    (height, depth), width = a.shape, b.shape[1]
    out = xp.empty((height, width), np.float32) if out is None else out
    fit_together = len(b) == depth and out.shape == (height, width) and out.flags.c_contiguous
    if not fit_together or any(each.dtype != np.float32 for each in (a, b, out)):
        raise TypeError("`product` takes float32 matrices of matching shapes")
    if a.size == 0 or b.size == 0:
        out.fill(0)
        return out
    cublas, gpu, real = xp.cuda.cublas, xp.cuda.device, xp.cuda.runtime.CUDA_R_32F
    rough = rough and int(gpu.get_compute_capability()) >= LEAST_CAPABILITY_FOR_TF32
    # cuBLAS reads matrices by column, and so finds the transposed product: b.T @ a.T.
    (b, b_flipped, b_stride), (a, a_flipped, a_stride) = _laid_out(b), _laid_out(a)
    cublas.gemmEx(
        *(gpu.get_cublas_handle(), b_flipped, a_flipped, width, height, depth),
        *(_ONE.ctypes.data, b.data.ptr, real, b_stride, a.data.ptr, real, a_stride),
        *(_ZERO.ctypes.data, out.data.ptr, real, width),
        cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if rough else cublas.CUBLAS_COMPUTE_32F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )
    return out


def add_gram(device: Device, tile: Array, total: Array) -> None:
    """Adds `tile.T @ tile` to the lower triangle of `total`, a C-contiguous float32 matrix."""
    cuda, tile, (height, width) = device.xp.cuda, device.asarray(tile, np.float32), tile.shape
    # Read by column, the tile is its transpose, and the lower triangle is the upper one.
    cuda.cublas.ssyrk(
        *(cuda.device.get_cublas_handle(), cuda.cublas.CUBLAS_FILL_MODE_UPPER, 0, width, height),
        *(_ONE.ctypes.data, tile.data.ptr, width, _ONE.ctypes.data, total.data.ptr, width),
    )


def _laid_out(matrix: Array) -> tuple[Array, int, int]:
    """A contiguous matrix; 1 if it lies by column, or else 0; and the length of its lines."""
    if matrix.flags.f_contiguous and not matrix.flags.c_contiguous:
        return matrix, 1, matrix.shape[0]
    return matrix if matrix.flags.c_contiguous else matrix.copy("C"), 0, matrix.shape[1]


def uploaded(cupy: Any, chunks: Iterable[tuple[np.ndarray, ...]]) -> Iterator[tuple[Any, ...]]:
    """While the caller computes on one chunk, the next is copied and the one after it is read."""
    computing, copying = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    # Two are enough: a chunk is staged only after the copy of the last but one has been queued.
    buffers = [_PinnedBuffer(cupy), _PinnedBuffer(cupy)]
    staged = ((buffer, buffer.stage(chunk)) for buffer, chunk in zip(cycle(buffers), chunks))
    previous = None
    try:
        for buffer, sources in ahead(staged):
            targets = tuple(cupy.empty(source.shape, source.dtype) for source in sources)
            # The pool may have handed out memory that queued kernels have yet to read.
            copying.wait_event(computing.record())
            for target, source in zip(targets, sources, strict=True):
                target.set(source, stream=copying)
            buffer.copied = copying.record()
            if previous is not None:
                yield previous
            computing.wait_event(buffer.copied)
            previous = targets
        if previous is not None:
            yield previous
    finally:
        copying.synchronize()  # before the buffers go back to their pool


def download_in_pieces(cupy: Any, array: Any, target: np.ndarray, piece_bytes: int) -> None:
    """While one piece of a vector comes down into pinned memory, threads copy the one before it."""
    length, threads = piece_bytes // array.itemsize, _copying_threads()
    buffers = [_pinned(cupy, length * array.itemsize).view(target.dtype) for _ in range(2)]
    with ThreadPool(1) as pool:
        copied = pool.submit(lambda: None)
        for buffer, part in zip(cycle(buffers), slices_of(len(array), length)):
            piece = array[part].get(out=buffer[: part.stop - part.start])  # synchronizes
            copied.result()  # which frees the other buffer for the next piece
            copied = pool.submit(_copy, piece, target[part], threads)
        copied.result()


class _PinnedBuffer:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._device_id = cupy.cuda.runtime.getDevice()
        self._threads = _copying_threads()
        self._bytes = np.empty(0, np.uint8)
        #: This event follows the last copy out of the buffer.
        self.copied: Any = None

    def stage(self, arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        starts = np.cumsum([0, *(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)])
        size = int(starts[-1])
        # This thread is ours. Going back to its first device would make a context on GPU 0.
        self._cupy.cuda.runtime.setDevice(self._device_id)
        if self.copied is not None:
            self.copied.synchronize()
        if size > len(self._bytes):
            self._bytes = _pinned(self._cupy, size)
        views = []
        for array, start in zip(arrays, starts[:-1], strict=True):
            view = self._bytes[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            _copy(array, view, self._threads)
            views.append(view)
        return views


def _pinned(cupy: Any, n_bytes: int) -> np.ndarray:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(n_bytes), np.uint8, n_bytes)


def _copying_threads() -> int:
    return min(numba.get_num_threads(), MOST_COPYING_THREADS)


def _copy(source: np.ndarray, target: np.ndarray, most_threads: int) -> None:
    threads = min(source.nbytes // BYTES_PER_THREAD, most_threads)
    if threads <= 1:
        target[...] = source
        return
    parts = slices_of(len(source), -(-len(source) // threads))
    with ThreadPool(threads) as pool:
        list(pool.map(lambda part: np.copyto(target[part], source[part]), parts))
