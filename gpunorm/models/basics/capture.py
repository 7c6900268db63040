"""The capture of molecules: nu ~ Gamma(1 / theta, mean s), with s ~ Exponential(1).

Given nu and theta, s has a generalized inverse Gaussian distribution.
"""

import numpy as np
from numpy.polynomial.polynomial import polyval2d
from scipy.special import gammaln, kve

# From this order on the Bessel function can overflow, and its expansion is good to 1e-9.
LARGE_ORDER = 30
# Of the uniform expansion for large orders: row k holds (-1)^k u_k(p) / p^k, in powers of p^2.
DEBYE_TERMS = np.array(
    [
        [1, 0, 0, 0, 0],
        [-3, 5, 0, 0, 0],
        [81, -462, 385, 0, 0],
        [-30375, 369603, -765765, 425425, 0],
        [4465125, -94121676, 349922430, -446185740, 185910725],
    ]
) / np.array([[1], [24], [1152], [414720], [39813120]])


def log_density(log_nu: np.ndarray, log_theta: np.ndarray) -> np.ndarray:
    """The log density of log nu given theta, with s integrated out."""
    shape, log_rate = np.exp(-log_theta), log_nu - log_theta
    bessel = _log_bessel_k(np.abs(1 - shape), 2 * np.exp(log_rate / 2))
    return np.log(2) + (1 + shape) / 2 * log_rate - gammaln(shape) + bessel


def _log_bessel_k(order: np.ndarray, z: np.ndarray) -> np.ndarray:
    result, large = np.empty(len(z)), order >= LARGE_ORDER
    result[~large] = np.log(kve(order[~large], z[~large])) - z[~large]
    if large.any():
        result[large] = _debye_expansion(order[large], z[large])
    return result


def _debye_expansion(order: np.ndarray, z: np.ndarray) -> np.ndarray:
    radius = np.hypot(order, z)
    series = polyval2d(1 / radius, (order / radius) ** 2, DEBYE_TERMS)
    exponent = order * np.log((order + radius) / z) - radius
    return exponent + np.log(series * np.sqrt(np.pi / (2 * radius)))


def modal_s(log_nu: np.ndarray, log_theta: np.ndarray) -> np.ndarray:
    """The s at which the density of log s, given nu and theta, is highest."""
    power, rate = 1 - np.exp(-log_theta), np.exp(log_nu - log_theta)
    larger = (np.abs(power) + np.sqrt(power**2 + 4 * rate)) / 2
    return np.where(power > 0, larger, rate / larger)


def draw_s(log_nu: np.ndarray, log_theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Exact draws given nu and theta.

    The log density of log s is concave, so a flat top and two tangents bound it for rejection.
    """
    mode = modal_s(log_nu, log_theta)
    inverse = np.exp(log_nu - log_theta) / mode
    steps, waiting = np.empty(len(mode)), np.arange(len(mode))
    while waiting.size:
        step, accepted = _try_steps(mode[waiting], inverse[waiting], rng)
        steps[waiting] = step
        waiting = waiting[~accepted]
    return mode * np.exp(steps)


def _try_steps(
    up: np.ndarray, down: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Steps t from the mode, where the log density is lower by `fall(t)`, and which to keep."""

    def fall(t: np.ndarray) -> np.ndarray:
        return up * (np.expm1(t) - t) + down * (np.expm1(-t) + t)

    width = np.arccosh(1 + 1 / (up + down))
    edges = np.stack([-width, width])
    slopes = up * np.expm1(edges) - down * np.expm1(-edges)
    # The flat top ends where the tangents at the edges reach it.
    left, right = edges - fall(edges) / slopes
    place = rng.uniform(left + 1 / slopes[0], right + 1 / slopes[1])
    depth, slack = rng.standard_exponential((2, len(up)))
    top = np.clip(place, left, right)
    depth *= top != place
    step = top + depth / np.where(place < left, slopes[0], slopes[1])
    with np.errstate(over="ignore"):
        return step, fall(step) - depth <= slack
