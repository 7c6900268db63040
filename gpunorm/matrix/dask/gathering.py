"""Brings each group's cells together from all blocks.

Consecutive groups form a bundle, which one task works on. In a pass over the counts, each run of
blocks is cut into a piece for each of as many bundles as the memory holds.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from gpunorm.base.slices import offsets_of
from gpunorm.matrix.rows import Rows, narrowed
from gpunorm.matrix.source import CellArrays, RowFunction, Source

#: Rows in host memory, where a worker can spill them: stretches of (values, genes, row lengths).
Piece: TypeAlias = list[tuple[np.ndarray, np.ndarray, np.ndarray]]


def cut_into_pieces(
    sources: Iterable[Source], cells: np.ndarray, bundles: np.ndarray
) -> dict[int, Piece]:
    """`cells` ascend, counted from the first source's first row; `bundles` are theirs."""
    pieces: dict[int, Piece] = {bundle: [] for bundle in np.unique(bundles).tolist()}
    start = 0
    for rows in (rows for source in sources for _, rows, _ in source.chunks(len, ())):
        first, last = np.searchsorted(cells, [start, start + len(rows)])
        order = first + np.argsort(bundles[first:last], kind="stable")
        picked = _on_host(rows)[cells[order] - start]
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
    function: RowFunction,
    open_matrix: Callable[[Any], Source],
    n_genes: int,
    dtype: np.dtype,
    bytes_per_group: int,
    first_group: int,
    places: np.ndarray,
    offsets: np.ndarray,
    per_member: CellArrays,
    *pieces: Piece,
) -> list[Any]:
    """`Source.map_groups` for one bundle. `places` are its members' rows in the joined pieces."""
    stretches = (stretch for piece in pieces for stretch in piece)
    values, genes, lengths = zip(*stretches, strict=True)
    joined = (
        np.concatenate(values, dtype=np.result_type(dtype, *{part.dtype for part in values})),
        np.concatenate(genes, dtype=np.int32),
        offsets_of(np.concatenate(lengths)),
    )
    source = open_matrix(_csr(*joined, n_genes))

    def renumbered(rows: Rows, groups: slice, *arrays: Any) -> Any:
        return function(rows, slice(first_group + groups.start, first_group + groups.stop), *arrays)

    return list(source.map_groups(renumbered, places, offsets, per_member, bytes_per_group))


def piece_bytes(rows: Rows) -> np.ndarray:
    """What each row takes in a piece."""
    entry_bytes = narrowed(rows.values).itemsize + (2 if rows.n_genes <= 1 << 16 else 4)
    return rows.device.to_host(rows.ends - rows.starts) * entry_bytes + 4


def _on_host(rows: Rows) -> scipy.sparse.csr_array:
    values, genes, ends = map(rows.device.to_host, (rows.values, rows.genes, rows.ends))
    return _csr(values, genes, np.append(0, ends), rows.n_genes)


def _csr(
    values: np.ndarray, genes: np.ndarray, offsets: np.ndarray, n_genes: int
) -> scipy.sparse.csr_array:
    if offsets[-1] <= np.iinfo(np.int32).max:  # or SciPy would widen the genes to match
        offsets = offsets.astype(np.int32)
    return scipy.sparse.csr_array((values, genes, offsets), shape=(len(offsets) - 1, n_genes))
