"""Principal components of the residuals, which are never held whole."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunorm.base.options import Seed, as_generator
from gpunorm.device import Array, DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts, Matrix, as_counts
from gpunorm.models.residuals.covariance import residual_covariance
from gpunorm.models.residuals.model import NullFit, fit_null_model
from gpunorm.models.residuals.split import Split
from gpunorm.stats import as_n_comps, leading_by_passes, leading_of_matrix, with_fixed_signs
from gpunorm.stats.sizes import require_any_counts
from gpunorm.stats.tiles import MOST_GENES_FOR_COVARIANCE, TiledMatrix

N_COMPS = 50


@dataclass(frozen=True)
class ResidualPCA:
    """The result of `residual_pca`."""

    #: Cells x components, centred.
    scores: np.ndarray
    #: Chosen genes x components, orthonormal. Each one's largest entry is positive.
    loadings: np.ndarray
    #: Of the scores, one a component.
    variance: np.ndarray
    #: The share of the total variance of the chosen genes' residuals.
    variance_ratio: np.ndarray
    #: The chosen genes' column numbers.
    genes: np.ndarray


@on_gpu_of_data
def residual_pca(
    X: Matrix,
    n_comps: int | None = None,
    *,
    genes: Any = None,
    family: str = "binomial",
    kind: str = "deviance",
    batch: Any = None,
    size_factors: Any = None,
    theta: float = 100.0,
    clip: float | None = None,
    rng: Seed = 0,
    device: DeviceLike = "auto",
) -> ResidualPCA:
    """PCA of the residuals that `null_residuals` returns, without holding them whole.

    Townes, Hicks, Aryee and Irizarry (2019), Genome Biology 20:295.

    Parameters
    ----------
    X
        Raw counts, cells x genes.
    n_comps
        The number of components. By default 50, or fewer if there are too few genes or cells.
    genes, family, kind, batch, size_factors, theta, clip
        As for `null_residuals`. Up to 5,000 genes take three passes over the counts; more take
        some tens.
    rng
        The seed of the eigensolver's start, which affects the result only by rounding.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    """
    counts = as_counts(X, device)
    options = {"size_factors": size_factors, "theta": theta, "clip": clip}
    fit = fit_null_model(counts, family=family, kind=kind, genes=genes, batch=batch, **options)
    return principal_components(counts, fit, n_comps, rng)


def principal_components(
    counts: Counts, fit: NullFit, n_comps: int | None, rng: Seed
) -> ResidualPCA:
    require_any_counts(counts)
    device, model, rng = counts.device, fit.model, as_generator(rng)
    n_comps = as_n_comps(n_comps, counts.n_cells, model.width, N_COMPS)
    # Genes without counts, often half of all, would only add zeros.
    seen = np.flatnonzero(device.to_host(model.shares).any(axis=0))
    if n_comps <= len(seen) < model.width:
        fewer = replace(fit, model=model.taking(device, seen), genes=fit.genes[seen])
        result, loadings = (
            principal_components(counts, fewer, n_comps, rng),
            np.zeros((model.width, n_comps)),
        )
        loadings[seen] = result.loadings
        return replace(result, loadings=loadings, genes=fit.genes)
    leading = _by_covariance if model.width <= MOST_GENES_FOR_COVARIANCE else _by_passes
    mean, total_variance, variance, loadings = leading(counts, fit, n_comps, rng)
    loadings, variance = with_fixed_signs(loadings), np.maximum(variance, 0)
    scores = _project(counts, fit, mean, device.asarray(loadings))
    ratio = variance / total_variance if total_variance > 0 else np.zeros(n_comps)
    return ResidualPCA(scores, loadings, variance, ratio, fit.genes)


def _by_covariance(
    counts: Counts, fit: NullFit, n_comps: int, rng: np.random.Generator
) -> tuple[Array, float, np.ndarray, np.ndarray]:
    """The mean, the total variance and the leading eigenpairs."""
    device, split = counts.device, Split.of(counts.device, fit)
    mean, covariance = residual_covariance(counts, fit, split)
    variance, vectors = leading_of_matrix(device, covariance, n_comps, rng)
    back = np.argsort(split.order)  # far cheaper on these than on the covariance
    return mean[device.asarray(back)], float(covariance.trace()), variance, vectors[back]


def _by_passes(
    counts: Counts, fit: NullFit, n_comps: int, rng: np.random.Generator
) -> tuple[Array, float, np.ndarray, np.ndarray]:
    """The same, without forming the covariance."""
    device, n_cells, residuals = counts.device, counts.n_cells, _residuals(counts, fit)

    def moments(tile: Array, *_: Array) -> Array:
        return device.xp.stack([each.sum(axis=0, dtype=np.float64) for each in (tile, tile * tile)])

    mean, squares = residuals.sum(moments, "Variance") / n_cells

    def covariance_times(vectors: Array) -> Array:
        narrow, origin = vectors.astype(np.float32), (mean @ vectors).astype(np.float32)
        product = residuals.sum(lambda tile, *_: tile.T @ (tile @ narrow - origin), "PCA")
        return product / (n_cells - 1)

    eigenpairs = leading_by_passes(device, covariance_times, fit.model.width, n_comps, rng)
    return mean, float((squares - mean**2).sum()) * n_cells / (n_cells - 1), *eigenpairs


def _project(counts: Counts, fit: NullFit, mean: Array, loadings: Array) -> np.ndarray:
    narrow, origin = loadings.astype(np.float32), (mean @ loadings).astype(np.float32)
    return _residuals(counts, fit).stack(lambda tile: tile @ narrow - origin, "Projecting")


def _residuals(counts: Counts, fit: NullFit) -> TiledMatrix:
    return TiledMatrix(counts, fit.model.width, fit.model.tile, (fit.sizes, fit.batches))
