import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.stats

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.embeddings.default import Saturation
from gpunorm.matrix import as_counts
from gpunorm.stats.pca import components
from tests.matrices import GPU_FORMS, HOST_FORMS, small_counts
from tests.reference.embedding import embedding

X = small_counts(n_cells=150, n_genes=80, depth=2)[0]
X[:, 2] += np.random.default_rng(0).poisson(300, 150)
X[9], X[10] = np.arange(80) == 7, 3 * np.isin(np.arange(80), [2, 12])  # drawn to the centre
X[11] *= 9  # weighs no more than four cells
GENES = np.flatnonzero(X.any(axis=0))[::-1][5:]


def assert_is_the_reference(result, counts, sizes=None):
    scores, loadings, variance = embedding(counts, result.genes, len(result.variance), sizes)
    np.testing.assert_allclose(result.variance, variance, rtol=2e-5)
    np.testing.assert_allclose(result.loadings, loadings, atol=1e-4)
    np.testing.assert_allclose(result.scores, scores, atol=1e-4 * np.abs(scores).max())


@pytest.mark.parametrize("sizes", [None, np.geomspace(0.5, 20, 150)], ids=["totals", "factors"])
def test_equals_the_plain_formulas(device, sizes):
    result = gn.embed(X, 4, genes=GENES, size_factors=sizes, device=device)
    assert_is_the_reference(result, X, sizes)
    np.testing.assert_array_equal(result.genes, GENES)
    assert result.scores.dtype == np.float32
    assert 0 < result.variance_ratio.sum() < 1


@pytest.mark.parametrize("depth", [0.3, 10_000])
def test_deep_and_shallow_counts_with_more_genes_than_cells(fast_device, depth):
    counts = small_counts(n_cells=120, n_genes=600, depth=depth)[0]
    assert_is_the_reference(gn.embed(counts, 2, device=fast_device), counts)


def test_too_many_genes_for_a_covariance(fast_device, monkeypatch):
    expected = gn.embed(X, 4, device="cpu").variance_ratio
    monkeypatch.setattr(components, "MOST_GENES_FOR_COVARIANCE", 10)
    result = gn.embed(X, 4, device=fast_device)
    assert_is_the_reference(result, X)
    np.testing.assert_allclose(result.variance_ratio, expected, rtol=2e-5)


def test_many_chunks_and_tiles(small_gpu):
    counts = small_counts(n_cells=3000, n_genes=150, depth=5)[0]
    for device in CpuDevice(chunk_bytes=200_000, tile_bytes=30_000), small_gpu(4 << 20):
        assert_is_the_reference(gn.embed(counts, 2, device=device), counts)


@pytest.mark.parametrize("form", HOST_FORMS)
def test_host_forms(form):
    counts = np.minimum(X, 2000)  # exact in float16
    assert_is_the_reference(gn.embed(HOST_FORMS[form](counts), 3, device="cpu"), counts)


@pytest.mark.parametrize("form", GPU_FORMS)
def test_gpu_forms(found_gpu, form):
    assert_is_the_reference(gn.embed(GPU_FORMS[form](found_gpu, X), 3), X)


@pytest.mark.parametrize("level", [0.05, 2, 30])
def test_a_value_has_one_expectation_at_every_depth(fast_device, level):
    possible = np.arange(600)
    model = Saturation(np.zeros(1, np.int32), *np.float32([[16], [1], [0]])).on(fast_device)

    def expectation(size):
        def values(rows):
            ones = fast_device.xp.ones(len(rows), np.float32)
            return model.tile(rows, (np.float32(size) * ones, ones, (0 * ones).astype(np.int32)))

        found = as_counts(possible[:, None], fast_device).stack(values)
        return scipy.stats.poisson.pmf(possible, size * level) @ found[:, 0]

    np.testing.assert_allclose([expectation(size) for size in (0.1, 0.25, 8)], expectation(1), 1e-5)


def test_empty_cells_and_genes_change_nothing(device):
    padded = np.pad(X, [(3, 0), (0, 2)])
    result = gn.embed(padded, 3, genes=[*GENES, 81], device=device)
    expected = gn.embed(X, 3, genes=GENES, device="cpu")
    assert not result.scores[:3].any()
    assert not result.loadings[-1].any()
    np.testing.assert_allclose(result.scores[3:], expected.scores, atol=1e-3)


def test_by_default_there_are_2000_genes_and_30_components():
    result = gn.embed(sp.csr_matrix(small_counts(n_cells=45, n_genes=2600)[0]), device="cpu")
    assert (result.genes.shape, result.scores.shape) == ((2000,), (45, 30))


@pytest.mark.parametrize(("counts", "n_comps"), [(X[:2], 1), (X[:8], 7), (X[20:, :5], 4)])
def test_the_default_gives_way_to_few_cells_or_genes(counts, n_comps):
    scores = gn.embed(counts, device="cpu").scores
    assert scores.shape == (len(counts), n_comps)
    assert np.isfinite(scores).all()


def test_new_cells_get_the_scores_of_their_counts_alone(fast_device):
    result = pickle.loads(pickle.dumps(gn.embed(X, 3, device=fast_device)))
    for cells in slice(None), slice(9, 10), slice(40, 20, -1):
        found = result.transform(X[cells], device=fast_device)
        np.testing.assert_allclose(found, result.scores[cells], atol=1e-4)
    with pytest.raises(gn.InputError, match="80"):
        result.transform(X[:, :70])
    with pytest.raises(gn.InputError, match="size_factors"):
        result.transform(X, size_factors=np.ones(150))


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        (X, {"n_comps": 4, "genes": [1, 2, 3]}, "at most 3 components"),
        (X, {"n_comps": 0}, "n_comps"),
        (X, {"size_factors": np.zeros(150)}, "size_factors"),
        (X[:1], {}, "at least two cells"),
        (0 * X, {}, "No cell has any counts"),
        (np.log1p(X), {}, "log-transformed"),
    ],
)
def test_mistakes_are_named(counts, options, message):
    with pytest.raises(gn.InputError, match=message):
        gn.embed(counts, device="cpu", **options)
