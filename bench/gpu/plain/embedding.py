"""The default embedding."""

import numpy as np

from bench.gpu.plain.count_models import principal_components
from bench.gpu.plain.rows import dense_columns, totals_of


def variances(xp, X, genes, n_comps):
    totals, Y = totals_of(xp, X), dense_columns(xp, X, xp.asarray(genes))
    sizes = (totals / xp.median(totals)).astype(np.float32)[:, None]
    means = (Y.sum(axis=0, dtype=np.float64) / sizes.sum(dtype=np.float64)).astype(np.float32)
    ceilings = xp.maximum(sizes * (means + 4 + 7 * xp.sqrt(means)), 1.001)
    values = -ceilings * xp.expm1(Y * xp.log1p(-1 / ceilings))
    values /= sizes * xp.sqrt(0.1 + means + means**2 / 1000)
    weights = xp.minimum(sizes, 4)
    weights /= weights.sum(dtype=np.float64).astype(np.float32)
    values -= (weights * values).sum(axis=0, dtype=np.float64).astype(np.float32)
    values *= xp.sqrt(weights * (len(values) - 1))
    return principal_components(xp, values, n_comps)[1]
