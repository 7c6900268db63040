"""Scaling and regression as transforms, on every device and without anndata."""

import numpy as np
import pytest

from gpunorm.base.options import Labels
from gpunorm.matrix.opening import as_matrix
from gpunorm.matrix.scaling import stored
from gpunorm.stats.moments import gene_moments
from gpunorm.stats.pca.components import principal_axes
from gpunorm.stats.regression import regressed, standardized
from tests.matrices import HOST_FORMS, awkward_counts, dense

X, BATCH = awkward_counts()
GROUPS = Labels(BATCH.astype(np.int32), np.arange(3))


@pytest.mark.parametrize("form", ["dense", "unsorted", "duplicates", "csr float64"])
def test_moments_by_group(device, form):
    moments = gene_moments(stored(as_matrix(HOST_FORMS[form](X), device)), GROUPS)
    np.testing.assert_allclose(moments.means, [X[b == BATCH].mean(axis=0) for b in range(3)])
    np.testing.assert_allclose(moments.variances, [X[b == BATCH].var(axis=0) for b in range(3)])


def test_scaling_without_centring(device):
    scaled = standardized(stored(as_matrix(HOST_FORMS["csr"](X), device)), 2, centre=False).values
    expected = np.minimum(X / np.where(X.any(axis=0), X.std(axis=0, ddof=1), 1), 2)
    np.testing.assert_allclose(dense(scaled.compute()), expected, 1e-6)
    np.testing.assert_allclose(scaled.taking(np.array([7, 2])).on_host(float), expected[:, [7, 2]])


def test_regressed_and_clipped_values_and_their_split(device):
    covariate = np.linspace(0, 1, len(X))[:, None] ** 2
    design = np.column_stack([covariate, np.eye(3)[BATCH]])
    residuals = X - design @ np.linalg.lstsq(design, X)[0]
    expected = (residuals / np.where(X.any(axis=0), residuals.std(axis=0, ddof=1), 1)).clip(
        -0.7, 0.7
    )
    view = regressed(stored(as_matrix(HOST_FORMS["csr float64"](X), device)), covariate, GROUPS)
    view = standardized(view, 0.7).values
    np.testing.assert_allclose(view.compute(), expected, atol=1e-5)
    axes = principal_axes(view, 5, np.random.default_rng(0))
    np.testing.assert_allclose(axes.variance, np.linalg.eigvalsh(np.cov(expected.T))[:-6:-1], 1e-5)
    np.testing.assert_allclose(axes.mean, expected.mean(axis=0), atol=1e-5)
