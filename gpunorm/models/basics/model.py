"""The data, priors and parameters of the model."""

from dataclasses import dataclass

import numpy as np

from gpunorm.models.basics.likelihood import Likelihood
from gpunorm.stats.density import density_mode

#: Of the normal priors of log mu and log delta.
PRIOR_VARIANCE = 0.5


@dataclass(frozen=True)
class Model:
    likelihood: Likelihood
    #: Each cell's spike-in counts, added up.
    spike_totals: np.ndarray
    #: The amount of all spike-ins that went into a cell.
    spike_amount: float
    #: Each cell's batch, numbered from 0 without gaps.
    batches: np.ndarray
    #: The centres of the priors of log mu.
    prior_log_mu: np.ndarray

    def gene_prior(self, log_mu: np.ndarray, log_delta: np.ndarray) -> np.ndarray:
        return -((log_mu - self.prior_log_mu) ** 2 + log_delta**2) / (2 * PRIOR_VARIANCE)

    def spike_terms(self, log_nu: np.ndarray) -> np.ndarray:
        return self.spike_totals * log_nu - self.spike_amount * np.exp(log_nu)

    def by_batch(self, per_cell: np.ndarray) -> np.ndarray:
        return np.bincount(self.batches, per_cell)


@dataclass(frozen=True)
class Point:
    """Values of the parameters, but for s. A cell's size is phi nu."""

    log_mu: np.ndarray
    log_delta: np.ndarray
    log_size: np.ndarray
    log_nu: np.ndarray
    log_theta: np.ndarray

    @property
    def log_phi(self) -> np.ndarray:
        return self.log_size - self.log_nu

    def rescaled(self, log_mean: float = 0) -> "Point":
        """The point with the same expected counts at which phi has the given mean."""
        shift = np.log(np.exp(self.log_phi).mean()) - log_mean
        return Point(
            self.log_mu + shift, self.log_delta, self.log_size - shift, self.log_nu, self.log_theta
        )

    def logarithms(self, s: np.ndarray) -> dict[str, np.ndarray]:
        """Of everything that is reported, by name."""
        by_gene = {"mu": self.log_mu, "delta": self.log_delta}
        by_cell = {"phi": self.log_phi, "nu": self.log_nu, "s": np.log(s), "phi_nu": self.log_size}
        return by_gene | by_cell | {"theta": self.log_theta}


def prior_centres(counts: np.ndarray, factors: np.ndarray, capture: np.ndarray) -> np.ndarray:
    """Empirical centres for log mu, from genes x cells counts, pooled factors and rough nu."""
    means = np.einsum("gj,j->g", counts, 1 / factors) / len(factors)
    means = np.maximum(means, means[means > 0].min())
    typical = max(density_mode(capture, 3), capture.min())  # a coarse grid can put it below 0
    return np.log(means / typical) - PRIOR_VARIANCE / 2


def starting_point(model: Model, factors: np.ndarray) -> Point:
    log_nu = np.log(model.spike_totals / model.spike_amount)
    log_mu = np.log((model.likelihood.gene_totals + 1) / factors.sum())
    log_theta = np.zeros(model.batches.max() + 1)
    return Point(log_mu, np.zeros(len(log_mu)), np.log(factors), log_nu, log_theta).rescaled()
