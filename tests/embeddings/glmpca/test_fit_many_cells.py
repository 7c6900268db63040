"""The shortcuts for many cells, with their thresholds lowered."""

import dask.array as da
import h5py
import numba
import numpy as np
import pytest
import scipy.sparse as sp
from anndata.io import sparse_dataset, write_elem

import gpunorm as gn
from gpunorm.embeddings.glmpca import fit
from gpunorm.embeddings.glmpca.fit import nested_samples
from gpunorm.embeddings.glmpca.model import Cells, Genes, Task
from gpunorm.embeddings.glmpca.steps import Curvature, GeneStep, Pool, rebalance, step_cells
from gpunorm.matrix import as_counts
from tests.embeddings.glmpca.planted import fitted_means, planted
from tests.embeddings.glmpca.test_fit import NB, assert_sound
from tests.matrices import real_counts
from tests.reference.count_models import entry_deviance


@pytest.fixture
def sampled(monkeypatch):
    """Fits as if the cells were many, and notes the samples in `sampled.cells`."""

    def run(*arguments, **options):
        def noted(*given):
            run.cells = nested_samples(*given)
            return run.cells

        with monkeypatch.context() as patch:
            patch.setattr(fit, "FEWEST_CELLS", 0)
            patch.setattr(fit, "SMALLEST", 100)
            patch.setattr(fit, "MANY_CELLS", 0)
            patch.setattr(fit, "nested_samples", noted)
            patch.setattr("gpunorm.embeddings.glmpca.steps.FEWEST_COMPONENTS", 1)
            result = gn.glm_pca(*arguments, **{"device": "cpu"} | options)
        assert run.cells
        assert result.converged
        assert_sound(result)
        return result

    return run


def assert_as_good(result, expected):
    assert result.objective[-1] < (1 + 3e-4) * expected.objective[-1]


@pytest.mark.parametrize(
    "options",
    [{}, {"penalty": 0}, {"penalty": 300}, {"family": NB}, {"family": NB, "theta": "per_gene"}],
    ids=str,
)
def test_samples_lead_to_the_same_optimum(sampled, options):
    X, truth = planted(
        2000, 60, 3, theta=5 if "family" in options else None, n_batches=3, n_covariates=2
    )
    X[7], X[:, 11] = 0, 0
    options = options | {"batch": truth.batch, "covariates": truth.covariates}
    options |= {"genes": range(55, 2, -1)}
    result, expected = sampled(X, 3, **options), gn.glm_pca(X, 3, device="cpu", **options)
    assert len(sampled.cells) == 2
    assert_as_good(result, expected)
    assert not result.scores[7].any()
    means = fitted_means(result, X.sum(axis=1), truth.batch, truth.covariates)
    family = options.get("family", "poisson")
    deviance = entry_deviance(X[:, result.genes].astype(float), means, family, result.theta).sum()
    assert result.deviance[-1] == pytest.approx(deviance, rel=1e-5)


def test_real_cells(sampled):
    X = real_counts("pbmc_facs")[0]
    genes = np.argsort(-gn.gene_deviance(X))[:500]
    result, expected = sampled(X, 8, genes=genes), gn.glm_pca(X, 8, genes=genes, device="cpu")
    assert result.objective[-1] < 1.001 * expected.objective[-1]
    assert len(result.objective) < len(expected.objective)


def missed_cells(sampled, X, n_cells, **options):
    """Some that no sample holds."""
    sampled(X, 2, tol=1.0, **options)
    return np.setdiff1d(np.arange(len(X)), sampled.cells[0])[:n_cells]


@pytest.mark.parametrize("background", [0, 0.02], ids=["own genes", "shared genes"])
@pytest.mark.parametrize("n_comps", [3, 6])
def test_a_rare_type_that_the_samples_miss_is_found(sampled, background, n_comps):
    X, rng = planted(4000, 110)[0], np.random.default_rng(1)
    X[:, 100:] = rng.poisson(background, (4000, 10))
    rare = missed_cells(sampled, X, 8)
    X[rare, 100:] = rng.poisson(8, (8, 10))
    result = sampled(X, n_comps)
    assert not np.isin(rare, sampled.cells[0]).any()
    assert_as_good(result, gn.glm_pca(X, n_comps, device="cpu"))
    markers = fitted_means(result, X.sum(axis=1))[:, 100:].mean(axis=1)
    assert markers[rare].min() > 4
    assert np.delete(markers, rare).max() < markers[rare].min() / 2


