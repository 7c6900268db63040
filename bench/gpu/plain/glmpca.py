"""Poisson GLM-PCA by alternating Newton steps on dense matrices, with gpunorm's objective."""

import numpy as np

from bench.gpu.plain.count_models import principal_components
from bench.gpu.plain.rows import dense_columns, totals_of

PENALTY, TOLERANCE, MOST_SWEEPS = 1.0, 3e-5, 200


def fit(xp, X, genes, n_comps):
    """The cells' factors, the genes' intercepts and factors, and the deviance."""
    totals, Y = totals_of(xp, X).astype(np.float32), dense_columns(xp, X, xp.asarray(genes))
    Y = Y[:, xp.flatnonzero(Y.sum(axis=0))]
    offsets, shares = xp.log(totals)[:, None], Y.sum(axis=0) / totals.sum()
    excess = xp.log1p(Y) - xp.log1p(totals[:, None] * shares)
    scores, variances = principal_components(xp, excess - excess.mean(axis=0), n_comps)
    U = scores / ((variances * len(Y)) ** 0.25).astype(np.float32)
    del excess
    V = xp.zeros((len(shares), 1 + n_comps), np.float32)
    V[:, 0] = xp.log(shares)
    penalties = xp.asarray([0] + [PENALTY] * n_comps, np.float32)
    saturated, previous = float((Y - Y * xp.log(Y + 1e-30)).sum(dtype=np.float64)), np.inf
    for _ in range(MOST_SWEEPS):
        design = xp.concatenate([xp.ones_like(offsets), U], axis=1)
        V, _ = _improve(xp, Y.T, offsets.T, V, design, penalties)
        U, values = _improve(xp, Y, offsets + V[:, 0], U, V[:, 1:], penalties[1:])
        objective = float(values.sum() + PENALTY / 2 * (V[:, 1:] ** 2).sum()) - saturated
        if previous - objective <= TOLERANCE * objective:
            break
        previous = objective
    penalty = PENALTY / 2 * ((U**2).sum() + (V[:, 1:] ** 2).sum())
    return U, V, 2 * (objective - penalty.astype(np.float64)).reshape(1)


def _improve(xp, Y, offsets, own, design, penalties):
    """A Newton step for each row of `own`, halved where it goes uphill; and their objectives."""

    def objectives(own):
        log_means = xp.minimum(offsets + own @ design.T, 30)
        means = xp.exp(log_means)
        losses = (means - Y * log_means).sum(axis=1, dtype=np.float64)
        return losses + (penalties * own**2).sum(axis=1) / 2, means

    size = own.shape[1]
    values, means = objectives(own)
    pairs = (design[:, :, None] * design[:, None]).reshape(-1, size**2)
    information = (means @ pairs).reshape(-1, size, size) + xp.diag(penalties + 1e-4)
    gradients = (Y - means) @ design - penalties * own
    del means
    steps = xp.linalg.solve(information, gradients[:, :, None])[:, :, 0]
    for _ in range(8):
        trial = objectives(own + steps)[0]
        uphill = ~(trial <= values + 1e-6 * xp.abs(values))
        if not bool(uphill.any()):
            break
        steps = xp.where(uphill[:, None], steps / 2, steps)
    return xp.where(uphill[:, None], own, own + steps), xp.where(uphill, values, trial)
