"""sctransform's Pearson residuals, their moments, the variable genes and the corrected counts.

    mean = total * exp(intercept)
    residual = (count - mean) / sqrt(max(mean + mean^2 / theta, floor))

A zero count's residual is the larger of two smooth functions of the total: -mean / sqrt(floor) in
shallow cells, and the form without the floor in deep ones. Each has a low rank, but the corner
between them has not. So the split cuts the cells into bands of depth, and takes off the form that
holds for most of a band. The few zeros beyond the corner stay in the sparse part.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.base.options import Labels
from gpunorm.device import Array, slices_of
from gpunorm.embeddings.fit import Placeable
from gpunorm.embeddings.sctransform import _cpu, _cuda
from gpunorm.embeddings.sctransform._cpu import FLOORED, SMOOTH, WHOLE, Layout, Parameters
from gpunorm.matrix import CellArrays, Counts, Rows, View, stored, sums_by_group
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.writing import to_scratch
from gpunorm.matrix.rows import columns_of, rows_from_dense
from gpunorm.matrix.view import Chunk, Split, Transform
from gpunorm.stats.moments import sums_in_passes
from gpunorm.stats.smoothers import LARGEST_SPLIT_MEAN, DepthNodes

# Each band of each sample costs as much as some hundreds of cells, and a megabyte or two.
CELLS_PER_BAND, MOST_BANDS, MOST_GROUPS = 3000, 24, 48
#: Cells whose log totals are this close share their mean total. Sums err by a twelfth its square.
BIN_WIDTH = 0.004


@dataclass(frozen=True)
class Residuals(Placeable):
    """Each cell has a total and a sample. Dropped genes and empty cells give 0."""

    #: These four are the kernels' `Parameters`, and the next three their `Layout`.
    rates: Array
    dispersions: Array
    floors: Array
    clips: Array
    columns: Array
    centres: Array
    forms: Array
    #: Samples x (bands - 1): the totals between the bands, of a split's sparse part.
    edges: Array = None
    remedy = "Use gpunorm.pp.sctransform, which never holds the residuals whole."

    @classmethod
    def of(
        cls, theta: np.ndarray, intercept: np.ndarray, floors: np.ndarray, clips: Any
    ) -> "Residuals":
        """The uncentred residuals, from tables of samples x genes with NaN for dropped genes."""
        rates, dispersions = np.nan_to_num(np.exp(intercept)), np.nan_to_num(1 / theta)
        clips, columns = np.full(len(floors), clips), np.arange(theta.shape[1], dtype=np.int32)
        forms = np.full((1, len(columns)), WHOLE, np.int32)
        return cls(rates, dispersions, floors, clips, columns, np.zeros(theta.shape), forms)

    @property
    def width(self) -> int:
        return self.rates.shape[1]

    @property
    def parameters(self) -> Parameters:
        return Parameters(self.rates, self.dispersions, self.floors, self.clips)

    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        return View(counts, replace(self, columns=columns), (sizes, batches))

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        of_cells = (*per_cell, _groups(rows.device.xp, self.edges, *per_cell))
        layout = Layout(self.columns, self.centres, self.forms)
        rows.device.kernels(_cpu, _cuda).pearson_rows(rows, of_cells, self.parameters, layout, out)

    def taking(self, order: np.ndarray) -> "Residuals":
        names = "rates", "dispersions", "centres", "forms"
        tables = {name: getattr(self, name)[:, order] for name in names}
        return replace(self, columns=columns_of(order, self.width + 1)[self.columns], **tables)

    def split(self, per_cell: CellArrays) -> Split:
        sizes, samples = per_cell
        edges, middles = _bands(sizes, samples, len(self.rates))
        nodes = DepthNodes.of(sizes)

        # Samples x bands x nodes x columns.
        rates, dispersions = self.rates[:, None, None], self.dispersions[:, None, None]
        floors, typical = self.floors[:, None, None, None], middles[:, :, None, None] * rates
        forms = np.where(typical + dispersions * typical**2 < floors, FLOORED, SMOOTH)
        forms[typical > LARGEST_SPLIT_MEAN] = WHOLE
        means = nodes.sizes[:, None] * rates
        smooth = nodes.to_coefficients @ -np.sqrt(rates * (1 / (1 + dispersions * means)))
        floored = nodes.to_coefficients @ -np.sqrt(rates * (means / floors))
        coefficients = np.zeros((*middles.shape, nodes.n_nodes + 2, self.width))
        coefficients[:, :, :-2] = smooth * (forms == SMOOTH) + floored * (forms == FLOORED)
        coefficients[:, :, -2] = -self.centres[:, None]

        order = np.argsort(-np.minimum(typical, LARGEST_SPLIT_MEAN).sum(axis=(0, 1, 2)))
        forms, centres = forms.reshape(-1, self.width).astype(np.int32), np.zeros_like(self.centres)
        sparse = replace(self, centres=centres, forms=forms, edges=edges).taking(order)
        coefficients = coefficients.reshape(middles.size, -1, self.width)[:, :, order]
        return Split(sparse, order, coefficients, partial(_basis, nodes, edges))


def _bands(sizes: np.ndarray, samples: np.ndarray, n_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """For each sample, the totals between its bands and those in their middles."""
    wanted = min(len(sizes) // CELLS_PER_BAND, MOST_GROUPS) // n_samples
    shares = np.linspace(0, 1, 2 * min(max(wanted, 1), MOST_BANDS) + 1)
    quantiles = np.array([np.quantile(sizes[samples == s], shares) for s in range(n_samples)])
    return quantiles[:, 2:-1:2], quantiles[:, 1::2]


def _groups(xp: Any, edges: Array, sizes: Array, samples: Array) -> Array:
    """Each cell's band, numbered through all samples."""
    if edges is None:
        return xp.zeros(len(sizes), np.int32)
    bands = (sizes[:, None] > edges[samples]).sum(axis=1)
    return (samples * (edges.shape[1] + 1) + bands).astype(np.int32)


