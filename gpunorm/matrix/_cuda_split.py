"""The random split of counts, in CUDA."""

from gpunorm.device import Array
from gpunorm.matrix._cpu_split import Split
from gpunorm.matrix._cuda import for_rows
from gpunorm.matrix.rows import Rows


def split_rows(rows: Rows, cells: Array, seed: int, tilts: Array, second: bool, half: Rows) -> None:
    for_rows("resampling.cu", "split_rows", rows, cells, Split(seed, tilts, second), half)
