"""sctransform. The draws and the smoothing, which run on the host, are gpunorm's."""

import numpy as np

from bench.gpu.plain.count_models import principal_components
from bench.gpu.plain.rows import blocks_of, dense, dense_columns, totals_of
from gpunorm.embeddings.sctransform.fit import (
    N_CELLS,
    N_GENES,
    GeneFits,
    Survey,
    dispersion_trend,
    random_draws,
    regularized,
)

NEWTON_STEPS, HALVINGS = 8, 24


def variances(device, X, n_top_genes, n_comps):
    """Of the components."""
    xp, n_cells, draws = device.xp, X.shape[0], random_draws(N_CELLS, N_GENES, 0)
    drawn = X[xp.asarray(draws.cells(np.arange(n_cells)))] if n_cells > N_CELLS else X
    whole = _survey(device, X)
    genes = np.flatnonzero(whole.overdispersed & _survey(device, drawn).kept)
    genes = draws.genes(genes, np.log10(whole.geometric_means[genes]))
    theta, intercept = regularized(_fits(device, drawn, genes), whole)
    rates, a = (xp.asarray(np.nan_to_num(v), np.float32) for v in (np.exp(intercept), 1 / theta))
    floor = (float(xp.median(drawn.data)) / 5) ** 2

    def residuals(Y, totals, columns, clip):
        means = totals.astype(np.float32)[:, None] * rates[columns]
        found = (Y - means) / xp.sqrt(xp.maximum(means + a[columns] * means**2, floor))
        return xp.clip(found, -clip, clip)

    sums, squares = xp.zeros((2, X.shape[1]))
    for block in blocks_of(X):
        found = residuals(dense(xp, block), totals_of(xp, block), slice(None), n_cells**0.5)
        sums += found.sum(axis=0, dtype=np.float64)
        squares += (found**2).sum(axis=0, dtype=np.float64)
    spread = device.to_host(squares - sums**2 / n_cells) * whole.kept
    top = xp.asarray(np.argsort(-spread)[: min(n_top_genes, whole.kept.sum())])
    scaled = residuals(dense_columns(xp, X, top), totals_of(xp, X), top, (n_cells / 30) ** 0.5)
    scaled -= scaled.mean(axis=0, dtype=np.float64).astype(np.float32)
    return principal_components(xp, scaled, n_comps)[1]


def _survey(device, X):
    xp, sums = device.xp, device.xp.zeros((5, X.shape[1]))
    for block in blocks_of(X):
        y = block.data.astype(np.float64)
        for row, terms in enumerate([y, y**2, xp.log1p(y), 1.0 * (y > 0), 1.0 * (y == 1)]):
            sums[row] += xp.bincount(block.indices, terms, X.shape[1])
    return Survey.of(device.to_host(sums).T, X.shape[0], np.ones(X.shape[1], bool))


def _fits(device, X, genes):
    xp = device.xp
    Y, n = dense_columns(xp, X, xp.asarray(genes)).astype(np.float64), totals_of(xp, X)[:, None]
    mean, k = Y.mean(axis=0), xp.arange(int(Y.max()))[:, None]
    exceeding = xp.stack([(count < Y).sum(axis=0) for count in range(len(k))])

    def intercepts(a):
        b = xp.log(mean / n.mean())
        for _ in range(NEWTON_STEPS):
            mu = n * xp.exp(b)
            slope = (mu * (1 + a * Y) / (1 + a * mu) ** 2).sum(axis=0)
            b += ((Y - mu) / (1 + a * mu)).sum(axis=0) / slope
        return b

    def rises(a):
        w = mu / (1 + a * mu)
        terms = ((xp.log1p(a * mu) - a * w) / a**2 - Y * w).sum(axis=0)
        terms += 0.495 * (w**2).sum(axis=0) / w.sum(axis=0)
        return terms + (exceeding * k / (1 + a * k)).sum(axis=0) > 0

    levels = intercepts(xp.maximum(Y.var(axis=0, ddof=1) - mean / n.mean(), 0) / mean**2)
    mu, log_a = n * xp.exp(levels), xp.zeros(len(genes))
    for halving in range(HALVINGS):
        log_a += xp.where(rises(xp.exp(log_a)), 6.0, -6.0) / 2**halving
    a = device.to_host(xp.where(log_a > -11.9, xp.exp(log_a), 0))
    trend = xp.asarray(dispersion_trend(a, device.to_host(levels)))
    theta = np.divide(1, a, out=np.full(len(a), np.inf), where=a > 0)
    return GeneFits(genes, theta, device.to_host(intercepts(trend)))
