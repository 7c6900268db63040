"""Library sizes and log-normalization."""

import numpy as np

from bench.gpu.plain.rows import rows_of_entries, totals_of


def library_factors(xp, X):
    totals = totals_of(xp, X)
    return totals / totals.mean()


def log_normalize(xp, X, factors):
    result = X.copy()
    result.data = xp.log1p(X.data / xp.asarray(factors, np.float32)[rows_of_entries(xp, X)])
    return result
