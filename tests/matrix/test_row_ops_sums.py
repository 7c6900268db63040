import numpy as np
import pytest

from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.row_ops import weighted_gene_sums
from gpunorm.matrix.rows import rows_from_dense
from tests.matrices import small_counts

X = small_counts(n_cells=90, n_genes=40)[0]
WEIGHTS = np.random.default_rng(0).random(90)
OFFSETS = np.array([0, 0, 50, 50, 50, 51, 58, 90, 90])


@pytest.fixture(autouse=True)
def _short_segments(monkeypatch):
    for kernels in _cpu, _cuda:
        monkeypatch.setattr(kernels, "ROWS_PER_SEGMENT", 4)
        monkeypatch.setattr(kernels, "MOST_SEGMENTS", 9)


def sums(device):
    rows, _ = rows_from_dense(device, device.asarray(X))
    return device.to_host(weighted_gene_sums(rows, device.asarray(WEIGHTS), OFFSETS))


def test_long_short_and_empty_groups(device):
    expected = [part.sum(axis=0) for part in np.split(X * WEIGHTS[:, None], OFFSETS[1:-1])]
    np.testing.assert_allclose(sums(device), expected, rtol=1e-13)


@pytest.mark.parametrize("chunk_bytes", [1, 3000])
def test_little_memory_does_not_change_the_rounding(device, monkeypatch, chunk_bytes):
    expected = sums(device)
    monkeypatch.setattr(device, "chunk_bytes", lambda: chunk_bytes)
    np.testing.assert_array_equal(sums(device), expected)
