"""Each of these fails when anndata renames or changes a private part that gpunorm uses."""

import numpy as np
import pytest
import scipy.sparse as sp

from gpunorm.base import anndata_internals as internals

anndata = pytest.importorskip("anndata")


@pytest.fixture
def adata():
    adata = anndata.AnnData(sp.csr_matrix(np.eye(4, dtype=np.float32)))
    adata.obs["depth"] = np.arange(4)
    return adata


@pytest.fixture
def path(adata, tmp_path):
    adata.write_h5ad(tmp_path / "a.h5ad")
    return tmp_path / "a.h5ad"


def test_a_view_leads_to_its_whole(adata):
    assert internals.viewed(adata[:2]) is adata
    assert internals.viewed(adata) is adata


def test_replaced_contents_leave_the_file_alone(adata, path):
    backed = anndata.read_h5ad(path, backed="r")
    internals.replace_contents(backed, adata[:2].copy())
    assert (backed.shape, backed.isbacked, backed.X.nnz) == ((2, 4), False, 2)
    assert anndata.read_h5ad(path).shape == (4, 4)


def test_an_admitted_class_is_held_as_it_is(adata):
    class Unwritten:
        shape, ndim, dtype = (4, 4), 2, np.dtype(np.float32)

    internals.admit_as_matrix(Unwritten)
    adata.layers["later"] = matrix = Unwritten()
    assert adata.layers["later"] is matrix
    assert anndata.AnnData(matrix, obs=adata.obs).X is matrix


def test_a_lazy_table_and_the_file_behind_a_lazy_matrix(adata, path):
    pytest.importorskip("xarray")
    lazy = anndata.experimental.read_lazy(path)
    assert [internals.is_lazy_table(each.obs) for each in (lazy, adata)] == [True, False]
    internals.remove_entry(lazy.obs, "depth")
    assert "depth" not in lazy.obs

    layers = lazy.X.__dask_graph__().layers.values()
    arguments = [argument for layer in layers for argument, _ in getattr(layer, "indices", ())]
    ((file, name),) = filter(None, map(internals.lazily_read_from, arguments))
    assert (str(file), name.strip("/")) == (str(path), "X")


@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_copy_shares_raw_on_disk(adata, tmp_path, is_sparse):
    import gpunorm as gn

    adata.X = adata.X if is_sparse else adata.X.toarray()
    adata.raw = adata
    adata.write_h5ad(tmp_path / "raw.h5ad")
    gn.pp.log1p(backed := anndata.read_h5ad(tmp_path / "raw.h5ad", "r"))
    for copy in backed.copy(), backed.copy().copy(), backed[:4].copy():
        assert (copy.raw.X[:].sum(), copy.X.max()) == (4, np.log1p(np.float32(1)))
