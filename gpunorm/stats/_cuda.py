"""Launches kernels/columns.cu, kernels/deviance.cu and kernels/tallies.cu."""

from functools import partial

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix import sums_by_group
from gpunorm.matrix._cuda import MOST_SEGMENT_THREADS, for_rows, for_segments, survey_rows
from gpunorm.matrix.rows import GENE_OUT_OF_RANGE, MAYBE_DUPLICATE, Rows
from gpunorm.stats._cpu import AffineTerms
from gpunorm.stats._cpu_tallies import Request

FILE = "columns.cu"
# Cells with a larger total take logarithms, since the differences of the table would lose digits.
TABLE_LENGTH = 1 << 16


def power_sums(rows: Rows, weights: Array, offsets: np.ndarray, sums: Array) -> None:
    for_segments(FILE, "power_sums", rows, weights, offsets, sums)


def capped_entries(rows: Rows, groups: Array, scales: Array, limits: Array, out: Array) -> None:
    for_rows(FILE, "capped_entries", rows, groups, scales, limits, out)


def affine_rows(
    device: Device, terms: Array, groups: Array, model: AffineTerms, tile: Array
) -> None:
    (n_rows, width), arguments = tile.shape, (terms, groups, model, terms.shape[1])
    threads = min(32 * -(-width // 256), 256)
    device.launch(FILE, "affine_rows", *arguments, width, tile, blocks=n_rows, threads=threads)


def saturated_sums(
    rows: Rows, totals: Array, binomial: bool, offsets: np.ndarray, sums: Array
) -> None:
    # The tables, with their temporaries, take 32 bytes a number.
    xp, length = rows.device.xp, min(TABLE_LENGTH, rows.device.chunk_bytes() // 32)
    numbers = xp.arange(length, dtype=np.float64)
    logs = xp.log(xp.maximum(numbers, 1))
    tables = logs, numbers * logs, length
    for_segments("deviance.cu", "saturated_sums", rows, totals, offsets, binomial, *tables, sums)


def add_batches(
    rows: Rows, totals: Array, binomial: bool, offsets: np.ndarray, sums: Array
) -> None:
    add_up = partial(saturated_sums, rows, totals, binomial)
    pairs = sums_by_group(rows.device, offsets, (rows.n_genes, 2), add_up)
    sums[:-1] += pairs[..., 0]
    sums[-1] += pairs[..., 1].sum(axis=0)


def tally_rows(rows: Rows, request: Request, check: bool) -> tuple[Array, Array, int]:
    device, whole = rows.device, len(rows.genes) == 0
    cells = device.xp.zeros((len(rows), request.cell_columns))
    shape = request.gene_columns, rows.n_genes
    if check and not whole:
        found = device.to_host(survey_rows(rows)[1])  # synchronizes
        if flags := int(np.bitwise_or.reduce(found)) & (GENE_OUT_OF_RANGE | MAYBE_DUPLICATE):
            return cells, device.xp.zeros(shape), flags
    if request.cells:
        sets, ranks = device.asarray(request.sets), device.asarray(request.ranks, np.int32)
        arguments = whole, request.any_sign, sets, len(sets), ranks, len(ranks), cells
        for_rows("tallies.cu", "tally_cells", rows, *arguments)

    def add_up(offsets: np.ndarray, sums: Array) -> None:
        wanted = request.any_sign, request.gene_totals, request.gene_detections
        arguments = rows, whole, *wanted, device.asarray(offsets), sums
        blocks, threads = len(offsets) - 1, min(32 * -(-rows.n_genes // 256), MOST_SEGMENT_THREADS)
        device.launch("tallies.cu", "tally_genes", *arguments, blocks=blocks, threads=threads)

    if not request.gene_columns:
        return cells, device.xp.zeros(shape), 0
    return cells, sums_by_group(device, np.array([0, len(rows)]), shape, add_up)[0], 0
