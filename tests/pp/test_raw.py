"""`use_raw=`, on an AnnData with log values of some genes, and the counts of all in raw."""

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.cli import main
from tests.matrices import dense

anndata = pytest.importorskip("anndata")
KEPT = np.arange(199, 0, -2)


@pytest.fixture
def pair():
    counts = gn.simulate(n_cells=150, n_genes=200, depth=3)
    adata = counts.copy()
    adata.raw = counts
    gn.pp.normalize_total(adata)
    gn.pp.log1p(adata)
    return counts, adata[:, KEPT].copy()


def test_results_are_those_of_the_raw_counts(pair, tmp_path):
    counts, adata = pair
    with pytest.raises(gn.InputError, match="use_raw=True"):
        gn.pp.normalize(adata)
    logs = adata.X.copy()
    for each, options, genes in (counts, {}, KEPT), (adata, {"use_raw": True}, None):
        gn.pp.normalize(each, method="deseq", **options)
        gn.pp.highly_deviant_genes(each, n_top_genes=30, genes=genes, **options)
        gn.pp.embed(each, 3, **options)
    assert adata.obs.equals(counts.obs)
    assert adata.var.equals(counts.var.iloc[KEPT])
    np.testing.assert_array_equal(
        dense(adata.layers["normalized"]), dense(counts.layers["normalized"])[:, KEPT]
    )
    np.testing.assert_array_equal(adata.obsm["X_pca"], counts.obsm["X_pca"])
    np.testing.assert_array_equal(adata.varm["PCs"], counts.varm["PCs"][KEPT])
    assert (logs != adata.X).nnz == 0
    gn.pp.project(adata, counts, key_added="again", use_raw=True)
    np.testing.assert_allclose(adata.obsm["again"], counts.obsm["X_pca"], atol=1e-5)
    adata.write_h5ad(tmp_path / "saved.h5ad")


def test_mistakes(pair):
    counts, adata = pair
    with pytest.raises(gn.InputError, match="needs an AnnData that has `raw`"):
        gn.pp.embed(counts, use_raw=True)
    adata.var_names = [f"other{number}" for number in range(adata.n_vars)]
    with pytest.raises(gn.InputError, match="has none of the genes of X"):
        gn.pp.embed(adata, use_raw=True)
    adata.raw = adata
    with pytest.raises(gn.InputError, match=r"raw\.X does not hold counts"):
        gn.pp.embed(adata, use_raw=True)


@pytest.mark.parametrize("storage", ["sparse", "dense", "backed", "lazy"])
def test_a_gene_that_raw_lacks_gets_zeros_as_in_the_command(pair, storage, tmp_path):
    counts, adata = pair
    adata.var_names = ["other", *adata.var_names[1:]]
    if storage == "dense":
        adata.raw = anndata.AnnData(dense(counts.X), var=counts.var)
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    if storage == "backed":
        adata = anndata.read_h5ad(path, backed="r")
    elif storage == "lazy":
        pytest.importorskip("xarray")
        adata = anndata.experimental.read_lazy(path)
    command = f"preprocess {path} -o {tmp_path}/b.h5ad --raw --method library --n-comps 3"
    assert main(command.split()) == 0
    for function, options in (
        (gn.pp.normalize, {"method": "library"}),
        (gn.pp.highly_deviant_genes, {"n_top_genes": 30}),
        (gn.pp.calculate_qc_metrics, {"percent_top": None, "inplace": True}),
    ):
        with pytest.warns(gn.GpunormWarning, match=r"1 genes of X are not in raw\.X.*'other'"):
            function(adata, use_raw=True, **options)
    gn.pp.normalize(counts, method="library")
    expected = dense(counts.layers["normalized"])[:, KEPT] * (np.arange(100) > 0)
    for each in adata, gn.read(tmp_path / "b.h5ad"):
        layer = each.layers["normalized"]
        layer = layer.compute() if hasattr(layer, "compute") else layer
        np.testing.assert_allclose(dense(layer), expected, rtol=1e-6)
        assert list(np.isnan(each.var["binomial_deviance"])) == [True] + [False] * 99
    assert np.isnan(np.asarray(adata.var["total_counts"])[0])