def _basis(
    nodes: DepthNodes, edges: Array, xp: Any, sizes: Array, samples: Array
) -> tuple[Array, Array]:
    """The `Split.basis`. The last term but one takes off the centres, except in empty cells."""
    column = sizes[:, None]
    smooth = xp.sqrt(column) * nodes.polynomials(xp, sizes)
    terms = xp.concatenate([smooth, xp.sign(column), xp.ones_like(column)], axis=1)
    return terms, _groups(xp, xp.asarray(edges), sizes, samples)


def residual_moments(
    counts: Counts, samples: Labels, members: list[np.ndarray], residuals: Residuals, tight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Samples x genes: the residuals' variances, and their means if they are clipped at `tight`.

    `members` has each sample's cells with counts. All counts are first taken as zeros, whose
    residuals depend on nothing but the cell's total, so the pass reads the non-zeros alone.
    """
    cells = np.column_stack([counts.totals, samples.codes])
    model = residuals.on(counts.device).parameters

    def of_rows(rows: Rows, cells: Array, offsets: np.ndarray) -> Array:
        add_up = partial(rows.device.kernels(_cpu, _cuda).residual_sums, rows, cells, model, tight)
        return sums_by_group(rows.device, offsets, (rows.n_genes, _cpu.N_RESIDUAL_SUMS), add_up)

    passes = sums_in_passes(stored(counts), samples, of_rows, cells)
    sums, device = np.concatenate(list(passes)), counts.device
    of_zeros = device.xp.empty(sums.shape[1:])
    for sample, own in enumerate(members):
        sizes, weights = map(device.asarray, _binned(counts.totals[own]))
        one = Parameters(*(table[sample : sample + 1] for table in model))
        device.kernels(_cpu, _cuda).zero_sums(device, sizes, weights, one, tight, of_zeros)
        sums[sample] += device.to_host(of_zeros)

    n_cells = np.array([len(own) for own in members])[:, None]
    means, squares, centres = np.moveaxis(sums, 2, 0) / n_cells
    return np.maximum(squares - means**2, 0) * n_cells / (n_cells - 1), centres


def _binned(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean size and the number of cells in each narrow bin of log size."""
    bins = (np.log(sizes / sizes.min()) / BIN_WIDTH).astype(np.intp)
    totals, weights = np.bincount(bins, sizes), np.bincount(bins).astype(np.float64)
    return totals[weights > 0] / weights[weights > 0], weights[weights > 0]


def variable_genes(variances: np.ndarray, n_top_genes: int, names: np.ndarray) -> np.ndarray:
    """The variable genes, best first, from samples x genes of residual variances or NaN.

    Genes rank by how many samples have them among their own best, then by their median place in
    those samples, and then by name.
    """
    n_samples, places = ranks_among_top(variances, n_top_genes)
    listed = np.flatnonzero(n_samples)
    return listed[np.lexsort([names[listed], places[listed], -n_samples[listed]])[:n_top_genes]]


def ranks_among_top(variances: np.ndarray, n_top: int) -> tuple[np.ndarray, np.ndarray]:
    """In how many samples each gene is among the top, and its median rank in those or else NaN."""
    ranks = np.argsort(np.argsort(-variances, kind="stable"))
    is_top = (ranks < n_top) & ~np.isnan(variances)
    return is_top.sum(axis=0), median_of_samples(np.where(is_top, ranks, np.nan)).astype(np.float32)


def median_of_samples(table: np.ndarray) -> np.ndarray:
    """Each gene's median over the samples in which it is not NaN."""
    ordered, n_known = np.sort(table, axis=0), (~np.isnan(table)).sum(axis=0)
    genes = np.arange(table.shape[1])
    return (ordered[(n_known - 1) // 2, genes] + ordered[n_known // 2, genes]) / 2


@dataclass(frozen=True)
class Corrected(Transform):
    """The counts that would give the same residuals in a cell of one common total."""

    #: These are neither clipped nor centred.
    residuals: Residuals
    total: float
    remedy = "gpunorm.pp.sctransform with `corrected_counts=True` stores them as a sparse matrix."

    @property
    def width(self) -> int:
        return self.residuals.width

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        xp, model, (sizes, samples) = rows.device.xp, self.residuals, per_cell
        means = self.total * model.rates
        deviations = xp.sqrt(means + model.dispersions * means**2)

        def fill_part(part: slice) -> None:
            tile = self.residuals.tile(rows[part], (sizes[part], samples[part]), np.float64)
            own = samples[part] if len(means) > 1 else slice(None)
            tile *= deviations[own]
            tile += means[own]
            out[part] = xp.rint(xp.maximum(tile, 0, out=tile), out=tile)
            out[part] *= sizes[part, None] > 0

        per_tile = rows.device.tile_bytes() // (16 * self.width)
        rows.device.map(fill_part, slices_of(len(rows), per_tile))

    def taking(self, order: np.ndarray) -> "Corrected":
        return Corrected(self.residuals.taking(order), self.total)


def as_sparse(view: View) -> Any:
    """A view's values as CSR. Those of a file or Dask are in host memory or a temporary file."""
    dtype, source = view.dtype, view.matrix.source

    def corrected_counts(chunk: Chunk) -> Any:
        device = chunk.rows.device

        def of_part(part: slice) -> Any:
            rows, _ = rows_from_dense(device, tile := chunk[part].tile(dtype))
            return scipy.sparse.csr_matrix(rows.csr_arrays(), tile.shape)

        return scipy.sparse.vstack(device.map(of_part, chunk.parts(dtype)), format="csr")

    blocks = source.map(*view.matrix.bound(view.on_rows(corrected_counts), view.per_cell))
    # A cell has about as many non-zeros as before, which is at most its total.
    n_bytes = (dtype.itemsize + 4) * np.minimum(view.per_cell[0], view.shape[1]).sum()
    if source.is_streamed and n_bytes > Budget.current().kept:
        return to_scratch(blocks, view.shape)
    return source.home.sparse.csr_matrix(scipy.sparse.vstack(list(blocks), format="csr"))
