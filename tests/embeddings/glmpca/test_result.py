import pickle

import numpy as np
import pytest

import gpunorm as gn
from tests.embeddings.glmpca.planted import planted

X, TRUTH = planted(n_batches=2, n_covariates=1)
GIVEN = {"size_factors": TRUTH.sizes, "batch": TRUTH.batch, "covariates": TRUTH.covariates}


@pytest.mark.parametrize("given", [{}, GIVEN], ids=["plain", "with everything"])
@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_the_fitted_cells_transform_to_their_scores(device, family, given):
    result = gn.glm_pca(X, 2, family=family, genes=range(10, 90), tol=1e-8, device="cpu", **given)
    cells = np.arange(41, 0, -3)
    some = {name: values[cells] for name, values in given.items()}
    scores = pickle.loads(pickle.dumps(result)).transform(X[cells], device=device, **some)
    np.testing.assert_allclose(scores, result.scores[cells], atol=0.02)


def test_empty_and_extreme_new_cells(device):
    new = np.zeros((2, 100), int)
    new[1, 3] = 1_000_000
    scores = gn.glm_pca(X, 2, device="cpu").transform(new, device=device)
    assert not scores[0].any()
    assert np.isfinite(scores).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X[:, :50]}, "50 genes, but the fitted matrix had 100"),
        ({"size_factors": None}, "fitted with `size_factors`"),
        ({"batch": None}, "fitted with `batch`"),
        ({"covariates": None}, "those of the fit"),
    ],
)
def test_new_cells_must_match_the_fit(changes, message):
    with pytest.raises(gn.InputError, match=message):
        gn.glm_pca(X, 2, tol=0.1, **GIVEN).transform(**{"X": X} | GIVEN | changes)


def test_a_huge_count_does_not_throw_a_negative_binomial_cell_off():
    counts, sizes = np.random.default_rng(0).poisson(5, (300, 150)), np.ones(300)
    counts[3, 5] = 1_000_000
    fit = gn.glm_pca(counts, 3, family="negative_binomial", theta=100, size_factors=sizes, tol=1e-7)
    np.testing.assert_allclose(
        fit.transform(counts, size_factors=sizes)[3], fit.scores[3], atol=0.5
    )


def test_covariates_are_matched_by_name():
    table = pytest.importorskip("pandas").DataFrame({"age": TRUTH.sizes, "mito": TRUTH.batch})
    fit = gn.glm_pca(X, 2, tol=0.1, covariates=table)
    expected = fit.transform(X, covariates=table.to_numpy())
    np.testing.assert_array_equal(fit.transform(X, covariates=table[["mito", "age"]]), expected)
    with pytest.raises(gn.InputError, match="those of the fit: 'age', 'mito'"):
        fit.transform(X, covariates=table.rename(columns={"age": "depth"}))
