"""The random split of counts, in CUDA."""

from gpunorm.device import Array
from gpunorm.matrix._cuda import for_rows
from gpunorm.matrix.rows import Rows


def split_rows(rows: Rows, cells: Array, seed: int, tilts: Array, second: bool, half: Rows) -> None:
    arguments = cells, half.starts, seed, tilts, int(second), half.values, half.genes
    for_rows("resampling.cu", "split_rows", rows, *arguments)
