"""How often counts in host memory go to the GPU, and what stays there."""

import gc

import anndata
import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.cli import main
from gpunorm.device import selection
from gpunorm.matrix import as_counts
from gpunorm.matrix.subset import restricted
from tests.annotated import OnGpu
from tests.matrices import dense

N_CELLS, N_GENES, N_CHOSEN = 120, 1000, 40
RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(RNG.uniform(1, 3, (N_CELLS, 1)) * RNG.uniform(0.3, 2, N_GENES))
COUNTS = COUNTS.astype(np.float32)
ENTRY_BYTES = 8 * np.count_nonzero(COUNTS)


@pytest.fixture
def card_of(small_gpu, monkeypatch):
    def make(size=64 << 20):
        gpu = small_gpu(size)
        monkeypatch.setattr(selection, "find_gpu", lambda: gpu)
        return gpu.xp

    return make


def pipeline(adata, **device):
    gn.pp.normalize(adata, **device)
    gn.pp.highly_deviant_genes(adata, n_top_genes=N_CHOSEN, **device)
    gn.pp.embed(adata, 3, n_top_genes=N_CHOSEN, **device)
    return adata


def assert_as_on_the_cpu(adata):
    expected = pipeline(anndata.AnnData(sp.csr_matrix(COUNTS)), device="cpu")
    np.testing.assert_allclose(adata.obsm["X_pca"], expected.obsm["X_pca"], atol=1e-3)
    normalized = (dense(each.layers["normalized"]) for each in (adata, expected))
    np.testing.assert_allclose(*normalized, rtol=1e-5)


def assert_sent_once(cupy, size):
    assert (cupy.transfers.pinned, cupy.transfers.pageable) == (size, 0)
    assert cupy.transfers.to_device - size < ENTRY_BYTES / 5  # the cells' and genes' own numbers


@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_matrix, np.array])
@pytest.mark.parametrize("step", [gn.pp.normalize, gn.pp.highly_deviant_genes, gn.pp.embed])
def test_a_call_uploads_the_counts_once_and_leaves_nothing_on_the_gpu(card_of, form, step):
    cupy, adata = card_of(), anndata.AnnData(form(COUNTS))
    adata.var["highly_variable"] = np.arange(N_GENES) < N_CHOSEN
    gc.disable()  # the memory may not wait for a collection
    try:
        step(adata)
        assert cupy.memory.used_bytes == 0
    finally:
        gc.enable()
    assert_sent_once(cupy, COUNTS.nbytes if form is np.array else ENTRY_BYTES)


def test_the_pipeline_uploads_the_counts_once_after_to_gpu(card_of):
    cupy, adata = card_of(), movable(sp.csr_matrix(COUNTS))
    gn.pp.to_gpu(adata)
    pipeline(adata)
    assert_sent_once(cupy, ENTRY_BYTES + 4 * (N_CELLS + 1))


@pytest.mark.parametrize("name", ["counts.h5ad", "counts.csv"])
def test_the_command_uploads_the_counts_once(card_of, tmp_path, name):
    adata = anndata.AnnData(sp.csr_matrix(COUNTS))
    adata.write_h5ad(tmp_path / "counts.h5ad")
    adata.to_df().add_prefix("gene").T.add_prefix("cell").to_csv(tmp_path / "counts.csv")
    cupy, options = card_of(), ["--n-top-genes", str(N_CHOSEN), "--n-comps", "3"]
    output = tmp_path / "out.h5ad"
    assert main(["preprocess", str(tmp_path / name), "-o", str(output), *options]) == 0
    assert_as_on_the_cpu(anndata.read_h5ad(output))
    assert_sent_once(cupy, ENTRY_BYTES)


def test_the_free_blocks_of_a_pool_are_released_on_request(card_of):
    cupy = card_of()
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.memory.malloc).malloc)
    gn.gene_deviance(sp.csr_matrix(COUNTS))
    assert cupy.memory.used_bytes > ENTRY_BYTES
    gn.release_gpu_memory()
    assert cupy.memory.used_bytes == 0


