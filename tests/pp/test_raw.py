"""`use_raw=`, on an AnnData as CELLxGENE has them: log values of some genes, and counts in raw."""

import numpy as np
import pytest

import gpunorm as gn
from tests.matrices import dense

pytest.importorskip("anndata")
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
    adata.var_names = ["other", *adata.var_names[1:]]
    with pytest.raises(gn.InputError, match="raw lacks genes of X: 'other'"):
        gn.pp.embed(adata, use_raw=True)
