"""The flavors of `scanpy.pp.highly_variable_genes`."""

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp

import gpunorm as gn
from tests.annotated import STORAGES, annotated, in_storage
from tests.matrices import real_adata

OF_LOGS, OF_COUNTS = ["seurat", "cell_ranger"], ["seurat_v3", "seurat_v3_paper"]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def for_flavor(flavor, adata=None, base=None):
    # So deep that hardly any genes tie.
    adata = annotated(n_cells=120, n_genes=400, depth=40) if adata is None else adata.copy()
    if flavor not in OF_COUNTS:
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata, base=base)
    return adata


def with_exact_means(adata, by, func):
    """scanpy 1.12's running means of batches differ in the last bit between genes of equal sums,
    and that moves the knots of its loess."""
    result = sc.get.aggregate(adata, by, func)
    sizes = adata.obs[by].value_counts(sort=False).to_numpy()
    result.layers["mean"] = sc.get.aggregate(adata, by, "sum").layers["sum"] / sizes[:, None]
    return result


def assert_same_genes(ours, theirs, n_tied=0):
    assert set(ours.columns) == set(theirs.columns)
    assert (ours["highly_variable"] != theirs["highly_variable"]).sum() <= n_tied
    for name in ours.columns.difference(["highly_variable", "mean_bin", "gene_name"]):
        if ours[name].dtype.kind == "f" and "rank" not in name:
            np.testing.assert_allclose(ours[name], theirs[name], 2e-4, 2e-4, err_msg=name)
        elif "rank" in name and n_tied == 0:  # a gene with one count in a batch ties with its like
            assert np.isclose(ours[name], theirs[name], equal_nan=True).mean() > 0.99
        elif n_tied == 0:
            np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name)


@pytest.mark.parametrize("flavor", OF_LOGS + OF_COUNTS)
@pytest.mark.parametrize("batch_key", [None, "batch"])
@pytest.mark.parametrize("n_top_genes", [None, 30])
def test_flavors(flavor, batch_key, n_top_genes, fast_device):
    ours, options = for_flavor(flavor), {"batch_key": batch_key, "n_top_genes": n_top_genes}
    theirs = ours.copy()
    gn.pp.highly_variable_genes(ours, flavor=flavor, **options, device=fast_device)
    sc.pp.highly_variable_genes(theirs, flavor=flavor, **options)
    assert_same_genes(ours.var, theirs.var)
    assert ours.var.dtypes.equals(theirs.var.dtypes[ours.var.columns])
    assert ours.uns["hvg"] == theirs.uns["hvg"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_mean": 0.5, "max_mean": 1.5, "min_disp": 0.1, "max_disp": 2, "n_bins": 200},
        {"n_top_genes": 25, "subset": True},
        {"n_top_genes": 25, "layer": "other", "flavor": "seurat_v3", "span": 0.6},
    ],
)
def test_options_and_the_returned_table(options):
    adata = for_flavor("seurat", base=2)
    adata.X = sp.csr_matrix(adata.X.multiply(np.arange(400) != 7))
    ours, theirs = (
        pp.highly_variable_genes(adata, inplace=False, **options) for pp in (gn.pp, sc.pp)
    )
    assert ours.index.equals(theirs.index)
    assert_same_genes(ours, theirs)
    assert adata.var.empty


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("flavor", [None, "seurat_v3"])
def test_every_storage(storage, flavor, tmp_path):
    expected, options = for_flavor(flavor), {"n_top_genes": 30, "batch_key": "batch"}
    with in_storage(expected, storage, tmp_path) as adata:
        table = gn.pp.highly_variable_genes(adata, flavor=flavor, inplace=False, **options)
    theirs = sc.pp.highly_variable_genes(
        expected, flavor=flavor or "seurat", inplace=False, **options
    )
    assert_same_genes(table, theirs.loc[table.index])


