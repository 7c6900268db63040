"""Matrices that are computed a block of rows at a time, and stored as anndata stores them."""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.base.settings import ThreadPool
from gpunorm.device import CpuDevice, offsets_of
from gpunorm.device.base import background
from gpunorm.matrix.disk.budget import temporary_folder, writing_scratch

STORED_CHUNK_BYTES = 1 << 20
Shape = tuple[int, ...]


class Writer:
    """Runs steps in order on a thread of its own, since signals raise in the main one.

    A step takes the root group, and keeps no part of the file for later.
    """

    def __init__(self, pool: ThreadPool, root: Any, sink: "_Sink | None" = None) -> None:
        self._pool, self._root, self._sink = pool, root, sink
        self._pending: Future[Any] | None = None

    def start(self, step: Callable[..., Any], *arguments: Any) -> None:
        """Wait for the last step, and start `step(root, *arguments)`."""
        self.wait()
        self._pending = self._pool.submit(step, self._root, *arguments)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()
        if self._sink is not None and self._sink.failure is not None:
            raise self._sink.failure


@contextmanager
def hdf5_writer(path: Path, group: str = "/") -> Iterator[Writer]:
    """Creates the file or adds to it, and turns a full disk into an ordinary exception.

    When a write fails under it, HDF5 can lose the error in a destructor, and crashes the process at
    exit. So it writes through a file object that never fails in its sight.
    """
    import h5py

    exists = path.exists()
    with _Sink(path, "r+" if exists else "x+") as sink, background() as pool:
        # A cache of chunks would only clear and copy each once more.
        opened = pool.submit(h5py.File, sink, "r+" if exists else "w", rdcc_nbytes=0)
        try:
            writer = Writer(pool, opened.result().require_group(group), sink)
            yield writer
            writer.wait()
        except BaseException as error:
            sink.failure = sink.failure or error
        closed = pool.submit(lambda: opened.result().close())
    if sink.failure is not None:
        raise sink.failure
    closed.result()


class _Sink(io.FileIO):
    """Keeps the first failure, and drops all that is written after it."""

    failure: BaseException | None = None

    def write(self, buffer: Any) -> int:
        remaining = whole = memoryview(buffer).cast("B")
        try:
            while remaining and self.failure is None:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0


def joined(blocks: Iterable[Any], shape: Shape, dtype: np.dtype, n_entries: int | None) -> Any:
    """Joins dense blocks, or CSR ones with so many entries, into one matrix in memory."""
    if n_entries is None:
        dense, filled = np.empty(shape, dtype), 0
        for block in blocks:
            dense[filled : filled + len(block)] = block
            filled += len(block)
        return dense
    values, genes = np.empty(n_entries, dtype), np.empty(n_entries, np.int32)
    lengths, filled = [], 0
    for block in blocks:
        entries = slice(filled, filled + block.nnz)
        values[entries], genes[entries], filled = block.data, block.indices, entries.stop
        lengths.append(np.diff(block.indptr))
    return scipy.sparse.csr_matrix((values, genes, offsets_of(np.concatenate(lengths))), shape)


def to_scratch(blocks: Iterable[Any], shape: Shape) -> Any:
    """Writes the blocks to a matrix on disk, whose file has no name and goes when it does."""
    import h5py
    from anndata.io import sparse_dataset

    with writing_scratch(), temporary_folder() as folder:
        with hdf5_writer(path := folder / "result.h5") as writer:
            write_blocks(writer, "X", blocks, shape, {})
        stored = h5py.File(path)["X"]
    return sparse_dataset(stored) if isinstance(stored, h5py.Group) else stored


