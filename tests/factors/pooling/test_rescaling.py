import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import awkward_counts, real_counts, shared_path, small_counts


@pytest.mark.parametrize("name", ["pbmc3k", "pbmc_facs"])
@pytest.mark.parametrize(("min_mean", "key"), [(1, ""), (0.1, "_min_mean_01")])
def test_same_as_batchelor(name, min_mean, key):
    X, labels = real_counts(name)
    expected = np.load(shared_path(f"reference/scran-variance/{name}.npz"))[
        f"multibatch_library{key}"
    ]
    found = gn.rescale_batches(X, None, labels, min_mean=min_mean)
    np.testing.assert_allclose(found, expected, rtol=1e-7)  # the reference is in float32


def test_batches_go_down_to_the_shallowest_whatever_their_units(device):
    X = small_counts(20, 60, depth=5)[0]
    own, deep = X.sum(axis=1) / X.sum(axis=1).mean(), 3 * X
    deep[:, :5] *= 50  # which would mislead the totals
    found = gn.rescale_batches(
        np.vstack([deep, X, 2 * X]),
        np.concatenate([own * 1e-3, own * 7, own]),
        np.repeat(["c", "a", "b"], 20),
        device=device,
    )
    np.testing.assert_allclose(found, np.concatenate([3 * own, own, 2 * own]), rtol=1e-12)


def test_empty_cells_and_batches_and_a_missing_gene():
    X, batch = awkward_counts(depth=5)
    batch[4], kept = 9, X.any(axis=1)
    with pytest.warns(gn.GpunormWarning, match="1 of 60 cells are empty"):
        found = gn.rescale_batches(X, np.ones(60), batch, min_mean=0)
    assert found[4] == 0
    expected = gn.rescale_batches(X[kept], np.ones(59), batch[kept], min_mean=0)
    np.testing.assert_allclose(found[kept], expected)


def test_genes_and_a_single_batch():
    X, batch = small_counts(depth=5)
    found = gn.rescale_batches(X, None, batch, genes=range(50))
    np.testing.assert_allclose(found, gn.rescale_batches(X[:, :50], None, batch))
    totals = X.sum(axis=1)
    np.testing.assert_allclose(gn.rescale_batches(X, None, [0] * 75), totals / totals.mean())


def test_on_disk_and_on_dask(tmp_path, fast_device):
    anndata, da = pytest.importorskip("anndata"), pytest.importorskip("dask.array")
    X, batch = small_counts(200, 150)
    X = sp.csr_matrix(X)
    anndata.AnnData(X).write_h5ad(tmp_path / "counts.h5ad")
    backed = anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    for stored in backed.X, da.from_array(X, (70, -1), asarray=False):
        with gn.settings.override(scratch=tmp_path, memory="300kB"):
            found = gn.rescale_batches(stored, None, batch, device=fast_device)
        np.testing.assert_allclose(found, gn.rescale_batches(X, None, batch), rtol=1e-12)


@pytest.mark.parametrize("name", ["osmfish_cortex", "worm_neurons", "islam2011"])
@pytest.mark.parametrize("n_cells", [30, None])
def test_hard_input_is_finite(name, n_cells):
    X = real_counts(name)[0][:n_cells]
    found = gn.rescale_batches(X, None, np.arange(X.shape[0]) % 2, min_mean=0.1)
    assert np.isfinite(np.log(found)).all()


def test_messages_name_the_cause():
    X, batch = small_counts(depth=5)[0] + 1, np.where(np.arange(75) < 40, "a", "b")
    with pytest.raises(gn.InputError, match=r"'a' and 'b' have no gene .* Lower `min_mean`"):
        gn.rescale_batches(X, None, batch, min_mean=1e6)
    with pytest.warns(gn.GpunormWarning, match="on only 5 genes"):
        gn.rescale_batches(X, None, batch, genes=range(5))
    with pytest.raises(gn.InputError, match="`batch` has length 3"):
        gn.rescale_batches(X, None, batch[:3])
    X[40:, 10:] = 0
    with pytest.raises(gn.InputError, match="one has no counts of half or more"):
        gn.rescale_batches(X, None, batch, min_mean=0.01)
    with pytest.raises(gn.InputError, match="'b' has no counts in the genes used"):
        gn.rescale_batches(X, np.ones(75), batch, genes=range(10, 90))
