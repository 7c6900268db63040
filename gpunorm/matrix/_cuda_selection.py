"""Counts and copies the entries of chosen genes, in CUDA."""

import numpy as np

from gpunorm.device import Array
from gpunorm.matrix._cuda import for_rows
from gpunorm.matrix.rows import Rows


def count_chosen(rows: Rows, columns: Array) -> Array:
    lengths = rows.device.xp.empty(len(rows), np.int64)
    for_rows("selection.cu", "count_chosen", rows, columns, lengths)
    return lengths


def copy_chosen(rows: Rows, columns: Array, out: Rows) -> None:
    arguments = columns, len(columns) == 0, out.starts, out.values, out.genes
    for_rows("selection.cu", "copy_chosen", rows, *arguments)
