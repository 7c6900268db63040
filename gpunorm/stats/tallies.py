"""What quality control adds up for each cell and gene, of any values, in one pass."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpunorm.base.progress import step
from gpunorm.device import Array, Device, DeviceLike, device_holding, resolve_device
from gpunorm.matrix import Counts, Matrix, RowMatrix, Rows
from gpunorm.matrix.checks.structure import check_lengths, check_offsets, refuse
from gpunorm.matrix.memory import lies_by_gene, transposed
from gpunorm.matrix.opening import for_one_pass
from gpunorm.matrix.row_ops import columns_of_mask, selected
from gpunorm.matrix.rows import GENE_OUT_OF_RANGE, MAYBE_DUPLICATE, rows_from_dense
from gpunorm.matrix.subset import subset_in_memory
from gpunorm.stats import _cpu_tallies, _cuda
from gpunorm.stats._cpu_tallies import Request


@dataclass(frozen=True)
class Tallies:
    """The sums, in float64 on the host. What was not requested is empty or meaningless."""

    cell_totals: np.ndarray
    cell_detections: np.ndarray
    #: These are sets x cells, and ranks x cells.
    set_totals: np.ndarray
    top_totals: np.ndarray
    gene_totals: np.ndarray
    gene_detections: np.ndarray


@dataclass(frozen=True)
class CellLimits:
    """What a cell must reach, over the masked `genes`, to be kept."""

    genes: np.ndarray
    least_total: float
    least_detections: int
    #: The most that the requested sets of genes may have of a cell's counts; or 0 for no limit.
    most_percent: float

    def missed_by(self, cells: np.ndarray) -> np.ndarray:
        """Limits x cells, from rows of a cell's total, its detections and its totals of sets."""
        totals, percent = cells[:, 0], 100 * cells[:, 2:].sum(axis=1)
        is_over = (percent > self.most_percent * totals) & (self.most_percent > 0)
        return np.array([totals < self.least_total, cells[:, 1] < self.least_detections, is_over])


@step("Counting")
def tally(
    X: Matrix, request: Request, device: DeviceLike, limits: CellLimits | None = None, *mask: Array
) -> Tallies:
    """Makes the sums, also of `Counts`. `limits` come with a mask of cells. Cells then count only
    the limits' genes, and genes only the masked cells that reach the limits."""
    chosen = resolve_device(device)
    home = device_holding(X, chosen)
    if lies_by_gene(X, home) and not len(request.ranks) and limits is None:
        return _of_transpose(X, request, home, chosen)
    matrix = X if isinstance(X, Counts) else RowMatrix(for_one_pass(X, chosen))
    of_rows = partial(_of_rows, request) if limits is None else partial(_within, limits, request)
    parts, genes = matrix.map_and_sum(partial(of_rows, matrix is not X), *mask)
    flags = np.bitwise_or.reduce([flags for _, flags in parts])
    if flags & GENE_OUT_OF_RANGE:
        refuse("its indices are out of range")
    if flags & MAYBE_DUPLICATE:
        matrix.source.add_up_duplicates()
        parts, genes = matrix.map_and_sum(partial(of_rows, False), *mask)
    cells = np.concatenate([cells for cells, _ in parts]).T if request.cells else np.zeros((2, 0))
    genes = chosen.to_host(genes) if request.gene_columns else np.zeros((1, 0))
    sets, tops = np.split(cells[2:], [len(request.sets)])
    return Tallies(cells[0], cells[1], sets, tops, genes[0], genes[-1])


def cells_per_gene(counts: Counts) -> np.ndarray:
    """The number of cells in which each gene has counts, or 0 if the gene does not count."""
    request = Request(gene_detections=True)
    found = counts.sum(lambda rows: _of_rows(request, False, rows)[1])
    return counts.device.to_host(found)[0] * counts.genes


def _of_rows(request: Request, check: bool, rows: Rows) -> tuple[tuple[np.ndarray, int], Array]:
    """The kernels check the indices themselves, which spares a pass over nearly every matrix."""
    if not request.needs_genes:
        rows = replace(rows, genes=rows.genes[:0])
    cells, genes, flags = rows.device.kernels(_cpu_tallies, _cuda).tally_rows(rows, request, check)
    return (rows.device.to_host(cells), flags), genes


def _within(
    limits: CellLimits, request: Request, check: bool, rows: Rows, mask: Array
) -> tuple[tuple[np.ndarray, int], Array]:
    """Usually few cells fail, so the genes are tallied over all, and again over those."""
    device, ((cells, flags), genes) = rows.device, _of_rows(request, check, rows)
    if flags:
        return (cells, flags), genes
    if (columns := columns_of_mask(device, limits.genes)) is not None:
        listed = rows if len(rows.genes) or not len(rows.values) else _with_genes(rows)
        of_cells = replace(request, gene_totals=False, gene_detections=False, sets=request.sets[:0])
        cells[:, :2] = _of_rows(of_cells, False, selected(listed, columns, rows.n_genes))[0][0]
    if len(failing := np.flatnonzero(limits.missed_by(cells).any(axis=0) | ~device.to_host(mask))):
        genes = genes - _of_rows(request, False, rows[device.asarray(failing)])[1]
    return (cells, flags), genes


def _with_genes(whole_rows: Rows) -> Rows:
    return rows_from_dense(whole_rows.device, whole_rows.values.reshape(len(whole_rows), -1))[0]


def _of_transpose(X: Matrix, request: Request, home: Device, device: Device) -> Tallies:
    """Tallies a matrix that lies by gene. Rearranging it by cell would take many times as long."""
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
