"""Each drawn gene's own theta and intercept, in the drawn cells."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpunorm.device import Array
from gpunorm.matrix import Counts
from gpunorm.matrix.sampling import map_sample
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.matrix.view import Chunk
from gpunorm.models.sctransform import _cpu_fits, _cuda_fits
from gpunorm.models.sctransform._cpu_fits import Summaries
from gpunorm.models.sctransform.nodes import DepthNodes
from gpunorm.models.sctransform.survey import Survey

# Below rounding, since the terms also grow with the square of the total.
INTERPOLATION_ERROR = 1e-18
GENES_PER_TREND, WINDOW = 500, 101
SMALLEST_THETA = 1e-7
#: Theta is infinite if the moments give less than this share of it.
LEAST_MOMENT_SHARE = 0.001


@dataclass(frozen=True)
class GeneFits:
    genes: np.ndarray
    theta: np.ndarray
    intercept: np.ndarray


def fit_genes(
    counts: Counts, cells: np.ndarray, genes: np.ndarray, drawn: Survey, whole: Survey
) -> GeneFits:
    """`drawn` surveys the given cells, and `whole` all cells of their sample."""
    device, summaries = counts.device, _summarized(counts, cells, genes)
    kernels = device.kernels(_cpu_fits, _cuda_fits)
    mean, variance, depth = drawn.means[genes], drawn.variances[genes], counts.totals[cells].mean()

    intercepts = device.asarray(np.log(mean / depth))
    rough = np.maximum(variance - mean / depth, 0) / mean**2
    kernels.fit_intercepts(device, summaries, device.asarray(rough), intercepts)
    dispersions = device.asarray(np.where(variance > mean, (variance - mean) / mean**2, 0.5))
    kernels.fit_dispersions(device, summaries, intercepts, dispersions)

    own = device.to_host(dispersions)
    trend = dispersion_trend(own, device.to_host(intercepts))
    kernels.fit_intercepts(device, summaries, device.asarray(trend), intercepts)

    mean, variance = whole.means[genes], whole.variances[genes]
    finite = own * mean**2 / (variance - mean) >= LEAST_MOMENT_SHARE
    theta = np.divide(1, own, out=np.full(len(genes), np.inf), where=finite)
    return GeneFits(genes, np.maximum(theta, SMALLEST_THETA), device.to_host(intercepts))


def _summarized(counts: Counts, cells: np.ndarray, genes: np.ndarray) -> Summaries:
    nodes = DepthNodes.of(counts.totals[cells], INTERPOLATION_ERROR)

    def drawn_genes(chunk: Chunk, sizes: Array) -> tuple[np.ndarray, np.ndarray]:
        device, xp = chunk.rows.device, chunk.rows.device.xp

        def of_part(part: slice) -> tuple[Array, Array]:
            tile = chunk[part].tile()
            places = xp.flatnonzero((tile != 0) & (tile != 1))
            # A column and a count in one number, so that one sort finds the repeats.
            keys = (places % tile.shape[1] << 32) | tile.ravel()[places].view(np.int32)
            return nodes.polynomials(xp, sizes[part]).T @ tile.astype(np.float64), keys

        products, keys = zip(*device.map(of_part, chunk.parts(np.float64)), strict=True)
        return device.to_host(sum(products)), device.to_host(xp.concatenate(keys))

    view = stored(counts).taking(genes)
    parts = map_sample(counts, cells, view.on_rows(drawn_genes), counts.totals)
    keys, repeats = np.unique(np.concatenate([keys for _, keys in parts]), return_counts=True)
    arrays = (
        nodes.sizes,
        nodes.polynomials(np, counts.totals[cells]).sum(axis=0) @ nodes.to_coefficients,
        np.sum([products for products, _ in parts], axis=0).T @ nodes.to_coefficients,
        keys.astype(np.int32).view(np.float32).astype(np.float64),
        repeats.astype(np.float64),
        np.searchsorted(keys >> 32, np.arange(len(genes) + 1)).astype(np.int64),
    )
    return Summaries._make([*map(counts.device.asarray, arrays), nodes.n_nodes, len(genes)])


def dispersion_trend(dispersions: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """A running weighted median along the genes' mean counts, in each run of 500 genes."""
    cuts = np.arange(GENES_PER_TREND, len(levels), GENES_PER_TREND)
    return np.concatenate(list(map(_running, np.split(dispersions, cuts), np.split(levels, cuts))))


def _running(dispersions: np.ndarray, levels: np.ndarray) -> np.ndarray:
    n_genes = len(levels)
    width = min(n_genes, WINDOW)
    weights = np.exp(-0.5 * np.linspace(-3, 3, width) ** 2)
    if width % 2 == 0:  # R then weights the genes as they come, and interpolates
        order = np.argsort(dispersions, kind="stable")
        middles = np.cumsum(weights[order]) - weights[order] / 2
        return np.full(n_genes, np.interp(weights.sum() / 2, middles, dispersions[order]))
    by_level = np.argsort(levels, kind="stable")
    windows = sliding_window_view(dispersions[by_level], width)
    order, rows = np.argsort(windows, axis=1), np.arange(len(windows))
    reached = (np.cumsum(weights[order], axis=1) >= weights.sum() / 2).argmax(axis=1)
    trend = np.empty(n_genes)
    trend[by_level] = np.pad(windows[rows, order[rows, reached]], width // 2, "edge")
    return trend
