"""The kernels against NumPy, on ratios chosen to trouble a selection."""

import numpy as np
import pytest

from gpunorm.factors.pooling import _cpu, _cuda, design
from gpunorm.matrix.rows import rows_from_dense

RATIOS = {
    "spread": lambda rng, shape: rng.gamma(0.5, size=shape),
    "narrow": lambda rng, shape: 1 + 1e-9 * rng.random(shape),
    "a high word apart": lambda rng, shape: 1 + 5e-8 * shape[1] * rng.random(shape),
    "equal": lambda rng, shape: np.ones(shape),
    "few values": lambda rng, shape: rng.integers(1, 3, shape).astype(float),
    "mostly zero": lambda rng, shape: rng.random(shape) * (rng.random(shape) < 0.1),
    "half zero": lambda rng, shape: rng.random(shape) * (rng.random(shape) < 0.2),
    "jumping": lambda rng, shape: rng.random(shape) * 10.0 ** rng.integers(-6, 3, (shape[0], 1)),
}


def check_medians(device, X, lengths, sizes, kept=None):
    kept = np.ones(X.shape[1], bool) if kept is None else kept
    offsets, sizes = np.cumsum([0, *lengths]), np.array(sizes)
    rings = np.split(X, offsets[1:-1])
    weights = np.array([1 / np.maximum(ring.mean(axis=0), 1e-30) for ring in rings])
    plan = design.plan_arcs(offsets, np.full(len(rings), kept.sum()), sizes)

    kernels = device.kernels(_cpu, _cuda)
    rows, _ = rows_from_dense(device, device.asarray(X))
    means, _ = rows_from_dense(device, device.asarray(kept / weights))
    medians = kernels.pool_medians(rows, device.xp.ones(len(X)), means, plan, sizes)
    excess = device.to_host(kernels.pool_excess(device, medians, plan, sizes))

    expected, expected_excess = np.zeros((len(sizes), len(X))), np.zeros(len(X))
    for ring, weight, first in zip(rings, weights, offsets, strict=False):
        for index, size in enumerate(sizes[sizes <= len(ring)]):
            for start in range(len(ring)):
                pool = (start + np.arange(size)) % len(ring)
                median = np.median((ring[pool] * weight)[:, kept].sum(axis=0))
                expected[index, first + start] = median
                expected_excess[first + pool] += median - size
    medians = device.to_host(medians)
    np.testing.assert_allclose(medians, expected, rtol=1e-13, atol=1e-13)
    np.testing.assert_array_equal(medians == 0, expected == 0)
    np.testing.assert_allclose(excess, expected_excess, atol=1e-11)


@pytest.mark.parametrize("kind", RATIOS)
@pytest.mark.parametrize("n_genes", [1, 2, 3, 33, 64, 65, 1100])
def test_medians_are_exact(device, kind, n_genes):
    X = RATIOS[kind](np.random.default_rng(n_genes), (20, n_genes))
    check_medians(device, X, [18, 2], [1, 3, 4])


@pytest.mark.parametrize("kind", RATIOS)
@pytest.mark.parametrize("n_genes", [30_000, 70_001])
def test_more_genes_than_shared_memory_or_16_bits_hold(fast_device, kind, n_genes):
    check_medians(fast_device, RATIOS[kind](np.random.default_rng(0), (7, n_genes)), [7], [3, 7])


def test_uncached_genes_are_read_safely(device):
    check_medians(device, RATIOS["spread"](np.random.default_rng(0), (3, 12_000)), [3], [2])


def test_rings_cut_into_arcs_and_genes_left_out(device, monkeypatch):
    monkeypatch.setattr(design, "MOST_STARTS", 7)
    rng = np.random.default_rng(0)
    check_medians(device, rng.random((60, 50)), [30, 4, 26], [5, 12, 28], rng.random(50) < 0.6)
