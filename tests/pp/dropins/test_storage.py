"""The drop-ins on matrices that share their values, or hold an entry twice."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import dense, small_counts, with_duplicates
from tests.matrix.dask.answers import from_blocks

X = small_counts(n_cells=30, n_genes=20, depth=4)[0].astype(np.float32)
X[0, 0] = 300
FUNCTIONS = {
    "log1p": (gn.pp.log1p, np.log1p(X)),
    "normalize_total": (
        lambda adata, **options: gn.pp.normalize_total(adata, target_sum=1, **options),
        X / X.sum(axis=1, keepdims=True),
    ),
}
SPLIT = with_duplicates(X.astype(int))


def floats(matrix):
    """`astype` would add up the duplicates."""
    return type(matrix)(
        (matrix.data.astype(np.float32), matrix.indices, matrix.indptr), X.shape, copy=True
    )


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("form", "place", "alias"),
    [
        (sp.csr_matrix, "layers", sp.csr_matrix),
        (sp.csr_matrix, "layers", sp.csr_array),
        (sp.csr_matrix, "obsm", lambda matrix: matrix.T.T),
        (np.array, "layers", lambda matrix: matrix[:]),
        (np.array, "obsm", lambda matrix: matrix[:, 2:5]),
        (np.array, "obsm", lambda m: pd.DataFrame(m, list(map(str, range(30))), copy=False)),
    ],
)
def test_what_shares_the_values_keeps_them(name, form, place, alias):
    adata, (function, expected) = anndata.AnnData(form(X)), FUNCTIONS[name]
    getattr(adata, place)["kept"] = alias(adata.X)
    function(adata)
    np.testing.assert_allclose(dense(adata.X), expected, rtol=1e-6)
    kept = getattr(adata, place)["kept"]
    np.testing.assert_array_equal(
        np.asarray(kept) if hasattr(kept, "iloc") else dense(kept),
        np.asarray(alias(X)) if form is np.array else X,
    )


def test_shared_values_on_a_gpu(found_gpu):
    from gpunorm.pp.dropins.arguments import _overlap

    array = found_gpu.asarray(X)
    assert _overlap(array[:, :3], array)
    assert not _overlap(array.copy(), array)
    assert not _overlap(X, array)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("where", ["integers", "floats", "csc", "disk", "dask"])
def test_duplicates_are_added_up(name, where, fast_device, tmp_path):
    matrix = {"integers": SPLIT.copy(), "csc": floats(SPLIT.tocsc())}.get(where, floats(SPLIT))
    adata = anndata.AnnData(from_blocks([matrix]) if where == "dask" else matrix)
    if where == "disk":
        adata.write_h5ad(tmp_path / "split.h5ad")
        adata = anndata.read_h5ad(tmp_path / "split.h5ad", backed="r")
    function, expected = FUNCTIONS[name]
    function(adata, device=fast_device)
    found = adata.X.compute() if where == "dask" else adata.X
    np.testing.assert_allclose(dense(found), expected, rtol=1e-5)


def test_a_matrix_with_duplicates_is_logged_in_place_or_left_alone():
    matrix = floats(SPLIT)
    np.testing.assert_allclose(dense(gn.pp.log1p(matrix, copy=True)), np.log1p(X), rtol=1e-6)
    assert matrix.nnz == SPLIT.nnz
    gn.pp.log1p(matrix)
    np.testing.assert_allclose(dense(matrix), np.log1p(X), rtol=1e-6)
    np.testing.assert_allclose(dense(gn.pp.log1p(sp.coo_matrix(SPLIT))), np.log1p(X), rtol=1e-6)


@pytest.mark.parametrize("form", [sp.csr_matrix, np.array])
def test_a_gene_with_exactly_the_largest_share_is_not_excluded(fast_device, form):
    adata = anndata.AnnData(form(np.array([[2, 1, 1, 0, 4], [1, 1, 1, 1, 0]], np.float32)))
    options = {"exclude_highly_expressed": True, "max_fraction": 0.25, "device": fast_device}
    factors = gn.pp.normalize_total(adata, target_sum=1, inplace=False, **options)["norm_factor"]
    np.testing.assert_array_equal(factors, [4, 4])
