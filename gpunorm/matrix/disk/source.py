"""Counts on disk: held whole where they fit, and otherwise streamed."""

import copy
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse

from gpunorm.base.anndata_internals import as_csr_dataset
from gpunorm.base.errors import TooLargeError
from gpunorm.base.progress import progress
from gpunorm.base.settings import in_words
from gpunorm.device import Array, CpuDevice, Device, ahead, offsets_of, slices_of, slices_within
from gpunorm.matrix.checks.structure import check_indices
from gpunorm.matrix.disk.budget import (
    FRESH,
    REMEDY,
    Budget,
    Recycler,
    free_scratch_bytes,
    scratch_folder,
)
from gpunorm.matrix.disk.files import (
    BlockMatrix,
    Flattened,
    StoredArray,
    checked_offsets,
    dense_blocks,
    flat_array,
    is_sparse_on_disk,
    reading,
)
from gpunorm.matrix.disk.packed import Chunk, PackedRows, Spool, most_bytes
from gpunorm.matrix.disk.writing import joined, to_scratch
from gpunorm.matrix.memory import BYTES_PER_ENTRY
from gpunorm.matrix.rows import Rows, rows_from_dense, value_dtype
from gpunorm.matrix.source import NEW_ENTRIES, CellArrays, RowFunction, Source, members_of


@dataclass
class StoredRows:
    """CSR whose entries need not be in memory."""

    #: The values and genes in the file. Without them, all rows are packed.
    arrays: tuple[StoredArray, StoredArray] | tuple[Flattened, Flattened] | None
    #: These are int64, and in memory.
    offsets: np.ndarray
    dtype: np.dtype
    n_genes: int
    #: A copy of the first rows.
    packed: PackedRows | None = None
    #: It grows as they are read, while it stays within these bytes, in all and for each entry.
    _limits: tuple[float, float] = (0, 0)

    @property
    def n_entries(self) -> int:
        return int(self.offsets[-1])

    @property
    def entry_bytes(self) -> int:
        return self.dtype.itemsize + 4

    def row_bytes(self) -> np.ndarray:
        return np.diff(self.offsets) * self.entry_bytes + 16

    def entries(self, cells: slice) -> slice:
        return slice(int(self.offsets[cells.start]), int(self.offsets[cells.stop]))

    def read(self, cells: slice, memory: Recycler = FRESH) -> Chunk:
        entries = self.entries(cells)
        offsets = self.offsets[cells.start : cells.stop + 1] - entries.start
        if self.packed is not None and cells.stop <= len(self.packed):
            values, genes = self.room_for(entries.stop - entries.start, memory)
            self.packed.unpack(cells, offsets[:-1], offsets[1:], values, genes)
        else:
            assert self.arrays is not None
            values, genes = (array.read(entries, memory) for array in self.arrays)
        return values, genes, offsets

    def read_each(self, slices: list[slice]) -> Iterator[Chunk]:
        """Reads the slices in turn. In the first pass, one is packed while the next is read."""
        lengths = (self.offsets[cells.stop] - self.offsets[cells.start] for cells in slices)
        chunks = map(partial(self.read, memory=Recycler(int(max(lengths, default=0)))), slices)
        if self.packed is None or not self._packs_next(self.packed, slices[0]):
            yield from chunks
            return
        for cells, (values, genes, offsets) in zip(slices, ahead(chunks), strict=True):
            if self._packs_next(self.packed, cells):
                self.packed.append(values, genes, offsets[:-1], offsets[1:])
            yield values, genes, offsets

    def read_csr(self, cells: slice) -> scipy.sparse.csr_matrix:
        return scipy.sparse.csr_matrix(self.read(cells), (cells.stop - cells.start, self.n_genes))

    def csr_blocks(self, budget: Budget, dtype: np.dtype) -> Iterator[scipy.sparse.csr_matrix]:
        slices = slices_within(self.row_bytes(), budget.chunk)
        for values, genes, offsets in ahead(self.read_each(slices)):
            arrays = values.astype(dtype, copy=False), genes, offsets
            yield scipy.sparse.csr_matrix(arrays, (len(offsets) - 1, self.n_genes))

    def room_for(self, n_entries: int, memory: Recycler) -> tuple[np.ndarray, np.ndarray]:
        return memory.empty(n_entries, self.dtype), memory.empty(n_entries, np.dtype(np.int32))

    def remember(self, budget: Budget) -> None:
        """Have the next pass pack the rows: into memory and, if there is room, a scratch file."""
        values = self.arrays and self.arrays[0]
        if self.packed is not None or not isinstance(values, StoredArray):
            return
        size = self.n_entries * self.entry_bytes
        self.packed = PackedRows(self.dtype, len(self.offsets) - 1, min(budget.packed, size))
        # The output can take twice the size, and pooling a second copy of what is spilled.
        room = max(free_scratch_bytes() - 2 * size, 0) // 2 * os.access(scratch_folder(), os.W_OK)
        # Values that are not counts hardly shrink, and a plain file gives them as quickly.
        per_entry = np.inf if values.is_slow else self.entry_bytes / 2
        self._limits = budget.packed + room, per_entry

    def _packs_next(self, packed: PackedRows, cells: slice) -> bool:
        entries, (in_all, per_entry) = self.entries(cells), self._limits
        return (
            cells.start == len(packed)
            and packed.can_grow
            and packed.n_bytes + most_bytes(entries.stop - entries.start, self.dtype) <= in_all
            and (entries.start == 0 or packed.n_bytes <= per_entry * entries.start)
        )

    def without_duplicates(self, budget: Budget) -> "StoredRows":
        def added_up(cells: slice) -> scipy.sparse.csr_matrix:
            (csr := self.read_csr(cells).copy()).sum_duplicates()
            return csr

        chunks = map(added_up, slices_within(self.row_bytes(), budget.chunk))
        return _packed(ahead(chunks), (len(self.offsets) - 1, self.n_genes), self.dtype, budget)


