"""Recognizes and reads h5py's, zarr's and anndata's on-disk matrices, without importing them."""

import asyncio
import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import Array, CpuDevice, inner_kernel, slices_of
from gpunorm.matrix.checks.structure import check_indices, check_lengths, check_offsets, refuse
from gpunorm.matrix.disk.budget import FRESH, Budget, Recycler


class BlockMatrix(ABC):
    """A matrix that is made a block at a time as it is read, and is treated like one on disk."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: "csr" or "csc", or None for a dense one.
    format: str | None

    @abstractmethod
    def blocks(self) -> Iterator[Any]:
        """Consecutive rows in host memory, as CSR matrices or dense arrays."""


def is_on_disk(matrix: object) -> bool:
    is_dense = _is(matrix, "h5py", "Dataset") or is_zarr(matrix)
    return is_dense or is_sparse_on_disk(matrix) or isinstance(matrix, BlockMatrix)


def is_sparse_on_disk(matrix: object) -> bool:
    return any(_is(matrix, "anndata.abc", name) for name in ("CSRDataset", "CSCDataset"))


def is_zarr(array: object) -> bool:
    return _is(array, "zarr", "Array")


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


@contextmanager
def explaining(fault: str, *passing: type[Exception], remedy: str = "") -> Iterator[None]:
    """Reports a library's failure as this fault of the input. Each has exceptions of its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (MemoryError, InputError, *passing)):
            raise
        raise InputError(f"{fault} ({error}). {remedy}".rstrip()) from error


@contextmanager
def reading() -> Iterator[None]:
    fault = "Could not read the input: its file is damaged, or has been closed"
    with explaining(fault), settling_zarr():
        yield


def flat_array(group: Any, name: str) -> Any:
    """A group's member, opened for long consecutive reads."""
    if _is(array := group[name], "h5py", "Dataset") and not _n_filters(array):
        import h5py

        del array  # or HDF5 would keep its settings
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(0, 0, 1)  # the cache would only copy every chunk once more
        return h5py.Dataset(h5py.h5d.open(group.id, name.encode(), access))
    return array


def _n_filters(dataset: Any) -> int:
    return dataset.id.get_create_plist().get_nfilters()


def _is_never_filled(dataset: Any) -> bool:
    """Whether a read skips the parts that were not written, and leaves the memory as it was."""
    import h5py

    return dataset.id.get_create_plist().get_fill_time() == h5py.h5d.FILL_TIME_NEVER


def read_flat(
    array: Any, part: slice = slice(None), memory: Recycler = FRESH, dtype: Any = None
) -> np.ndarray:
    """Consecutive entries of a flat array of numbers, in HDF5 or zarr, in its own type or this."""
    start, stop, _ = part.indices(array.size)
    values = memory.empty(stop - start, np.dtype(dtype or array.dtype))  # indexing would zero it
    is_direct = not (is_zarr(array) or start == stop or _is_never_filled(array))
    is_gzip = is_direct and array.compression == "gzip" and _n_filters(array) == 1 + array.shuffle
    if is_gzip and _inflate(array, start, values):
        return values
    if is_direct and array.dtype == values.dtype:
        array.read_direct(values, part)  # HDF5 also tells an unwritten chunk from a damaged one
    else:
        _convert(array[part], values)
    return values


def _convert(stored: np.ndarray, out: np.ndarray) -> None:
    out[:] = stored
    if out.dtype.kind == "i" and out.dtype != stored.dtype and (out != stored).any():
        refuse("indices are out of range")  # which narrowing would have hidden


def _inflate(dataset: Any, start: int, out: np.ndarray) -> bool:
    """Tries to fill `out` from `start` on, by libdeflate on all threads. HDF5 has zlib, on one."""
    from deflate import DeflateError, zlib_decompress

    (length,), dtype, is_shuffled = dataset.chunks, dataset.dtype, dataset.shuffle
    size = dtype.itemsize

    def inflate(first: int) -> None:
        plain = np.frombuffer(zlib_decompress(stored[first][1], size * length), dtype, length)
        if is_shuffled:
            planes, plain = plain.view(np.uint8).reshape(size, length), np.empty_like(plain)
            _unshuffle(planes, plain.view(f"u{size}"))
        target = out[max(first - start, 0) : first + length - start]
        _convert(plain[max(start - first, 0) :][: len(target)], target)

    firsts = range(start - start % length, start + len(out), length)
    with suppress(RuntimeError, OSError, DeflateError):  # h5py stays on this thread: it has a lock
        stored = {first: dataset.id.read_direct_chunk((first,)) for first in firsts}
        if size <= 8 and not any(skipped_filters for skipped_filters, _ in stored.values()):
            CpuDevice().map(inflate, stored)
            return True
    return False


