"""`scale`, `regress_out` and `pca`, beside scanpy's and beside an exact SVD."""

import inspect

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.stats.pca import components as pca
from tests.annotated import STORAGES, annotated, assert_exact_components, in_storage, loaded
from tests.matrices import dense

pytestmark = pytest.mark.filterwarnings("ignore:zero-centering", "ignore::FutureWarning")


def logged(form=sp.csr_matrix, dtype=np.float32, **sizes):
    adata = annotated(**{"n_cells": 200, "n_genes": 60} | sizes)
    adata.obs["total"] = dense(adata.X).sum(axis=1)
    adata.obs["share"] = dense(adata.X)[:, 0] / adata.obs["total"]
    adata.obs["even"] = np.arange(adata.n_obs) % 2 == 0
    values = np.log1p(dense(adata.X))
    values[:, 9] = 0
    adata.X = form(values.astype(dtype))
    return adata


def assert_close(ours, theirs):
    np.testing.assert_allclose(loaded(ours), dense(theirs), atol=2e-5)


@pytest.mark.parametrize("form", [sp.csr_matrix, np.array])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_value": 1.5},
        {"zero_center": False, "max_value": 2},
        {"mask_obs": "even", "max_value": 1},
        {"mask_obs": np.arange(200) > 30, "zero_center": False},
        {"layer": "other"},
    ],
)
def test_scale(form, options, fast_device):
    ours, theirs = logged(form), logged(form)
    gn.pp.scale(ours, **options, device=fast_device)
    sc.pp.scale(theirs, **options)
    assert_close(ours.X, theirs.X)
    assert_close(ours.layers["other"], theirs.layers["other"])
    assert list(ours.var) == list(theirs.var)
    np.testing.assert_allclose(ours.var, theirs.var, 1e-5)
    stays_sparse = "layer" in options or "zero_center" in options
    assert sp.issparse(ours.X) == (stays_sparse and form is sp.csr_matrix)


def test_scale_overwrites_only_what_is_its_own(device):
    adata = logged(np.array)
    adata.raw, X = adata, adata.X
    adata.layers["kept"], before = X, X.copy()
    gn.pp.scale(adata, device=device)
    np.testing.assert_array_equal(adata.layers["kept"], before)
    assert gn.pp.scale(X, copy=True, device=device) is not X
    np.testing.assert_array_equal(X, before)
    assert gn.pp.scale(X, device=device) is X
    assert_close(X, adata.X)


def test_a_constant_gene_is_scaled_to_zero():
    X = np.column_stack([np.full(300, 0.1), np.arange(300.0)])
    assert np.abs(gn.pp.scale(X)[:, 0]).max() < 1e-12


