"""The model of BASiCS: its priors, the likelihood of the genes, and the capture of molecules.

The count of gene g in cell j is negative binomial, with mean size_j mu_g and dispersion delta_g,
where size = phi nu. The capture nu is Gamma(1 / theta, mean s), and s is Exponential(1).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.polynomial.polynomial import polyval2d
from scipy.special import digamma, gammaln, kve, polygamma

from gpunorm.device import Array, Device, slices_of
from gpunorm.methods.basics import _cpu, _cuda
from gpunorm.stats.smoothers import density_mode

#: The variance of the normal priors of log mu and log delta.
PRIOR_VARIANCE = 0.5
# The float64 arrays that a tile's derivatives need at once.
SCRATCH_BYTES_PER_ENTRY = 32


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
        return replace(self, log_mu=self.log_mu + shift, log_size=self.log_size - shift)

    def logarithms(self, s: np.ndarray) -> dict[str, np.ndarray]:
        """The logarithms of everything that is reported, by name."""
        by_gene = {"mu": self.log_mu, "delta": self.log_delta}
        by_cell = {"phi": self.log_phi, "nu": self.log_nu, "s": np.log(s), "phi_nu": self.log_size}
        return by_gene | by_cell | {"theta": self.log_theta}


@dataclass(frozen=True)
class Derivatives:
    """The first derivatives, or the negated second ones, in the logarithms of the parameters."""

    mu: np.ndarray
    delta: np.ndarray
    size: np.ndarray


class Likelihood:
    """The likelihood of the cells' own genes. Only their counts stay on the device."""

    def __init__(self, device: Device, counts: np.ndarray) -> None:
        """`counts` is genes x cells, in float32."""
        self.n_genes, self.n_cells = counts.shape
        self.gene_totals = counts.sum(axis=1, dtype=np.float64)
        self.cell_totals = counts.sum(axis=0, dtype=np.float64)
        self._device, self._kernels = device, device.kernels(_cpu, _cuda)
        self._counts = device.asarray(counts)
        self._genes, self._values, self._repeats = _distinct_counts(counts)

    def dispersion_terms(self, log_delta: np.ndarray) -> np.ndarray:
        """The part of each gene's log likelihood that depends on delta alone."""
        return self._gamma_sums(gammaln, np.exp(-log_delta)) + self.gene_totals * log_delta

    def mean_terms(self, point: Point) -> np.ndarray:
        """The rest of each gene's log likelihood, but for `cell_totals @ log_size` over all."""
        plain, weighted = self._log_sums(point)
        return self.gene_totals * point.log_mu - weighted - np.exp(-point.log_delta) * plain

    def cell_changes(self, point: Point, log_size: np.ndarray) -> np.ndarray:
        """What each cell's log likelihood gains when it moves to this size."""
        of_genes = point.log_mu + point.log_delta, -point.log_delta
        arguments = self._exponentials(point.log_size, log_size, *of_genes)
        changes = self._kernels.cell_log_changes(self._device, self._counts, *arguments)
        return self.cell_totals * (log_size - point.log_size) - self._device.to_host(changes)

    def value_and_gradient(self, point: Point) -> tuple[float, Derivatives]:
        shapes, (plain, weighted) = np.exp(-point.log_delta), self._log_sums(point)
        _, of_genes, of_cells = self._share_sums(point, second=False)
        by_gene = self.dispersion_terms(point.log_delta) + self.gene_totals * point.log_mu
        value = (by_gene - weighted - shapes * plain).sum() + self.cell_totals @ point.log_size
        mu = self.gene_totals - of_genes
        delta = mu + shapes * (plain - self._gamma_sums(digamma, shapes))
        return value, Derivatives(mu, delta, self.cell_totals - of_cells)

    def curvature(self, point: Point) -> tuple[Derivatives, np.ndarray]:
        """The diagonal of the negated Hessian, and its entry between each gene's mu and delta."""
        shapes, plain = np.exp(-point.log_delta), self._log_sums(point)[0]
        shares, mu, size = self._share_sums(point, second=True)
        gammas = self._gamma_sums(digamma, shapes)
        gammas += shapes * self._gamma_sums(partial(polygamma, 1), shapes)
        delta = mu + shapes * (plain - 2 * shares - gammas)
        return Derivatives(mu, delta, size), mu - shapes * shares

    def _gamma_sums(self, function: Callable[..., np.ndarray], shapes: np.ndarray) -> np.ndarray:
        """Each gene's sum over cells of function(count + shape) - function(shape)."""
        terms = function(self._values + shapes[self._genes]) - function(shapes)[self._genes]
        return np.bincount(self._genes, self._repeats * terms, self.n_genes)

    def _log_sums(self, point: Point) -> np.ndarray:
        scales = self._exponentials(point.log_size, point.log_mu + point.log_delta)
        sums = self._kernels.gene_log_sums(self._device, self._counts, *scales)
        return self._device.to_host(sums)

    def _share_sums(self, point: Point, *, second: bool) -> list[np.ndarray]:
        """With p = mean / (mean + shape): p summed by gene, then (count + shape) p by gene and by
        cell. For `second` derivatives the last two have p (1 - p) for p."""
        device, log_scales = self._device, point.log_mu + point.log_delta
        sizes, scales, shapes = self._exponentials(point.log_size, log_scales, -point.log_delta)

        def add_up(genes: slice) -> tuple[Array, Array, Array]:
            shares = scales[genes, None] * sizes
            shares /= 1 + shares
            terms = self._counts[genes] + shapes[genes, None]
            terms *= shares * (1 - shares) if second else shares
            return shares.sum(axis=1), terms.sum(axis=1), terms.sum(axis=0)

        most = device.tile_bytes() // (SCRATCH_BYTES_PER_ENTRY * self.n_cells)
        parts = device.map(add_up, slices_of(self.n_genes, most))
        shares, of_genes, of_cells = zip(*parts, strict=True)
        sums = device.xp.concatenate(shares), device.xp.concatenate(of_genes), sum(of_cells)
        return [device.to_host(each) for each in sums]

    def _exponentials(self, *logarithms: np.ndarray) -> list[Array]:
        return [self._device.asarray(np.exp(each)) for each in logarithms]


