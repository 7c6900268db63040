"""Quality control and peaks on a GPU against the CPU, without anndata, which it may lack."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.embeddings import default
from gpunorm.embeddings.log_pca import tfidf
from gpunorm.matrix import as_counts
from gpunorm.quality import cells, samples
from gpunorm.stats.pca import components
from tests.matrices import drawn_from, small_counts, totals

CELLS = sp.csr_matrix(small_counts(n_cells=90, n_genes=150, depth=6)[0])


def test_cell_calling(gpu, monkeypatch):
    monkeypatch.setattr(cells, "MOST_SIMULATIONS", 300)
    X = sp.vstack([CELLS, drawn_from(CELLS, totals((1200, 20, 0.9)))], "csr")
    found, expected = (cells.call_cells(as_counts(X, device)) for device in (gpu, "cpu"))
    assert np.count_nonzero(expected.fdr > 0) > 20
    np.testing.assert_allclose(found.fdr, expected.fdr)


def test_outliers_and_doublets(gpu):
    X = sp.vstack([CELLS, CELLS[:10] + CELLS[-10:]], "csr")
    task = samples.Task(np.ones(150, bool), np.arange(150) < 5, True, True, seed=0)
    (metrics, levels, scores), expected = (
        samples.measure(as_counts(X, device), [np.arange(100)], task) for device in (gpu, "cpu")
    )
    np.testing.assert_array_equal(metrics, expected[0])
    # Rounding may swap a neighbour, and the network's training magnifies it.
    assert np.isclose(levels, expected[1]).mean() > 0.95
    assert np.abs(scores - expected[2]).mean() < 0.02
    assert scores[90:].mean() > scores[:90].mean() + 0.2


def test_peaks(gpu, monkeypatch):
    for module in components, default:
        monkeypatch.setattr(module, "MOST_GENES_FOR_COVARIANCE", 10)
    X = small_counts(n_cells=60, n_genes=400, depth=0.5)[0]
    both = [replace(as_counts(X, device), feature_type="peaks") for device in (gpu, "cpu")]
    np.testing.assert_allclose(*(tfidf(each).normalized.compute() for each in both), rtol=1e-6)
    found, expected = (gn.embed(each, 2, device=each.device) for each in both)
    np.testing.assert_allclose(found.variance, expected.variance, rtol=1e-3)
    np.testing.assert_allclose(found.scores, expected.scores, atol=0.01 * expected.scores.std())
