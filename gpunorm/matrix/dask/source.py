"""The operations of `Source` as Dask graphs.

Each task opens its blocks as sources in memory, and runs the same operation on them. To bring a
group's cells together, consecutive groups form a bundle, which one task works on. In a pass over
the counts, each run of blocks is cut into a piece for as many bundles as the memory holds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from operator import getitem
from typing import Any, TypeAlias

import dask.array.core as da
import numpy as np
import scipy.sparse
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, TaskRef

from gpunorm.base.errors import if_too_large
from gpunorm.device import Device, device_holding, offsets_of, slices_of, slices_within
from gpunorm.matrix.dask import blocks
from gpunorm.matrix.dask.scheduler import Graph, Scheduler, computed_blocks
from gpunorm.matrix.opening import may_have_duplicates
from gpunorm.matrix.rows import Rows, narrowed, value_dtype
from gpunorm.matrix.source import CellArrays, RowFunction, Source, members_of

#: A sum is a tree of tasks, each of which adds up this many terms.
TERMS_IN_SUM = 4
#: Several bundles a thread even out the load, but each costs a task for every run.
BUNDLES_PER_SLOT, LARGEST_BUNDLE_BYTES = 4, 128 << 20
#: Rows in host memory, where a worker can spill them: stretches of (values, genes, row lengths).
Piece: TypeAlias = list[tuple[np.ndarray, np.ndarray, np.ndarray]]
#: Its first group, its members' rows in the joined pieces, its groups' offsets, and `per_member`.
Bundle: TypeAlias = tuple[int, np.ndarray, np.ndarray, CellArrays]


class DaskSource(Source):
    """The rows of a Dask array. `as_source(block, device)` opens a block in memory."""

    is_streamed = True

    def __init__(
        self, array: da.Array, device: Device, as_source: Callable[[Any, Device], Source]
    ) -> None:
        self._given, given = array, blocks.as_graph(array)
        array = blocks.in_row_blocks(given)
        super().__init__(array, device_holding(array._meta, device), device)
        self._array = array
        self._worker = Worker(as_source, device, self.shape[1], value_dtype(array.dtype))
        self._inputs, self._runs = blocks.plan_runs(array)
        is_tall = max(given.chunks[0]) > max(array.chunks[0]) and self.home.kind == "cpu"
        self._in_columns = given if is_tall else None
        # Dask does not know the size of a sparse block, so the first pass measures these. A task
        # takes a block, and as much again for what is made from it.
        self._piece_bytes: np.ndarray | None = None
        self._task_bytes: int | None = None

    def row_bytes(self) -> np.ndarray:
        if self._piece_bytes is None:
            self.map(len, ())
        assert self._piece_bytes is not None
        return self._piece_bytes

    def read(self, cells: slice | np.ndarray) -> Rows:
        raise NotImplementedError("The rows of a Dask array stay on the workers")

    def add_up_duplicates(self) -> None:
        self._worker = replace(self._worker, has_duplicates=True)

    def map(self, function: RowFunction, per_cell: CellArrays) -> Iterator[Any]:
        if self._piece_bytes is not None:
            work = partial(self._worker.gathered, list, function)
            return chain.from_iterable(self._results(work, per_cell))
        measured = self._results(partial(self._worker.map_and_measure, function), per_cell)
        parts, sizes, block_bytes = zip(*measured, strict=True)
        self._piece_bytes, self._task_bytes = np.concatenate(sizes), 2 * max(block_bytes)
        return chain.from_iterable(parts)

    def sum(self, function: RowFunction, per_cell: CellArrays) -> Any:
        return self._results(partial(self._worker.gathered, sum, function), per_cell, add=True)[0]

    def accumulate(
        self, function: RowFunction, shape: tuple[int, ...], per_cell: CellArrays
    ) -> Any:
        def term(rows: Rows, *arrays: Any) -> Any:
            function(rows, *arrays, totals := rows.device.xp.zeros(shape))
            return totals

        return self.sum(term, per_cell)

    def map_groups(
        self,
        function: RowFunction,
        cells: np.ndarray,
        offsets: np.ndarray,
        per_member: CellArrays,
        bytes_per_group: int,
    ) -> Iterator[Any]:
        sizes = np.add.reduceat(self.row_bytes()[cells], offsets[:-1])
        cluster = Scheduler(self.device, self._task_bytes)
        in_pass = min(int(sizes.sum()), cluster.gathering_bytes)
        bundle_bytes = min(in_pass // (BUNDLES_PER_SLOT * cluster.slots), LARGEST_BUNDLE_BYTES)
        bundles = slices_within(sizes, bundle_bytes)
        worker = replace(self._worker, has_duplicates=False)  # the pieces have none
        work = partial(worker.map_bundle, function, bytes_per_group)
        for part in slices_within(np.array([sizes[each].sum() for each in bundles]), in_pass):
            graph = Graph(self.device, cluster.threads)
            members = members_of(bundles[part], offsets)
            pieces = self._pieces(graph, [cells[each] for each in members])
            shared, results = graph.share(work), []
            for index, (groups, each) in enumerate(zip(bundles[part], members, strict=True)):
                places = np.argsort(np.argsort(cells[each]))
                starts = offsets[groups.start : groups.stop + 1] - each.start
                bundle = groups.start, places, starts, self._on_host(per_member, each)
                key = graph.name("bundle"), index
                results.append(graph.call(key, shared, bundle, *pieces[index]))
            yield from chain.from_iterable(cluster.compute(self._inputs | graph.tasks, results))

    def computed(self, function: RowFunction, width: int | None, per_cell: CellArrays) -> da.Array:
        graph, parts, dtype = Graph(self.device), blocks.block_cells(self._array), self.float_dtype
        shared = graph.share(partial(self._worker.computed_block, function, dtype, width))
        name = graph.name("block")
        for index, (key, cells) in enumerate(parts.items()):
            graph.call((name, index, 0), shared, TaskRef(key), self._on_host(per_cell, cells))
        layers = HighLevelGraph.from_collections(name, graph.tasks, dependencies=[self._array])
        chunks = tuple(each.stop - each.start for each in parts.values()), (width or self.shape[1],)
        meta = self.home.xp.empty((0, 0), dtype) if width else self._array._meta.astype(dtype)
        return blocks.like(self._given, da.Array(layers, name, chunks, meta=meta))

    def blocks(
        self, function: RowFunction, width: int | None, per_cell: CellArrays
    ) -> Iterator[Any]:
        return computed_blocks(self.computed(function, width, per_cell))

    def _results(self, work: RowFunction, per_cell: CellArrays, *, add: bool = False) -> list[Any]:
        """The result of `work(run, per_cell)` for each run; or with `add`, only their sum."""
        scheduler = Scheduler(self.device, self._task_bytes)
        if self._in_columns is not None and scheduler.is_in_process:
            self._array = blocks.through_scratch(self._in_columns, self._array)
            (self._inputs, self._runs), self._in_columns = blocks.plan_runs(self._array), None
        graph = Graph(self.device, scheduler.threads)
        shared, name = graph.share(work), graph.name("run")
        results = [
            graph.call((name, index), shared, run.argument, self._on_host(per_cell, run.cells))
            for index, run in enumerate(self._runs)
        ]
        while add and len(results) > 1:
            results = [
                graph.add((graph.name("sum"), len(graph.tasks)), sum, List(*results[part]))
                for part in slices_of(len(results), TERMS_IN_SUM)
            ]
        return scheduler.compute(self._inputs | graph.tasks, results)

    def _pieces(self, graph: Graph, bundles: list[np.ndarray]) -> list[list[TaskRef]]:
        """For the cells of each bundle, the pieces that hold them in ascending order."""
        cells = np.concatenate(bundles)
        order = np.argsort(cells)
        owners = np.repeat(np.arange(len(bundles)), [len(each) for each in bundles])[order]
        cells, shared = cells[order], graph.share(self._worker.cut_run)
        pieces: list[list[TaskRef]] = [[] for _ in bundles]
        for index, run in enumerate(self._runs):
            inside = slice(*np.searchsorted(cells, [run.cells.start, run.cells.stop]))
            if inside.start == inside.stop:
                continue
            wanted = cells[inside] - run.cells.start, owners[inside]
            cut = graph.call((graph.name("cut"), index), shared, run.argument, *wanted)
            for bundle in np.unique(owners[inside]).tolist():
                key = graph.name("piece"), index, bundle
                pieces[bundle].append(graph.add(key, getitem, cut, bundle))
        return pieces

    def _on_host(self, per_cell: CellArrays, cells: slice) -> CellArrays:
        """Copy these cells' values, since a lazy result must not follow later changes to them."""
        parts, to_host = (array[cells] for array in per_cell), self.device.to_host
        return tuple(p.copy() if isinstance(p, np.ndarray) else to_host(p) for p in parts)


