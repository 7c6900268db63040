"""What quality control adds up for each cell and gene, of any values, in one pass."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpunorm.base.progress import step
from gpunorm.device import Array, Device, DeviceLike, device_holding, resolve_device
from gpunorm.matrix import Matrix, RowMatrix, Rows
from gpunorm.matrix import _cpu as matrix_cpu
from gpunorm.matrix import _cuda as matrix_cuda
from gpunorm.matrix.checks.structure import check_lengths, check_offsets, refuse
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.opening import for_one_pass, lies_by_gene, transposed
from gpunorm.matrix.row_ops import weighted_gene_sums
from gpunorm.matrix.rows import GENE_OUT_OF_RANGE, MAYBE_DUPLICATE
from gpunorm.matrix.subset import subset_in_memory
from gpunorm.stats import _cpu_tallies, _cuda
from gpunorm.stats._cpu_tallies import Request

# Runs the tallying kernels over a matrix in any storage.


@dataclass(frozen=True)
class Tallies:
    """In float64, on the host. What was not requested is empty or meaningless."""

    cell_totals: np.ndarray
    cell_detections: np.ndarray
    #: Sets x cells, and ranks x cells.
    set_totals: np.ndarray
    top_totals: np.ndarray
    gene_totals: np.ndarray
    gene_detections: np.ndarray


@step("Counting")
def tally(X: Matrix, request: Request, device: DeviceLike) -> Tallies:
    chosen = resolve_device(device)
    home = device_holding(X, chosen)
    if lies_by_gene(X, home) and not len(request.ranks):
        return _of_transpose(X, request, home, chosen)
    matrix = RowMatrix(for_one_pass(X, chosen))
    parts, genes = matrix.map_and_sum(partial(_of_rows, request, True))
    flags = np.bitwise_or.reduce([flags for _, flags in parts])
    if flags & GENE_OUT_OF_RANGE:
        refuse("its indices are out of range")
    if flags & MAYBE_DUPLICATE:
        matrix.source.add_up_duplicates()
        parts, genes = matrix.map_and_sum(partial(_of_rows, request, False))
    cells = np.concatenate([cells for cells, _ in parts]).T if request.cells else np.zeros((2, 0))
    genes = chosen.to_host(genes) if request.gene_columns else np.zeros((1, 0))
    sets, tops = np.split(cells[2:], [len(request.sets)])
    return Tallies(cells[0], cells[1], sets, tops, genes[0], genes[-1])


def _of_rows(request: Request, check: bool, rows: Rows) -> tuple[tuple[np.ndarray, int], object]:
    """The kernels check the indices themselves, which spares a pass over nearly every matrix."""
    if not request.needs_genes:
        rows = replace(rows, genes=rows.genes[:0])
    cells, genes, flags = rows.device.kernels(_cpu_tallies, _cuda).tally_rows(rows, request, check)
    return (rows.device.to_host(cells), flags), genes


def _of_transpose(X: Matrix, request: Request, home: Device, device: Device) -> Tallies:
    """Rearranging the matrix by cell would take many times as long."""
    if home.sparse.issparse(X):
        check_lengths(X.data, X.indices)
        check_offsets(home.to_host(X.indptr), X.shape[1], len(X.data), "column")
    by_gene = transposed(X, home)
    swapped = Request(
        cell_totals=request.gene_totals,
        cell_detections=request.gene_detections,
        gene_totals=request.cell_totals,
        gene_detections=request.cell_detections,
        any_sign=request.any_sign,
    )
    found, sets = tally(by_gene, swapped, device), np.zeros((len(request.sets), X.shape[0]))
    for totals, members in zip(sets, request.sets, strict=True):
        if members.any():
            own = subset_in_memory(by_gene, members, device=device)
            totals[:] = tally(own, Request(gene_totals=True), device).gene_totals
    cells = found.gene_totals, found.gene_detections, sets, sets[:0]
    return Tallies(*cells, found.cell_totals, found.cell_detections)


# How many genes each cell has counts of, and how many cells each gene.


def genes_per_cell(counts: Counts) -> np.ndarray:
    """Of the genes that count."""
    row_totals = counts.device.kernels(matrix_cpu, matrix_cuda).row_totals
    genes = counts.device.asarray(counts.genes)
    return counts.stack(lambda rows: row_totals(_detected(rows), genes))


def cells_per_gene(counts: Counts, cells: np.ndarray) -> np.ndarray:
    """Among the masked cells."""

    def add_up(rows: Rows, weights: Array) -> Array:
        return weighted_gene_sums(_detected(rows), weights, np.array([0, len(rows)]))[0]

    return counts.device.to_host(counts.sum(add_up, cells.astype(float)))


def _detected(rows: Rows) -> Rows:
    return replace(rows, values=(rows.values > 0).astype(rows.values.dtype))
