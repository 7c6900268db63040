"""Replaces each gene's parameters with a smooth function of its abundance."""

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.slices import slices_of
from gpunorm.models.sctransform.bandwidth import sheather_jones
from gpunorm.models.sctransform.gene_fits import GeneFits
from gpunorm.models.sctransform.survey import FEWEST_CELLS, Survey

OUTLIER_SCORE, EPSILON = 10, np.finfo(float).eps
#: The kernel's standard deviation, in Sheather-Jones bandwidths; and its reach, in deviations.
DEVIATION, REACH = 3 * 0.3706506, 4
#: The curves are computed at two genes in each such part of a deviation, and interpolated.
STEPS_PER_DEVIATION = 16
FEWEST_GENES = 2


def regularized(fits: GeneFits, survey: Survey) -> tuple[np.ndarray, np.ndarray]:
    """Theta and the intercept of all columns; NaN for those that are not kept."""
    levels = survey.geometric_means
    x, excess = np.log10(levels[fits.genes]), np.log10(1 + levels[fits.genes] / fits.theta)
    support = ~(outliers(x, excess, fits) | survey.poisson[fits.genes])
    require_genes(int(support.sum()))

    theta, intercept = np.full((2, len(levels)), np.nan)
    poisson, others = survey.poisson, survey.kept & ~survey.poisson
    curves = np.stack([excess, fits.intercept])[:, support]
    excess, intercept[others] = _smoothed(x[support], curves, np.log10(levels[others]))
    theta[others], theta[poisson] = levels[others] / np.expm1(np.log(10) * excess), np.inf
    intercept[poisson] = np.log(survey.means[poisson] / survey.means[survey.kept].sum())
    return theta, intercept


def require_genes(n_genes: int) -> None:
    if n_genes < FEWEST_GENES:
        raise InputError(
            f"sctransform learns from genes that {FEWEST_CELLS} or more cells detect and that vary "
            f"more than Poisson counts do. It needs {FEWEST_GENES}, and finds {n_genes}. For so "
            "few cells or genes, use gpunorm.pp.residual_pca."
        )


def outliers(x: np.ndarray, excess: np.ndarray, fits: GeneFits) -> np.ndarray:
    """Genes that are far from those of like abundance, on both of two staggered grids."""
    width = np.ptp(x) * sheather_jones(x) / 2 or 1.0
    values, far = np.stack([excess, fits.intercept]), np.ones((2, len(x)), bool)
    for start in x.min() - 10 * EPSILON - np.array([0, width / 2]):
        bins = np.ceil((x - start) / width)
        for number in np.unique(bins):
            own = values[:, members := bins == number]
            distances = np.abs(own - np.median(own, axis=1, keepdims=True))
            spread = 1.4826 * np.median(distances, axis=1, keepdims=True) + EPSILON
            far[:, members] &= distances > OUTLIER_SCORE * spread
    return far.any(axis=0) | np.isinf(fits.theta)


def _smoothed(x: np.ndarray, curves: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
    """Gaussian kernel regression. Out of all genes' reach, it takes the nearest one's value."""
    deviation, wanted = DEVIATION * sheather_jones(x), np.clip(wanted, x.min(), x.max())
    points = np.unique(wanted)
    is_new = np.diff(np.floor(points * STEPS_PER_DEVIATION / deviation)) > 0
    points = points[np.append(True, is_new) | np.append(is_new, True)]

    found = np.empty((len(curves), len(points)))
    for part in slices_of(len(points), 32):
        squares = ((x[:, None] - points[part]) / deviation) ** 2
        nearest = squares.min(axis=0)
        weights = np.exp(np.maximum(nearest - squares, -2 * REACH**2) / 2)
        weights *= squares <= np.maximum(nearest, REACH**2)
        found[:, part] = curves @ weights / weights.sum(axis=0)
    return [np.interp(wanted, points, curve) for curve in found]
