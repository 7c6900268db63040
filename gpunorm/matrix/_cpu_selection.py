"""Counts and copies the entries of chosen genes, in Numba."""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.jit import inner_kernel
from gpunorm.matrix._cpu import for_rows
from gpunorm.matrix.rows import RowArrays, Rows


def count_chosen(rows: Rows, columns: Array) -> Array:
    lengths = np.empty(len(rows), np.int64)
    for_rows(_count_chosen, rows, (lengths,), columns)
    return lengths


def copy_chosen(rows: Rows, columns: Array, out: Rows) -> None:
    bounds = out.starts.view(np.uint64), out.ends.view(np.uint64)
    for_rows(_copy_chosen, rows, bounds, columns, out.values, out.genes)


@inner_kernel
def _count_chosen(rows: RowArrays, lengths: Array, columns: Array) -> None:
    last = np.uint32(len(columns) - 1)
    for row in range(len(rows.starts)):
        genes = rows.genes[rows.starts[row] : rows.ends[row]]
        top, dropped = np.uint32(0), np.int32(0)
        for entry in range(len(genes)):
            top = max(top, genes[entry])
            dropped = np.int32(dropped + (columns[min(genes[entry], last)] < 0))
        lengths[row] = len(genes) - dropped if top <= last else -1


@inner_kernel
def _copy_chosen(
    rows: RowArrays, starts: Array, ends: Array, columns: Array, values: Array, genes: Array
) -> None:
    for row in range(len(rows.starts)):
        old, new = slice(rows.starts[row], rows.ends[row]), slice(starts[row], ends[row])
        _copy_row(rows.values[old], rows.genes[old], columns, values[new], genes[new])


@inner_kernel
def _copy_row(
    values: Array, genes: Array, columns: Array, new_values: Array, new_genes: Array
) -> None:
    if len(new_values) == len(values):
        for index in range(len(values)):
            new_values[index] = values[index]
        if len(columns):
            for index in range(len(genes)):
                new_genes[index] = columns[genes[index]]
        else:
            for index in range(len(genes)):
                new_genes[index] = genes[index]
        return
    # A branch would be a coin toss, so every entry is written and the unwanted ones overwritten.
    entry, filled = np.uint64(0), np.uint64(0)
    while filled < np.uint64(len(new_values)):
        column = columns[genes[entry]]
        new_values[filled], new_genes[filled] = values[entry], column
        filled += np.uint64(column >= 0)
        entry += np.uint64(1)
