"""A Dask array as runs of row blocks, each of which one task works through."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dask.array.core as da
import numpy as np
from dask.task_spec import Alias, Task, TaskRef

from gpunorm.base.slices import offsets_of, slices_within
from gpunorm.device import CpuDevice, device_holding
from gpunorm.matrix.dask.stored import check_files_of
from gpunorm.matrix.sparse import as_csr
from gpunorm.matrix.structure import check_sparse

# Runs depend on the array alone, not on the workers, so that sums repeat exactly.
LEAST_RUNS = 16
MOST_CELLS_IN_RUN = 10_000


def checked_with_known_shape(array: da.Array) -> da.Array:
    """Filtering by a lazy mask leaves the number of cells unknown."""
    check_files_of(array)
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def in_row_blocks(array: da.Array) -> da.Array:
    if array.numblocks[1] == 1:
        return array
    if not hasattr(array._meta, "tocsr"):
        return array.rechunk({0: "auto", 1: -1})
    # Taking rows from a CSC block would scan all of it each time.
    array = array.map_blocks(checked_csr, meta=array._meta.tocsr())
    # A cluster's default method, peer to peer, cannot handle sparse blocks.
    return array.rechunk({0: _cells_in_run(array), 1: -1}, method="tasks")


def block_cells(array: da.Array) -> dict[Any, slice]:
    """The key and the cells of each block that has any."""
    offsets = offsets_of(np.array(array.chunks[0])).tolist()
    return {
        (array.name, index, 0): slice(offsets[index], offsets[index + 1])
        for index in np.flatnonzero(array.chunks[0]).tolist()
    }


@dataclass(frozen=True)
class Run:
    cells: slice
    #: As a task's argument, this becomes a block or `_Unread`. See `blocks_of`.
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


def checked_csr(block: Any) -> Any:
    home = device_holding(block, CpuDevice())
    check_sparse(block, home)
    return as_csr(block, home)
