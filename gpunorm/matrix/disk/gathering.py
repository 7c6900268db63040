"""Brings together cells that lie all over a file, in one sequential pass over it."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.progress import progress
from gpunorm.base.slices import offsets_of, slices_within
from gpunorm.device.transfers import ahead
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.spool import Spool
from gpunorm.matrix.disk.stored import StoredRows


@dataclass(frozen=True)
class _Run:
    """The wanted rows of one chunk of the file."""

    #: Their places among the wanted cells, ascending.
    members: np.ndarray
    #: Where they lie on the spools.
    offsets: np.ndarray


class Gathered:
    """Each chunk's wanted rows are spooled in the wanted order, so that a slice of the wanted cells
    is one contiguous piece of each chunk's run."""

    def __init__(
        self, stored: StoredRows, cells: np.ndarray, budget: Budget, held_bytes: int
    ) -> None:
        in_memory = held_bytes // stored.entry_bytes
        self._values, self._genes = Spool(stored.dtype, in_memory), Spool(np.int32, in_memory)
        self._lengths = np.diff(stored.offsets)[cells]
        self._runs: list[_Run] = []

        chunks = slices_within(stored.row_bytes(), budget.chunk)
        by_cell = np.argsort(cells, kind="stable")
        cuts = np.searchsorted(cells[by_cell], [chunk.stop for chunk in chunks[:-1]])
        wanted = [
            (chunk, np.sort(members))
            for chunk, members in zip(chunks, np.split(by_cell, cuts), strict=True)
            if len(members)
        ]
        matrices = ahead(stored.read_csr(chunk) for chunk, _ in wanted)
        with progress("Gathering", len(cells)) as advance:
            for (chunk, members), csr in zip(wanted, matrices, strict=True):
                picked = csr[cells[members] - chunk.start]
                offsets = len(self._values) + offsets_of(self._lengths[members])
                self._runs.append(_Run(members, offsets))
                self._values.append(picked.data)
                self._genes.append(picked.indices)
                advance(len(members))

    def read(self, members: slice) -> tuple[np.ndarray, ...]:
        """The values, genes, starts and ends of a slice of the wanted cells."""
        lengths = self._lengths[members]
        values = np.empty(lengths.sum(), self._values.dtype)
        genes, starts = np.empty(len(values), np.int32), np.empty(len(lengths), np.int64)
        filled = 0
        for run in self._runs:
            low, high = np.searchsorted(run.members, (members.start, members.stop))
            first, size = int(run.offsets[low]), int(run.offsets[high] - run.offsets[low])
            self._values.read_into(values[filled : filled + size], first)
            self._genes.read_into(genes[filled : filled + size], first)
            starts[run.members[low:high] - members.start] = run.offsets[low:high] - first + filled
            filled += size
        return values, genes, starts, starts + lengths