def test_small_batches_and_a_rare_covariate(sampled):
    X, truth = planted(4000, 60, n_batches=4)
    X = np.random.default_rng(0).binomial(X, np.geomspace(1, 0.002, 60))
    batch, treated = (
        np.where(np.arange(4000) < 60, np.arange(4000) // 3 + 4, truth.batch),
        np.zeros(4000),
    )
    treated[100:105], X[100:105, :10] = 1, 5 * X[100:105, :10]
    options = {"batch": batch, "covariates": treated}
    result, expected = sampled(X, 2, **options), gn.glm_pca(X, 2, device="cpu", **options)
    assert_as_good(result, expected)
    np.testing.assert_allclose(result.coefficients[:10], expected.coefficients[:10], atol=0.05)
    means = fitted_means(result, X.sum(axis=1), batch, treated[:, None])
    members = np.eye(24)[batch].T
    np.testing.assert_allclose(members @ means, members @ X, rtol=0.02, atol=0.1)


def test_the_samples_are_nested_and_hold_every_batch_and_rare_covariate():
    n_cells, rng = 801_000, np.random.default_rng(0)
    batches, known = rng.integers(3, size=n_cells), np.zeros((n_cells, 3))
    batches[:5], known[:-1000, 1], known[10:30, 2] = 3, 1, np.sqrt(n_cells / 20)
    large, small = fit.nested_samples(known, batches, rng)
    assert (len(large), len(small)) == pytest.approx((800_000 / 4, 800_000 / 16), abs=30)
    assert np.isin(small, large).all()
    assert np.isin(np.r_[:5, 10:30], small).all()
    assert large.max() < 800_000
    assert fit.nested_samples(known[:199_000], batches[:199_000], rng) == []
    # With so many batches, a sample would hold most cells.
    assert fit.nested_samples(known, np.arange(n_cells) // 10, rng) == []


def test_pooling_genes_keeps_the_optimum_and_the_pace(sampled, fast_device, monkeypatch):
    X = np.random.default_rng(0).binomial(planted(500, 80, 3)[0], np.geomspace(1, 0.005, 80))
    expected, pools, of = gn.glm_pca(X, 3, tol=1e-7, device="cpu"), [], Pool.of
    monkeypatch.setattr(Pool, "of", lambda *given: pools.append(of(*given)) or pools[-1])
    result = sampled(X, 3, tol=1e-7, device=fast_device)
    assert len(pools[-1].apart) < 60
    assert result.objective[-1] == pytest.approx(expected.objective[-1], rel=3e-6)
    assert len(result.objective) <= 1.5 * len(expected.objective)


@pytest.fixture
def stored(tmp_path):
    """Counts in memory, and in a file."""
    X = sp.csr_matrix(planted(1700, 200)[0].astype(np.float32))
    with h5py.File(tmp_path / "counts.h5", "w") as file:
        write_elem(file, "X", X)
        yield X, sparse_dataset(file["X"])


def test_threads_and_storage(sampled, stored, monkeypatch):
    (X, on_disk), options = stored, {"genes": range(0, 200, 5), "batch": np.arange(1700) % 3}
    expected = sampled(X, 2, **options)
    assert len(sampled.cells) == 2
    with gn.settings.override(memory="4MB"):
        results = [sampled(on_disk, 2, **options)]
    results.append(sampled(da.from_array(X.toarray(), (900, -1)), 2, **options))
    for result in results:
        np.testing.assert_allclose(result.scores, expected.scores, atol=0.01)
    monkeypatch.setattr(numba, "get_num_threads", lambda: 3)
    np.testing.assert_array_equal(sampled(X, 2, **options).scores, expected.scores)


@pytest.mark.parametrize("in_file", [False, True], ids=["in memory", "on disk"])
@pytest.mark.parametrize("free_bytes", [4 << 20, 8 << 30], ids=["too large", "fits"])
def test_a_gpu_gets_the_chosen_genes_once(sampled, stored, small_gpu, in_file, free_bytes):
    X, gpu, genes = stored[0], small_gpu(free_bytes), np.arange(0, 200, 10)
    counts = as_counts(stored[in_file], gpu)
    transfers, stream, streamed = gpu.xp.transfers, gpu.stream, []

    def counted(chunks):
        for chunk in stream(chunks):
            streamed.append(len(chunk[0]))
            yield chunk

    gpu.stream, before = counted, transfers.to_device
    result = sampled(counts, 2, genes=genes, device=gpu)
    once = sum(X[cells][:, genes].nnz for cells in [slice(None), *sampled.cells])
    assert sum(streamed) == (once if free_bytes < 1 << 30 else 0)
    # Each pass also sends a few numbers a cell.
    assert transfers.to_device - before < 8 * X.nnz / 2
    np.testing.assert_allclose(result.scores, sampled(X, 2, genes=genes).scores, atol=0.01)


def test_kept_information_follows_the_balancing(device):
    """Without a penalty or a move, it gives the step that fresh information does."""
    X, truth = planted(60, 12, n_batches=3, n_covariates=1)
    rng, counts = np.random.default_rng(0), as_counts(X, device)
    terms = np.column_stack([np.zeros(60), np.ones(60), rng.normal(0.3, 1, (60, 3))])
    arrays = np.arange(12, dtype=np.int32), rng.normal(0.2, 0.3, (12, 6)).astype(np.float32)
    genes = Genes(*arrays, 3, 2, np.empty(0, np.float32)).moved(device.asarray)
    cells = Cells(device.asarray(terms, np.float32), truth.batch.astype(np.int32))

    def balanced(genes, cells):
        _, sums = step_cells(counts, genes, cells, Task(0, 1, 0, None, None), 1e-9, True)
        return sums, *rebalance(device, genes, cells, sums)

    sums, genes, cells, _, change = balanced(genes, cells)
    with pytest.MonkeyPatch.context() as patch:
        assert Curvature.of(sums).after(device.xp.zeros(12), 1, change) is None
        patch.setattr("gpunorm.embeddings.glmpca.steps.MOST_RESCALING", np.inf)
        assert Curvature.of(sums).after(device.xp.full(12, 100.0), 1, change) is None
        kept = Curvature.of(sums).after(device.xp.zeros(12), 1, change)
    sums = balanced(genes, cells)[0]
    steps = [GeneStep.of(device, genes, sums, each, 0).steps for each in (kept, Curvature.of(sums))]
    np.testing.assert_allclose(*map(device.to_host, steps), rtol=1e-2, atol=2e-3)
