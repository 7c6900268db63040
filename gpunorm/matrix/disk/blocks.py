"""Matrices that are computed a block of rows at a time, and stored as anndata stores them."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.base.slices import offsets_of
from gpunorm.matrix.disk.scratch import scratch_folder, writing_scratch
from gpunorm.matrix.disk.writer import Writer, hdf5_writer

STORED_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class RowBlocks:
    shape: tuple[int, int]
    dtype: np.dtype
    #: The most entries that CSR blocks hold in all; None for dense blocks.
    n_entries: int | None
    #: Computes the consecutive blocks, in host memory.
    compute: Callable[[], Iterator[Any]]
    ndim = 2

    @property
    def nbytes(self) -> int:
        if self.n_entries is None:
            return math.prod(self.shape) * self.dtype.itemsize
        return self.n_entries * (self.dtype.itemsize + 4)

    def to_memory(self) -> Any:
        if self.n_entries is None:
            dense, filled = np.empty(self.shape, self.dtype), 0
            for block in self.compute():
                dense[filled : filled + len(block)] = block
                filled += len(block)
            return dense
        values, genes = np.empty(self.n_entries, self.dtype), np.empty(self.n_entries, np.int32)
        lengths, filled = [], 0
        for block in self.compute():
            entries = slice(filled, filled + block.nnz)
            values[entries], genes[entries], filled = block.data, block.indices, entries.stop
            lengths.append(np.diff(block.indptr))
        offsets = offsets_of(np.concatenate(lengths))
        return scipy.sparse.csr_matrix((values, genes, offsets), self.shape)

    def to_scratch(self) -> Any:
        """An on-disk matrix, whose file has no name and goes when the matrix does."""
        import h5py

        with (
            writing_scratch(),
            tempfile.TemporaryDirectory(prefix=".gpunorm-", dir=scratch_folder()) as folder,
        ):
            path = Path(folder, "result.h5")
            with hdf5_writer(path) as writer:
                self.write(writer, "X", {})
            stored = h5py.File(path)["X"]
        if self.n_entries is None:
            return stored
        from anndata.io import sparse_dataset

        return sparse_dataset(stored)

    def write(self, writer: Writer, name: str, options: dict[str, Any]) -> None:
        """Each block is written while the next is computed."""
        if self.n_entries is None:
            writer.start(self._create_dense, name, options)
            filled = 0
            for block in self.compute():
                writer.start(write_rows, name, filled, block)
                filled += len(block)
            return
        writer.start(self._create_csr, name, options)
        lengths = []
        for block in self.compute():
            writer.start(_append_entries, name, block)
            lengths.append(np.diff(block.indptr))
        writer.start(_write_offsets, name, offsets_of(np.concatenate(lengths)), options)

    def _create_dense(self, root: Any, name: str, options: dict[str, Any]) -> None:
        array = create_array(root, name, self.shape, self.dtype, options)
        array.attrs.update(encoding_of(None, self.shape))

    def _create_csr(self, root: Any, name: str, options: dict[str, Any]) -> None:
        group = root.create_group(name)
        group.attrs.update(encoding_of("csr", self.shape))
        for part, dtype in ("data", self.dtype), ("indices", np.dtype(np.int32)):
            create_array(group, part, (0,), dtype, options, grows_to=self.n_entries)


def encoding_of(sparse_format: str | None, shape: tuple[int, int]) -> dict[str, Any]:
    """The attributes by which anndata knows a matrix."""
    if sparse_format is None:
        return {"encoding-type": "array", "encoding-version": "0.2.0"}
    sizes = [int(length) for length in shape]
    return {"encoding-type": f"{sparse_format}_matrix", "encoding-version": "0.1.0", "shape": sizes}


def create_array(
    group: Any,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    options: dict[str, Any],
    grows_to: int | None = None,
) -> Any:
    """An array in an HDF5 or a zarr group, in chunks of whole rows. `options` are for HDF5."""
    n_rows = shape[0] if grows_to is None else grows_to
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
        array[start:] = np.asarray(getattr(block, part)[: block.nnz], array.dtype)


def _write_offsets(root: Any, name: str, offsets: np.ndarray, options: dict[str, Any]) -> None:
    offsets = offsets.astype(np.int32 if offsets[-1] < 2**31 else np.int64)
    create_array(root[name], "indptr", offsets.shape, offsets.dtype, options)[:] = offsets
