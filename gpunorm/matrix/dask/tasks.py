"""What a task does: it opens blocks as sources in memory, and runs an operation on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.base.errors import if_too_large
from gpunorm.device import Device, device_holding
from gpunorm.matrix.dask.blocks import blocks_of
from gpunorm.matrix.dask.gathering import cut_into_pieces, piece_bytes
from gpunorm.matrix.opening import may_have_duplicates
from gpunorm.matrix.source import CellArrays, RowFunction, Source


@dataclass(frozen=True)
class Opener:
    as_source: Callable[[Any, Device], Source]
    device: Device
    has_duplicates: bool = False

    def open(self, block: Any, device: Device | None = None) -> Source:
        source = self.as_source(block, device or self.device)
        source.shows_progress = False
        if self.has_duplicates and hasattr(block, "tocsr") and may_have_duplicates(source):
            source.add_up_duplicates()
        return source

    def each(self, run: Any, per_cell: CellArrays) -> Iterator[tuple[Source, CellArrays]]:
        start = 0
        for source in map(self.open, blocks_of(run)):
            stop = start + source.shape[0]
            yield source, tuple(array[start:stop] for array in per_cell)
            start = stop


def _results(
    opener: Opener, function: RowFunction, run: Any, per_cell: CellArrays
) -> Iterator[Any]:
    for source, arrays in opener.each(run, per_cell):
        yield from source.map(function, arrays)


def map_run(*arguments: Any) -> list[Any]:
    return list(_results(*arguments))


def sum_run(*arguments: Any) -> Any:
    return sum(_results(*arguments))


def add(*terms: Any) -> Any:
    return sum(terms)


def map_and_measure(
    opener: Opener, function: RowFunction, run: Any, per_cell: CellArrays
) -> tuple[list[Any], np.ndarray, int]:
    results, sizes, block_bytes = [], [], 0
    for source, arrays in opener.each(run, per_cell):
        block_bytes = max(block_bytes, int(source.row_bytes().sum()))
        for _, rows, values in source.chunks(function, arrays):
            results.append(function(rows, *values))
            sizes.append(piece_bytes(rows))
    return results, np.concatenate(sizes), block_bytes


def cut(opener: Opener, run: Any, cells: np.ndarray, bundles: np.ndarray) -> Any:
    sources = (opener.open(each, device_holding(each, opener.device)) for each in blocks_of(run))
    return cut_into_pieces(sources, cells, bundles)


def computed(
    opener: Opener, function: RowFunction, dtype: Any, width: Any, block: Any, per_cell: CellArrays
) -> Any:
    source = opener.open(block)
    source.float_dtype = dtype  # a block's type can differ from the one that its array declares
    with if_too_large("Use blocks of fewer cells."):
        return source.computed(function, width, per_cell)