@pytest.mark.parametrize("n_chosen", [N_CHOSEN, 150])
@pytest.mark.parametrize("method", [gn.embed, gn.residual_pca])
def test_a_card_too_small_gets_the_chosen_genes_alone(card_of, method, n_chosen):
    X, genes = sp.csr_matrix(np.tile(COUNTS, (3, 1))), np.arange(n_chosen) * 6
    transfers = card_of(ENTRY_BYTES * 2).transfers
    found, expected = (method(X, 3, genes=genes, device=device) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-3)
    np.testing.assert_allclose(found.transform(X, device="cpu"), expected.scores, atol=1e-3)
    # Two passes check the counts and add up the genes. `embed` takes a third to weigh them.
    n_passes = 3 if method is gn.embed else 2
    assert 1 <= (transfers.pinned - n_passes * 8 * X.nnz) / (8 * X[:, genes].nnz) < 1.3


@pytest.mark.parametrize("form", [sp.csr_matrix, np.array])
@pytest.mark.parametrize("method", [gn.pp.log_pca, gn.pp.pca])
def test_other_components_are_the_same_on_a_card_too_small(card_of, method, form):
    card_of(COUNTS.nbytes * 3 // 2)
    adata = anndata.AnnData(form(COUNTS))
    adata.var["highly_variable"], scores = np.arange(N_GENES) % 25 == 0, []
    for device in "cuda", "cpu":
        method(
            adata, 3, device=device, **({"method": "library"} if method is gn.pp.log_pca else {})
        )
        scores.append(adata.obsm["X_pca"])
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_chosen_genes_that_do_not_all_fit_are_sent_again(card_of):
    transfers, is_chosen = card_of(ENTRY_BYTES).transfers, np.arange(N_GENES) % 5 > 0
    counts = restricted(as_counts(sp.csr_matrix(COUNTS)), np.flatnonzero(is_chosen))
    sent = [transfers.pinned]
    for _ in range(2):
        np.testing.assert_array_equal(counts.weighted_totals(np.ones(N_GENES)), COUNTS @ is_chosen)
        sent.append(transfers.pinned)
    first, second = np.diff(sent)
    assert 0 < second < first / 2


def movable(X):
    adata = anndata.AnnData(shape=X.shape)
    adata.__class__ = OnGpu
    adata.X, adata.layers = X, {}
    return adata


@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_array, np.array])
def test_counts_move_to_the_gpu_and_back(found_gpu, form):
    gn.pp.to_gpu(adata := movable(form(COUNTS.astype(np.uint16))))
    moved = adata.X
    gn.pp.to_gpu(pipeline(adata))
    assert adata.X is moved
    assert found_gpu.holds(moved)
    assert found_gpu.holds(adata.layers["normalized"])
    gn.pp.to_host(adata)
    assert not any(map(found_gpu.holds, [adata.X, adata.layers["normalized"]]))
    np.testing.assert_array_equal(dense(adata.X), COUNTS)
    assert_as_on_the_cpu(adata)


def test_a_layer_moves_alone_and_large_counts_stay_exact(found_gpu):
    adata = movable(np.ones((1, 2)))
    adata.layers["counts"] = sp.csr_matrix([[2**24 + 1, 3]])
    gn.pp.to_gpu(adata, layer="counts")
    assert not found_gpu.holds(adata.X)
    assert dense(adata.layers["counts"]).tolist() == [[2**24 + 1, 3]]


def test_what_cannot_be_moved(card_of, monkeypatch, tmp_path):
    adata = anndata.AnnData(sp.csr_matrix(COUNTS))
    card_of(ENTRY_BYTES // 2)
    with pytest.raises(gn.InputError, match="Leave it in host memory"):
        gn.pp.to_gpu(adata)
    with pytest.raises(gn.InputError, match="no 'counts' in layers"):
        gn.pp.to_gpu(adata, layer="counts")
    adata.write_h5ad(tmp_path / "counts.h5ad")
    with pytest.raises(gn.InputError, match="to_memory"):
        gn.pp.to_gpu(anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r"))

    monkeypatch.setattr(selection, "find_gpu", lambda: "CuPy is not installed")
    with pytest.raises(gn.DeviceError, match="No working GPU: CuPy is not installed"):
        gn.pp.to_gpu(adata)
    gn.release_gpu_memory()
    gn.pp.to_host(view := adata[:5])
    assert view.is_view
