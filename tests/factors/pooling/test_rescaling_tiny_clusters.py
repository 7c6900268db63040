"""A label of their own must not move a few cells' factors."""

import numpy as np
import pytest

import gpunorm as gn
from tests.matrices import real_counts, small_counts, thinned


def shift(X, labels, n_rare, **options):
    """The median over at least four cells, since one cell's factor is noisy either way."""
    rare = np.flatnonzero(labels == np.bincount(labels).argmax())[: max(n_rare, 4)]
    relabelled = labels.copy()
    relabelled[rare] = labels.max() + 1 + np.arange(len(rare)) // n_rare
    before, after = (gn.size_factors(X, clusters=each, **options) for each in (labels, relabelled))
    return np.median(after[rare] / before[rare])


@pytest.mark.parametrize("method", ["pooled", "refined"])
@pytest.mark.parametrize("n_rare", [1, 4, 20])
@pytest.mark.parametrize("share", [1, 0.25])
def test_real_cells(share, n_rare, method):
    X, labels = real_counts("pbmc3k")
    assert 0.75 <= shift(thinned(X, share), labels, n_rare, method=method, device="cpu") <= 1.33


@pytest.mark.parametrize("batch", [None, np.arange(150) % 2], ids=["one batch", "batches"])
def test_simulated_cells(fast_device, batch):
    X, labels = small_counts(n_cells=150, n_genes=3000, depth=0.15)
    found = shift(X, labels, 4, method="pooled", batch=batch, device=fast_device)
    assert found == pytest.approx(1, abs=0.1)


def test_every_cell_a_cluster_of_its_own(fast_device):
    X, _ = small_counts(n_cells=60, n_genes=3000, depth=0.15)
    factors = gn.size_factors(X, method="pooled", clusters=np.arange(60), device=fast_device)
    np.testing.assert_allclose(factors, X.sum(axis=1) / X.sum(axis=1).mean(), rtol=0.1)
