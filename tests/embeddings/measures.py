"""How well an embedding keeps cell types apart, and cells of unequal depth together."""

import numpy as np

from gpunorm.stats.neighbours import mixing_by_batch
from tests.matrices import real_adata, thinned

N_NEIGHBOURS = 15


def labelled_counts(name):
    """Counts and labels without spike-ins, empty or unlabelled cells, or genes of under 3 cells."""
    adata = real_adata(name)
    X = adata.X[:, ~adata.var["spike_in"].to_numpy()] if "spike_in" in adata.var else adata.X
    labels = adata.obs["label"].astype(str).to_numpy(str)
    cells = (X.getnnz(axis=1) > 0) & ~np.isin(labels, ["unassigned", "Excluded"])
    return X[cells][:, X[cells].getnnz(axis=0) >= 3], labels[cells]


def neighbours(scores):
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=N_NEIGHBOURS).fit(scores).kneighbors()[1]


def kappa(scores, labels):
    """Cohen's, of the neighbours' vote against the labels."""
    from sklearn.metrics import cohen_kappa_score

    codes = np.unique(labels, return_inverse=True)[1]
    return cohen_kappa_score(
        codes, [np.bincount(row).argmax() for row in codes[neighbours(scores)]]
    )


def at_two_depths(X, seed=0):
    """The counts with a random half of the cells thinned to a quarter, and that half's mask."""
    shallow = np.random.default_rng(seed).random(X.shape[0]) < 0.5
    X = thinned(X, np.where(shallow, 0.25, 1), seed + 1)
    left = X.getnnz(axis=1) > 0
    return X[left], shallow[left]


def mixing(scores, shallow):
    """Twice the share of neighbours that come from the other half."""
    return 2 * (shallow[neighbours(scores)] != shallow[:, None]).mean()


def batch_mixing(scores, batches, device=None):
    return mixing_by_batch(scores, batches, device)[0]
