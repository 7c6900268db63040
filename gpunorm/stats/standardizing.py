"""Scales each gene of a view to unit variance, and regresses covariates out of it."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels
from gpunorm.matrix import View
from gpunorm.stats.affine import Affine, capped, scaled, shifted
from gpunorm.stats.batches import as_batches
from gpunorm.stats.group_sums import NOT_FINITE, gene_moments, group_sums

# A covariate adds nothing if the others leave less than this share of it.
LEAST_NEW_SHARE = 1e-7
# What regression leaves of a gene is rounding, if it is below this share of what it took.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Standardized:
    values: View
    means: np.ndarray
    #: Standard deviations; 1 for a constant gene.
    deviations: np.ndarray


@dataclass(frozen=True)
class Regressors:
    #: Cells x covariates, and their names.
    values: np.ndarray
    names: list[str]
    #: Each has an intercept; and the name of their column, unless all cells are one.
    groups: Labels
    grouping: str | None

    @classmethod
    def none(cls, n_cells: int) -> "Regressors":
        return cls(np.empty((n_cells, 0)), [], as_batches(None, n_cells), None)


def standardized(
    view: View, limit: float = np.inf, *, centre: bool = True, cells: np.ndarray | None = None
) -> Standardized:
    """Only the masked `cells` count, and are changed. Without `centre`, give stored values."""
    groups = np.zeros(view.shape[0], np.int32) if cells is None else (~cells).astype(np.int32)
    moments = gene_moments(view, Labels(groups, np.arange(1 + (cells is not None))))
    means, deviations = moments.means[0], np.sqrt(moments.sample_variances[0])
    inner = view.transform
    if isinstance(inner, Affine) and cells is None and centre:
        return _of_residuals(view, inner, means, deviations, limit)

    deviations[deviations == 0] = 1
    scales, limits = np.stack([1 / deviations, np.ones(len(means))]), np.array([limit, np.inf])
    if not centre:
        return Standardized(capped(view, scales, limits[:, None], groups), means, deviations)
    n_groups, shifts = len(moments.means), np.stack([-means, np.zeros(len(means))])
    centred = shifted(view, shifts[:n_groups, None], groups=groups)
    return Standardized(scaled(centred, scales[:n_groups], limits[:n_groups]), means, deviations)


def _of_residuals(
    view: View, regression: Affine, means: np.ndarray, deviations: np.ndarray, limit: float
) -> Standardized:
    """They are centred already. As one transform with the regression, they still split."""
    taken = np.abs(view.device.to_host(regression.coefficients)).max(axis=(0, 1))
    deviations[deviations <= ROUNDING * taken] = 1
    scales = np.broadcast_to(1 / deviations, regression.scales.shape)
    return Standardized(scaled(view, scales, np.full(len(scales), limit)), means, deviations)


def regressed(view: View, covariates: np.ndarray, groups: Labels) -> View:
    """Each gene's residuals by least squares, with an intercept for each group.

    `covariates` is cells x any number of columns.
    """
    (n_cells, width), n_groups = view.shape, len(groups.names)
    basis = _orthonormal_within(covariates, groups.codes)
    terms = np.column_stack([basis, np.ones(n_cells)])
    coefficients = np.zeros((n_groups, terms.shape[1], width))
    if n_groups == 1 or basis.size:
        products = view.sum_tiles(
            lambda tile, own: own.T @ tile, terms.astype(view.dtype), dtype=view.dtype
        )
        coefficients[:] = view.device.to_host(products) / n_cells
    if n_groups > 1:
        coefficients[:, -1] = group_sums(view, groups) / np.bincount(groups.codes)[:, None]
    if not np.isfinite(coefficients).all():
        raise InputError(NOT_FINITE)
    return shifted(view, -coefficients, terms, groups.codes)


def _orthonormal_within(covariates: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Uncorrelated columns of variance 1, which average 0 in each group and span the same."""
    sizes, centred = np.bincount(codes), covariates.astype(np.float64)
    for column in centred.T:
        spread = np.linalg.norm(column - column.mean())
        column -= (np.bincount(codes, column) / sizes)[codes]
        column /= spread if np.ptp(column) > 0 else np.inf
    if centred.size == 0:
        return centred
    basis, strengths, _ = np.linalg.svd(centred, full_matrices=False)
    return basis[:, strengths > LEAST_NEW_SHARE] * np.sqrt(len(codes))
