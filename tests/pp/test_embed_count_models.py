import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import gpunorm as gn

anndata = pytest.importorskip("anndata")


@pytest.fixture
def adata():
    adata = gn.simulate(n_cells=90, n_genes=80, depth=3)
    counts = adata.X.toarray()
    counts[:, 10] = 0
    counts[::2, 0] += 500
    adata.X, adata.var["spike_in"] = counts, np.arange(80) < 2
    return adata


def saved(adata, tmp_path):
    adata.write_h5ad(tmp_path / "saved.h5ad")
    return anndata.read_h5ad(tmp_path / "saved.h5ad")


def test_highly_deviant_genes(adata, device, tmp_path):
    gn.pp.highly_deviant_genes(adata, n_top_genes=20, batch="label", device=device)
    var = saved(adata, tmp_path).var
    expected = np.append([0, 0], gn.gene_deviance(adata.X[:, 2:], batch=adata.obs["label"]))
    np.testing.assert_allclose(var["binomial_deviance"], expected, rtol=1e-9)
    assert var["highly_variable_rank"].iloc[np.argsort(-expected)[:20]].tolist() == list(range(20))
    assert var["highly_deviant"].equals(var["highly_variable_rank"].notna())
    assert var["highly_variable"].equals(var["highly_deviant"])


def test_spike_ins_and_silent_genes_are_never_marked(adata):
    gn.pp.highly_deviant_genes(adata)
    assert np.flatnonzero(~adata.var["highly_variable"]).tolist() == [0, 1, 10]


def test_residual_pca_uses_the_marked_genes_and_keeps_the_counts(adata, device, tmp_path):
    counts = adata.X.copy()
    adata.var["highly_variable"] = np.arange(80) < 40
    gn.pp.residual_pca(adata, 5, batch="label", device=device)
    adata = saved(adata, tmp_path)
    expected = gn.residual_pca(counts[:, 2:], 5, genes=range(38), batch=adata.obs["label"])
    np.testing.assert_allclose(adata.obsm["X_pca"], expected.scores, atol=1e-3)
    np.testing.assert_allclose(
        adata.varm["PCs"], np.pad(expected.loadings, [(2, 40), (0, 0)]), atol=1e-4
    )
    np.testing.assert_allclose(adata.uns["pca"]["variance"], expected.variance, rtol=1e-5)
    np.testing.assert_array_equal(adata.X, counts)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_glm_pca_with_columns_of_obs(adata, tmp_path, family):
    adata.var["highly_variable"] = np.arange(80) < 40
    adata.obs["age"], adata.obs["donor"] = np.arange(90) % 7, np.tile(["x", "y"], 45)
    options = {"family": family, "tol": 1e-3}
    gn.pp.glm_pca(adata, 3, batch="donor", covariates=["age", "label"], **options)
    adata = saved(adata, tmp_path)
    covariates = np.column_stack([adata.obs["age"], np.eye(3)[adata.obs["label"].cat.codes, 1:]])
    options |= {"genes": range(38), "batch": adata.obs["donor"], "covariates": covariates}
    expected = gn.glm_pca(adata.X[:, 2:], 3, **options)
    np.testing.assert_allclose(adata.obsm["X_glmpca"], expected.scores, atol=1e-4)
    loadings = np.pad(expected.loadings, [(2, 40), (0, 0)])
    np.testing.assert_allclose(adata.varm["glmpca_loadings"], loadings, atol=1e-5)
    report = adata.uns["glmpca"]
    np.testing.assert_allclose(report["deviance"], expected.deviance, rtol=1e-6)
    assert list(report["covariates"]) == ["age", "label=population_2", "label=population_3"]
    assert (report["converged"], "theta" in report) == (True, family != "poisson")


SCANPY_STEPS = """
import sys, scanpy as sc
# Mapping onto the components makes no use of ingest's search index.
sc.tl.Ingest._init_pynndescent = lambda *_, **__: None
for path in sys.argv[1:]:
    adata = sc.read_h5ad(path)
    sc.pp.neighbors(adata, n_neighbors=5, method="gauss")
    sc.pl.pca_loadings(adata, show=False)
    sc.pl.pca_variance_ratio(adata, show=False)
    new = sc.AnnData(adata.X[:20].astype("float32"), var=adata.var[[]])
    sc.tl.ingest(new, adata, embedding_method="pca")
    print(new.obsm["X_pca"].shape)
"""


@pytest.mark.skipif(find_spec("scanpy") is None, reason="needs scanpy")
def test_scanpy_accepts_the_residual_pca(adata, tmp_path):
    gn.pp.residual_pca(adata, 50)
    adata.write_h5ad(tmp_path / "all.h5ad")
    gn.pp.highly_deviant_genes(adata, n_top_genes=60)
    gn.pp.residual_pca(adata, 50)
    adata.write_h5ad(tmp_path / "marked.h5ad")
    # scanpy's neighbour search would take a minute to compile.
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "MPLBACKEND": "agg"}
    command = [sys.executable, "-c", SCANPY_STEPS, "all.h5ad", "marked.h5ad"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output == "(20, 50)\n" * 2


def test_a_series_of_thetas_is_matched_by_name(adata):
    adata.var["theta"] = np.arange(1.0, 81)
    gn.pp.glm_pca(adata, 2, family="negative_binomial", theta=adata.var["theta"][::-1], tol=0.1)
    assert adata.uns["glmpca"]["theta"].tolist() == list(range(3, 81))
