"""Counts drawn from the GLM-PCA model itself."""

from types import SimpleNamespace

import numpy as np


def planted(n_cells=200, n_genes=100, n_comps=2, *, theta=None, n_batches=1, n_covariates=0):
    rng = np.random.default_rng(0)
    sizes, batch = rng.lognormal(0, 0.4, n_cells), np.arange(n_cells) % n_batches
    covariates = rng.normal(5, 3, (n_cells, n_covariates))
    truth = SimpleNamespace(
        sizes=sizes,
        batch=batch,
        covariates=covariates,
        factors=rng.normal(size=(n_cells, n_comps)),
        loadings=rng.normal(0, 0.4, (n_genes, n_comps)),
        intercepts=rng.normal(1, 0.7, (n_batches, n_genes)),
        coefficients=rng.normal(0, 0.08, (n_genes, n_covariates)),
    )
    log_means = truth.intercepts[batch] + truth.factors @ truth.loadings.T
    means = sizes[:, None] * np.exp(log_means + covariates @ truth.coefficients.T)
    if theta is not None:
        means = means * rng.gamma(theta, 1 / np.asarray(theta), means.shape)
    return rng.poisson(means), truth


def fitted_means(result, sizes, batch=0, covariates=None, scores=None):
    scores = result.scores if scores is None else scores
    log_means = result.intercepts + result.batch_effects[batch] + scores @ result.loadings.T
    if covariates is not None:
        log_means += covariates @ result.coefficients.T
    return sizes[:, None] * np.exp(log_means)
