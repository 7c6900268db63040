import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import real_adata
from tests.reference import sctransform as plain

anndata = pytest.importorskip("anndata")
from tests.annotated import assert_exact_components, assert_same, in_storage, loaded  # noqa: E402

FIELDS = ["sct_theta", "sct_intercept", "sct_residual_variance"]


def simulated():
    adata = gn.simulate("strong", n_cells=150, n_genes=120, depth=1)
    adata.obs["plate"] = np.array(["a", "b/c"] * 75)
    adata.obs["side"] = np.array(["l", "m", "r"] * 50)
    adata.obs["age"] = 1e4 + np.random.default_rng(0).random(150)
    return adata


def run(adata=None, **options):
    adata = simulated() if adata is None else adata
    gn.pp.sctransform(adata, **{"n_top_genes": 60, "n_comps": 3, "device": "cpu"} | options)
    return adata


@pytest.mark.parametrize("regress_out", [None, ["age", "side"]])
@pytest.mark.parametrize("batch", [None, "plate"])
def test_components_are_those_of_each_samples_residuals(fast_device, batch, regress_out, tmp_path):
    adata = run(batch=batch, regress_out=regress_out, device=fast_device)
    used, values = adata.varm["PCs"].any(axis=1), np.zeros(adata.shape)
    assert (adata.var["highly_variable"] >= used).all()
    for cells in [slice(None)] if batch is None else [slice(0, None, 2), slice(1, None, 2)]:
        alone = run(simulated()[cells].copy())
        X, theta, intercept = alone.X.toarray(), *alone.var[FIELDS[:2]].to_numpy().T
        floor = (np.median(X[:, ~np.isnan(theta)][X[:, ~np.isnan(theta)] > 0]) / 5) ** 2
        own = plain.residuals(X, theta, intercept, floor, np.sqrt(150 / 30))
        design = np.ones((len(X), 1))
        if regress_out:
            sides = alone.obs["side"].to_numpy()[:, None] == ["l", "m", "r"]
            design = np.column_stack([alone.obs["age"] - 1e4, sides])
        values[cells] = own - design @ np.linalg.lstsq(design, own, rcond=None)[0]
    assert_exact_components(adata, values[:, used], used)

    adata.write_h5ad(tmp_path / "reference.h5ad")
    query, scores = simulated()[::7, ::-1].copy(), adata.obsm["X_pca"]
    gn.pp.project(query, anndata.read_h5ad(tmp_path / "reference.h5ad"), device=fast_device)
    np.testing.assert_allclose(query.obsm["X_pca"], scores[::7], atol=1e-4 * np.abs(scores).max())


def test_a_saved_fit_places_a_new_sample_and_cells_that_lack_genes(tmp_path):
    reference = run(batch="plate", regress_out="age")
    gn.load_fit(reference).save(tmp_path / "fit.npz")
    fit, scores, obs = gn.load_fit(tmp_path / "fit.npz"), reference.obsm["X_pca"], reference.obs
    again = fit.transform(reference.X, batch=obs["plate"], covariates=obs["age"], device="cpu")
    np.testing.assert_allclose(again, scores, atol=1e-4 * np.abs(scores).max())
    with pytest.raises(gn.InputError, match="age"):
        fit.transform(reference.X, batch=obs["plate"], device="cpu")
    query = simulated()[:, np.arange(120) % 10 > 0].copy()
    gn.pp.project(query, fit, batch=["new"] * 150, device="cpu")
    assert np.corrcoef(query.obsm["X_pca"][:, 0], scores[:, 0])[0, 1] > 0.95


def test_raw_counts_with_more_genes():
    expected, adata = run(batch="plate"), simulated()
    adata.raw = adata
    adata = run(adata[:, :100].copy(), batch="plate", use_raw=True)
    np.testing.assert_array_equal(adata.varm["sct_theta"], expected.varm["sct_theta"][:100])
    np.testing.assert_array_equal(adata.obsm["X_pca"], expected.obsm["X_pca"])


