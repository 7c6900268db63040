"""Recuts an array of column blocks by cell, through a scratch file.

Dask's own rechunking holds all blocks at once, and without a cluster it cannot spill them.
"""

import pickle
from collections import defaultdict
from functools import partial
from typing import Any
from uuid import uuid4

import dask.array.core as da
import numpy as np
import scipy.sparse
from dask.task_spec import Task

from gpunorm.base.progress import progress
from gpunorm.base.slices import offsets_of
from gpunorm.matrix.dask.blocks import checked_csr
from gpunorm.matrix.disk.spool import Spool


def through_scratch(array: da.Array, in_rows: da.Array) -> da.Array:
    """The same as `in_rows`, which is `array` rechunked. Holds one old block at a time."""
    old, new = (offsets_of(np.array(each.chunks[0])) for each in (array, in_rows))
    spool = Spool(np.uint16, in_memory=0)
    stored = [_StoredBlock(spool) for _ in in_rows.chunks[0]]
    blocks = array.to_delayed(optimize_graph=False)
    with progress("Cutting by cell", blocks.size, "blocks") as advance:
        for (band, _), block in np.ndenumerate(blocks):
            _deal(block.compute(scheduler="synchronous"), band, new - old[band], stored)
            advance(1)
    name = f"by_cell-{uuid4().hex}"
    tasks = {(name, index, 0): Task((name, index, 0), each) for index, each in enumerate(stored)}
    return da.Array(tasks, name, in_rows.chunks, meta=in_rows._meta)


def _deal(block: Any, band: int, bounds: np.ndarray, stored: list["_StoredBlock"]) -> None:
    block = checked_csr(block) if scipy.sparse.issparse(block) else block
    bounds = np.clip(bounds, 0, block.shape[0])
    for index in np.flatnonzero(np.diff(bounds)):
        stored[index].add(band, block[bounds[index] : bounds[index + 1]])


class _StoredBlock:
    """Calling it reads the block."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        #: For each band of old blocks that it overlaps, its pieces from left to right.
        self._places: dict[int, list[slice]] = defaultdict(list)

    def add(self, band: int, piece: Any) -> None:
        pickled, start = pickle.dumps(piece, pickle.HIGHEST_PROTOCOL), len(self._spool)
        self._spool.append(np.frombuffer(pickled + bytes(len(pickled) % 2), self._spool.dtype))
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