@pytest.mark.parametrize("storage", ["view", "backed", "lazy"])
def test_every_storage(pair, storage, tmp_path):
    counts, adata = pair
    adata.write_h5ad(tmp_path / "a.h5ad")
    if storage == "view":
        parent, adata = adata, adata[:]
    elif storage == "backed":
        adata = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
        with pytest.raises(gn.InputError, match="view of a backed AnnData"):
            gn.pp.embed(adata[:9], use_raw=True)
    else:
        pytest.importorskip("xarray")
        adata.write_zarr(tmp_path / "a.zarr")
        adata = anndata.experimental.read_lazy(tmp_path / "a.zarr")
    for each, options in (counts, {}), (adata, {"use_raw": True}):
        gn.pp.normalize(each, method="deseq", **options)
        gn.pp.log_pca(each, 3, **options)
    np.testing.assert_allclose(adata.obs["size_factors"], counts.obs["size_factors"])
    np.testing.assert_allclose(adata.obsm["X_pca"], counts.obsm["X_pca"], atol=1e-4)
    sums = gn.pp.pseudobulk(adata, "label", use_raw=True)
    np.testing.assert_array_equal(sums.X, gn.pp.pseudobulk(counts, "label").X)
    assert list(sums.var_names) == list(counts.var_names)
    if storage == "view":
        assert "gpunorm" not in parent.uns
        assert "size_factors" not in parent.obs


def test_compare(pair):
    counts, adata = pair
    options = {"methods": ["library"], "labels": "label", "n_comps": 3}
    ours, expected = gn.compare(adata, use_raw=True, **options), gn.compare(counts, **options)
    assert ours.details.shape == counts.shape
    assert ours.details.size_factors.equals(expected.details.size_factors)


def test_what_var_says_of_genes_holds_in_raw(pair):
    counts, adata = pair
    adata.var["feature_types"] = ["Antibody Capture"] * 10 + ["Gene Expression"] * 90
    gn.pp.size_factors(adata, method="library", use_raw=True)
    totals = np.delete(dense(counts.X), KEPT[:10], axis=1).sum(axis=1)
    np.testing.assert_allclose(adata.obs["size_factors"], totals / totals.mean())

    del adata.var["feature_types"]
    gn.pp.size_factors(adata, method="spike_in", spike_ins=np.arange(30), use_raw=True)
    gn.pp.size_factors(counts, method="spike_in", spike_ins=KEPT[:30])
    np.testing.assert_allclose(adata.obs["size_factors"], counts.obs["size_factors"])


def test_an_outdated_fit_is_removed(pair):
    _, adata = pair
    gn.pp.size_factors(adata, method="deseq", use_raw=True)
    assert "deseq_reference" in adata.var
    gn.pp.size_factors(adata, method="library", use_raw=True)
    assert "deseq_reference" not in adata.var


def test_as_many_genes_of_var_are_marked_as_were_asked_for(pair):
    _, adata = pair
    gn.pp.model_gene_variance(adata, n_top_genes=12, use_raw=True)
    assert sorted(adata.var["highly_variable_rank"].dropna()) == list(range(12))


def test_a_result_that_raw_already_has_is_written_too(pair):
    counts, adata = pair
    gn.pp.highly_deviant_genes(counts, n_top_genes=30, genes=KEPT)
    counts.var["note"] = np.arange(200.0)
    adata.raw = counts
    gn.pp.highly_deviant_genes(adata, n_top_genes=30, use_raw=True)
    assert adata.var["binomial_deviance"].equals(counts.var["binomial_deviance"].iloc[KEPT])
    assert "note" not in adata.var


@pytest.mark.filterwarnings("ignore::gpunorm.GpunormWarning")
def test_a_glm_pca_of_raw_keeps_its_genes_when_those_of_x_are_filtered(pair):
    _, adata = pair
    gn.pp.glm_pca(adata, 2, genes=np.arange(60, 100), max_iter=2, use_raw=True)
    before = adata.uns["glmpca"]["genes"]
    gn.pp.filter_genes(adata, min_cells=100)
    assert 0 < adata.n_vars < 100
    np.testing.assert_array_equal(adata.uns["glmpca"]["genes"], before)
