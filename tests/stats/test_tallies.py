"""The kernels of quality control against plain NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp

from gpunorm import InputError
from gpunorm.device import CpuDevice
from gpunorm.stats._cpu_tallies import Request
from gpunorm.stats.tallies import CellLimits, tally
from tests.matrices import GPU_FORMS, HOST_FORMS, awkward_counts

COUNTS = awkward_counts(21, 70)[0]
RANKS = np.array([70, 69, 40, 17, 2, 1])
SETS = np.array([np.arange(70) % 3 == 0, np.zeros(70, bool), np.arange(70) > 60])


def check(X, values, device, ranks=RANKS, sets=SETS):
    found, values = tally(X, Request.everything(ranks, sets), device), values.astype(float)
    tops = np.cumsum(np.sort(values)[:, ::-1], axis=1)  # NaN comes first
    for name, expected in {
        "cell_totals": values.sum(axis=1),
        "cell_detections": (values != 0).sum(axis=1),
        "gene_totals": values.sum(axis=0),
        "gene_detections": (values != 0).sum(axis=0),
        "set_totals": [values[:, each].sum(axis=1) for each in sets],
        "top_totals": tops[:, ranks - 1].T,
    }.items():
        np.testing.assert_allclose(getattr(found, name), expected, 1e-12, 1e-12, err_msg=name)


def hard_values():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(14, 70)) * (rng.random((14, 70)) < np.linspace(0.1, 1, 14)[:, None])
    values[1], values[2], values[3] = -abs(values[1]), np.arange(70) / 7, -2
    values[4], values[5] = np.round(values[4] * 2), np.arange(70) * 474
    values[6], values[7] = np.arange(70) * 1e6, COUNTS[0] + 1e-9 * np.arange(70)
    values[8, 5], values[9, 6], values[10] = np.nan, np.inf, 32767
    return np.vstack([values, COUNTS[:5]])


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_any_values(device, form):
    check(form(values := hard_values()), values, device)


@pytest.mark.parametrize("form", ["csr", "csc", "dense column-major", "duplicates", "unsorted"])
@pytest.mark.parametrize("ranks", [RANKS, RANKS[:0]])
def test_layouts(fast_device, form, ranks):
    check(HOST_FORMS[form](COUNTS), COUNTS, fast_device, ranks)


@pytest.mark.parametrize("form", ["dense float16", "dense big-endian", "csr uint16", "lil"])
def test_other_types_in_small_chunks(form):
    check(HOST_FORMS[form](COUNTS), COUNTS, CpuDevice(chunk_bytes=2000))


@pytest.mark.parametrize("form", GPU_FORMS)
@pytest.mark.parametrize("ranks", [RANKS, RANKS[:0]])
def test_in_gpu_memory(gpu, form, ranks):
    check(GPU_FORMS[form](gpu, COUNTS), COUNTS, gpu, ranks)


def test_long_rows():
    values = np.random.default_rng(0).poisson(2, (5, 70_000)).astype(float)
    values[0] += 1
    values[1, 65_000:], values[2] = 0, np.sort(values[2] + np.linspace(0, 1, 70_000))
    ranks, sets = np.array([66_000, 500, 50]), values[:1] > 3
    check(sp.csr_matrix(values), values, "cpu", ranks, sets)


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize(
    "part", ["cell_totals", "cell_detections", "gene_totals", "gene_detections"]
)
def test_each_part_alone(fast_device, form, part):
    values = hard_values()
    found = getattr(tally(form(values), Request(**{part: True}), fast_device), part)
    terms = values if "totals" in part else values > 0
    np.testing.assert_allclose(found, terms.sum(axis=int("cell" in part)), 1e-12, 1e-12)


def test_without_entries(device):
    check(sp.csr_matrix((5, 70)), np.zeros((5, 70)), device)


@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize("stray", [-1, 70])
def test_stray_indices_are_refused(device, form, stray):
    X = form(COUNTS)
    X.indices[9] = stray
    with pytest.raises(InputError, match="out of range"):
        tally(X, Request.everything(RANKS[:0], SETS), device)


@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_matrix, np.asarray])
@pytest.mark.parametrize("n_others", [0, 7])
def test_genes_are_tallied_over_the_cells_that_reach_the_limits(device, form, n_others):
    X = np.random.default_rng(0).poisson(0.7, (60, 40)).astype(np.float32)
    own = np.arange(40) >= n_others
    mito, eligible = np.arange(40) >= 33, np.arange(60) % 5 > 0
    request = Request(True, True, gene_detections=True, sets=mito[None])
    found = tally(form(X), request, device, CellLimits(own, 24, 17, 25), eligible)
    totals, detections = X[:, own].sum(axis=1), np.count_nonzero(X[:, own], axis=1)
    kept = eligible & (totals >= 24) & (detections >= 17) & (X[:, mito].sum(axis=1) <= totals / 4)
    assert 5 < kept.sum() < 55
    np.testing.assert_array_equal([found.cell_totals, found.cell_detections], [totals, detections])
    np.testing.assert_array_equal(found.gene_detections, np.count_nonzero(X[kept], axis=0))
