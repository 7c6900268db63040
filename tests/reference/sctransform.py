"""sctransform on dense arrays, with sums over every cell."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma


def intercept(y, n, a):
    return brentq(lambda b: ((y - n * np.exp(b)) / (1 + a * n * np.exp(b))).sum(), -30, 5)


def dispersion(y, n):
    """Of a gene whose likelihood has its only maximum between 1e-4 and 1e4."""
    mu = n * np.exp(intercept(y, n, max(0, (y.var(ddof=1) - y.mean() / n.mean()) / y.mean() ** 2)))

    def score(a):
        w, rising = mu / (1 + a * mu), (y - (digamma(y + 1 / a) - digamma(1 / a)) / a) / a
        terms = rising - y * w + (np.log1p(a * mu) - a * w) / a**2
        return terms.sum() + 0.495 * (w**2).sum() / w.sum()

    return brentq(score, 1e-4, 1e4, xtol=1e-14) if score(1e-4) > 0 else 0


def residuals(X, theta, intercepts, floor, clip):
    """0 for dropped genes."""
    mu = X.sum(axis=1, keepdims=True) * np.exp(intercepts)
    found = (X - mu) / np.sqrt(np.maximum(mu + mu**2 / theta, floor))
    return np.nan_to_num(found.clip(-clip, clip))
