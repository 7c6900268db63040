"""sctransform's Pearson residuals, their moments, and the corrected counts."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.base.options import Labels
from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.embeddings.sctransform import _cpu, _cuda
from gpunorm.embeddings.sctransform._cpu import (
    FLOORED,
    N_RESIDUAL_SUMS,
    SMOOTH,
    WHOLE,
    Layout,
    Parameters,
)
from gpunorm.matrix import Counts, Rows, View
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.writing import to_scratch
from gpunorm.matrix.row_ops import sums_by_group
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.scaling import stored
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.view import Chunk, Split, Transform
from gpunorm.stats.moments import sums_in_passes

INTERPOLATION_ERROR = 1e-7
# Above this mean count a gene has few zeros, and the two parts of a split would cancel in float32.
LARGEST_SPLIT_MEAN = 2.0
# Each band of each sample costs as much as some hundreds of cells, and a megabyte or two.
CELLS_PER_BAND, MOST_BANDS, MOST_GROUPS = 3000, 24, 48


# Smooth functions of a cell's total, as polynomials in its logarithm.
# A sum of such a function over the cells is a weighted sum over a few tens of nodes. So a step of a
# gene's fit costs the same for any number of cells.


@dataclass(frozen=True)
class DepthNodes:
    """Chebyshev's, for the range of log totals."""

    centre: float
    radius: float
    n_nodes: int

    @classmethod
    def of(cls, sizes: np.ndarray, error: float) -> "DepthNodes":
        low, high = np.log([sizes[sizes > 0].min(), sizes.max()])
        radius = max((high - low) / 2, 0.1)
        # The negative binomial's terms are analytic up to a distance of pi from the real axis.
        needed = -np.log(error) / np.arcsinh(np.pi / radius)
        return cls((low + high) / 2, radius, int(needed) + 2)

    @property
    def sizes(self) -> np.ndarray:
        return np.exp(self.centre + self.radius * np.cos(self._angles))

    @property
    def to_coefficients(self) -> np.ndarray:
        """Polynomials x nodes: turns a function's values at the nodes into its coefficients."""
        degrees = np.arange(self.n_nodes)[:, None]
        return np.cos(degrees * self._angles) * np.where(degrees > 0, 2, 1) / self.n_nodes

    def polynomials(self, xp: Any, sizes: Array) -> Array:
        """Cells x polynomials."""
        position = (xp.log(xp.maximum(sizes, 1e-300)) - self.centre) / self.radius
        return xp.cos(xp.arccos(xp.clip(position, -1, 1))[:, None] * xp.arange(self.n_nodes))

    @property
    def _angles(self) -> np.ndarray:
        return np.pi * (np.arange(self.n_nodes) + 0.5) / self.n_nodes


# The Pearson residuals, as a transform.
#     mean = total * exp(intercept)
#     residual = (count - mean) / sqrt(max(mean + mean^2 / theta, floor))
# A zero count's residual is the larger of two smooth functions of the total: -mean / sqrt(floor) in
# shallow cells, and the form without the floor in deep ones. Each has a low rank, but the corner
# between them has not. So the split cuts the cells into bands of depth, and takes off the form that
# holds for most of a band. The few zeros beyond the corner stay in the sparse part.


def parameters_of(
    device: Device, theta: np.ndarray, intercept: np.ndarray, floors: np.ndarray, clips: np.ndarray
) -> Parameters:
    """From samples x genes, with NaN for dropped genes."""
    tables = np.nan_to_num(np.exp(intercept)), np.nan_to_num(1 / theta), floors, clips
    return Parameters(*(device.asarray(each, np.float64) for each in tables))


