"""Library sizes, log-normalization and the variances of its values."""

import numpy as np

from bench.gpu.plain.rows import rows_of_entries, totals_of


def library_factors(xp, X):
    totals = totals_of(xp, X)
    return totals / totals.mean()


def log_normalize(xp, X, factors):
    result = X.copy()
    result.data = xp.log1p(X.data / xp.asarray(factors, np.float32)[rows_of_entries(xp, X)])
    return result


def log_variances(xp, X, factors):
    scales = xp.asarray(factors.mean() / factors)[rows_of_entries(xp, X)]
    logs, n_cells = xp.log2(1 + X.data * scales), X.shape[0]
    sums, squares = (xp.bincount(X.indices, each, X.shape[1]) for each in (logs, logs**2))
    return (squares - sums**2 / n_cells) / (n_cells - 1)
