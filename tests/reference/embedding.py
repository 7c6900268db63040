"""The default embedding in plain NumPy, from its description in docs/contributing/algorithms.md."""

import numpy as np


def saturated(counts, sizes, ceilings):
    """Cells x genes. Sizes are relative to the median cell's, and may be cells x genes too."""
    own = np.maximum(sizes * ceilings, 1.001)
    return np.where(counts > 1, own * (1 - (1 - 1 / own) ** counts), counts) / sizes


def running_median(totals, ratios):
    ordered, reach = np.sort(totals), max(min(200, len(totals) // 4), 1)
    medians = {}
    for rank in [*range(0, len(totals), max(reach // 2, 1)), len(totals) - 1]:
        low, high = ordered[np.clip([rank - reach, rank + reach], 0, len(totals) - 1)]
        medians.setdefault(ordered[rank], np.median(ratios[(low <= totals) & (totals <= high)]))
    return np.interp(totals, list(medians), list(medians.values()))


def gene_terms(counts, sizes, batches=None):
    """Each gene's ceiling, weight and evidence; NaN for those without counts."""
    found, seen = np.full((3, counts.shape[1]), np.nan), counts.any(axis=0)
    counts, batches = counts[:, seen], np.zeros(len(counts)) if batches is None else batches
    levels, weights = counts.sum(axis=0) / sizes.sum(), np.minimum(sizes, 4)
    ceilings = 2 * levels + 4 + 10 * np.sqrt(levels)
    values = saturated(counts, sizes[:, None], ceilings)
    means, within, noisy_cells = np.average(values, axis=0, weights=weights), 0, 0
    for own in (batches == each for each in np.unique(batches)):
        centre = np.average(values[own], axis=0, weights=weights[own])
        within += weights[own] @ (values[own] - centre) ** 2
        noisy_cells += (1 - 1 / own.sum()) * (weights / sizes)[own].sum()
    slopes = 1 - means / ceilings
    ratios = within / (noisy_cells * -ceilings * np.log(slopes) * slopes**2)
    trend = np.maximum(running_median(counts.sum(axis=0), ratios), 1)
    evidence = (ratios / np.sqrt(trend) - 1) / np.sqrt(2 / len(counts) + 1 / (weights @ values))
    excess = np.maximum(ratios / trend, 1) ** 0.15
    found[:, seen] = ceilings, 1 / (trend * excess * np.sqrt(0.05 + means)), evidence
    return found


def typical(sizes, batches):
    batches = np.zeros(len(sizes)) if batches is None else batches
    medians = [np.quantile(sizes[batches == each], 0.5, method="higher") for each in batches]
    return min(np.median(sizes), np.quantile(medians, 0.1, method="lower"))


def embedding(counts, genes, n_comps, sizes=None, batches=None, factors=1):
    """Scores, loadings and variances, where every cell and chosen gene has counts.

    `factors` are cells x chosen genes.
    """
    totals = counts.sum(axis=1)
    sizes = totals if sizes is None else sizes
    sizes = sizes / typical(sizes, batches)
    ceilings, gene_weights, _ = gene_terms(counts, sizes, batches)[:, genes]
    values = saturated(counts[:, genes], sizes[:, None] * factors, ceilings) * gene_weights
    weights = np.where(sizes < 4, sizes, np.maximum(16 / sizes, 1))
    values -= np.average(values, axis=0, weights=weights)
    variances, axes = np.linalg.eigh(np.cov(values.T, aweights=weights, ddof=0))
    variances, loadings = variances[::-1], axes[:, ::-1][:, :n_comps]
    loadings = loadings * np.sign(loadings.max(axis=0) + loadings.min(axis=0))

    n_cells, n_genes = values.shape
    rank = min(n_genes, n_cells - 1)
    of_a_gene = variances[n_comps:rank].mean() * rank / n_genes
    noise = of_a_gene * (1 + np.sqrt(n_genes / n_cells)) ** 2
    shrunk = loadings * np.sqrt(np.maximum(1 - noise / variances[:n_comps], 0.1))
    shrunk *= (variances[0] / variances[:n_comps]) ** 0.15
    pull = np.minimum(sizes / min(100 / typical(totals, batches), 0.05), 1)
    return values @ shrunk * pull[:, None], loadings, variances[:n_comps]
