"""A Metropolis-within-Gibbs sampler that moves all genes at once, and then all cells.

The constraint that phi averages 1 would tie the cells together. But phi times an independent
Gamma(n, n) variable is a set of independent Exponential(1) variables. So each sweep draws that
multiplier, divides mu by it, moves every cell on its own, and scales back. Cells then meet only in
the prior of mu, through the sum of phi, which `_accept_in_turn` keeps track of.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpunorm.base.progress import progress
from gpunorm.device.jit import kernel
from gpunorm.models.basics import capture
from gpunorm.models.basics.mode import Mode
from gpunorm.models.basics.model import PRIOR_VARIANCE, Model, Point
from gpunorm.models.basics.proposals import Proposal

# Steps in nu cost next to nothing, and a few let the cells' common level move freely.
NU_STEPS = 3
# Degrees of freedom. Theta, and cells with few counts, have tails toward 0 in which to get stuck.
LONG_TAILS = 4
# Below this the prior has no mass to speak of, and the likelihood is lost in rounding.
LOWEST_LOG_DELTA = -20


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
        self.s = capture.modal_s(point.log_nu, point.log_theta[model.batches])
        self._dispersion_terms = model.likelihood.dispersion_terms(point.log_delta)

        precision = mode.precision
        pairs = np.array([[precision.log_mu, mode.coupling], [mode.coupling, precision.log_delta]])
        self._genes = Proposal(np.stack([point.log_mu, point.log_delta]), pairs.transpose(2, 0, 1))
        self._sizes = Proposal(point.log_size[None], precision.log_size[:, None, None], LONG_TAILS)
        self._nus = Proposal(point.log_nu[None], precision.log_nu[:, None, None], LONG_TAILS)
        self._thetas = Proposal(
            point.log_theta[None], precision.log_theta[:, None, None], LONG_TAILS
        )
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
        before, after = (
            model.likelihood.mean_terms(log_mu, log_delta, point.log_size)
            + model.gene_prior(log_mu, log_delta)
            for log_mu, log_delta in (old, new)
        )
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
            model.by_batch(capture.log_density(point.log_nu, log_theta[model.batches]))
            + (log_theta - np.exp(log_theta))
            for log_theta in (point.log_theta, new)
        )
        log_theta = np.where(after - before > thresholds, new, point.log_theta)
        self.point = replace(point, log_theta=log_theta)
        self.s = capture.draw_s(point.log_nu, log_theta[model.batches], self._rng)

    def _move_sizes(self) -> None:
        point = self.point
        offset = (self._gene_weights * (self._mode.log_mu - point.log_mu)).sum()
        (new,), thresholds = self._sizes.draw(point.log_size[None], offset, self._rng)
        gains = self._model.likelihood.cell_changes(
            point.log_mu, point.log_delta, point.log_size, new
        )
        accepted = self._accept(new - point.log_nu, gains - thresholds)
        self.point = replace(point, log_size=np.where(accepted, new, point.log_size))

    def _move_nu(self) -> None:
        """At fixed sizes, so that phi moves the other way and the genes' counts have no say."""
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