@pytest.mark.parametrize("storage", ["dense", "backed", "dask"])
def test_every_storage_gives_the_same(storage, tmp_path):
    options = {"batch": "plate", "regress_out": "age", "corrected_counts": True, "n_cells": 60}
    expected = run(**options)
    with in_storage(simulated(), storage, tmp_path) as adata:
        run(adata, **options)
        for part in "var", "varm", "obsm":
            assert_same(getattr(adata, part), getattr(expected, part), part)
        assert_same(loaded(adata.layers["sct_counts"]), loaded(expected.layers["sct_counts"]))


def test_it_is_a_method():
    adata = run(batch="plate", corrected_counts=True)
    used = adata.varm["PCs"].any(axis=1)
    gn.pp.normalize(adata, method="sctransform", batch="plate")
    assert_exact_components(adata, adata.layers["normalized"][:, used], used)
    np.testing.assert_allclose(adata.var["sctransform_theta"], adata.var["sct_theta"])
    gn.pp.log_pca(adata, 3, genes=used, method="sctransform", batch="plate", key_added="again")
    assert_exact_components(adata, adata.layers["normalized"][:, used], used, "again")
    gn.pp.normalize(adata, method="sctransform", batch="plate", log=False)
    np.testing.assert_array_equal(adata.layers["normalized"], adata.layers["sct_counts"].toarray())


def test_empty_cells_and_spike_ins_change_nothing():
    expected, X = run(), simulated().X
    spikes = sp.csr_matrix(np.full((152, 2), 50))
    adata = anndata.AnnData(sp.hstack([sp.vstack([X, 0 * X[:2]]), spikes], "csr"))
    adata.var["spike_in"] = np.arange(122) >= 120
    with pytest.warns(gn.GpunormWarning, match="2 of 152 cells are empty"):
        run(adata)
    np.testing.assert_allclose(adata.var[FIELDS][:120], expected.var[FIELDS])
    assert adata.var[FIELDS][120:].isna().all(axis=None)
    padded = np.pad(expected.obsm["X_pca"], [(0, 2), (0, 0)])
    np.testing.assert_allclose(adata.obsm["X_pca"], padded, atol=1e-3)


def test_a_gene_that_a_sample_lacks_is_left_out_of_the_components():
    adata = simulated()
    gene = int(run(batch="plate").var["highly_variable_rank"].argmin())
    adata.X = adata.X.toarray()
    adata.X[::2, gene] = 0
    run(adata, batch="plate", n_top_genes=120)
    assert adata.var["highly_variable"].iloc[gene]
    assert np.isnan(adata.varm["sct_theta"][gene]).tolist() == [True, False]
    assert not adata.varm["PCs"][gene].any()
    assert "sct_theta" not in run(adata).varm


@pytest.mark.filterwarnings("ignore::gpunorm.GpunormWarning")
@pytest.mark.parametrize(
    ("name", "n_cells"),
    [("osmfish_cortex", None), ("worm_neurons", None), ("islam2011", None), ("pbmc3k", 30)],
)
def test_hard_input_gives_finite_results(name, n_cells):
    adata = run(real_adata(name)[:n_cells].copy(), n_top_genes=500)
    kept = adata.var[adata.var["sct_theta"].notna()]
    assert (kept["sct_theta"] > 0).all()
    assert np.isfinite(kept[FIELDS[1:]]).all(axis=None)
    assert np.isfinite(adata.obsm["X_pca"]).all()


@pytest.mark.parametrize(
    ("cells", "options", "words"),
    [
        (4, {}, "5 or more cells detect"),
        (150, {"batch": np.arange(150) < 3}, "Sample 'True' of `batch`, which has 3 cells"),
        (150, {"n_top_genes": 0}, "n_top_genes"),
        (150, {"n_cells": 2}, "n_cells"),
        (150, {"n_comps": 61}, "n_comps"),
        (150, {"corrected_counts": "no"}, "corrected_counts"),
        (150, {"corrected_counts": True, "layer": "sct_counts"}, "overwrite"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cells, options, words):
    adata = simulated()[:cells].copy()
    with pytest.raises(gn.InputError, match=words):
        run(adata, **options)
    assert "sct_theta" not in adata.var
