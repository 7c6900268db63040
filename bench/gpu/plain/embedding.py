"""The default embedding."""

import numpy as np

from bench.gpu.plain.count_models import principal_components
from bench.gpu.plain.rows import dense_columns, rows_of_entries, totals_of
from gpunorm.embeddings.default import running_median


def variances(xp, X, genes, n_comps):
    totals, genes = totals_of(xp, X), xp.asarray(genes)
    sizes = (totals / xp.median(totals)).astype(np.float32)
    ceilings, scales = (each[genes].astype(np.float32) for each in gene_terms(xp, X, sizes))
    values = saturated(xp, dense_columns(xp, X, genes), sizes[:, None], ceilings) * scales
    weights = xp.where(sizes < 4, sizes, xp.maximum(16 / sizes, 1))[:, None]
    weights /= weights.sum(dtype=np.float64).astype(np.float32)
    values -= (weights * values).sum(axis=0, dtype=np.float64).astype(np.float32)
    values *= xp.sqrt(weights * (len(values) - 1))
    return principal_components(xp, values, n_comps)[1]


def saturated(xp, counts, sizes, ceilings):
    own = xp.maximum(sizes * ceilings, 1.001)
    return -own * xp.expm1(counts * xp.log1p(-1 / own)) / sizes


def gene_terms(xp, X, sizes):
    """Each gene's ceiling and weight. The trend is fitted on the host, by the library."""

    def by_gene(values):
        return xp.bincount(X.indices, values.astype(np.float64), X.shape[1])

    totals, weights, own = by_gene(X.data), xp.minimum(sizes, 4), sizes[rows_of_entries(xp, X)]
    levels, total_weight = totals / sizes.sum(dtype=np.float64), weights.sum(dtype=np.float64)
    ceilings = 2 * levels + 4 + 10 * xp.sqrt(levels)
    values = saturated(xp, X.data, own, ceilings.astype(np.float32)[X.indices])
    weighted = xp.minimum(own, 4) * values
    means = by_gene(weighted) / total_weight
    slopes, noisy_cells = 1 - means / ceilings, (weights / sizes).sum() * (1 - 1 / len(sizes))
    noise = noisy_cells * -ceilings * xp.log(slopes) * slopes**2
    ratios = (by_gene(weighted * values) - total_weight * means**2) / xp.maximum(noise, 1e-300)
    on_host = (each if isinstance(each, np.ndarray) else each.get() for each in (totals, ratios))
    trend = xp.maximum(xp.asarray(running_median(*on_host)), 1)
    return ceilings, 1 / (trend * xp.maximum(ratios / trend, 1) ** 0.15 * xp.sqrt(0.05 + means))
