"""The variance that a gene of a given mean has without any biology: scran's `fitTrendVar`."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.stats.variance.curve import curve, fit_curve
from gpunorm.stats.variance.lowess import weighted_lowess
from gpunorm.stats.variance.weights import density_weights, weighted_median

LEAST_MEAN, LEAST_VARIANCE, FEWEST_GENES = 0.1, 1e-8, 4
#: Turns a median absolute deviation into a normal distribution's standard deviation.
MAD_TO_SD = 1.4826
# A trend through a handful of genes can meet most of them exactly.
LEAST_SPREAD = 1e-8


@dataclass(frozen=True)
class Trend:
    #: Its value for each gene.
    variances: np.ndarray
    #: The robust standard deviation of the genes' ratios to it.
    spread: float


def fit_trend(means: np.ndarray, variances: np.ndarray, place: str = "") -> Trend:
    """A curve, times a lowess of what the curve leaves. `place` is for the message."""
    used = np.flatnonzero((means >= LEAST_MEAN) & (variances > LEAST_VARIANCE))
    if len(used) < FEWEST_GENES:
        raise InputError(
            f"A trend needs at least {FEWEST_GENES} genes that vary and have a mean log2 value of "
            f"{LEAST_MEAN} or more, and there are {len(used)}{place}. For so few genes or counts, "
            "choose genes with gpunorm.pp.highly_deviant_genes."
        )
    used = used[np.argsort(means[used], kind="stable")]
    x, y = means[used], variances[used]
    weights = density_weights(x)
    shape = curve(means, fit_curve(x, y, weights))
    if shape[used].min() < LEAST_VARIANCE**2:  # a curve that has fallen to 0 cannot be corrected
        shape = np.minimum(means / x[0], 1)
    unscaled = shape * np.exp(
        np.interp(means, x, weighted_lowess(x, np.log(y / shape[used]), weights))
    )
    ratios = y / unscaled[used]
    scale = weighted_median(ratios, weights)
    spread = MAD_TO_SD * weighted_median(np.abs(ratios / scale - 1), weights)
    return Trend(scale * unscaled, max(spread, LEAST_SPREAD))