def stored_rows(matrix: Any, budget: Budget, keep_zeros: bool) -> StoredRows:
    """CSR is read where it lies, and so is a dense matrix with its zeros. Others are packed."""
    if isinstance(matrix, PackedMatrix):
        return matrix.rows
    dtype, (n_cells, n_genes) = value_dtype(matrix.dtype), matrix.shape
    if isinstance(matrix, BlockMatrix):
        chunks: Iterator[Any] = (c for block in matrix.blocks() for c in _as_csr(block, budget))
    elif not is_sparse_on_disk(matrix):
        if keep_zeros:
            genes = np.broadcast_to(np.arange(n_genes, dtype=np.int32), matrix.shape)
            offsets = np.arange(n_cells + 1, dtype=np.int64) * n_genes
            arrays = Flattened(matrix, dtype), Flattened(genes, np.int32)
            return StoredRows(arrays, offsets, dtype, n_genes)
        chunks = _as_csr(matrix, budget)
    elif matrix.format == "csr":
        return as_stored(matrix, dtype)
    else:
        chunks = _transposed_chunks(as_stored(matrix, dtype), budget)
    return _packed(ahead(chunks), matrix.shape, dtype, budget)


_shared: WeakKeyDictionary[Any, StoredRows] = WeakKeyDictionary()


def decompress_once(matrix: Any) -> None:
    """Has the next reader of a compressed CSR matrix pack it into a scratch file, for all later."""
    if is_sparse_on_disk(matrix) and matrix.format == "csr":
        stored = as_stored(matrix, value_dtype(matrix.dtype))
        if stored.arrays and isinstance(values := stored.arrays[0], StoredArray) and values.is_slow:
            _shared.setdefault(matrix, stored).remember(Budget(0))


def share_packed(matrix: Any, packed: PackedRows) -> None:
    """Has all readers of a CSR matrix on disk take its rows from this copy, if it is complete."""
    if len(packed) == matrix.shape[0]:
        _shared[matrix] = replace(as_stored(matrix, value_dtype(matrix.dtype)), packed=packed)


