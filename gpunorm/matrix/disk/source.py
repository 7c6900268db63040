"""Counts on disk: held whole where they fit, and otherwise streamed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.base.errors import InputError
from gpunorm.base.progress import progress
from gpunorm.base.settings import in_words
from gpunorm.base.slices import slices_of, slices_within
from gpunorm.device import Array, Device
from gpunorm.matrix.disk.blocks import RowBlocks
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.elements import is_sparse_on_disk
from gpunorm.matrix.disk.gathering import Gathered
from gpunorm.matrix.disk.scratch import REMEDY, free_scratch_bytes, scratch_folder
from gpunorm.matrix.disk.stored import StoredRows, stored_rows
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.source import CellArrays, RowFunction, Source


class DiskSource(Source):
    def __init__(self, matrix: Any, home: Device, device: Device) -> None:
        super().__init__(matrix, home, device)
        #: Whether matrix results are left as `RowBlocks`, for a caller who writes them to a file.
        self.defers_results = False
        self._is_sparse = is_sparse_on_disk(matrix)
        self._budget = Budget.current()
        self._use(stored_rows(matrix, self._budget))

    def _use(self, stored: StoredRows) -> None:
        self._stored, self._whole = stored, None
        row_bytes = stored.row_bytes()
        self._budget.require(int(row_bytes.max()), "the largest cell")
        on_host = self.device.kind == self.home.kind
        if row_bytes.sum() > (self._budget.kept if on_host else self.device.free_bytes() // 2):
            stored.remember(self._budget)
            return
        xp, n_entries = self.device.xp, stored.n_entries
        values, genes = xp.empty(n_entries, stored.dtype), xp.empty(n_entries, np.int32)
        parts = slices_of(n_entries, self._chunk_bytes() // stored.entry_bytes)
        pieces = self.device.stream((stored.values[part], stored.genes[part]) for part in parts)
        for part, piece in zip(parts, pieces, strict=True):
            values[part], genes[part] = piece
        self._whole = self._rows(values, genes, self.device.asarray(stored.offsets))

    def row_bytes(self) -> np.ndarray:
        return self._stored.row_bytes()

    def read(self, cells: slice | np.ndarray) -> Rows:
        whole, stored = self._whole, self._stored
        if not isinstance(cells, slice):
            if whole is not None:
                return whole[self.device.asarray(cells)]
            arrays = Gathered(stored, cells, self._budget, 0).read(slice(0, len(cells)))
            return Rows(self.device, self.shape[1], *map(self.device.asarray, arrays))
        if whole is None:
            return self._rows(*map(self.device.asarray, stored.read(cells)))
        entries = stored.entries(cells)
        offsets = self.device.asarray(stored.offsets[cells.start : cells.stop + 1] - entries.start)
        return self._rows(whole.values[entries], whole.genes[entries], offsets)

    def add_up_duplicates(self) -> None:
        self._whole = None
        self._use(self._stored.without_duplicates(self._budget))

    def chunks(
        self, per_cell: CellArrays, description: str, bytes_per_row: int = 0
    ) -> Iterator[tuple[slice, Rows, CellArrays]]:
        costs = self.row_bytes() + bytes_per_row
        slices = slices_within(costs, self._chunk_bytes(), self.most_cells)
        chunks: Iterator[Rows] = map(self.read, slices)
        if self._whole is None:
            chunks = (self._rows(*c) for c in self.device.stream(map(self._stored.read, slices)))
        with progress(description, self.shape[0]) as advance:
            for cells, rows in zip(slices, chunks, strict=True):
                yield cells, rows, self.values_of(per_cell, cells)
                advance(len(rows))

    def map_groups(
        self,
        function: RowFunction,
        cells: np.ndarray,
        offsets: np.ndarray,
        per_member: CellArrays,
        description: str,
        bytes_per_group: int,
    ) -> Iterator[Any]:
        if self._whole is not None:
            yield from super().map_groups(
                function, cells, offsets, per_member, description, bytes_per_group
            )
            return
        costs = np.add.reduceat(self.row_bytes()[cells], offsets[:-1]) + bytes_per_group
        size = np.diff(offsets)[np.argmax(costs)]
        # Half of the budget holds the rows that are kept.
        self._budget.require(2 * int(costs.max()), f"working on a group of {size:,} cells")
        has_room = bool(costs.max() <= self._budget.block)
        gathered = Gathered(self._stored, cells, self._budget, self._budget.block * has_room)
        blocks = slices_within(costs, min(self._budget.block, self.device.chunk_bytes() // 2))
        slices = [slice(int(offsets[block.start]), int(offsets[block.stop])) for block in blocks]
        # Without room to read ahead, one group at a time is in memory.
        streamed: Iterator[Any] = (map(self.device.asarray, gathered.read(s)) for s in slices)
        if has_room:
            streamed = self.device.stream(map(gathered.read, slices))
        with progress(description, len(cells)) as advance:
            for groups, members in zip(blocks, slices, strict=True):
                rows = Rows(self.device, self.shape[1], *next(streamed))
                yield function(rows, groups, *self.values_of(per_member, members))
                advance(len(rows))
                del rows

    def transformed(self, function: RowFunction, per_cell: CellArrays, description: str) -> Any:
        dense_row_bytes = 0 if self._is_sparse else self.shape[1] * self.float_dtype.itemsize

        def compute() -> Iterator[Any]:
            for cells, rows, arrays in self.chunks(per_cell, description, dense_row_bytes):
                values = np.empty(len(rows.values), self.float_dtype)
                self.fill(values, function, rows, arrays)
                offsets = self._stored.offsets[cells.start : cells.stop + 1]
                parts = values, self.device.to_host(rows.genes), offsets - offsets[0]
                block = scipy.sparse.csr_matrix(parts, (len(rows), self.shape[1]))
                yield block if self._is_sparse else block.toarray()

        n_entries = self._stored.n_entries if self._is_sparse else None
        return self._result(RowBlocks(self.shape, self.float_dtype, n_entries, compute), "")

    def dense(
        self,
        function: RowFunction,
        width: int,
        per_cell: CellArrays,
        description: str,
        instead: str,
    ) -> Any:
        def compute() -> Iterator[np.ndarray]:
            row_bytes = width * self.float_dtype.itemsize
            for _, rows, arrays in self.chunks(per_cell, description, row_bytes):
                block = np.empty((len(rows), width), self.float_dtype)
                self.fill(block, function, rows, arrays)
                yield block

        blocks = RowBlocks((self.shape[0], width), self.float_dtype, None, compute)
        return self._result(blocks, instead)

    def _result(self, blocks: RowBlocks, instead: str) -> Any:
        if self.defers_results:
            return blocks
        if blocks.nbytes <= self._budget.kept:
            return blocks.to_memory()
        if blocks.nbytes > (free := free_scratch_bytes()):
            raise InputError(
                f"The result, {blocks.shape[0]:,} x {blocks.shape[1]:,}, needs "
                f"{in_words(blocks.nbytes)}. That is over the memory budget, and only "
                f"{in_words(free)} is free in {scratch_folder()}. {REMEDY} {instead}".rstrip()
            )
        return blocks.to_scratch()

    def _chunk_bytes(self) -> int:
        on_gpu = self._whole is not None and self.device.kind != self.home.kind
        # A device that is streamed to holds the chunk in use, and those before and after it.
        most = self.device.chunk_bytes() // 2
        return min(most, self._budget.block if on_gpu else self._budget.chunk)

    def _rows(self, values: Array, genes: Array, offsets: Array) -> Rows:
        return Rows(self.device, self.shape[1], values, genes, offsets[:-1], offsets[1:])
