"""The log-likelihood of a constant share, which depends on the genes' totals alone."""

import numpy as np
from scipy.special import xlog1py, xlogy


def null_log_likelihood(gene_totals: np.ndarray, total: float, binomial: bool) -> np.ndarray:
    """Up to the constant that the saturated log-likelihood leaves out too."""
    if total == 0:
        return np.zeros(len(gene_totals))
    shares = np.minimum(gene_totals / total, 1)
    seen = xlogy(gene_totals, shares)
    return seen + xlog1py(total * (1 - shares), -shares) if binomial else seen
