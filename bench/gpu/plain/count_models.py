"""The binomial deviance, and PCA of its residuals."""

import numpy as np

from bench.gpu.plain.rows import blocks_of, dense_columns, rows_of_entries, totals_of

TINY = 1e-30


def gene_deviance(xp, X):
    saturated, gene_totals = xp.zeros((2, X.shape[1]))
    for block in blocks_of(X):
        y, n = block.data.astype(np.float64), totals_of(xp, block)[rows_of_entries(xp, block)]
        terms = y * xp.log(y / n) + (n - y) * xp.log1p(-y / n)
        saturated += xp.bincount(block.indices, terms, X.shape[1])
        gene_totals += xp.bincount(block.indices, y, X.shape[1])
    total = gene_totals.sum()
    shares = gene_totals / total
    null = gene_totals * xp.log(shares + TINY) + (total - gene_totals) * xp.log1p(-shares)
    return 2 * (saturated - null)


def residual_pca(xp, X, genes, n_comps):
    """The scores and their variances."""
    totals, Y = totals_of(xp, X), dense_columns(xp, X, xp.asarray(genes))
    shares = (Y.sum(axis=0, dtype=np.float64) / totals.sum()).astype(np.float32)
    n = totals.astype(np.float32)[:, None]
    means = n * shares + TINY
    halves = Y * xp.log(Y / means + TINY) + (n - Y) * xp.log1p((means - Y) / (n - means))
    residuals = xp.sign(Y - means) * xp.sqrt(2 * xp.maximum(halves, 0))
    residuals -= residuals.mean(axis=0, dtype=np.float64).astype(np.float32)
    return principal_components(xp, residuals, n_comps)


def principal_components(xp, centred, n_comps):
    # In parts, since float32 does not add up a million products well.
    parts = (centred[first : first + 20_000] for first in range(0, len(centred), 20_000))
    values, vectors = xp.linalg.eigh(sum((part.T @ part).astype(np.float64) for part in parts))
    loadings = vectors[:, ::-1][:, :n_comps].astype(centred.dtype)
    return centred @ loadings, values[::-1][:n_comps] / (len(centred) - 1)
