"""The mode of the posterior in log coordinates, with s integrated out."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from gpunorm.models.basics import capture
from gpunorm.models.basics.model import PRIOR_VARIANCE, Model, Point

# The Bessel function has no closed derivative in its order, so differences stand in.
DIFFERENCE = 1e-3
MOST_ROUNDS, STEPS_PER_ROUND = 30, 20
#: The distance from the mode that is sought, and the one that will do where rounding stops the
#: search first. Both are in standard deviations of the posterior.
CLOSE, CLOSE_ENOUGH = 0.005, 0.1
# How far a logarithm may move in one round, which keeps trial points from overflowing.
REACH = 4.0


@dataclass(frozen=True)
class Mode:
    point: Point
    #: Each parameter's precision near the mode, given all others.
    precision: Point
    #: The entry of the precision matrix between each gene's log mu and log delta.
    coupling: np.ndarray
    converged: bool


def find_mode(model: Model, point: Point) -> Mode:
    """Rounds of quasi-Newton steps, each in units of the standard deviations where it starts."""
    for rounds_left in range(MOST_ROUNDS, -1, -1):
        precision, coupling = _precision(model, point)
        units = _flat(precision) ** -0.5
        distance = np.abs(units * _flat(log_posterior(model, point)[1])).max()
        if distance <= CLOSE or not rounds_left or (higher := _climb(model, point, units)) is None:
            break
        point = higher
    return Mode(point, precision, coupling, bool(distance <= CLOSE_ENOUGH))


def _climb(model: Model, start: Point, units: np.ndarray) -> Point | None:
    """A higher point, if one can be found."""
    origin, ends = _flat(start), np.cumsum([len(part) for part in vars(start).values()])[:-1]

    def point_at(steps: np.ndarray) -> Point:
        moves = REACH * np.tanh(units * steps / REACH)
        return Point(*np.split(origin + moves, ends)).rescaled()

    def objective(steps: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = log_posterior(model, point_at(steps))
        return -value, -units * _flat(slopes) * (1 - np.tanh(units * steps / REACH) ** 2)

    options = {"maxiter": STEPS_PER_ROUND, "gtol": CLOSE / 2, "ftol": 0}
    found = minimize(objective, np.zeros(len(origin)), jac=True, method="L-BFGS-B", options=options)
    return point_at(found.x) if found.nit else None


def _flat(point: Point) -> np.ndarray:
    return np.concatenate(list(vars(point).values()))


def log_posterior(model: Model, point: Point) -> tuple[float, Point]:
    """Its value where phi averages 1, and its gradient when every move is `rescaled` to that."""
    value, slopes = model.likelihood.value_and_gradient(
        point.log_mu, point.log_delta, point.log_size
    )
    log_theta, theta = point.log_theta[model.batches], np.exp(point.log_theta)
    by_cell = model.spike_terms(point.log_nu) + capture.log_density(point.log_nu, log_theta)
    value += model.gene_prior(point.log_mu, point.log_delta).sum()
    value += (by_cell + point.log_phi).sum() + (point.log_theta - theta).sum()

    def capture_slope(nu_step: float, theta_step: float) -> np.ndarray:
        above = capture.log_density(point.log_nu + nu_step, log_theta + theta_step)
        below = capture.log_density(point.log_nu - nu_step, log_theta - theta_step)
        return (above - below) / (2 * DIFFERENCE)

    pulls = (model.prior_log_mu - point.log_mu) / PRIOR_VARIANCE
    # A larger phi makes all others smaller, and every mu larger.
    phi = 1 + np.exp(point.log_phi) * (pulls.sum() / len(by_cell) - 1)
    spikes = model.spike_totals - model.spike_amount * np.exp(point.log_nu)
    return value, Point(
        slopes.mu + pulls,
        slopes.delta - point.log_delta / PRIOR_VARIANCE,
        slopes.size + phi,
        spikes + capture_slope(DIFFERENCE, 0) - phi,
        model.by_batch(capture_slope(0, DIFFERENCE)) + 1 - theta,
    )


def _precision(model: Model, point: Point) -> tuple[Point, np.ndarray]:
    """Kept positive definite, which away from the mode it need not be."""
    bends, coupling = model.likelihood.curvature(point.log_mu, point.log_delta, point.log_size)
    mu = bends.mu + 1 / PRIOR_VARIANCE
    delta = np.maximum(bends.delta + 1 / PRIOR_VARIANCE, 0.5 / PRIOR_VARIANCE)
    limit = 0.9 * np.sqrt(mu * delta)

    phi = np.exp(point.log_phi)
    n_cells, pulls = len(phi), (model.prior_log_mu - point.log_mu) / PRIOR_VARIANCE
    through_phi = np.maximum(phi * (1 - pulls.sum() / n_cells), 0)
    through_phi += len(mu) / PRIOR_VARIANCE * (phi / n_cells) ** 2
    nu = model.spike_amount * np.exp(point.log_nu) + through_phi

    below, at, above = (
        model.by_batch(capture.log_density(point.log_nu, point.log_theta[model.batches] + step))
        for step in (-0.1, 0, 0.1)
    )
    theta = np.maximum((2 * at - below - above) / 0.1**2, 0) + np.exp(point.log_theta)
    precision = Point(mu, delta, bends.size + through_phi, nu, np.maximum(theta, 0.5))
    return precision, np.clip(coupling, -limit, limit)