def as_stored(matrix: Any, dtype: np.dtype) -> StoredRows:
    """The rows of a CSR matrix on disk, or the columns of a CSC matrix as rows."""
    if matrix in _shared and _shared[matrix].dtype == dtype:
        return _shared[matrix]
    group, width = matrix.group, matrix.shape[matrix.format == "csr"]
    offsets = checked_offsets(group, indices=False)
    with reading():
        values, genes = flat_array(group, "data"), flat_array(group, "indices")
    arrays = StoredArray(values, dtype), StoredArray(genes, np.int32)
    return StoredRows(arrays, offsets, dtype, width)


def _packed(blocks: Iterable[Any], shape: Any, dtype: np.dtype, budget: Budget) -> StoredRows:
    in_memory = min(budget.packed, most_bytes(math.prod(shape), dtype))
    packed, lengths = PackedRows(dtype, shape[0], in_memory), []
    with progress("Converting", shape[0]) as advance:
        for block in blocks:
            packed.append(block.data, block.indices, block.indptr[:-1], block.indptr[1:])
            lengths.append(np.diff(block.indptr))
            advance(block.shape[0])
    return StoredRows(None, offsets_of(np.concatenate(lengths)), dtype, shape[1], packed)


def _as_csr(matrix: Any, budget: Budget) -> Iterator[Any]:
    """A CSR matrix as it is, and a dense one in blocks."""
    if scipy.sparse.issparse(matrix):
        yield matrix
        return
    budget.require(row_bytes := BYTES_PER_ENTRY * matrix.shape[1], "one cell")
    for slab in dense_blocks(matrix, budget.block):
        for part in slices_of(len(slab), budget.block // row_bytes):
            rows, _ = rows_from_dense(CpuDevice(), np.ascontiguousarray(slab[part]))
            yield scipy.sparse.csr_matrix(rows.csr_arrays(), slab[part].shape)


def _transposed_chunks(columns: StoredRows, budget: Budget) -> Iterator[Any]:
    """Sorts each block of genes by cell, and then merges the blocks for each chunk of cells."""
    n_cells, n_genes = columns.n_genes, len(columns.offsets) - 1
    in_memory = budget.block // (columns.entry_bytes + 8)
    values, genes = Spool(columns.dtype, in_memory), Spool(np.min_scalar_type(n_genes), in_memory)
    offsets, firsts, lengths = Spool(np.uint32, in_memory), [], np.zeros(n_cells, np.int64)
    # Every block costs an offset for each cell, so it should hold at least as many entries.
    blocks = slices_within(columns.row_bytes(), max(budget.chunk, n_cells * columns.entry_bytes))
    with progress("Transposing", n_genes, "genes") as advance:
        for block, csr in zip(blocks, ahead(map(columns.read_csr, blocks)), strict=True):
            check_indices(csr.indices, n_cells, "row")
            by_cell = csr.tocsc()
            firsts.append(len(values))
            values.append(by_cell.data)
            genes.append(by_cell.indices + block.start)
            offsets.append(by_cell.indptr)
            lengths += np.diff(by_cell.indptr)
            advance(block.stop - block.start)

    for cells in slices_within(lengths * columns.entry_bytes + 16, budget.chunk):
        height, pieces = cells.stop - cells.start, []
        for index, first in enumerate(firsts):
            at = index * (n_cells + 1) + cells.start
            bounds = offsets[at : at + height + 1]
            entries = slice(first + int(bounds[0]), first + int(bounds[-1]))
            rows = np.repeat(np.arange(height, dtype=np.int32), np.diff(bounds))
            pieces.append((values[entries], rows, genes[entries]))
        data, *places = map(np.concatenate, zip(*pieces, strict=True))
        yield scipy.sparse.csr_matrix((data, tuple(places)), (height, n_genes))


class PackedMatrix(BlockMatrix):
    """A CSR result that passes read as it is. Only for other libraries is it written to a file."""

    # These hide anndata's properties, which would look in that file.
    format, backend, shape, dtype = "csr", "hdf5", (0, 0), np.dtype(np.float32)

    def __init__(self, rows: StoredRows, shape: Any, dtype: np.dtype) -> None:
        self.rows, self.shape, self.dtype = rows, shape, dtype
        #: It never changes, so the survey that a kind of device has made serves all later steps.
        self.surveys: dict[str, Any] = {}

    def blocks(self) -> Iterator[Any]:
        return self.rows.csr_blocks(Budget.current(), self.dtype)

    @cached_property
    def group(self) -> Any:
        return to_scratch(self.blocks(), self.shape).group


def joined_if_small(blocks: Iterator[Any], shape: Any, dtype: np.dtype, room: int) -> Any:
    """Joins CSR blocks of unknown size: in memory if they fit the room, and otherwise packed."""
    rows = _packed(blocks, shape, value_dtype(dtype), Budget(2 * max(room, 0)))
    matrix = as_csr_dataset(PackedMatrix)(rows, shape, dtype)
    fits = rows.n_entries * (dtype.itemsize + 4) <= room
    return joined(matrix.blocks(), shape, dtype, rows.n_entries) if fits else matrix


class DiskSource(Source):
    """A matrix on disk. With `once`, no copy is made for the sake of later passes."""

    is_streamed = True

    def __init__(
        self,
        matrix: Any,
        home: Device,
        device: Device,
        keep_zeros: bool = False,
        once: bool = False,
    ) -> None:
        super().__init__(matrix, home, device)
        self._once = once
        self._is_sparse = getattr(matrix, "format", None) is not None
        self._budget = Budget.current()
        self._use(stored_rows(matrix, self._budget, keep_zeros))

    def _use(self, stored: StoredRows) -> None:
        self._stored, self._whole = stored, None
        row_bytes = stored.row_bytes()
        self._budget.require(int(row_bytes.max()), "the largest cell")
        if self._once:
            return
        on_host = self.device.kind == self.home.kind
        if row_bytes.sum() > (self._budget.kept if on_host else self.device.free_bytes() // 2):
            stored.remember(self._budget)
            return
        xp, n_entries = self.device.xp, stored.n_entries
        values, genes = xp.empty(n_entries, stored.dtype), xp.empty(n_entries, np.int32)
        slices = slices_within(row_bytes, self._chunk_bytes())
        pieces = self.device.stream(chunk[:2] for chunk in stored.read_each(slices))
        for part, piece in zip(map(stored.entries, slices), pieces, strict=True):
            values[part], genes[part] = piece
        self._whole = self._rows(values, genes, self.device.asarray(stored.offsets))

    @property
    def is_at_hand(self) -> bool:
        return self._whole is not None

    def on_host(self) -> Source | None:
        if not self.sends_to_gpu or self._whole is not None:
            return None
        source = copy.copy(self)
        source.device = self.home
        return source

    def in_background(self) -> Source | None:
        if self.sends_to_gpu:  # whose memory is shared out for one pass at a time
            return None
        source = copy.copy(self)
        source._stored = replace(self._stored, _limits=(0, 0))  # so it adds nothing to the copy
        source._budget = self._budget.in_background()
        return source

    def row_bytes(self) -> np.ndarray:
        return self._stored.row_bytes()

    def cut(self, bytes_per_row: int) -> list[slice]:
        return slices_within(self.row_bytes() + bytes_per_row, self._chunk_bytes(), self.most_cells)

    def read(self, cells: slice | np.ndarray) -> Rows:
        whole, stored = self._whole, self._stored
        if not isinstance(cells, slice):
            if whole is not None:
                return whole[self.device.asarray(cells)]
            arrays = Gathered(stored, cells, self._budget, 0).read(slice(0, len(cells)))
            return self._rows(*map(self.device.asarray, arrays))
        if whole is None:
            return self._rows(*map(self.device.asarray, stored.read(cells)))
        entries = stored.entries(cells)
        offsets = self.device.asarray(stored.offsets[cells.start : cells.stop + 1] - entries.start)
        return self._rows(whole.values[entries], whole.genes[entries], offsets)

    def add_up_duplicates(self) -> None:
        self._whole = None
        self._use(self._stored.without_duplicates(self._budget))

    def chunks(
        self, per_cell: CellArrays, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        slices = self.cut(bytes_per_row)
        chunks: Iterator[Rows] = map(self.read, slices)
        if self._whole is None:
            chunks = (self._rows(*c) for c in self.device.stream(self._stored.read_each(slices)))
        for cells, rows in zip(self.watched(slices), chunks, strict=True):
            yield cells, rows, self.values_of(per_cell, cells)

    def map_groups(
        self,
        function: RowFunction,
        cells: np.ndarray,
        offsets: np.ndarray,
        per_member: CellArrays,
        bytes_per_group: int,
    ) -> Iterator[Any]:
        if self._whole is not None:
            yield from super().map_groups(function, cells, offsets, per_member, bytes_per_group)
            return
        costs = np.add.reduceat(self.row_bytes()[cells], offsets[:-1]) + bytes_per_group
        size = np.diff(offsets)[np.argmax(costs)]
        # Half of the budget holds the rows that are kept.
        self._budget.require(2 * int(costs.max()), f"working on a group of {size:,} cells")
        has_room = bool(costs.max() <= self._budget.block)
        gathered: StoredRows | Gathered = self._stored
        if not np.array_equal(cells, np.arange(len(cells))):  # unlike a study's whole samples
            gathered = Gathered(self._stored, cells, self._budget, self._budget.chunk * has_room)
        # Only a GPU gains from larger blocks.
        most = self._budget.block if self.sends_to_gpu else self._budget.chunk
        blocks = slices_within(costs, min(most, self.device.chunk_bytes() // 2))
        slices = members_of(blocks, offsets)
        # Without room to read ahead, one group at a time is in memory.
        streamed: Iterator[Any] = (map(self.device.asarray, gathered.read(s)) for s in slices)
        if has_room:
            streamed = self.device.stream(gathered.read_each(slices))
        for groups, members in zip(blocks, self.watched(slices), strict=True):
            rows = self._rows(*next(streamed))
            yield function(rows, groups, *self.values_of(per_member, members))
            del rows

    def blocks(
        self, function: RowFunction, width: int | None, per_cell: CellArrays
    ) -> Iterator[Any]:
        row_bytes = (width or self.shape[1] * (not self._is_sparse)) * self.float_dtype.itemsize
        for cells, rows, arrays in self.chunks(per_cell, row_bytes):
            if width == NEW_ENTRIES:
                shape = len(rows), self.shape[1]
                csr = scipy.sparse.csr_matrix(function(rows, *arrays).csr_arrays(), shape)
                yield csr.sorted_indices() if self._is_sparse else csr.toarray()
                continue
            block = np.empty((len(rows), width) if width else len(rows.values), self.float_dtype)
            self.fill(block, function, rows, arrays)
            if width:
                yield block
                continue
            offsets = self._stored.offsets[cells.start : cells.stop + 1]
            parts = block, self.device.to_host(rows.genes), offsets - offsets[0]
            csr = scipy.sparse.csr_matrix(parts, (len(rows), self.shape[1]))
            yield csr if self._is_sparse else csr.toarray()

    def computed(self, function: RowFunction, width: int | None, per_cell: CellArrays) -> Any:
        blocks = self.blocks(function, width, per_cell)
        shape = self.shape[0], width or self.shape[1]
        if width == NEW_ENTRIES and self._is_sparse:
            return joined_if_small(blocks, shape, self.float_dtype, self._budget.kept)
        n_entries = self._stored.n_entries if self._is_sparse and not width else None
        size = self.float_dtype.itemsize
        needed = math.prod(shape) * size if n_entries is None else n_entries * (size + 4)
        if needed <= self._budget.kept:
            return joined(blocks, shape, self.float_dtype, n_entries)
        if needed > (free := free_scratch_bytes()):
            raise TooLargeError(
                f"The result, {shape[0]:,} x {shape[1]:,}, needs {in_words(needed)}. That is over "
                f"the memory budget, and only {in_words(free)} is free in {scratch_folder()}. "
                f"{REMEDY}"
            )
        return to_scratch(blocks, shape)

    def _chunk_bytes(self) -> int:
        on_gpu = self._whole is not None and self.device.kind != self.home.kind
        # A device that is streamed to holds the chunk in use, and those before and after it.
        most = self.device.chunk_bytes() // 2
        return min(most, self._budget.block if on_gpu else self._budget.chunk)

    def _rows(self, values: Array, genes: Array, offsets: Array) -> Rows:
        return Rows.of(self.device, self.shape[1], values, genes, offsets)


class Gathered:
    """Brings together cells that lie all over a file, in at most one sequential pass over it.

    Packed rows that are at hand are read where they lie. Of the others, each chunk's are copied
    in the wanted order, so that a slice of the wanted cells is one piece of each run.
    """

    def __init__(
        self, stored: StoredRows, cells: np.ndarray, budget: Budget, held_bytes: int
    ) -> None:
        self._stored, self._cells = stored, cells
        self._lengths = stored.offsets[cells + 1] - stored.offsets[cells]
        self._n_at_hand = 0 if stored.packed is None else stored.packed.n_at_hand
        others = np.flatnonzero(cells >= self._n_at_hand)
        in_memory = min(held_bytes, most_bytes(int(self._lengths[others].sum()), stored.dtype))
        self._copied = PackedRows(stored.dtype, len(others), in_memory)
        self._runs = self._copy(others, budget) if len(others) else []

    def _copy(self, others: np.ndarray, budget: Budget) -> list[tuple[np.ndarray, int]]:
        """Each run's places among the wanted cells, and its first one's among the copied rows."""
        stored, cells, runs = self._stored, self._cells, []
        chunks = slices_within(stored.row_bytes(), budget.chunk)
        by_cell = others[np.argsort(cells[others], kind="stable")]
        cuts = np.searchsorted(cells[by_cell], [chunk.stop for chunk in chunks[:-1]])
        wanted = [
            (slice(int(cells[members[0]]), int(cells[members[-1]]) + 1), np.sort(members))
            for members in np.split(by_cell, cuts)
            if len(members)
        ]
        packed = stored.packed
        n_packed = 0 if packed is None else len(packed)
        unpacked = stored.read_each([span for span, _ in wanted if span.stop > n_packed])
        with progress("Gathering", len(others)) as advance, closing(ahead(unpacked)) as found:
            for span, members in wanted:
                runs.append((members, len(self._copied)))
                if packed is not None and span.stop <= n_packed:
                    self._copied.append_from(packed, cells[members])
                else:
                    (values, genes, offsets), rows = next(found), cells[members] - span.start
                    self._copied.append(values, genes, offsets[rows], offsets[rows + 1])
                advance(len(members))
        return runs

    def read_each(self, slices: list[slice]) -> Iterator[Chunk]:
        most = max((int(self._lengths[members].sum()) for members in slices), default=0)
        return map(partial(self.read, memory=Recycler(most)), slices)

    def read(self, members: slice, memory: Recycler = FRESH) -> Chunk:
        """Reads a slice of the wanted cells."""
        cells, offsets = self._cells[members], offsets_of(self._lengths[members])
        arrays = self._stored.room_for(int(offsets[-1]), memory)
        if self._stored.packed is not None:
            held = np.flatnonzero(cells < self._n_at_hand)
            self._stored.packed.unpack(cells[held], offsets[held], offsets[held + 1], *arrays)
        for places, first in self._runs:
            low, high = np.searchsorted(places, (members.start, members.stop))
            own, rows = places[low:high] - members.start, slice(first + low, first + high)
            self._copied.unpack(rows, offsets[own], offsets[own + 1], *arrays)
        return *arrays, offsets
