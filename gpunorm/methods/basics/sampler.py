"""The posterior's mode, and a Metropolis-within-Gibbs sampler that moves all genes, then all cells.

The constraint that phi averages 1 would tie the cells together. But phi times an independent
Gamma(n, n) variable is a set of independent Exponential(1) variables. So each sweep draws that
multiplier, divides mu by it, moves every cell on its own, and scales back. Cells then meet only in
the prior of mu, through the sum of phi, which `_accept_in_turn` keeps track of.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from gpunorm.base.progress import progress
from gpunorm.device import kernel
from gpunorm.methods.basics.model import (
    PRIOR_VARIANCE,
    Model,
    Point,
    capture_log_density,
    draw_s,
    modal_s,
)

# Steps in nu cost next to nothing, and a few let the cells' common level move freely.
NU_STEPS = 3
# Few degrees of freedom, since theta and shallow cells have tails toward 0 in which to get stuck.
LONG_TAILS = 4
# Below this the prior has no mass to speak of, and the likelihood is lost in rounding.
LOWEST_LOG_DELTA = -20
#: The share of proposals that step from the present value, while tuning and afterwards.
WALKS_IN_BURN_IN, WALKS = 0.4, 0.1

# The Bessel function has no closed derivative in its order, so differences stand in.
DIFFERENCE = 1e-3
MOST_ROUNDS, STEPS_PER_ROUND = 30, 20
#: The distance from the mode that is sought, and the one that will do where rounding stops the
#: search first. Both are in standard deviations of the posterior.
CLOSE, CLOSE_ENOUGH = 0.005, 0.1
# How far a logarithm may move in a round of that search, so that no trial point overflows.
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
    """The mode in log coordinates, with s integrated out, by rounds of quasi-Newton steps.

    Each round works in units of the standard deviations where it starts.
    """
    for rounds_left in range(MOST_ROUNDS, -1, -1):
        precision, coupling = _precision(model, point)
        units = _flat(precision) ** -0.5
        distance = np.abs(units * _flat(_log_posterior(model, point)[1])).max()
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
        value, slopes = _log_posterior(model, point_at(steps))
        return -value, -units * _flat(slopes) * (1 - np.tanh(units * steps / REACH) ** 2)

    options = {"maxiter": STEPS_PER_ROUND, "gtol": CLOSE / 2, "ftol": 0}
    found = minimize(objective, np.zeros(len(origin)), jac=True, method="L-BFGS-B", options=options)
    return point_at(found.x) if found.nit else None


def _flat(point: Point) -> np.ndarray:
    return np.concatenate(list(vars(point).values()))


def _log_posterior(model: Model, point: Point) -> tuple[float, Point]:
    """The log posterior where phi averages 1, and its gradient if moves are `rescaled` to that."""
    value, slopes = model.likelihood.value_and_gradient(point)
    log_theta, theta = point.log_theta[model.batches], np.exp(point.log_theta)
    by_cell = model.spike_terms(point.log_nu) + capture_log_density(point.log_nu, log_theta)
    value += model.gene_prior(point).sum()
    value += (by_cell + point.log_phi).sum() + (point.log_theta - theta).sum()

    def capture_slope(nu_step: float, theta_step: float) -> np.ndarray:
        above = capture_log_density(point.log_nu + nu_step, log_theta + theta_step)
        below = capture_log_density(point.log_nu - nu_step, log_theta - theta_step)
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
    """The precisions and couplings of `Mode`, kept positive definite away from the mode too."""
    bends, coupling = model.likelihood.curvature(point)
    mu = bends.mu + 1 / PRIOR_VARIANCE
    delta = np.maximum(bends.delta + 1 / PRIOR_VARIANCE, 0.5 / PRIOR_VARIANCE)
    limit = 0.9 * np.sqrt(mu * delta)

    phi = np.exp(point.log_phi)
    n_cells, pulls = len(phi), (model.prior_log_mu - point.log_mu) / PRIOR_VARIANCE
    through_phi = np.maximum(phi * (1 - pulls.sum() / n_cells), 0)
    through_phi += len(mu) / PRIOR_VARIANCE * (phi / n_cells) ** 2
    nu = model.spike_amount * np.exp(point.log_nu) + through_phi

    below, at, above = (
        model.by_batch(capture_log_density(point.log_nu, point.log_theta[model.batches] + step))
        for step in (-0.1, 0, 0.1)
    )
    theta = np.maximum((2 * at - below - above) / 0.1**2, 0) + np.exp(point.log_theta)
    precision = Point(mu, delta, bends.size + through_phi, nu, np.maximum(theta, 0.5))
    return precision, np.clip(coupling, -limit, limit)


def sample(
    model: Model, mode: Mode, n_draws: int, burn_in: int, thin: int, rng: np.random.Generator
) -> Iterator[tuple[Point, np.ndarray]]:
    """Draws from the posterior, each with its s."""
    chain = Chain(model, mode, rng)
    with progress("Sampling", burn_in + n_draws * thin, "sweeps") as advance:

        def run(n_sweeps: int) -> None:
            for _ in range(n_sweeps):
                chain.sweep()
                advance(1)

        run(burn_in // 4)
        chain.tune(last=False)
        run(burn_in - burn_in // 4)
        chain.tune(last=True)
        for _ in range(n_draws):
            run(thin)
            yield chain.point, chain.s


class Chain:
    def __init__(self, model: Model, mode: Mode, rng: np.random.Generator) -> None:
        self._model, self._rng, self._mode = model, rng, mode.point
        self.point = point = mode.point
        self.s = modal_s(point.log_nu, point.log_theta[model.batches])
        self._dispersion_terms = model.likelihood.dispersion_terms(point.log_delta)

        precision = mode.precision
        pairs = np.array([[precision.log_mu, mode.coupling], [mode.coupling, precision.log_delta]])
        self._genes = Proposal(np.stack([point.log_mu, point.log_delta]), pairs.transpose(2, 0, 1))
        self._sizes = Proposal(point.log_size[None], precision.log_size[:, None, None], LONG_TAILS)
        self._nus = Proposal(point.log_nu[None], precision.log_nu[:, None, None], LONG_TAILS)
        of_thetas = precision.log_theta[:, None, None]
        self._thetas = Proposal(point.log_theta[None], of_thetas, LONG_TAILS)
        self._gene_weights = precision.log_mu / precision.log_mu.sum()
        self._cell_weights = precision.log_size / precision.log_size.sum()

    def tune(self, *, last: bool) -> None:
        for proposal in self._genes, self._sizes, self._nus, self._thetas:
            proposal.tune(last=last)

    def sweep(self) -> None:
        self._move_genes()
        self._move_theta_and_s()
        n_cells = len(self.s)
        self.point = self.point.rescaled(np.log(self._rng.gamma(n_cells) / n_cells))
        self._move_sizes()
        for _ in range(NU_STEPS):
            self._move_nu()
        self.point = self.point.rescaled()

    def _move_genes(self) -> None:
        model, point = self._model, self.point
        old = np.stack([point.log_mu, point.log_delta])
        offset = (self._cell_weights * (self._mode.log_size - point.log_size)).sum()
        new, thresholds = self._genes.draw(old, offset, self._rng)
        points = point, replace(point, log_mu=new[0], log_delta=new[1])
        before, after = (model.likelihood.mean_terms(at) + model.gene_prior(at) for at in points)
        dispersion_terms = model.likelihood.dispersion_terms(new[1])
        accepted = after + dispersion_terms - before - self._dispersion_terms > thresholds
        accepted &= new[1] > LOWEST_LOG_DELTA
        self._dispersion_terms[accepted] = dispersion_terms[accepted]
        log_mu, log_delta = np.where(accepted, new, old)
        self.point = replace(point, log_mu=log_mu, log_delta=log_delta)

    def _move_theta_and_s(self) -> None:
        """Theta moves with s integrated out, since many s would pin it down."""
        model, point = self._model, self.point
        (new,), thresholds = self._thetas.draw(point.log_theta[None], 0, self._rng)
        before, after = (
            model.by_batch(capture_log_density(point.log_nu, log_theta[model.batches]))
            + (log_theta - np.exp(log_theta))
            for log_theta in (point.log_theta, new)
        )
        log_theta = np.where(after - before > thresholds, new, point.log_theta)
        self.point = replace(point, log_theta=log_theta)
        self.s = draw_s(point.log_nu, log_theta[model.batches], self._rng)

    def _move_sizes(self) -> None:
        likelihood, point = self._model.likelihood, self.point
        offset = (self._gene_weights * (self._mode.log_mu - point.log_mu)).sum()
        (new,), thresholds = self._sizes.draw(point.log_size[None], offset, self._rng)
        gains = likelihood.cell_changes(point, new)
        accepted = self._accept(new - point.log_nu, gains - thresholds)
        self.point = replace(point, log_size=np.where(accepted, new, point.log_size))

    def _move_nu(self) -> None:
        """Moves nu at fixed sizes, so that phi moves the other way and the genes have no say."""
        model, point = self._model, self.point
        shape = np.exp(-point.log_theta)[model.batches]
        (new,), thresholds = self._nus.draw(point.log_nu[None], 0, self._rng)
        before, after = (
            model.spike_terms(log_nu) + shape * (log_nu - np.exp(log_nu) / self.s)
            for log_nu in (point.log_nu, new)
        )
        accepted = self._accept(point.log_size - new, after - before - thresholds)
        self.point = replace(point, log_nu=np.where(accepted, new, point.log_nu))

    def _accept(self, log_phi: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Which cells take a new phi, given their margins without the priors of phi and mu."""
        point, centres = self.point, self._model.prior_log_mu
        old = np.exp(point.log_phi)
        changes = np.exp(log_phi) - old
        margins = margins + (log_phi - point.log_phi) - changes
        excess, precision = (point.log_mu - centres).mean(), len(centres) / PRIOR_VARIANCE
        return _accept_in_turn(margins, changes / len(old), old.mean(), excess, precision)


