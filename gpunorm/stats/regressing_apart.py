"""Regression in which each group of cells has slopes of its own."""

import numpy as np

from gpunorm.base.options import Labels
from gpunorm.matrix import View
from gpunorm.stats.affine import shifted
from gpunorm.stats.group_sums import group_sums
from gpunorm.stats.standardizing import _orthonormal_within


def regressed_apart(view: View, covariates: np.ndarray, groups: Labels) -> View:
    """As `regressed`, for a view that is centred in each group. It takes a pass a covariate."""
    sizes = np.bincount(groups.codes)[:, None]
    terms = np.zeros((len(covariates), covariates.shape[1] + 1))
    for group in range(len(sizes)):
        cells = np.flatnonzero(groups.codes == group)
        basis = _orthonormal_within(covariates[cells], np.zeros(len(cells), np.int32))
        terms[cells, : basis.shape[1]] = basis
    coefficients = np.zeros((len(sizes), terms.shape[1], view.shape[1]))
    for term in np.flatnonzero(terms.any(axis=0)):
        coefficients[:, term] = group_sums(view, groups, terms[:, term].copy()) / sizes
    terms[:, -1] = 1
    return shifted(view, -coefficients, terms, groups.codes)
