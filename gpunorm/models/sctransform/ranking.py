"""The variable genes."""

import numpy as np


def variable_genes(variances: np.ndarray, n_top_genes: int, names: np.ndarray) -> np.ndarray:
    """Best first, from samples x genes of residual variances, with NaN for dropped genes.

    Genes rank by how many samples have them among their own best, then by their median place in
    those samples, and then by name.
    """
    places = np.full(variances.shape, np.nan)
    for own, row in zip(places, variances, strict=True):
        best = np.argsort(-row, kind="stable")[: min(n_top_genes, np.isfinite(row).sum())]
        own[best] = np.arange(len(best))
    n_lists = np.isfinite(places).sum(axis=0)
    listed = np.flatnonzero(n_lists)
    order = np.lexsort([names[listed], median_of_samples(places)[listed], -n_lists[listed]])
    return listed[order[:n_top_genes]]


def median_of_samples(table: np.ndarray) -> np.ndarray:
    """For each gene, over the samples in which it is not NaN."""
    ordered, n_known = np.sort(table, axis=0), (~np.isnan(table)).sum(axis=0)
    genes = np.arange(table.shape[1])
    return (ordered[(n_known - 1) // 2, genes] + ordered[n_known // 2, genes]) / 2
