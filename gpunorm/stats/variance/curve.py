"""The rise and fall of the variance of log counts with their mean: a m / (m^p + b)."""

from collections.abc import Callable

import numpy as np

N_STARTS, MOST_GENES_FOR_SLOPE = 10, 100
MOST_STEPS, SMALLEST_STEP = 500, 1 / 1024
DIFFERENCE_STEP, TOLERANCE, RANK_TOLERANCE = 1.5e-8, 1e-5, 1e-7


def curve(means: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """The parameters are log a, log b and log(p - 1)."""
    with np.errstate(over="ignore", invalid="ignore"):  # a steep curve is 0 at large means
        a, b, excess = np.exp(parameters)
        return a * means / (means ** (1 + excess) + b)


def fit_curve(means: np.ndarray, variances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By weighted least squares. Where that fails the start serves, since a lowess follows."""
    start, roots = starting_curve(means, variances), np.sqrt(weights)
    fitted = _gauss_newton(lambda each: roots * curve(means, each), roots * variances, start)
    return start if fitted is None else fitted


def starting_curve(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The best on a grid, among those that leave the origin as the lowest genes do."""
    n_lowest = max(1, min(MOST_GENES_FOR_SLOPE, len(means) // 10))
    lowest = np.argsort(means, kind="stable")[:n_lowest]
    slope = means[lowest] @ variances[lowest] / (means[lowest] @ means[lowest])
    grid = [
        np.log([slope * b, b, max(p - 1, 1e-8)])
        for b in np.logspace(-5, 5, N_STARTS, base=2)
        for p in np.logspace(0, 10, N_STARTS, base=2)
    ]
    return min(grid, key=lambda each: np.sum((variances - curve(means, each)) ** 2))


def _gauss_newton(
    model: Callable[[np.ndarray], np.ndarray], observed: np.ndarray, parameters: np.ndarray
) -> np.ndarray | None:
    """It gives up where R's does: a better optimizer would give another trend than scran's."""
    factor, fitted = 1.0, model(parameters)
    for _ in range(MOST_STEPS):
        shifts = DIFFERENCE_STEP * np.where(parameters == 0, 1, np.abs(parameters))
        jacobian = np.transpose([model(parameters + each) - fitted for each in np.diag(shifts)])
        if not np.isfinite(jacobian := jacobian / shifts).all():
            return None
        basis, triangle = np.linalg.qr(jacobian)
        if (np.abs(np.diag(triangle)) <= RANK_TOLERANCE * np.linalg.norm(jacobian, axis=0)).any():
            return None
        residuals = observed - fitted
        within = basis.T @ residuals
        if np.linalg.norm(within) <= TOLERANCE * np.linalg.norm(residuals - basis @ within):
            return parameters
        step = np.linalg.solve(triangle, within)
        while True:
            fitted = model(parameters + factor * step)
            if factor < SMALLEST_STEP or not np.isfinite(fitted).all():
                return None
            if np.linalg.norm(observed - fitted) <= np.linalg.norm(residuals):
                break
            factor /= 2
        parameters, factor = parameters + factor * step, min(2 * factor, 1)
    return None
