"""What BASiCS returns."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.fitted import Overall, PerCell, PerGene
from gpunorm.matrix import Matrix


@dataclass(frozen=True)
class BasicsFit:
    """Estimates are posterior medians, or the mode. They are NaN for what was not fitted.

    Only sampling gives an `_interval`, the two ends of the shortest one that holds 95% of the
    draws, and an `_ess`, the number of independent draws that the chain is worth.
    """

    #: Counts over phi nu, and spike-ins over nu: amounts, in the unit of the concentrations.
    normalized: Matrix
    #: Phi nu, scaled to average 1.
    size_factors: np.ndarray
    converged: Overall[bool]
    #: The centre of the prior of log mu.
    prior_log_mu: PerGene
    #: The gene's mean amount.
    mu: PerGene
    #: Its biological overdispersion.
    delta: PerGene
    #: The cell's mRNA content, which averages 1.
    phi: PerCell
    #: Its counts for each unit of amount.
    nu: PerCell
    #: The expected nu.
    s: PerCell
    phi_nu: PerCell
    #: Each batch's technical overdispersion, in the order of `batches`.
    theta: Overall[np.ndarray]
    batches: Overall[np.ndarray] | None = None

    mu_interval: PerGene | None = None
    delta_interval: PerGene | None = None
    phi_interval: PerCell | None = None
    nu_interval: PerCell | None = None
    s_interval: PerCell | None = None
    phi_nu_interval: PerCell | None = None
    theta_interval: Overall[np.ndarray] | None = None

    mu_ess: PerGene | None = None
    delta_ess: PerGene | None = None
    phi_ess: PerCell | None = None
    nu_ess: PerCell | None = None
    s_ess: PerCell | None = None
    phi_nu_ess: PerCell | None = None
    theta_ess: Overall[np.ndarray] | None = None

    #: By parameter, the largest split R-hat. It is near 1 where the parts of the chain agree.
    rhat: Overall[dict[str, float]] | None = None
