"""Every form of the same counts gives the same result."""

import copy
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from tests.matrices import GPU_FORMS, HOST_FORMS, dense, small_counts

X, LABELS = small_counts(n_cells=66, n_genes=50)
X[5, 7], X[:, 3] = 300, 0
FACTORS = gn.size_factors(X, method="pooled", clusters=LABELS, device="cpu")
LOGGED = np.log1p(X / FACTORS[:, None])


def normalized(matrix, device):
    factors = gn.size_factors(matrix, method="pooled", clusters=LABELS, device=device)
    np.testing.assert_allclose(factors, FACTORS, rtol=1e-9)
    result = gn.log_normalize(matrix, factors, device=device)
    np.testing.assert_allclose(dense(result), LOGGED, rtol=1e-6)
    assert type(result) is type(matrix)
    assert result.dtype == (np.float64 if matrix.dtype == np.float64 else np.float32)
    return result


@pytest.mark.parametrize("form", HOST_FORMS)
def test_host_forms(device, form):
    matrix = HOST_FORMS[form](X)
    before = copy.deepcopy(matrix)
    normalized(matrix, device)
    for part in ("data", "indices", "indptr") if sp.issparse(matrix) else ():
        np.testing.assert_array_equal(getattr(matrix, part, 0), getattr(before, part, 0))


@pytest.mark.parametrize("form", HOST_FORMS)
def test_host_forms_in_small_chunks(form):
    normalized(HOST_FORMS[form](X), CpuDevice(chunk_bytes=3000))


@pytest.mark.parametrize("device_name", ["auto", "cuda", "cpu"])
@pytest.mark.parametrize("form", GPU_FORMS)
def test_gpu_forms(found_gpu, form, device_name):
    assert found_gpu.holds(normalized(GPU_FORMS[form](found_gpu, X), device_name))


def test_counts_on_the_gpu_stay_there(small_gpu):
    gpu = small_gpu(1 << 30)
    counts = small_counts(n_cells=1000, n_genes=600, depth=5)[0]
    matrix = GPU_FORMS["csr"](gpu, counts)
    uploaded = gpu.xp.transfers.to_device
    gn.log_normalize(matrix, gn.size_factors(matrix, method="pooled", device=gpu), device=gpu)
    moved = gpu.xp.transfers.to_host + gpu.xp.transfers.to_device - uploaded
    assert moved < 0.5 * uploaded


@pytest.mark.parametrize("form", ["csr", "dense"])
def test_host_counts_larger_than_the_gpu_go_in_chunks(small_gpu, form):
    counts = small_counts(n_cells=3000, n_genes=400, depth=5)[0]
    gpu, matrix = small_gpu(6 << 20), HOST_FORMS[form](counts)
    assert 8 * np.count_nonzero(counts) > 6 << 20
    options = {"clusters": np.arange(3000) % 100}
    factors = gn.size_factors(matrix, method="pooled", device=gpu, **options)
    np.testing.assert_allclose(
        factors, gn.size_factors(matrix, method="pooled", device="cpu", **options), rtol=1e-9
    )
    logged = dense(gn.log_normalize(matrix, factors, device=gpu))
    np.testing.assert_allclose(logged, np.log1p(counts / factors[:, None]), rtol=1e-6)


def test_sparse_counts_are_never_made_dense():
    narrow = sp.csr_matrix(small_counts(n_cells=20_000, n_genes=50)[0])
    wide = sp.csr_matrix((narrow.data, narrow.indices * 1000, narrow.indptr), (20_000, 50_000))
    factors = gn.size_factors(
        narrow[narrow.getnnz(axis=1) > 0], method="pooled", device="cpu"
    )  # compiles
    gn.log_normalize(narrow, factors, device="cpu")
    tracemalloc.start()
    gn.log_normalize(wide, gn.size_factors(wide, method="pooled", device="cpu"), device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 50_000 / 5


def test_the_result_shares_no_memory_with_the_counts():
    matrix = sp.csr_matrix(X)
    result = gn.log_normalize(matrix, FACTORS, device="cpu")
    for part in "data", "indices", "indptr":
        assert not np.shares_memory(getattr(matrix, part), getattr(result, part))


def test_totals_beyond_32_bits(device):
    big = np.full((2, 3), 2**31 - 1, np.int32)
    assert as_counts(big, device).totals.tolist() == [3 * (2**31 - 1)] * 2
    assert as_counts(big.astype(np.int64) * 4, device).totals.tolist() == [12 * (2**31 - 1)] * 2


def test_duplicates_among_sorted_entries(device):
    matrix = sp.csr_matrix(([1, 2, 3, 4], [0, 1, 1, 2], [0, 3, 4]), (2, 3))
    logged = gn.log_normalize(matrix, [1, 1], device=device)
    np.testing.assert_allclose(dense(logged), np.log1p([[1, 5, 0], [0, 0, 4]]), rtol=1e-6)
