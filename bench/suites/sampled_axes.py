"""The axes that `embed` takes from a sample of a million cells, beside the exact ones.

It needs about 18 GB of memory, or takes a smaller number of cells from `GPUNORM_CELLS`.
"""

import os
import time
from unittest.mock import patch

import numpy as np
import scipy.sparse

import gpunorm as gn
from bench.grown import grow
from bench.measure import report
from bench.suites.scorecard import PLANTED_COUNTS, recalls, voted
from gpunorm.stats.pca import components

N_CELLS, PLANTED_SHARE, N_VOTING = int(os.environ.get("GPUNORM_CELLS", "1000000")), 0.001, 30_000
# In so rare a type, the scorecard's ten markers vary too little even for 30 exact components.
PLANTED_GENES = 30


def with_planted_type(n_cells, rng):
    """Grown cells, their labels, and the few that were given genes of their own."""
    X, labels = grow(n_cells)
    cells = rng.choice(np.flatnonzero(labels == 0), round(PLANTED_SHARE * n_cells), replace=False)
    markers = np.zeros((n_cells, PLANTED_GENES), np.float32)
    depths = np.asarray(X[cells].sum(axis=1))
    means = np.tile(PLANTED_COUNTS * depths / np.median(depths), PLANTED_GENES)
    markers[cells], labels[cells] = rng.poisson(means), -1
    return scipy.sparse.hstack([X, scipy.sparse.csr_matrix(markers)], "csr"), labels, cells


def variance_held(fit, weights):
    """The weighted variance of all cells along the fit's axes."""
    scores = fit.scores / fit.model.shrinkage
    return np.average((scores - np.average(scores, 0, weights)) ** 2, 0, weights).sum()


def run():
    rng = np.random.default_rng(0)
    X, labels, planted = with_planted_type(N_CELLS, rng)
    totals = np.asarray(X.sum(axis=1)).ravel()
    weights = np.minimum(totals / np.median(totals), 4)
    # The planted cells are thinned like the others, so that they stay as rare.
    voting = np.union1d(rng.choice(N_CELLS, N_VOTING), planted[: round(PLANTED_SHARE * N_VOTING)])
    gn.embed(X[:60_000], device="cpu")  # compiles
    held = []
    for name, first_sample in ("exact", N_CELLS), ("sampled", components.FIRST_SAMPLE):
        started = time.perf_counter()
        with patch.object(components, "FIRST_SAMPLE", first_sample):
            fit = gn.embed(X, device="cpu")
        report(f"embed of {N_CELLS:,} cells, {name}", f"{time.perf_counter() - started:.1f} s")
        held.append(variance_held(fit, weights))
        recall = recalls(labels[voting], voted(fit.scores[voting], labels[voting]))
        off = np.abs(fit.transform(X[:5000], device="cpu") - fit.scores[:5000]).max()
        report("  share of the exact axes' variance", f"{held[-1] / held[0]:.5f}")
        report("  recall of the planted type; of all", f"{recall[-1]:.3f}", f"{recall.mean():.3f}")
        report("  largest difference of `transform` from the scores", f"{off:.1e}")