@dataclass(frozen=True)
class Worker:
    """What the tasks do, wherever they run."""

    as_source: Callable[[Any, Device], Source]
    device: Device
    n_genes: int
    dtype: np.dtype
    has_duplicates: bool = False

    def open(self, block: Any, device: Device | None = None) -> Source:
        source = self.as_source(block, device or self.device)
        source.shows_progress = False
        if self.has_duplicates and hasattr(block, "tocsr") and may_have_duplicates(source):
            source.add_up_duplicates()
        return source

    def each(self, run: Any, per_cell: CellArrays) -> Iterator[tuple[Source, CellArrays]]:
        start = 0
        for source in map(self.open, blocks.blocks_of(run)):
            stop = start + source.shape[0]
            yield source, tuple(array[start:stop] for array in per_cell)
            start = stop

    def gathered(self, gather: Any, function: RowFunction, run: Any, per_cell: CellArrays) -> Any:
        """The `list` or the `sum` of the results for a run's chunks."""
        results = (source.map(function, arrays) for source, arrays in self.each(run, per_cell))
        return gather(chain.from_iterable(results))

    def map_and_measure(
        self, function: RowFunction, run: Any, per_cell: CellArrays
    ) -> tuple[list[Any], np.ndarray, int]:
        results, sizes, block_bytes = [], [], 0
        for source, arrays in self.each(run, per_cell):
            block_bytes = max(block_bytes, int(source.row_bytes().sum()))
            for _, rows, values in source.chunks(arrays):
                results.append(function(rows, *values))
                sizes.append(piece_bytes(rows))
        return results, np.concatenate(sizes), block_bytes

    def computed_block(
        self, function: RowFunction, dtype: Any, width: Any, block: Any, per_cell: CellArrays
    ) -> Any:
        source = self.open(block)
        source.float_dtype = dtype  # a block's type can differ from the one that its array declares
        with if_too_large("Use blocks of fewer cells."):
            return source.computed(function, width, per_cell)

    def cut_run(self, run: Any, cells: np.ndarray, bundles: np.ndarray) -> dict[int, Piece]:
        """A piece for each bundle. `cells` are sorted rows of the run, and `bundles` theirs."""
        sources = (self.open(b, device_holding(b, self.device)) for b in blocks.blocks_of(run))
        pieces: dict[int, Piece] = {bundle: [] for bundle in np.unique(bundles).tolist()}
        start = 0
        for rows in (rows for source in sources for _, rows, _ in source.chunks(())):
            first, last = np.searchsorted(cells, [start, start + len(rows)])
            order = first + np.argsort(bundles[first:last], kind="stable")
            picked = _csr(*rows.csr_arrays(), rows.n_genes)[cells[order] - start]
            values, genes = narrowed(picked.data), narrowed(picked.indices)
            present, sizes = np.unique(bundles[order], return_counts=True)
            bounds = offsets_of(sizes)
            for bundle, low, high in zip(present.tolist(), bounds[:-1], bounds[1:], strict=True):
                offsets = picked.indptr[low : high + 1]
                entries = slice(offsets[0], offsets[-1])
                pieces[bundle].append((values[entries], genes[entries], np.diff(offsets)))
            start += len(rows)
        return pieces

    def map_bundle(
        self, function: RowFunction, bytes_per_group: int, bundle: Bundle, *pieces: Piece
    ) -> list[Any]:
        """`Source.map_groups` for one bundle."""
        first, places, offsets, per_member = bundle
        stretches = (stretch for piece in pieces for stretch in piece)
        values, genes, lengths = zip(*stretches, strict=True)
        data = np.concatenate(values, dtype=np.result_type(self.dtype, *{v.dtype for v in values}))
        indices, indptr = np.concatenate(genes, dtype=np.int32), offsets_of(np.concatenate(lengths))
        source = self.open(_csr(data, indices, indptr, self.n_genes))

        def renumbered(rows: Rows, groups: slice, *arrays: Any) -> Any:
            return function(rows, slice(first + groups.start, first + groups.stop), *arrays)

        return list(source.map_groups(renumbered, places, offsets, per_member, bytes_per_group))


def piece_bytes(rows: Rows) -> np.ndarray:
    """The bytes that each row takes in a piece."""
    entry_bytes = narrowed(rows.values).itemsize + (2 if rows.n_genes <= 1 << 16 else 4)
    return rows.device.to_host(rows.ends - rows.starts) * entry_bytes + 4


def _csr(
    values: np.ndarray, genes: np.ndarray, offsets: np.ndarray, n_genes: int
) -> scipy.sparse.csr_array:
    if offsets[-1] <= np.iinfo(np.int32).max:  # or SciPy would widen the genes to match
        offsets = offsets.astype(np.int32)
    return scipy.sparse.csr_array((values, genes, offsets), shape=(len(offsets) - 1, n_genes))