def _distinct_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each gene's distinct positive counts, which are few: the gene, the count, its frequency."""
    ordered = np.sort(counts, axis=1)
    is_last = ordered > 0
    is_last[:, :-1] &= ordered[:, :-1] != ordered[:, 1:]
    genes, places = np.nonzero(is_last)
    begins_gene = np.diff(genes, prepend=-1) > 0
    n_zeros = (ordered == 0).sum(axis=1)
    previous = np.where(begins_gene, n_zeros[genes] - 1, np.roll(places, 1))
    return genes, ordered[genes, places].astype(np.float64), (places - previous).astype(np.float64)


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

    def gene_prior(self, point: Point) -> np.ndarray:
        squares = (point.log_mu - self.prior_log_mu) ** 2 + point.log_delta**2
        return -squares / (2 * PRIOR_VARIANCE)

    def spike_terms(self, log_nu: np.ndarray) -> np.ndarray:
        return self.spike_totals * log_nu - self.spike_amount * np.exp(log_nu)

    def by_batch(self, per_cell: np.ndarray) -> np.ndarray:
        return np.bincount(self.batches, per_cell)


def prior_centres(counts: np.ndarray, factors: np.ndarray, capture: np.ndarray) -> np.ndarray:
    """Empirical centres for log mu, from genes x cells counts, pooled factors and rough nu."""
    means = np.einsum("gj,j->g", counts, 1 / factors) / len(factors)
    means = np.maximum(means, means[means > 0].min())
    typical = max(density_mode(capture, 3), capture.min())  # a coarse grid can put it below 0
    return np.log(means / typical) - PRIOR_VARIANCE / 2


# From this order on the Bessel function can overflow, and its expansion is good to 1e-9.
LARGE_ORDER = 30
# The terms of that uniform expansion: row k holds (-1)^k u_k(p) / p^k, in powers of p^2.
DEBYE_TERMS = np.array(
    [
        [1, 0, 0, 0, 0],
        [-3, 5, 0, 0, 0],
        [81, -462, 385, 0, 0],
        [-30375, 369603, -765765, 425425, 0],
        [4465125, -94121676, 349922430, -446185740, 185910725],
    ]
) / np.array([[1], [24], [1152], [414720], [39813120]])


def capture_log_density(log_nu: np.ndarray, log_theta: np.ndarray) -> np.ndarray:
    """The log density of log nu given theta, with s integrated out."""
    shape, log_rate = np.exp(-log_theta), log_nu - log_theta
    bessel = _log_bessel_k(np.abs(1 - shape), 2 * np.exp(log_rate / 2))
    return np.log(2) + (1 + shape) / 2 * log_rate - gammaln(shape) + bessel


def _log_bessel_k(order: np.ndarray, z: np.ndarray) -> np.ndarray:
    result, large = np.empty(len(z)), order >= LARGE_ORDER
    result[~large] = np.log(kve(order[~large], z[~large])) - z[~large]
    if large.any():
        order, z = order[large], z[large]
        radius = np.hypot(order, z)
        series = polyval2d(1 / radius, (order / radius) ** 2, DEBYE_TERMS)
        exponent = order * np.log((order + radius) / z) - radius
        result[large] = exponent + np.log(series * np.sqrt(np.pi / (2 * radius)))
    return result


def modal_s(log_nu: np.ndarray, log_theta: np.ndarray) -> np.ndarray:
    """The s at which the density of log s, given nu and theta, is highest."""
    power, rate = 1 - np.exp(-log_theta), np.exp(log_nu - log_theta)
    larger = (np.abs(power) + np.sqrt(power**2 + 4 * rate)) / 2
    return np.where(power > 0, larger, rate / larger)


def draw_s(log_nu: np.ndarray, log_theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Exact draws of s, which given nu and theta has a generalized inverse Gaussian distribution.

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
