"""Against the R package, with the cells in the order that it saw."""

from functools import cache

import numpy as np
import pytest

from gpunorm.matrix import as_counts
from gpunorm.methods.linnorm import (
    Shares,
    detected_genes,
    linnorm,
    middle_genes,
    objective,
    score,
    upper_scale,
)
from tests.matrices import real_adata, shared_path

STEMS = {"normalization": "norm", "transformation": "transform"}
pytestmark = pytest.mark.parametrize("name", ["islam2011", "pbmc_facs"])


@cache
def case(name, variant):
    stored = dict(np.load(shared_path(f"reference/survey/linnorm_{STEMS[variant]}_{name}.npz")))
    return real_adata(name).X[stored.get("cell_subset", slice(None))].astype(np.float64), stored


@pytest.mark.parametrize("variant", STEMS)
def test_candidates(name, variant):
    X, stored = case(name, variant)
    shares = Shares(as_counts(X, "cpu"))
    genes, _ = detected_genes(shares, variant)
    moments = shares.log_moments(genes)
    found = score(genes, moments, middle_genes(moments, stored["low_fraction"]), shares.n_cells)
    np.testing.assert_array_equal(found.genes, stored["candidates"])
    np.testing.assert_allclose(found.deviation_score, stored["cand_sd_score"], atol=1e-8, rtol=0)
    np.testing.assert_allclose(found.skewness_score, stored["cand_skew_score"], atol=1e-8, rtol=0)
    np.testing.assert_allclose(found.p, stored["cand_p"], atol=1e-8, rtol=0)


@pytest.mark.parametrize("variant", STEMS)
def test_values(name, variant, fast_device):
    X, stored = case(name, variant)
    options = {"cell_order": "given", "log": variant == "transformation"}
    fit = linnorm(as_counts(X, fast_device), **options)
    assert fit.detection_fraction == pytest.approx(stored["nonzero_fraction"])
    assert fit.low_fraction == pytest.approx(stored["low_fraction"])
    assert set(np.flatnonzero(fit.stable)) == set(stored["stable_genes"])
    assert fit.scale == pytest.approx(stored.get("lambda", 1e6), rel=1e-4)
    if fit.scale != stored.get("lambda", 1e6):
        fit = linnorm(as_counts(X, fast_device), scale=float(stored["lambda"]), **options)
    np.testing.assert_allclose(fit.slope, stored["slope"], rtol=1e-8)
    np.testing.assert_allclose(fit.intercept, stored["intercept"], atol=1e-8, rtol=0)
    normalized = fit.normalized.compute().toarray()
    np.testing.assert_allclose(normalized[:, stored["gene_subset"]], stored["normalized"], 1e-8)
    np.testing.assert_allclose(normalized.sum(axis=1), stored["normalized_cell_total"], 1e-8)


def test_the_objective_of_the_scale(name):
    X, stored = case(name, "transformation")
    shares = Shares(as_counts(X, "cpu"))
    assert upper_scale(shares) == pytest.approx(stored["lambda_upper"], rel=1e-8)
    trials = shares.log1p_moments(stored["lambda_genes"], stored["objective_lambda"])
    np.testing.assert_allclose([*map(objective, trials)], stored["objective_value"], rtol=1e-8)
