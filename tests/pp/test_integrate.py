import anndata
import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.embeddings.test_integration import N_GENES, assert_joined, study

X, TYPES, BATCHES, _ = study(400)


@pytest.fixture
def adata():
    adata = anndata.AnnData(sp.csr_matrix(X))
    adata.obs["donor"], adata.obs["lane"] = np.array(["a", "b"])[BATCHES], np.arange(400) % 2
    return adata


def test_it_writes_its_own_keys_and_a_fit_that_a_file_keeps(adata, tmp_path):
    gn.pp.embed(adata, 5)
    plain = adata.obsm["X_pca"].copy()
    gn.pp.integrate(adata, "donor", 5)
    adata.write_h5ad(tmp_path / "joined.h5ad")
    stored = anndata.read_h5ad(tmp_path / "joined.h5ad")
    assert_joined(stored.obsm["X_integrated"], TYPES, BATCHES)
    np.testing.assert_array_equal(stored.obsm["X_pca"], plain)
    assert stored.varm["batch_factors"].shape == (N_GENES, 2)
    assert list(stored.uns["gpunorm"]["integrate"]["batches"]) == ["a", "b"]
    fit = gn.load_fit(stored, key="X_integrated")
    assert (fit.kind, fit.batch_column) == ("integrate", "donor")
    with pytest.raises(gn.InputError, match="project"):
        fit.transform(X)


def test_columns_and_labels_mean_the_same(adata):
    for key, batch in {"x": "donor", "y": ["donor"] * 2, "z": list(adata.obs["donor"])}.items():
        gn.pp.integrate(adata, batch, 3, key_added=key)
        np.testing.assert_array_equal(adata.obsm[key], adata.obsm["x"])
    assert set(adata.varm) == {"x_factors", "y_factors", "z_factors"}


@pytest.mark.parametrize("storage", ["disk", "dask", "raw"])
def test_every_storage_gives_the_same(adata, tmp_path, monkeypatch, storage):
    monkeypatch.setattr("gpunorm.embeddings.integration.SAMPLE_SIZE", 100)
    other = adata.copy()
    if storage == "disk":
        adata.write_h5ad(tmp_path / "counts.h5ad")
        other = anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    elif storage == "dask":
        other.X = pytest.importorskip("dask.array").from_array(X, chunks=(150, -1))
    else:
        other.raw, other.X = adata, adata.X.log1p()
    gn.pp.integrate(adata, "donor", 3)
    with gn.settings.override(memory="400kB"):
        gn.pp.integrate(other, "donor", 3, use_raw=storage == "raw")
    np.testing.assert_allclose(other.varm["batch_factors"], adata.varm["batch_factors"], rtol=1e-3)
    np.testing.assert_allclose(other.obsm["X_integrated"], adata.obsm["X_integrated"], atol=0.02)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (None, "must name a column"),
        ([], "must name a column"),
        (["donor", "day"], "no such column"),
        ("gaps", "'gaps'.* missing labels"),
        ([0, 1], "400"),
    ],
)
def test_mistakes_are_named(adata, batch, message):
    adata.obs["gaps"] = adata.obs["donor"].where(BATCHES == 0)
    with pytest.raises(gn.InputError, match=message):
        gn.pp.integrate(adata, batch)
    assert not adata.obsm


@pytest.mark.parametrize(("n_cells", "n_genes"), [(6, 150), (400, 3), (40, 33)])
def test_few_cells_and_tiny_panels(adata, n_cells, n_genes):
    small = adata[:: 400 // n_cells, :n_genes].copy()
    gn.pp.integrate(small, ["donor", "lane"])
    assert small.obsm["X_integrated"].std() > 0


def test_a_query_is_corrected_by_the_columns_that_the_fit_used(adata):
    query = adata.copy()
    gn.pp.embed(adata, 5, batch="donor")
    gn.pp.integrate(adata, ["donor", "lane"], 5)
    for key, expected in ("X_pca", "donor"), ("X_integrated", "donor, lane"):
        gn.pp.project(query, adata, key=key)
        assert query.uns["gpunorm"]["project"]["params"]["batch"] == expected
    scores = query.obsm["X_integrated"]
    gn.pp.project(query, adata, key="X_integrated", batch=["donor", "lane"])
    np.testing.assert_array_equal(query.obsm["X_integrated"], scores)
    with pytest.raises(gn.InputError, match="uncorrected"):
        gn.pp.integrate(adata, "donor", key_added="X_pca")


@pytest.mark.parametrize("samples", [["a", None] * 200, [str(cell) for cell in range(400)]])
def test_samples_that_make_no_batches_are_not_taken_unasked(adata, samples):
    adata.obs["sample"], adata.uns["gpunorm"] = samples, {"study": {}}
    gn.pp.embed(adata, 5)
    gn.pp.project(query := adata.copy(), adata)
    np.testing.assert_allclose(query.obsm["X_pca"], gn.embed(X, 5).scores, atol=1e-3)


def test_novelty_is_neither_replaced_in_silence_nor_left_stale(adata):
    gn.pp.embed(adata, 5)
    (query := adata.copy()).obs["novelty"] = 7.0
    with pytest.warns(gn.GpunormWarning, match="novelty.*is replaced"):
        gn.pp.project(query, adata)
    gn.pp.project(query, adata, max_novelty=None)
    assert "novelty" not in query.obs