@inner_kernel
def _unshuffle(planes: Array, out: Array) -> None:
    """A shuffled chunk has the first byte of each of its entries, and then the second."""
    for byte in range(len(planes)):
        plane, shift, bits = planes[byte], np.uint64(8 * byte), np.uint8(0)
        for entry in range(len(out)):
            bits = np.uint8(bits | plane[entry])
        # The upper bytes of counts and genes are mostly all zero.
        for entry in range(len(out) if bits or byte == 0 else 0):
            out[entry] = (out[entry] if byte else np.uint8(0)) | np.uint64(plane[entry]) << shift


class StoredArray:
    """A flat array in a file."""

    def __init__(self, array: Any, dtype: Any) -> None:
        self._array, self._dtype = array, dtype

    @property
    def is_slow(self) -> bool:
        return is_zarr(self._array) or _n_filters(self._array) > 0

    def read(self, part: slice, memory: Recycler) -> np.ndarray:
        with reading():
            return read_flat(self._array, part, memory, self._dtype)


def dense_blocks(array: Any, most_bytes: int) -> Iterator[np.ndarray]:
    """Consecutive rows of a dense array, of which one is read even if it exceeds these bytes."""
    height = max(most_bytes // max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)
    if getattr(array, "chunks", None) and array.chunks[0] < height:
        height -= height % array.chunks[0]  # so that no chunk of the file is decoded twice
    for start in range(0, array.shape[0], height):
        with reading():
            block = array[start : start + height]
        yield block


class Flattened:
    """A dense matrix's entries, row after row."""

    def __init__(self, matrix: Any, dtype: Any) -> None:
        self._matrix, self._dtype = matrix, dtype

    def read(self, part: slice, memory: Recycler) -> np.ndarray:
        width = self._matrix.shape[1]
        first, skipped = divmod(part.start, width)
        with reading():
            block = self._matrix[first : -(-part.stop // width)]
        flat = np.ascontiguousarray(block, self._dtype).ravel()
        return flat[skipped : skipped + part.stop - part.start]


PARTS = ("data", "indices", "indptr")


def check_all_stored(root: Any, read_later: Collection[str] = ()) -> None:
    """Checks the structure of each sparse element of a file, but for the indices of those named."""
    with reading():
        for group in _sparse_groups(root):
            checked_offsets(group, indices=group.name.strip("/") not in read_later)


def checked_offsets(group: Any, *, indices: bool) -> np.ndarray:
    """A stored sparse matrix's offsets, checked. Without `indices`, the caller checks those."""
    name = f"The sparse matrix {group.name.strip('/')}"
    with reading():
        if lacking := [part for part in PARTS if part not in group]:
            refuse(f"it lacks its {lacking[0]}", name)
        values, minors, majors = (group[part] for part in PARTS)
        shape = group.attrs["shape" if "shape" in group.attrs else "h5sparse_shape"]
        axes = list(zip(("row", "column"), map(int, shape), strict=True))
        (major, n_major), (minor, n_minor) = axes[::-1] if "csc" in _format_of(group) else axes
        check_lengths(values, minors, name=name)
        # zarr reads a missing file as zeros, which would pass for data.
        if _lacks_files(values):
            hint = "unless it has long runs of zeros, which `eliminate_zeros()` would remove"
            refuse(f"files of {values.path} are missing, {hint}", name)
        if values.size and _lacks_files(majors):
            refuse(f"files of {majors.path} are missing", name)
        check_offsets(offsets := majors[...], n_major, values.shape[0], major, name)
        suspect, offsets = _lacks_files(minors), offsets.astype(np.int64)
        per_read = Budget.current().chunk // minors.dtype.itemsize
        for part in slices_of(minors.size * (indices or suspect), per_read):
            check_indices(found := read_flat(minors, part), n_minor, minor, name)
            # zarr also writes no file for zeros, which are right as the first index of a run.
            if suspect and not np.isin(part.start + np.flatnonzero(found == 0), offsets).all():
                refuse(f"files of {minors.path} are missing", name)
    return offsets


def _lacks_files(array: Any) -> bool:
    return bool(is_zarr(array) and array.size and array.nchunks_initialized < array.nchunks)


def _format_of(group: Any) -> str:
    """The encoding of a group, which anndata before 0.7 kept under another name."""
    return str(group.attrs.get("encoding-type", group.attrs.get("h5sparse_format", "")))


def _sparse_groups(group: Any) -> Iterator[Any]:
    if "csr" in _format_of(group) or "csc" in _format_of(group):
        yield group
    elif _format_of(group) != "dataframe":
        for name in group:
            if hasattr(member := group.get(name), "keys"):
                yield from _sparse_groups(member)


# Two waits would wait for each other.
_one_at_a_time = threading.Lock()


@contextmanager
def settling_zarr() -> Iterator[None]:
    """Holds an error back until zarr has finished all that it started.

    When one chunk fails, zarr raises at once while its other chunks are still under way. They would
    recreate a folder that has been cleaned up, and print their own errors at exit.
    """
    try:
        yield
    except BaseException:
        if (runner := sys.modules.get("zarr.core.sync")) is not None:
            with _one_at_a_time:
                runner.sync(_other_tasks())
        raise


async def _other_tasks() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.gather(*tasks, return_exceptions=True)
