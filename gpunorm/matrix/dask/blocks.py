"""A Dask array as runs of row blocks, each of which one task works through."""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any
from uuid import uuid4

import dask.array.core as da
import numpy as np
import scipy.sparse
from dask.core import flatten
from dask.task_spec import Alias, Task, TaskRef

from gpunorm.base.anndata_internals import lazily_read_from
from gpunorm.base.progress import progress
from gpunorm.device import CpuDevice, device_holding, offsets_of, slices_within
from gpunorm.matrix.checks.structure import check_sparse
from gpunorm.matrix.disk.files import checked_offsets, is_sparse_on_disk, reading
from gpunorm.matrix.disk.packed import Spool
from gpunorm.matrix.memory import as_csr

# Runs depend on the array alone, not on the workers, so that sums repeat exactly.
LEAST_RUNS, MOST_CELLS_IN_RUN = 16, 10_000


def checked_with_known_shape(array: da.Array) -> da.Array:
    """Check the files behind an array, and count its cells if a lazy filter left them unknown."""
    for layer in getattr(array.__dask_graph__(), "layers", {}).values():
        for argument, _ in getattr(layer, "indices", ()):
            if found := lazily_read_from(argument):
                _check_stored(*found)
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _check_stored(place: Any, name: str) -> None:
    """Check what no block shows: anndata reads a lost file as zeros, and drops stray indices."""
    if is_sparse_on_disk(place):
        checked_offsets(place.group, indices=True)
    elif isinstance(place, PathLike | str):
        import h5py

        with reading(), h5py.File(place) as file:
            if isinstance(file[name], h5py.Group):
                checked_offsets(file[name], indices=True)


def as_graph(array: Any) -> da.Array:
    """A plain graph for an array, whose keys under `array.query-planning` change with the plan."""
    if isinstance(array, da.Array):
        return array
    planned = array.optimize()
    name = next(flatten(planned.__dask_keys__()))[0]
    return da.Array(dict(planned.__dask_graph__()), name, planned.chunks, meta=array._meta)


def like(given: Any, result: da.Array) -> Any:
    """The result as the kind of array that was given: a plain graph, or an expression."""
    if isinstance(given, da.Array):
        return result
    from_graph, keys = given.__dask_postpersist__()[0], list(flatten(result.__dask_keys__()))
    return from_graph(dict(result.dask), result._meta, result.chunks, keys, "gpunorm")


def in_row_blocks(array: da.Array) -> da.Array:
    if array.numblocks[1] == 1:
        return array
    if not hasattr(array._meta, "tocsr"):
        return array.rechunk({0: "auto", 1: -1})
    # Taking rows from a CSC block would scan all of it each time.
    array = array.map_blocks(_checked_csr, meta=array._meta.tocsr())
    # A cluster's default method, peer to peer, cannot handle sparse blocks.
    return array.rechunk({0: _cells_in_run(array), 1: -1}, method="tasks")


def _checked_csr(block: Any) -> Any:
    home = device_holding(block, CpuDevice())
    check_sparse(block, home)
    return as_csr(block, home)


def block_cells(array: da.Array) -> dict[Any, slice]:
    """The key and the cells of each block that has any cells."""
    offsets = offsets_of(np.array(array.chunks[0])).tolist()
    return {
        (array.name, index, 0): slice(offsets[index], offsets[index + 1])
        for index in np.flatnonzero(array.chunks[0]).tolist()
    }


@dataclass(frozen=True)
class Run:
    cells: slice
    #: A task that is given this gets the run's blocks from it with `blocks_of`.
    argument: Any


@dataclass(frozen=True)
class _Unread:
    """Tasks that Dask does not see, so that their blocks are made one at a time."""

    tasks: list[Task]


def blocks_of(argument: Any) -> Iterator[Any]:
    if isinstance(argument, _Unread):
        return (task() for task in argument.tasks)
    return iter([argument])


def plan_runs(array: da.Array) -> tuple[dict[Any, Any], list[Run]]:
    """The graph that the runs need, and the runs.

    Blocks that each come from a task without inputs, as those read from a file do, can be made on
    any worker. Small ones share a run, since scheduling them singly would cost as much as the
    work. Every other block is a run of its own, which Dask places where the block is.
    """
    graph = dict(array.__dask_optimize__(array.__dask_graph__(), array.__dask_keys__()))
    cells = block_cells(array)
    nodes = [_without_aliases(graph, key) for key in cells]
    if not all(isinstance(node, Task) and not node.dependencies for node in nodes):
        return graph, [Run(part, TaskRef(key)) for key, part in cells.items()]
    parts = list(cells.values())
    lengths = np.array([part.stop - part.start for part in parts])
    return {}, [
        Run(slice(parts[run.start].start, parts[run.stop - 1].stop), _Unread(nodes[run]))
        for run in slices_within(lengths, _cells_in_run(array))
    ]


def _without_aliases(graph: dict[Any, Any], key: Any) -> Any:
    node = graph.get(key)
    return _without_aliases(graph, node.target) if isinstance(node, Alias) else node


def _cells_in_run(array: da.Array) -> int:
    return min(-(-int(array.shape[0]) // LEAST_RUNS), MOST_CELLS_IN_RUN)


def through_scratch(array: da.Array, in_rows: da.Array) -> da.Array:
    """Make `in_rows`, which is `array` recut by cell, through a scratch file, a block at a time.

    Dask's own rechunking holds all blocks at once, and without a cluster it cannot spill them.
    """
    old, new = (offsets_of(np.array(each.chunks[0])) for each in (array, in_rows))
    spool = Spool(np.uint8, in_memory=0)
    stored = [_StoredBlock(spool) for _ in in_rows.chunks[0]]
    blocks = array.to_delayed(optimize_graph=False)
    with progress("Cutting by cell", blocks.size, "blocks") as advance:
        for (band, _), delayed in np.ndenumerate(blocks):
            block = delayed.compute(scheduler="synchronous")
            block = _checked_csr(block) if scipy.sparse.issparse(block) else block
            bounds = np.clip(new - old[band], 0, block.shape[0])
            for index in np.flatnonzero(np.diff(bounds)):
                stored[index].add(band, block[bounds[index] : bounds[index + 1]])
            del block  # before the next one is read
            advance(1)
    name = f"by_cell-{uuid4().hex}"
    tasks = {(name, index, 0): Task((name, index, 0), each) for index, each in enumerate(stored)}
    return da.Array(tasks, name, in_rows.chunks, meta=in_rows._meta)


class _StoredBlock:
    """A new block, whose pieces lie in the scratch file. Calling it reads and joins them."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        #: For each band of old blocks that it overlaps, its pieces from left to right.
        self._places: dict[int, list[slice]] = defaultdict(list)

    def add(self, band: int, piece: Any) -> None:
        pickled, start = pickle.dumps(piece, pickle.HIGHEST_PROTOCOL), len(self._spool)
        self._spool.append(np.frombuffer(pickled, np.uint8))
        self._places[band].append(slice(start, len(self._spool)))

    def __call__(self) -> Any:
        bands = self._places.values()
        pieces = [[pickle.loads(self._spool[place].data) for place in band] for band in bands]
        if scipy.sparse.issparse(pieces[0][0]):
            return scipy.sparse.bmat(pieces, format="csr")
        return np.block(pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        """A lazy result may be computed in another process, which cannot read the file."""
        return partial, (pickle.loads, pickle.dumps(self()))
