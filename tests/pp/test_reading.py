"""Features that are not genes stay in the AnnData, and take no part in any estimate."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.pp.reading import counts_of, other_features
from tests.matrices import dense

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
    values = both.layers["normalized"].toarray()
    np.testing.assert_array_equal(values[:, :200], genes.layers["normalized"].toarray())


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
        ({"feature_types": ["RNA", "AB"]}, [0, 1]),
        ({"feature_type": ["mRNA", "Ab"]}, [0, 1]),
        ({"feature_type": ["mRNA", "lncRNA", "miRNA"]}, [0, 0, 0]),
        ({"feature_types": ["Gene Expression", "RNA", "Custom"]}, [0, 0, 1]),
        (
            {"feature_types-0": ["GEX", "ADT", None], "feature_types-1": ["GEX", None, "ADT"]},
            [0, 1, 1],
        ),
        (
            {"names": ["ACTB", "CD3_TotalSeqB", "CD4"], "feature_types": ["GEX", None, ""]},
            [0, 1, 0],
        ),
        ({"names": ["ACTB", "Blank-7"], "feature_types": [np.nan] * 2}, [0, 1]),
    ],
)
def test_how_they_are_known(columns, expected):
    np.testing.assert_array_equal(other_features(with_var(**columns)), expected)


def beside(genes, antibodies):
    both = anndata.AnnData(sp.hstack([genes, sp.csr_matrix(antibodies)], "csr", np.float32))
    both.var["feature_types"] = ["RNA"] * genes.shape[1] + ["AB"] * antibodies.shape[1]
    return both


GENES = gn.simulate("strong", n_cells=150, n_genes=400).X
ANTIBODIES = np.random.default_rng(0).poisson([1, 1, 1, 2, 2, 30, 200, 900] * 3, (150, 24))
CLR = np.log1p(ANTIBODIES) - np.log1p(ANTIBODIES).mean(axis=1, keepdims=True)


@pytest.mark.parametrize("change", [sp.csr_matrix.log1p, sp.csr_matrix.rint])
def test_raw_antibodies_do_not_vouch_for_normalized_genes(device, change):
    scaled = sp.csr_matrix(GENES.multiply(1e5 / GENES.sum(axis=1)))
    with pytest.raises(gn.InputError, match="looks already"):
        counts_of(beside(change(scaled), ANTIBODIES), None, device)


def test_transformed_antibodies_do_not_spoil_raw_genes(fast_device):
    genes, both = anndata.AnnData(GENES), beside(GENES, CLR)
    for adata in genes, both:
        gn.pp.size_factors(adata, device=fast_device)
        gn.pp.highly_deviant_genes(adata, n_top_genes=50, device=fast_device)
        gn.pp.embed(adata, 2, device=fast_device)
    np.testing.assert_allclose(both.obs["size_factors"], genes.obs["size_factors"], rtol=1e-9)
    np.testing.assert_allclose(both.obsm["X_pca"], genes.obsm["X_pca"], atol=1e-4)


def test_negative_genes_and_missing_antibodies_are_still_refused():
    with pytest.raises(gn.InputError, match="negative"):
        counts_of(beside(-GENES, ANTIBODIES), None, "cpu")
    with pytest.raises(gn.InputError, match="NaN"):
        counts_of(beside(GENES, CLR * np.nan), None, "cpu")


@pytest.mark.filterwarnings("ignore:The antibodies are not counts")
def test_transformed_antibodies_are_copied_as_they_are(fast_device):
    genes, both = anndata.AnnData(GENES), beside(GENES, CLR)
    for adata in genes, both:
        gn.pp.normalize(adata, method="library", device=fast_device)
    expected = np.hstack([dense(genes.layers["normalized"]), CLR])
    np.testing.assert_allclose(dense(both.layers["normalized"]), expected, 1e-6)
