"""Features that are not genes stay in the AnnData, and take no part in any estimate."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.pp.features import other_features

OTHERS = [
    "Antibody Capture",
    "CRISPR Guide Capture",
    "Peaks",
    "Negative Control Probe",
    "Multiplexing Capture",
    "Custom",
]


def with_var(**columns):
    names = columns.pop("names", None)
    var = pd.DataFrame(columns, index=names)
    return anndata.AnnData(np.ones((2, len(var))), var=var.set_axis(var.index.astype(str)))


@pytest.mark.parametrize("method", ["auto", "library", "tmm"])
def test_the_results_are_those_of_the_genes_alone(method):
    genes = gn.simulate("strong", n_cells=150, n_genes=200, depth=3)
    rng = np.random.default_rng(0)
    loud = rng.poisson(rng.lognormal(5, 2, (150, len(OTHERS))))
    both = anndata.AnnData(sp.hstack([genes.X, loud], "csr"))
    both.var["feature_types"] = ["Gene Expression"] * 200 + OTHERS
    for adata in genes, both:
        gn.pp.normalize(adata, method=method)
        gn.pp.highly_deviant_genes(adata, n_top_genes=50)
        gn.pp.embed(adata, 2)
    np.testing.assert_allclose(both.obs["size_factors"], genes.obs["size_factors"], rtol=1e-9)
    np.testing.assert_allclose(both.obsm["X_pca"], genes.obsm["X_pca"], atol=1e-4)
    assert not both.var["highly_variable"].iloc[200:].any()
    divided = np.log1p(loud / both.obs[["size_factors"]].to_numpy())
    np.testing.assert_allclose(both.layers["normalized"][:, 200:].toarray(), divided, rtol=1e-5)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"feature_types": ["GEX", "ADT", "ATAC"]}, [0, 1, 1]),
        ({"feature_types": pd.Categorical(["Gene Expression", None, "Peaks"])}, [0, 0, 1]),
        ({"feature_type": ["protein_coding", "lncRNA", "spike-in"]}, [0, 0, 1]),
        ({"feature_types": ["Antibody Capture"] * 2}, [0, 0]),
        ({"names": ["ACTB", "NegControlProbe_00042", "Blank-7", "chr1:100-900"]}, [0, 1, 1, 1]),
        ({"names": ["CHRNA7", "NEGR1", "Blnk", "CD3_TotalSeqB"]}, [0, 0, 0, 1]),
        ({"names": ["ACTB", "Blank-7"], "feature_types": ["Gene Expression"] * 2}, [0, 0]),
    ],
)
def test_how_they_are_known(columns, expected):
    np.testing.assert_array_equal(other_features(with_var(**columns)), expected)
