import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.factors.ratios import tmm_size_factors
from gpunorm.matrix import as_counts
from tests.matrices import GPU_FORMS, HOST_FORMS, real_adata, shared_path, small_counts
from tests.reference import ratios

VARIANTS = [("deseq", name) for name in ("poscounts", "plain", "nonzero")]
VARIANTS += [("tmm", "tmm"), ("tmm", "tmmwsp")]
each_variant = pytest.mark.parametrize(("method", "variant"), VARIANTS)
pytestmark = pytest.mark.filterwarnings("ignore:.*differences in log depth")


def counts_at(depth):
    X, _ = small_counts(50, 120, depth=depth)
    X[:, 0], X[:, 5] = X[:, 0] + 1, 0
    return X


def assert_plain_answer(matrix, X, method, variant, device):
    found = gn.size_factors(matrix, method=method, variant=variant, device=device)
    np.testing.assert_allclose(found, getattr(ratios, method)(X, variant), rtol=1e-10)


@each_variant
@pytest.mark.parametrize("depth", [0.005, 0.05, 3])
def test_plain_answer_at_any_sparsity(device, method, variant, depth):
    X = counts_at(depth)
    assert_plain_answer(X, X, method, variant, device)


@each_variant
def test_fractional_counts_in_small_chunks(method, variant):
    X = counts_at(1) * np.random.default_rng(0).uniform(1, 9, (50, 120))
    assert_plain_answer(X, X, method, variant, CpuDevice(chunk_bytes=9000, tile_bytes=30_000))


@pytest.mark.parametrize("form", ["unsorted", "explicit zeros", "duplicates", "csc", "read-only"])
@each_variant
def test_forms_on_the_host(form, method, variant):
    X = counts_at(0.3)
    assert_plain_answer(HOST_FORMS[form](X), X, method, variant, "cpu")


@each_variant
def test_counts_on_the_gpu(gpu, method, variant):
    X = counts_at(0.3)
    assert_plain_answer(GPU_FORMS["unsorted"](gpu, X), X, method, variant, gpu)


@each_variant
def test_empty_cells_and_other_genes_change_nothing(device, method, variant):
    X = counts_at(0.3)
    padded = np.zeros((53, 130), np.int32)
    padded[2:-1, :120], padded[1:-1, 120:] = X, 500
    with pytest.warns(gn.GpunormWarning, match="3 of 53 cells are empty"):
        found = gn.size_factors(
            sp.csr_array(padded), method=method, variant=variant, genes=range(120), device=device
        )
    np.testing.assert_allclose(found, np.pad(getattr(ratios, method)(X, variant), (2, 1)), 1e-10)


@each_variant
@pytest.mark.parametrize("X", [[[3, 0, 1]], [[1], [2], [3]], [[1, 2, 4], [3, 6, 12]]])
def test_proportional_cells_get_their_totals(device, method, variant, X):
    totals = np.sum(X, axis=1)
    found = gn.size_factors(X, method=method, variant=variant, device=device)
    np.testing.assert_allclose(found, totals / totals.mean())


def test_cells_without_a_shared_gene():
    X = np.diag([1, 2, 3])
    np.testing.assert_allclose(gn.size_factors(X, method="tmm"), [0.5, 1, 1.5])
    with pytest.raises(gn.InputError, match=r'Every gene is zero.*method="pooled"'):
        gn.size_factors(X, method="deseq", variant="plain")
    with pytest.raises(gn.InputError, match="'tmm', 'tmmwsp'"):
        gn.size_factors(X, method="tmm", variant="plain")


@pytest.fixture(scope="module", params=["islam2011", "pbmc_facs"])
def real(request):
    """The counts that R saw, and its results by method."""
    results = {
        name: np.load(shared_path(f"reference/survey/{name}_{request.param}.npz"))
        for name in ("deseq", "tmm")
    }
    return real_adata(request.param).X[results["tmm"].get("cell_subset", slice(None))], results


@pytest.mark.parametrize("variant", ["poscounts", "plain", "nonzero"])
def test_deseq2(real, fast_device, variant):
    found = gn.size_factors(real[0], method="deseq", variant=variant, device=fast_device)
    expected = real[1]["deseq"][f"size_factor_{variant}"]
    np.testing.assert_allclose(found, expected / expected.mean(), rtol=1e-10)


@pytest.mark.parametrize("variant", ["tmm", "tmmwsp"])
def test_edger_with_exact_ties(real, fast_device, variant):
    found, r = tmm_size_factors(as_counts(real[0], fast_device), variant=variant), real[1]["tmm"]
    assert found.reference_cell == r[f"reference_cell_{variant}"]
    np.testing.assert_allclose(found.norm_factor, r[f"norm_factor_{variant}_exact_ties"], 1e-12)
    sizes = found.norm_factor * r["total"]
    np.testing.assert_allclose(found.size_factors, sizes / sizes.mean(), rtol=1e-12)


@each_variant
def test_gpu_with_little_memory(small_gpu, method, variant):
    X = counts_at(3).repeat(8, axis=0)
    assert_plain_answer(sp.csr_matrix(X), X, method, variant, small_gpu(300_000))


@pytest.mark.parametrize("method", ["deseq", "tmm"])
def test_factors_that_leave_most_of_the_depth_are_told(method, recwarn):
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.5, 60), rng.lognormal(0, 0.5, 1000))
    gn.size_factors(rng.poisson(20 * means), method=method)
    assert not recwarn
    with pytest.warns(gn.GpunormWarning, match=rf"'{method}' leaves \d+% .*pooled"):
        gn.size_factors(rng.poisson(0.1 * means), method=method)
