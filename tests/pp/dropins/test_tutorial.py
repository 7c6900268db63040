"""scanpy's tutorial on 3k PBMCs, from QC to PCA, with `gn.pp` in place of `sc.pp`."""

import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import gpunorm as gn
from tests.annotated import assert_exact_components
from tests.matrices import real_adata


def tutorial(pp):
    adata = real_adata("pbmc3k")
    adata.X = adata.X.astype(np.float32)
    pp.filter_cells(adata, min_genes=200)
    pp.filter_genes(adata, min_cells=3)
    adata.var["mt"] = adata.var_names.str.startswith("MT-")
    pp.calculate_qc_metrics(adata, qc_vars=["mt"], percent_top=None, log1p=False, inplace=True)
    adata = adata[(adata.obs.n_genes_by_counts < 2500) & (adata.obs.pct_counts_mt < 5)].copy()
    pp.normalize_total(adata, target_sum=1e4)
    pp.log1p(adata)
    pp.highly_variable_genes(adata, min_mean=0.0125, max_mean=3, min_disp=0.5)
    adata.raw = adata
    adata = adata[:, adata.var.highly_variable].copy()
    pp.regress_out(adata, ["total_counts", "pct_counts_mt"])
    pp.scale(adata, max_value=10)
    pp.pca(adata, svd_solver="arpack")
    return adata


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_results_are_the_same():
    ours, theirs = tutorial(gn.pp), tutorial(sc.pp)
    assert ours.shape == theirs.shape == (2638, 1838)
    pd.testing.assert_frame_equal(ours.obs, theirs.obs, rtol=1e-5)
    pd.testing.assert_frame_equal(
        ours.var, theirs.var, rtol=1e-4, atol=1e-5, check_like=True, check_dtype=False
    )
    np.testing.assert_allclose(ours.raw.X.data, theirs.raw.X.data, 1e-6)
    np.testing.assert_allclose(ours.X, theirs.X, atol=1e-4)
    assert_exact_components(ours, theirs.X)
    np.testing.assert_allclose(ours.obsm["X_pca"][:, :10], theirs.obsm["X_pca"][:, :10], atol=1e-2)
