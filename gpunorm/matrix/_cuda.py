"""Passes over rows in CUDA: sums, validation, selection, splitting and scaling."""

from typing import Any

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix._cpu import Split
from gpunorm.matrix.rows import Rows

WARPS_PER_BLOCK = 4
# With more genes than bits, some share a bit, and a row may be checked for duplicates in vain.
MOST_BITMAP_WORDS = 3000
# For `sums_by_group`. A long group has two blocks for each multiprocessor of an H100.
ROWS_PER_SEGMENT, MOST_SEGMENTS = 128, 264
# As in kernels/common.cuh.
MOST_SEGMENT_THREADS = 512


def for_rows(file: str, kernel: str, rows: Rows, *arguments: Any, **options: int) -> None:
    """Launch `kernel(rows, *arguments)` with a warp for each row."""
    blocks, threads = -(-len(rows) // WARPS_PER_BLOCK), 32 * WARPS_PER_BLOCK
    rows.device.launch(file, kernel, rows, *arguments, blocks=blocks, threads=threads, **options)


def for_dense_rows(file: str, kernel: str, rows: Rows, *arguments: Any, out: Array) -> None:
    """Launch `kernel(rows, *arguments, width, out)` with a block for each row."""
    arguments, threads = (*arguments, out.shape[1], out), min(32 * -(-out.shape[1] // 256), 256)
    rows.device.launch(file, kernel, rows, *arguments, blocks=len(rows), threads=threads)


def for_segments(
    file: str, kernel: str, rows: Rows, per_row: Array, offsets: np.ndarray, *arguments: Any
) -> None:
    """Launch `kernel(rows, per_row, offsets, *arguments)` with a block for each segment."""
    threads = min(32 * -(-rows.n_genes // 256), MOST_SEGMENT_THREADS)
    arguments = rows, per_row, rows.device.asarray(offsets), *arguments
    rows.device.launch(file, kernel, *arguments, blocks=len(offsets) - 1, threads=threads)


def add_segments(device: Device, sums: Array, groups: np.ndarray, totals: Array) -> None:
    first, end, width, threads = groups[0], groups[-1] + 1, sums[0].size, 32 * WARPS_PER_BLOCK
    offsets = device.asarray(np.searchsorted(groups, np.arange(first, end + 1)), np.int64)
    arguments = sums, offsets, end - first, width, totals[first:end]
    blocks = -(-(end - first) * width // threads)
    device.launch("counts.cu", "add_segments", *arguments, blocks=blocks, threads=threads)


def survey_rows(rows: Rows) -> tuple[Array, Array]:
    xp = rows.device.xp
    results = xp.empty(len(rows)), xp.empty(len(rows), np.int32)
    words = min(-(-rows.n_genes // 32), MOST_BITMAP_WORDS)
    bitmaps = 4 * words * WARPS_PER_BLOCK
    for_rows("counts.cu", "survey_rows", rows, words, *results, shared_bytes=bitmaps)
    return results


def index_flags(rows: Rows) -> Array:
    return survey_rows(rows)[1]


def row_totals(rows: Rows, gene_weights: Array) -> Array:
    totals = rows.device.xp.empty(len(rows))
    for_rows("counts.cu", "row_totals", rows, gene_weights.astype(np.float64), totals)
    return totals


def weighted_gene_sums(rows: Rows, weights: Array, offsets: np.ndarray, sums: Array) -> None:
    for_segments("counts.cu", "weighted_gene_sums", rows, weights, offsets, sums)


def count_chosen(rows: Rows, columns: Array) -> Array:
    lengths = rows.device.xp.empty(len(rows), np.int64)
    for_rows("selection.cu", "count_chosen", rows, columns, lengths)
    return lengths


def copy_chosen(rows: Rows, columns: Array, out: Rows) -> None:
    arguments = columns, len(columns) == 0, out.starts, out.values, out.genes
    for_rows("selection.cu", "copy_chosen", rows, *arguments)


def split_rows(rows: Rows, cells: Array, seed: int, tilts: Array, second: bool, half: Rows) -> None:
    for_rows("resampling.cu", "split_rows", rows, cells, Split(seed, tilts, second), half)


def scale_rows(rows: Rows, multipliers: Array, take_log: bool, out: Array) -> None:
    for_rows("scaling.cu", "scale_rows", rows, multipliers, take_log, out)


def spread_rows(rows: Rows, multipliers: Array, take_log: bool, columns: Array, out: Array) -> None:
    out.fill(0)
    for_rows("scaling.cu", "spread_rows", rows, multipliers, take_log, columns, out.shape[1], out)


def sum_runs(device: Device, values: Array, starts: Array, ends: Array) -> Array:
    totals = device.xp.empty(len(starts))
    _for_runs(device, "sum_runs", values, starts, ends, per_run=totals)
    return totals


def scale_runs(
    device: Device, values: Array, starts: Array, ends: Array, multipliers: Array
) -> None:
    _for_runs(device, "scale_runs", values, starts, ends, per_run=multipliers)


def log_values(device: Device, values: Array, multiplier: float) -> None:
    device.xp.log1p(values, out=values)
    if multiplier != 1:
        values *= multiplier


def mark_large(rows: Rows, limits: Array) -> Array:
    marks = rows.device.xp.zeros(rows.n_genes, np.int32)
    for_rows("scaling.cu", "mark_large", rows, limits, marks)
    return marks


def _for_runs(device: Device, kernel: str, *arrays: Array, per_run: Array) -> None:
    """Launch `kernel(values, starts, ends, their number, per_run)` with a warp for each run."""
    arguments, blocks = (*arrays, len(per_run), per_run), -(-len(per_run) // WARPS_PER_BLOCK)
    device.launch("scaling.cu", kernel, *arguments, blocks=blocks, threads=32 * WARPS_PER_BLOCK)