@kernel
def _accept_in_turn(
    margins: np.ndarray, changes: np.ndarray, mean_phi: float, excess: float, precision: float
) -> np.ndarray:
    """The prior of mu is a normal density of log(mean phi) + excess, with the given precision."""
    accepted = np.zeros(len(margins), np.bool_)
    penalty = precision / 2 * (np.log(mean_phi) + excess) ** 2
    for cell in range(len(margins)):
        new_penalty = precision / 2 * (np.log(mean_phi + changes[cell]) + excess) ** 2
        if margins[cell] > new_penalty - penalty:
            accepted[cell] = True
            mean_phi += changes[cell]
            penalty = new_penalty
    return accepted


class Proposal:
    """Metropolis-Hastings proposals for many independent blocks, as parameters x blocks.

    Most are fresh draws from a t distribution shaped like the posterior, so that an accepted value
    owes nothing to the last. Random-walk steps reach wherever that shape is wrong.
    """

    def __init__(self, centre: np.ndarray, precision: np.ndarray, freedom: int = 10) -> None:
        """`precision` is blocks x parameters x parameters. Less `freedom` gives longer tails."""
        root = np.linalg.cholesky(precision)
        self._whiten = np.ascontiguousarray(root.transpose(2, 1, 0))
        self._colour = np.ascontiguousarray(np.linalg.inv(root).transpose(2, 1, 0))
        self._centre, self._freedom = centre, freedom
        self._variances = np.ones(centre.shape[1])  # of fresh draws, once whitened
        self._walks = WALKS_IN_BURN_IN
        self._moments: np.ndarray | None = np.zeros((3, *centre.shape))

    def draw(
        self, values: np.ndarray, offset: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """New values, and the gain in log density above which each block is to take them.

        `offset` moves the centre of each block's first parameter. It must not depend on `values`.
        """
        n_parameters, n_blocks = values.shape
        centre, freedom = self._centre.copy(), self._freedom
        centre[0] += offset
        old = _times(self._whiten, values - centre)
        if self._moments is not None:
            self._moments += np.stack([np.ones(old.shape), old, old**2])

        noise, walks = rng.standard_normal(values.shape), rng.random(n_blocks) < self._walks
        spread = np.sqrt(self._variances * freedom / rng.chisquare(freedom, n_blocks))
        new = np.where(walks, old + 2.4 / np.sqrt(n_parameters) * noise, spread * noise)
        old_tail, new_tail = (freedom * self._variances + (z**2).sum(axis=0) for z in (old, new))
        favour = (freedom + n_parameters) / 2 * np.log(old_tail / new_tail)
        thresholds = np.where(walks, 0, favour) - rng.standard_exponential(n_blocks)
        return centre + _times(self._colour, new), thresholds

    def tune(self, *, last: bool) -> None:
        """Move to the mean of the values seen since the last call, and widen to hold them."""
        assert self._moments is not None, "tuning after burn-in would bias the chain"
        _, means, squares = self._moments / np.maximum(self._moments[0], 1)
        self._centre = self._centre + _times(self._colour, means)
        self._variances = np.maximum((squares - means**2).mean(axis=0), 1)
        self._moments = None if last else np.zeros(self._moments.shape)
        self._walks = WALKS if last else WALKS_IN_BURN_IN


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ikb,kb->ib", matrices, vectors)
