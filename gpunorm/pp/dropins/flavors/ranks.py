"""Joins the batches' rankings of the genes."""

import numpy as np


def ranks_among_top(variances: np.ndarray, n_top: int) -> tuple[np.ndarray, np.ndarray]:
    """From batches x genes: in how many a gene is among the top, and its median rank in those."""
    ranks = np.argsort(np.argsort(-variances, kind="stable"))
    n_batches = (ranks < n_top).sum(axis=0)
    median_ranks = np.full(ranks.shape[1], np.nan, np.float32)
    among_top = np.where(ranks < n_top, ranks, np.nan)
    median_ranks[n_batches > 0] = np.nanmedian(among_top[:, n_batches > 0], axis=0)
    return n_batches, median_ranks


def first_by(n_top: int, *keys: np.ndarray) -> np.ndarray:
    """The mask of the genes with the lowest keys, of which the first counts most. NaN is last."""
    chosen = np.zeros(len(keys[0]), bool)
    chosen[np.lexsort(keys[::-1])[:n_top]] = True
    return chosen
