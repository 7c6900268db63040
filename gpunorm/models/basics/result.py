"""What BASiCS returns."""

from dataclasses import dataclass

import numpy as np

from gpunorm.matrix import View
from gpunorm.stats.fit import FactorAndValueFit, InObs, InUns, InVar


@dataclass(frozen=True)
class BasicsFit(FactorAndValueFit):
    """Estimates are posterior medians, or the mode. They are NaN for what was not fitted.

    Only sampling gives an `_interval`, the two ends of the shortest one that holds 95% of the
    draws, and an `_ess`, the number of independent draws that the chain is worth.
    """

    #: Counts over phi nu, and spike-ins over nu: amounts, in the unit of the concentrations.
    normalized: View
    #: Phi nu, scaled to average 1.
    size_factors: np.ndarray
    converged: InUns[bool]
    #: The centre of the prior of log mu.
    prior_log_mu: InVar
    #: The gene's mean amount.
    mu: InVar
    #: Its biological overdispersion.
    delta: InVar
    #: The cell's mRNA content, which averages 1.
    phi: InObs
    #: Its counts for each unit of amount.
    nu: InObs
    #: The expected nu.
    s: InObs
    phi_nu: InObs
    #: Each batch's technical overdispersion, in the order of `batches`.
    theta: InUns[np.ndarray]
    batches: InUns[np.ndarray] | None = None

    mu_interval: InVar | None = None
    delta_interval: InVar | None = None
    phi_interval: InObs | None = None
    nu_interval: InObs | None = None
    s_interval: InObs | None = None
    phi_nu_interval: InObs | None = None
    theta_interval: InUns[np.ndarray] | None = None

    mu_ess: InVar | None = None
    delta_ess: InVar | None = None
    phi_ess: InObs | None = None
    nu_ess: InObs | None = None
    s_ess: InObs | None = None
    phi_nu_ess: InObs | None = None
    theta_ess: InUns[np.ndarray] | None = None

    #: By parameter, the largest split R-hat. It is near 1 where the parts of the chain agree.
    rhat: InUns[dict[str, float]] | None = None
