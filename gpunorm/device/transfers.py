"""Overlaps reading, copying to and from the GPU, and computing."""

from collections.abc import Generator, Iterable, Iterator
from itertools import cycle
from typing import Any, TypeVar

import numba
import numpy as np

from gpunorm.base.settings import ThreadPool
from gpunorm.device.slices import slices_of

Item = TypeVar("Item")
ALIGNMENT = 256
# One thread copies less in a second than PCIe carries.
MOST_COPYING_THREADS, BYTES_PER_THREAD = 4, 4 << 20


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
