"""The simple size factors, from disk and from Dask, equal those from memory."""

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import small_counts

X = sp.csr_matrix(small_counts(200, 150)[0])
pytestmark = pytest.mark.filterwarnings("ignore:.*differences in log depth")
each_method = pytest.mark.parametrize(
    "options",
    [
        {"method": "library"},
        {"method": "refined", "max_cluster_size": 50},
        {"method": "deseq"},
        {"method": "tmm"},
        {"method": "tmm", "variant": "tmmwsp"},
        {"method": "spike_in", "spike_ins": np.arange(50)},
    ],
    ids=lambda options: options.get("variant", options["method"]),
)


@each_method
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_on_disk(options, layout, tmp_path):
    anndata = pytest.importorskip("anndata")
    anndata.AnnData(X.asformat(layout)).write_h5ad(tmp_path / "counts.h5ad")
    backed = anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    with gn.settings.override(scratch=tmp_path, memory="300kB"):
        found = gn.size_factors(backed.X, **options)
    np.testing.assert_allclose(found, gn.size_factors(X, **options), rtol=1e-12)


@each_method
def test_on_dask(options, fast_device):
    array = pytest.importorskip("dask.array").from_array(X, (70, -1), asarray=False)
    found = gn.size_factors(array, device=fast_device, **options)
    np.testing.assert_allclose(found, gn.size_factors(X, device="cpu", **options), rtol=1e-12)