@dataclass(frozen=True)
class Residuals(Transform):
    """On the device. Each cell has a total and a sample. Dropped genes and empty cells give 0."""

    model: Parameters
    layout: Layout
    #: Samples x (bands - 1): the totals between the bands, of a split's sparse part.
    edges: Array | None = None
    remedy = "Use gpunorm.pp.sctransform, which never holds the residuals whole."

    @classmethod
    def of(cls, device: Device, model: Parameters, centres: np.ndarray) -> "Residuals":
        width = centres.shape[1]
        arrays = np.arange(width, dtype=np.int32), centres, np.full((1, width), WHOLE, np.int32)
        return cls(model, Layout(*map(device.asarray, arrays)))

    @property
    def width(self) -> int:
        return self.model.rates.shape[1]

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        of_cells = (*per_cell, _groups(rows.device, self.edges, *per_cell))
        pearson_rows = rows.device.kernels(_cpu, _cuda).pearson_rows
        pearson_rows(rows, of_cells, self.model, self.layout, out)

    def taking(self, device: Device, order: np.ndarray) -> "Residuals":
        model, layout, index = self.model, self.layout, device.asarray(order)
        rates, dispersions, centres, forms = (
            device.asarray(table[:, index])
            for table in (model.rates, model.dispersions, layout.centres, layout.forms)
        )
        columns = device.asarray(columns_of(order, self.width + 1))[layout.columns]
        model = model._replace(rates=rates, dispersions=dispersions)
        return replace(self, model=model, layout=Layout(columns, centres, forms))

    def split(self, device: Device, per_cell: CellArrays) -> Split:
        sizes, samples = per_cell
        rates, dispersions, floors, _ = map(device.to_host, self.model)
        edges, middles = _bands(sizes, samples, len(rates))
        nodes = DepthNodes.of(sizes, INTERPOLATION_ERROR)

        # Samples x bands x nodes x columns.
        rates, dispersions = rates[:, None, None], dispersions[:, None, None]
        floors, typical = floors[:, None, None, None], middles[:, :, None, None] * rates
        forms = np.where(typical + dispersions * typical**2 < floors, FLOORED, SMOOTH)
        forms[typical > LARGEST_SPLIT_MEAN] = WHOLE
        means = nodes.sizes[:, None] * rates
        smooth, floored = (
            nodes.to_coefficients @ -np.sqrt(rates * ratio)
            for ratio in (1 / (1 + dispersions * means), means / floors)
        )
        coefficients = np.zeros((*middles.shape, nodes.n_nodes + 2, self.width))
        coefficients[:, :, :-2] = smooth * (forms == SMOOTH) + floored * (forms == FLOORED)
        coefficients[:, :, -2] = -device.to_host(self.layout.centres)[:, None]

        order = np.argsort(-np.minimum(typical, LARGEST_SPLIT_MEAN).sum(axis=(0, 1, 2)))
        whole, edges = self.taking(device, order), device.asarray(edges)
        forms = device.asarray(forms.reshape(-1, self.width)[:, order], np.int32)
        layout = Layout(whole.layout.columns, device.xp.zeros_like(whole.layout.centres), forms)
        coefficients = coefficients.reshape(middles.size, -1, self.width)[:, :, order]
        sparse, basis = Residuals(whole.model, layout, edges), partial(_basis, nodes, edges)
        return Split(sparse, order, device.asarray(coefficients), basis)