def write_blocks(
    writer: Writer, name: str, blocks: Iterable[Any], shape: Shape, options: dict[str, Any]
) -> None:
    """Writes blocks of rows, or CSC blocks of columns, each while the next is computed."""
    lengths, filled = [], 0
    for number, block in enumerate(blocks):
        if number == 0:
            writer.start(_create_matrix, name, block, shape, options)
        if scipy.sparse.issparse(block):
            writer.start(_append_entries, name, block)
            lengths.append(np.diff(block.indptr))
        else:
            writer.start(write_rows, name, filled, block)
        filled += block.shape[0]
    if lengths:
        writer.start(_write_offsets, name, offsets_of(np.concatenate(lengths)), options)


def _create_matrix(root: Any, name: str, first: Any, shape: Shape, options: dict[str, Any]) -> None:
    if not scipy.sparse.issparse(first):
        create_array(root, name, shape, first.dtype, options).attrs.update(encoding_of(None, shape))
        return
    group = root.create_group(name)
    group.attrs.update(encoding_of(first.format, shape))
    expected = first.nnz if first.shape == shape else math.prod(shape)
    for part, dtype in ("data", first.dtype), ("indices", np.dtype(np.int32)):
        create_array(group, part, (0,), dtype, options, grows_to=expected)


def encoding_of(sparse_format: str | None, shape: Shape) -> dict[str, Any]:
    """The attributes by which anndata knows a matrix."""
    if sparse_format is None:
        return {"encoding-type": "array", "encoding-version": "0.2.0"}
    sizes = [int(length) for length in shape]
    return {"encoding-type": f"{sparse_format}_matrix", "encoding-version": "0.1.0", "shape": sizes}


def create_array(
    group: Any, name: str, shape: Shape, dtype: np.dtype, options: dict[str, Any], grows_to: int = 0
) -> Any:
    """Creates an array in an HDF5 or zarr group, in chunks of rows. `options` are for HDF5."""
    n_rows = max(shape[0], grows_to)
    height = min(STORED_CHUNK_BYTES // max(math.prod(shape[1:]) * dtype.itemsize, 1), n_rows)
    chunks = tuple(max(int(length), 1) for length in (height, *shape[1:]))
    if hasattr(group, "create_array"):
        return group.create_array(name, shape=shape, dtype=dtype, chunks=chunks)
    return group.create_dataset(
        name, shape, dtype, chunks=chunks, maxshape=(None,) * len(shape), **options
    )


def write_rows(root: Any, name: str, start: int, block: np.ndarray) -> None:
    root[name][start : start + len(block)] = block


def _append_entries(root: Any, name: str, block: Any) -> None:
    for part in "data", "indices":
        array = root[f"{name}/{part}"]
        start = array.shape[0]
        array.resize((start + int(block.nnz),))
        values = np.asarray(getattr(block, part)[: block.nnz], array.dtype)
        if getattr(array, "compression", None) == "gzip":
            _deflate(array, start, values)
        else:
            array[start:] = values


def _deflate(dataset: Any, start: int, values: np.ndarray) -> None:
    """Writes the entries from `start` to the end, by libdeflate on all threads."""
    from deflate import zlib_compress

    (length,), level = dataset.chunks, dataset.compression_opts
    first, padding = start - start % length, np.zeros(-len(dataset) % length, values.dtype)
    chunks = np.concatenate([dataset[first:start], values, padding], dtype=values.dtype)
    planes = chunks.view(np.uint8 if dataset.shuffle else chunks.dtype)  # a byte of each at a time
    shuffled = planes.reshape(len(chunks) // length, length, planes.size // max(chunks.size, 1)).mT
    stored = CpuDevice().map(lambda chunk: zlib_compress(chunk.tobytes(), level), shuffled)
    for number, chunk in enumerate(stored):
        dataset.id.write_direct_chunk((first + number * length,), chunk)


def _write_offsets(root: Any, name: str, offsets: np.ndarray, options: dict[str, Any]) -> None:
    offsets = offsets.astype(np.int32 if offsets[-1] < 2**31 else np.int64)
    create_array(root[name], "indptr", offsets.shape, offsets.dtype, options)[:] = offsets
