"""The test of size factors on real data by Lun, Bach and Marioni (2016), which needs no truth.

Among cells of one type, good factors leave nothing in the genes' counts for other factors to
explain. So one set is the offset of a negative binomial model, and the other is its covariate.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtrc
from scipy.stats import false_discovery_control

from gpunorm.comparison.expression import FALSE_DISCOVERY_RATE

LEAST_MEAN, FEWEST_DETECTIONS, FEWEST_CELLS = 0.2, 5, 20
# For the score in `compare`, which is to take a fraction of a second.
MOST_CELLS, MOST_GENES = 500, 1000
MOST_STEPS, TOLERANCE = 50, 1e-3
LEAST_DISPERSION = 1e-6


@dataclass(frozen=True)
class OneType:
    """The cells and genes on which each method is tested against library size."""

    cells: np.ndarray
    #: Dense, for those cells and the tested genes.
    counts: np.ndarray
    totals: np.ndarray

    def scores(self, factors: np.ndarray) -> dict[str, float]:
        usable = (factors := factors[self.cells]) > 0
        counts, factors, totals = self.counts[usable], factors[usable], self.totals[usable]
        counts = counts[:, testable(counts)]
        if len(counts) < FEWEST_CELLS or not counts.size:
            return {}
        misfit = rejected_share(counts, factors, totals)
        switched = rejected_share(counts, totals, factors)
        return {"offset_misfit": misfit, "offset_gain": switched - misfit}


def largest_type(X: Any, own: np.ndarray, cells: pd.DataFrame, seed: int) -> OneType:
    """`cells` is as in `Details`, with labels."""
    rng, codes = np.random.default_rng(seed), cells["label"].cat.codes.to_numpy()
    chosen = rng.permutation(np.flatnonzero(codes == np.bincount(codes).argmax()))[:MOST_CELLS]
    genes = rng.permutation(np.flatnonzero(own & testable(X[chosen])))[:MOST_GENES]
    counts = X[chosen][:, genes].toarray().astype(np.float64)
    return OneType(chosen, counts, cells["library_size"].to_numpy()[chosen])


def testable(counts: Any) -> np.ndarray:
    """The mask of the genes with enough counts, for a dense or a sparse matrix."""
    totals, n_cells = (np.asarray(each.sum(axis=0)).ravel() for each in (counts, counts > 0))
    return (totals >= LEAST_MEAN * counts.shape[0]) & (n_cells >= FEWEST_DETECTIONS)


def rejected_share(counts: np.ndarray, offsets: np.ndarray, covariate: np.ndarray) -> float:
    """The share of genes that need the covariate. NaN if that is the same for all cells."""
    if np.ptp(np.log(covariate)) < 1e-9:
        return np.nan
    rates = false_discovery_control(covariate_p_values(counts, offsets, covariate))
    return float(np.mean(rates <= FALSE_DISCOVERY_RATE))


def covariate_p_values(
    counts: np.ndarray, offsets: np.ndarray, covariate: np.ndarray
) -> np.ndarray:
    """Each gene's likelihood ratio test, at its dispersion under the model with the covariate.
    Both sets of factors are positive, and enter as logarithms."""
    logs = np.log(covariate)
    design = np.column_stack([np.ones(len(logs)), (logs - logs.mean()) / logs.std()])
    start = np.outer(offsets, counts.sum(axis=0) / offsets.sum())
    full, dispersions = fit_means(counts, design, start)
    null, _ = fit_means(counts, design[:, :1], start, dispersions)
    widening = np.log1p(dispersions * full) - np.log1p(dispersions * null)
    gains = counts * np.log(full / null) - (counts + 1 / dispersions) * widening
    # The F distribution allows for the dispersion's own error, which matters among few cells.
    return fdtrc(1, len(counts) - 2, np.maximum(2 * gains.sum(axis=0), 0))


def fit_means(
    counts: np.ndarray, design: np.ndarray, start: np.ndarray, dispersions: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """By Newton's method. Unless they are given, the dispersions are fitted in turn with them."""
    means, (n_cells, n_terms) = start.copy(), design.shape
    pairs = (design[:, :, None] * design[:, None, :]).reshape(n_cells, -1)
    fitted = np.full(counts.shape[1], 0.1) if dispersions is None else dispersions.copy()
    active = np.arange(counts.shape[1])
    for _ in range(MOST_STEPS):
        y, mu, phi = counts[:, active], means[:, active], fitted[active]
        inflation = 1 + phi * mu
        hessians = (pairs.T @ (mu * (1 + phi * y) / inflation**2)).T.reshape(-1, n_terms, n_terms)
        gradients = (design.T @ ((y - mu) / inflation)).T[:, :, None]
        steps = np.linalg.solve(hessians + 1e-9 * np.eye(n_terms), gradients)[:, :, 0].T
        # Far from the optimum the likelihood is nearly straight, and a whole step would overshoot.
        changes = np.abs(steps).max(axis=0)
        means[:, active] = mu = mu * np.exp(design @ (steps / np.maximum(changes, 1)))
        if dispersions is None:
            fitted[active] = _nearer_dispersions(y, mu, phi, n_cells - n_terms)
            changes = np.maximum(changes, np.abs(fitted[active] - phi) / (phi + 0.01))
        if not (active := active[changes > TOLERANCE]).size:
            break
    return means, fitted


def _nearer_dispersions(
    counts: np.ndarray, means: np.ndarray, dispersions: np.ndarray, n_free: int
) -> np.ndarray:
    """A step towards those at which Pearson's statistic equals its degrees of freedom."""
    inflation = 1 + dispersions * means
    terms = (counts - means) ** 2 / (means * inflation)
    statistic, slope = terms.sum(axis=0), (terms * means / inflation).sum(axis=0)
    # Newton's step for the statistic's inverse, which is nearly straight in the dispersion.
    step = statistic * (statistic / n_free - 1) / np.maximum(slope, 1e-300)
    return np.maximum(dispersions + step, LEAST_DISPERSION)