@pytest.mark.parametrize("flavor", OF_LOGS + OF_COUNTS)
@pytest.mark.parametrize("batch_key", [None, "half"])
def test_real_cells(flavor, batch_key, monkeypatch):
    ours = real_adata("pbmc3k")
    sc.pp.filter_genes(ours, min_cells=3)
    ours.obs["half"] = pd.Categorical(np.arange(ours.n_obs) % 2)
    ours, options = for_flavor(flavor, ours), {"n_top_genes": 2000, "batch_key": batch_key}
    monkeypatch.setattr(
        "scanpy.preprocessing._highly_variable_genes.aggregate", with_exact_means, raising=False
    )
    theirs = sc.pp.highly_variable_genes(ours, flavor=flavor, inplace=False, **options)
    table = gn.pp.highly_variable_genes(ours, flavor=flavor, inplace=False, device="cpu", **options)
    assert_same_genes(table, theirs.loc[table.index], n_tied=4)


def test_the_default_flavor_suits_the_values():
    counts, logs = for_flavor("seurat_v3"), for_flavor("seurat")
    del logs.uns["log1p"]
    for adata, flavor in (counts, "pearson_residuals"), (logs, "seurat"):
        gn.pp.highly_variable_genes(adata, n_top_genes=10)
        assert adata.uns["hvg"]["flavor"] == flavor
    with pytest.raises(gn.InputError, match="call normalize_total and log1p first"):
        gn.pp.highly_variable_genes(counts)
    with pytest.raises(gn.InputError, match="too large for log values"):
        gn.pp.highly_variable_genes(counts, flavor="seurat")


@pytest.mark.parametrize("flavor", OF_LOGS)
def test_a_methods_values_need_not_be_stored(flavor, fast_device):
    adata, options = (
        for_flavor("seurat_v3"),
        {"flavor": flavor, "n_top_genes": 30, "inplace": False},
    )
    gn.pp.normalize(adata, method="pooled", device="cpu")
    table = gn.pp.highly_variable_genes(adata, method="pooled", device=fast_device, **options)
    assert_same_genes(table, sc.pp.highly_variable_genes(adata, layer="normalized", **options))


def test_too_few_genes_for_a_trend():
    with pytest.raises(gn.InputError, match="too few for a trend"):
        gn.pp.highly_variable_genes(annotated()[:, :5].copy(), flavor="seurat_v3")


@pytest.mark.parametrize("flavor", OF_LOGS)
def test_batches_of_scaled_values(flavor, fast_device, recwarn):
    adata = for_flavor(flavor)
    sc.pp.scale(adata, max_value=10)
    adata.X[:, 0], adata.X[:, 1] = -np.abs(adata.X[:, 0]), 0  # which no cell then has
    options = {"flavor": flavor, "batch_key": "batch", "n_top_genes": 50, "inplace": False}
    theirs = sc.pp.highly_variable_genes(adata, **options).loc[adata.var_names]
    recwarn.clear()
    ours = gn.pp.highly_variable_genes(adata, **options, device=fast_device)
    assert not recwarn
    assert list(ours["highly_variable"]) == list(theirs["highly_variable"])


@pytest.mark.parametrize("n_cells", [20, 100, 200])
def test_a_trend_among_many_tied_genes(n_cells):
    rng = np.random.default_rng(0)
    X = rng.poisson(np.exp(rng.normal(-6, 2.2, 6000)), (n_cells, 6000)).astype(np.float32)
    X[:, :5] = 6 * (rng.permuted(np.tile(np.arange(n_cells), (5, 1)), axis=1).T % 10 == 0)
    adata = sc.AnnData(sp.csr_matrix(X))
    gn.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=10)
    assert adata.var["highly_variable"][:5].all()
    # All genes with one count have the variance that is usual for them.
    np.testing.assert_allclose(adata.var["variances_norm"][X.sum(axis=0) == 1], 1, atol=0.03)