def _bands(sizes: np.ndarray, samples: np.ndarray, n_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """For each sample, the totals between its bands and those in their middles."""
    wanted = min(len(sizes) // CELLS_PER_BAND, MOST_GROUPS) // n_samples
    shares = np.linspace(0, 1, 2 * min(max(wanted, 1), MOST_BANDS) + 1)
    quantiles = np.array([np.quantile(sizes[samples == s], shares) for s in range(n_samples)])
    return quantiles[:, 2:-1:2], quantiles[:, 1::2]


def _groups(device: Device, edges: Array | None, sizes: Array, samples: Array) -> Array:
    if edges is None:
        return device.xp.zeros(len(sizes), np.int32)
    bands = (sizes[:, None] > edges[samples]).sum(axis=1)
    return (samples * (edges.shape[1] + 1) + bands).astype(np.int32)


def _basis(
    nodes: DepthNodes, edges: Array, device: Device, sizes: Array, samples: Array
) -> tuple[Array, Array]:
    """As `Split.basis`. The last term but one takes off the centres, except in empty cells."""
    xp, column = device.xp, sizes[:, None]
    smooth = xp.sqrt(column) * nodes.polynomials(xp, sizes)
    terms = xp.concatenate([smooth, xp.sign(column), xp.ones_like(column)], axis=1)
    return terms, _groups(device, edges, sizes, samples)


# Each gene's residual mean and variance in each sample, from a pass over the non-zeros alone.
# All counts are first taken as zeros, whose residuals depend on nothing but the cell's total.


#: Cells whose log totals are this close share their mean total. Sums err by a twelfth its square.
BIN_WIDTH = 0.004


@dataclass(frozen=True)
class ResidualMoments:
    """Samples x genes."""

    #: Under the model's own clips.
    means: np.ndarray
    variances: np.ndarray
    #: The means under the tight clip.
    centres: np.ndarray


def residual_moments(
    counts: Counts, samples: Labels, members: list[np.ndarray], model: Parameters, tight: float
) -> ResidualMoments:
    """`members` has each sample's cells with counts."""
    cells = np.column_stack([counts.totals, samples.codes])
    passes = sums_in_passes(stored(counts), samples, partial(_residuals, model, tight), cells)
    sums, device = np.concatenate(list(passes)), counts.device
    of_zeros = device.xp.empty(sums.shape[1:])
    for sample, own in enumerate(members):
        sizes, weights = map(device.asarray, _binned(counts.totals[own]))
        one = Parameters(*(table[sample : sample + 1] for table in model))
        device.kernels(_cpu, _cuda).zero_sums(device, sizes, weights, one, tight, of_zeros)
        sums[sample] += device.to_host(of_zeros)

    n_cells = np.array([len(own) for own in members])[:, None]
    means, squares, centres = np.moveaxis(sums, 2, 0) / n_cells
    variances = np.maximum(squares - means**2, 0) * n_cells / (n_cells - 1)
    return ResidualMoments(means, variances, centres)


def _residuals(
    model: Parameters, tight: float, rows: Rows, cells: Array, offsets: np.ndarray
) -> Array:
    add_up = partial(rows.device.kernels(_cpu, _cuda).residual_sums, rows, cells, model, tight)
    return sums_by_group(rows.device, offsets, (rows.n_genes, N_RESIDUAL_SUMS), add_up)


def _binned(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bins = (np.log(sizes / sizes.min()) / BIN_WIDTH).astype(np.intp)
    totals, weights = np.bincount(bins, sizes), np.bincount(bins).astype(np.float64)
    return totals[weights > 0] / weights[weights > 0], weights[weights > 0]


# The variable genes.


def variable_genes(variances: np.ndarray, n_top_genes: int, names: np.ndarray) -> np.ndarray:
    """Best first, from samples x genes of residual variances, with NaN for dropped genes.

    Genes rank by how many samples have them among their own best, then by their median place in
    those samples, and then by name.
    """
    places = np.full(variances.shape, np.nan)
    for own, row in zip(places, variances, strict=True):
        best = np.argsort(-row, kind="stable")[: min(n_top_genes, np.isfinite(row).sum())]
        own[best] = np.arange(len(best))
    n_lists = np.isfinite(places).sum(axis=0)
    listed = np.flatnonzero(n_lists)
    order = np.lexsort([names[listed], median_of_samples(places)[listed], -n_lists[listed]])
    return listed[order[:n_top_genes]]


def median_of_samples(table: np.ndarray) -> np.ndarray:
    """For each gene, over the samples in which it is not NaN."""
    ordered, n_known = np.sort(table, axis=0), (~np.isnan(table)).sum(axis=0)
    genes = np.arange(table.shape[1])
    return (ordered[(n_known - 1) // 2, genes] + ordered[n_known // 2, genes]) / 2


# Corrected counts: those that would give the same residuals in a cell of one common total.


@dataclass(frozen=True)
class Corrected(Transform):
    #: Neither clipped nor centred.
    residuals: Residuals
    total: float
    remedy = "gpunorm.pp.sctransform with `corrected_counts=True` stores them as a sparse matrix."

    @property
    def width(self) -> int:
        return self.residuals.width

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        xp, model, (sizes, samples) = rows.device.xp, self.residuals.model, per_cell
        means = self.total * model.rates
        deviations = xp.sqrt(means + model.dispersions * means**2)

        def fill_part(part: slice) -> None:
            tile = self.residuals.tile(rows[part], (sizes[part], samples[part]), np.float64)
            own = samples[part] if len(means) > 1 else slice(None)
            tile *= deviations[own]
            tile += means[own]
            out[part] = xp.rint(xp.maximum(tile, 0, out=tile), out=tile)
            out[part] *= sizes[part, None] > 0

        rows.device.map(
            fill_part, slices_of(len(rows), rows.device.tile_bytes() // (16 * self.width))
        )

    def taking(self, device: Device, order: np.ndarray) -> "Corrected":
        return Corrected(self.residuals.taking(device, order), self.total)


def as_sparse(view: View) -> Any:
    """As CSR. From a file or Dask, it is in host memory or, over the budget, a temporary file."""
    dtype, source = view.dtype, view.matrix.source

    def corrected_counts(chunk: Chunk) -> Any:
        device = chunk.rows.device

        def of_part(part: slice) -> Any:
            tile = chunk[part].tile(dtype)
            places = device.xp.flatnonzero(tile != 0)
            values, places = device.to_host(tile.ravel()[places]), device.to_host(places)
            offsets = np.searchsorted(places, np.arange(len(tile) + 1) * tile.shape[1])
            return scipy.sparse.csr_matrix((values, places % tile.shape[1], offsets), tile.shape)

        return scipy.sparse.vstack(device.map(of_part, chunk.parts(dtype)), format="csr")

    blocks = source.map(*view.matrix.bound(view.on_rows(corrected_counts), view.per_cell))
    # A cell has about as many non-zeros as before, which is at most its total.
    n_bytes = (dtype.itemsize + 4) * np.minimum(view.per_cell[0], view.shape[1]).sum()
    if source.is_streamed and n_bytes > Budget.current().kept:
        return to_scratch(blocks, view.shape)
    return source.home.sparse.csr_matrix(scipy.sparse.vstack(list(blocks), format="csr"))
