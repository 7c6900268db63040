"""The PCA of log values from raw counts, and the user's own size factors."""

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.stats.pca import components
from tests.matrices import dense, real_adata

pytest.importorskip("anndata")
from tests.annotated import STORAGES, annotated, assert_exact_components, in_storage

EVERYTHING = {"scale": True, "max_value": 2.5, "regress_out": ["area", "batch"]}


@pytest.fixture
def adata():
    adata = annotated(n_cells=200, n_genes=80)
    adata.obs["area"] = np.random.default_rng(0).uniform(100, 400, 200)
    adata.var["highly_variable"] = np.arange(80) % 4 != 1
    return adata


def expected_values(adata, factors=None, scale=False, max_value=None, regress_out=None):
    X = dense(adata.X).astype(np.float64)
    factors = X.sum(axis=1) if factors is None else np.asarray(factors)
    values = np.log1p(X / (factors / factors.mean())[:, None])[:, adata.var["highly_variable"]]
    if regress_out:
        design = np.column_stack([adata.obs[regress_out[0]], np.ones(len(X))])
        if "batch" in regress_out:
            design = np.column_stack([design, np.eye(3)[adata.obs["batch"].cat.codes]])
        values = values - design @ np.linalg.lstsq(design, values)[0]
    if scale:
        values = (values - values.mean(axis=0)) / values.std(axis=0, ddof=1)
    return values if max_value is None else values.clip(-max_value, max_value)


@pytest.mark.parametrize("most_genes", [5000, 10])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": True}, {"scale": True, "max_value": 0.4}, {"regress_out": ["area"]}, EVERYTHING],
)
def test_it_equals_the_dense_route(adata, options, most_genes, fast_device, monkeypatch):
    monkeypatch.setattr(components, "MOST_GENES_FOR_COVARIANCE", most_genes)
    counts = adata.X.copy()
    gn.pp.log_pca(adata, 4, **options, device=fast_device)
    assert_exact_components(adata, expected_values(adata, **options), adata.var["highly_variable"])
    assert (counts != adata.X).nnz == 0


def test_a_limit_that_clips_no_zeros(adata, fast_device):
    adata.var["highly_variable"] &= (dense(adata.X) > 0).mean(axis=0) < 0.5
    values = expected_values(adata, scale=True, max_value=2)
    assert -2 < values.min() < values.max() == 2
    gn.pp.log_pca(adata, 4, scale=True, max_value=2, device=fast_device)
    assert_exact_components(adata, values, adata.var["highly_variable"])


@pytest.mark.parametrize("storage", STORAGES)
def test_every_storage(adata, storage, tmp_path):
    with in_storage(adata, storage, tmp_path) as stored:
        gn.pp.log_pca(stored, 4, **EVERYTHING)
    genes = adata.var["highly_variable"]
    assert_exact_components(stored, expected_values(adata, **EVERYTHING), genes)


def test_real_cells():
    adata = real_adata("pbmc3k")
    gn.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=1000)
    adata.obs["total"] = adata.X.sum(axis=1).A1
    options = {"scale": True, "max_value": 10, "regress_out": ["total"]}
    gn.pp.log_pca(adata, **options)
    assert adata.obsm["X_pca"].shape == (adata.n_obs, 50)
    assert_exact_components(adata, expected_values(adata, **options), adata.var["highly_variable"])


def test_size_factors_reach_it(adata, tmp_path):
    genes = adata.var["highly_variable"]
    gn.pp.log_pca(adata, 3, size_factors="area", key_added="by_area", regress_out="area")
    expected = expected_values(adata, adata.obs["area"], regress_out=["area"])
    assert_exact_components(adata, expected, genes, "by_area")
    gn.pp.size_factors(adata, method="pooled")
    gn.pp.log_pca(adata, 3)
    assert_exact_components(adata, expected_values(adata, adata.obs["size_factors"]), genes)
    adata.write_h5ad(tmp_path / "saved.h5ad")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "tmm", "variant": "tmmwsp"},
        {"method": "library", "target_sum": 1e4},
        {"method": "linnorm"},
        {"method": "samstrt", "spike_ins": range(20), "resample": True},
    ],
)
def test_any_method_feeds_it(options, fast_device):
    adata, genes = gn.simulate(n_cells=40, n_genes=600, depth=10), np.arange(599, 500, -1)
    gn.pp.log_pca(adata, 3, genes=genes, **options, device=fast_device)
    gn.pp.normalize(adata, **options, device="cpu")
    assert_exact_components(adata, dense(adata.layers["normalized"])[:, genes], genes)


def test_a_gene_that_the_covariates_explain_stays_zero(adata):
    adata.X = dense(adata.X)
    adata.X[:, 0], adata.obs["ones"] = 3.0 * (adata.obs["batch"] == "b"), 1.0
    gn.pp.log_pca(adata, 3, size_factors="ones", regress_out="batch", scale=True)
    assert np.abs(adata.varm["PCs"][0]).max() < 1e-5


def test_normalize_takes_the_users_factors_in_any_unit(adata):
    gn.pp.normalize(adata)
    gn.pp.normalize(adata, size_factors="area")
    factors = (adata.obs["area"] / adata.obs["area"].mean()).to_numpy()
    np.testing.assert_allclose(adata.obs["size_factors"], factors)
    expected = np.log1p(dense(adata.X) / factors[:, None])
    np.testing.assert_allclose(dense(adata.layers["normalized"]), expected, 1e-6)
    assert "size_factor_status" not in adata.obs
    assert adata.uns["gpunorm"]["normalize"]["params"]["method"] == "given"


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (gn.pp.normalize, {"size_factors": "area", "method": "tmm"}, "Leave out `method`"),
        (gn.pp.normalize, {"size_factors": np.arange(200)}, "is 0 for cell 0"),
        (gn.pp.log_pca, {"max_value": 10}, "Add `scale=True`"),
        (gn.pp.log_pca, {"regress_out": "absent"}, "no such column"),
        (gn.pp.log_pca, {"n_top_genes": 5}, "no option `n_top_genes`"),
    ],
)
def test_mistakes(adata, function, options, message):
    with pytest.raises(gn.InputError, match=message):
        function(adata, **options)


def test_new_cells_covariates_are_taken_by_name(adata):
    gn.pp.log_pca(adata, 3, regress_out="area")
    fit, table = gn.load_fit(adata), adata.obs[["area"]].assign(other=1.0)[["other", "area"]]
    found = fit.transform(adata.X, covariates=table)
    np.testing.assert_allclose(found, adata.obsm["X_pca"], atol=1e-4)
    with pytest.raises(gn.InputError, match="area"):
        fit.transform(adata.X, covariates=table[["other"]])
