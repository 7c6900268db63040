"""The Pearson residuals, as a transform.

    mean = total * exp(intercept)
    residual = (count - mean) / sqrt(max(mean + mean^2 / theta, floor))

A zero count's residual is the larger of two smooth functions of the total: -mean / sqrt(floor) in
shallow cells, and the form without the floor in deep ones. Each has a low rank, but the corner
between them has not. So the split cuts the cells into bands of depth, and takes off the form that
holds for most of a band. The few zeros beyond the corner stay in the sparse part.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix import Rows
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.transform import Split, Transform
from gpunorm.models.sctransform import _cpu, _cuda
from gpunorm.models.sctransform._cpu import FLOORED, SMOOTH, WHOLE, Layout, Parameters
from gpunorm.models.sctransform.nodes import DepthNodes

INTERPOLATION_ERROR = 1e-7
# Above this mean count a gene has few zeros, and the two parts of a split would cancel in float32.
LARGEST_SPLIT_MEAN = 2.0
# Each band of each sample costs as much as some hundreds of cells, and a megabyte or two.
CELLS_PER_BAND, MOST_BANDS, MOST_GROUPS = 3000, 24, 48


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