@pytest.mark.parametrize("keys", ["total", ["total", "share"], "batch"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_regress_out(keys, dtype, fast_device):
    ours, theirs = logged(dtype=dtype), logged(dtype=np.float64)
    gn.pp.regress_out(ours, keys, device=fast_device)
    sc.pp.regress_out(theirs, keys)
    assert_close(ours.X, theirs.X)
    assert ours.X.dtype == dtype


def test_labels_and_numbers_and_their_copies_are_regressed_out_together():
    adata = logged(np.array, np.float64)
    adata.obs = adata.obs.assign(twice=2.0 * adata.obs["total"], constant=3, side=["l", "r"] * 100)
    design = np.column_stack(
        [np.eye(3)[adata.obs["batch"].cat.codes], adata.obs[["total", "even"]]]
    )
    design = design.astype(float)
    expected = adata.X - design @ np.linalg.lstsq(design, adata.X)[0]
    gn.pp.regress_out(adata, ["total", "batch", "twice", "constant", "side"])
    np.testing.assert_allclose(adata.X, expected, atol=1e-9)


@pytest.mark.parametrize("is_nested", [False, True])
def test_several_columns_of_many_labels(is_nested, fast_device, monkeypatch):
    adata, rng = logged(dtype=np.float64), np.random.default_rng(0)
    labels = {"a": rng.integers(0, 40, 200), "b": rng.integers(0, 40, 200)}
    labels["c"] = labels["a"] // 4 if is_nested else rng.integers(0, 5, 200)
    adata.obs = adata.obs.assign(**{name: pd.Categorical(each) for name, each in labels.items()})
    adata.obs["age"] = labels["b"] ** 0.5
    design = pd.get_dummies(adata.obs[[*labels, "age", "total"]]).to_numpy(float)
    expected = dense(adata.X) - design @ np.linalg.lstsq(design, dense(adata.X), 1e-10)[0]
    # No room for a table of labels by labels by genes.
    monkeypatch.setattr(gn.settings, "memory", 40 * 40 * adata.n_vars * 8)
    gn.pp.regress_out(adata, [*labels, "age", "total"], device=fast_device)
    np.testing.assert_allclose(adata.X, expected, atol=1e-8)


@pytest.mark.parametrize("storage", ["csr", *STORAGES])
def test_every_storage(storage, tmp_path):
    theirs = logged()
    with in_storage(theirs, storage, tmp_path) as ours:
        gn.pp.pca(ours, 5, key_added="plain")
        assert_exact_components(ours, dense(theirs.X), key="plain")
        for pp, adata in (gn.pp, ours), (sc.pp, theirs):
            pp.regress_out(adata, ["total", "share"])
            pp.scale(adata, max_value=3)
        assert_close(ours.X, theirs.X)
        gn.pp.pca(ours, 5)
    assert_exact_components(ours, theirs.X)


@pytest.mark.parametrize("most_genes", [5000, 10])
@pytest.mark.parametrize(
    "options",
    [{}, {"zero_center": False}, {"mask_var": None, "layer": "other"}, {"obsm": "protein"}],
)
def test_pca(options, most_genes, fast_device, monkeypatch):
    if "obsm" in options and "obsm" not in sc.pp.pca.__doc__.split("Returns")[0]:
        pytest.skip("new in scanpy 1.12")
    monkeypatch.setattr(pca, "MOST_GENES_FOR_COVARIANCE", most_genes)
    ours = logged(dtype=np.float64)
    ours.var["highly_variable"] = np.arange(60) % 3 > 0
    theirs = ours.copy()
    gn.pp.pca(ours, 3, **options, device=fast_device)
    if "mask_var" in options and "mask" in inspect.signature(sc.pp.pca).parameters:
        options = options | {"mask": None}  # as scanpy 1.13 asks for all genes
    sc.pp.pca(theirs, 3, svd_solver="arpack", **options)
    scores = theirs.obsm["X_pca"]
    np.testing.assert_allclose(ours.obsm["X_pca"], scores, atol=2e-4 * np.abs(scores).max())
    assert (set(ours.varm), set(ours.uns["pca"])) == (set(theirs.varm), set(theirs.uns["pca"]))
    for name in "variance", "variance_ratio":
        np.testing.assert_allclose(ours.uns["pca"][name], theirs.uns["pca"][name], 1e-4)
    assert ours.uns["pca"]["params"].items() >= theirs.uns["pca"]["params"].items()


def test_pca_of_a_matrix_far_from_the_origin():
    X = np.random.default_rng(0).normal(300, np.linspace(3, 1, 20), (3000, 20)).astype(np.float32)
    scores, components, _, variances = gn.pp.pca(X, return_info=True)
    assert (scores.shape, components.shape) == ((3000, 19), (19, 20))
    np.testing.assert_allclose(variances, np.linalg.eigvalsh(np.cov(X.T))[:0:-1], 1e-4)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (gn.pp.scale, {}, "NaN or infinite"),
        (gn.pp.pca, {}, "NaN or infinite"),
        (gn.pp.regress_out, {"keys": "total"}, "NaN or infinite"),
        (gn.pp.regress_out, {"keys": "unknown"}, "is missing or infinite for 200 cells"),
        (gn.pp.regress_out, {"keys": []}, "must name one or more columns"),
        (gn.pp.scale, {"mask_obs": "total"}, "must be True or False"),
        (gn.pp.pca, {"n_comps": 61}, "at most 60 components"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_refused_call_changes_nothing(function, arguments, message):
    adata = logged(np.array)
    adata.X[3, 4], adata.obs["unknown"] = np.nan, np.nan
    before = adata.X.copy()
    with pytest.raises(gn.InputError, match=message):
        function(adata, **arguments)
    np.testing.assert_array_equal(adata.X, before)
