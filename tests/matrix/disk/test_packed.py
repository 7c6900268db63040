"""Packed rows give back the very bits that they took."""

import numpy as np
import pytest
import scipy.sparse as sp

from gpunorm.device import offsets_of
from gpunorm.matrix.disk.packed import PackedRows
from gpunorm.matrix.rows import VALUE_DTYPES

LENGTHS = np.array([0, 1, 15, 16, 17, 63, 64, 65, 0, 128, 1000, 0])
OFFSETS = offsets_of(LENGTHS)
WHOLE = [1, 1, 1, 2, 3, 4, 0, -1, 254, 255, 256, 257, 259, 65_537, 2**31 - 128, -(2**31)]
OTHERS = [0.5, 1.5, 254.5, -0.0, np.nan, np.inf, -np.inf, 1e-40, 1e30]
STEPS = [1, 1, 2, 62, 63, 64, 65, 255, 256, 257, 0, -1, -64, 70_000, 2**31 - 1]


def unpacked(packed, rows, dtype):
    offsets = offsets_of(LENGTHS[rows])
    arrays = np.empty(offsets[-1], dtype), np.empty(offsets[-1], np.int32)
    packed.unpack(rows, offsets[:-1], offsets[1:], *arrays)
    return [array.tobytes() for array in arrays]


@pytest.mark.parametrize("free", [0, 10**9])
@pytest.mark.parametrize("in_memory", [0, 2000, 10**5])
@pytest.mark.parametrize("dtype", VALUE_DTYPES)
def test_any_values_and_genes(dtype, in_memory, free, monkeypatch):
    monkeypatch.setattr("gpunorm.matrix.disk.packed.available_bytes", lambda: free)
    monkeypatch.setattr("gpunorm.matrix.disk.packed.ENTRIES_AT_A_TIME", 100)
    rng = np.random.default_rng(0)
    values = rng.choice(np.array(WHOLE + OTHERS * (dtype.kind == "f"), dtype), OFFSETS[-1])
    genes = rng.choice(STEPS, OFFSETS[-1]).cumsum().astype(np.int32)
    packed = PackedRows(dtype, len(LENGTHS), in_memory)
    for rows in slice(0, 1), slice(1, 8), slice(8, 12):
        packed.append(values, genes, OFFSETS[:-1][rows], OFFSETS[1:][rows])
    assert (packed.n_at_hand == 12) == (in_memory == 10**5 or free > 0)
    for rows in slice(0, 12), slice(5, 11), slice(3, 3), rng.integers(packed.n_at_hand, size=20):
        entries = [at for row in np.arange(12)[rows] for at in range(*OFFSETS[row : row + 2])]
        assert unpacked(packed, rows, dtype) == [
            each[entries].tobytes() for each in (values, genes)
        ]


def test_droplet_counts_take_little_over_a_byte_each():
    rng = np.random.default_rng(0)
    X = sp.csr_matrix(rng.poisson(rng.lognormal(-4, 2, 20_000), (50, 20_000)).astype(np.float32))
    packed = PackedRows(X.dtype, 50, 10**6)
    packed.append(X.data, X.indices, X.indptr[:-1], X.indptr[1:])
    assert X.nnz < packed.n_bytes < 1.25 * X.nnz
