"""Principal components of the residuals, which are never held whole."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.options import (
    CellOption,
    GeneOption,
    Seed,
    as_generator,
)
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts, Matrix, View, as_counts
from gpunorm.models.residuals.model import NullModel, fit_null_model
from gpunorm.stats.pca import N_COMPS, as_n_comps, components_of
from gpunorm.stats.sizes import chosen_genes, require_any_counts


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
    genes: GeneOption = None,
    family: str = "binomial",
    kind: str = "deviance",
    batch: CellOption = None,
    size_factors: CellOption = None,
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
    view = fit_null_model(counts, family=family, kind=kind, genes=genes, batch=batch, **options)
    return principal_components(counts, view, chosen_genes(counts, genes), n_comps, rng)


def principal_components(
    counts: Counts, residuals: View, genes: np.ndarray, n_comps: int | None, rng: Seed
) -> ResidualPCA:
    require_any_counts(counts)
    assert isinstance(residuals.transform, NullModel)
    n_comps, rng = as_n_comps(n_comps, *residuals.shape, N_COMPS), as_generator(rng)
    # Genes without counts, often half of all, would only add zeros.
    seen = np.flatnonzero(counts.device.to_host(residuals.transform.shares).any(axis=0))
    residuals = residuals.taking(seen := seen if n_comps <= len(seen) else np.arange(len(genes)))
    found, loadings = components_of(residuals, genes, n_comps, rng), np.zeros((len(genes), n_comps))
    loadings[seen] = found.loadings
    return ResidualPCA(**vars(found) | {"loadings": loadings})
