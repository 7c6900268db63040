"""The negative binomial likelihood of the cells' own genes.

The count of gene g in cell j has mean size_j mu_g and dispersion delta_g, where size = phi nu.
The counts stay on the device. Arguments and results are host arrays, one value a gene or a cell.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import digamma, gammaln, polygamma

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.models.basics import _cpu, _cuda

# The float64 arrays that a tile's derivatives need at once.
SCRATCH_BYTES_PER_ENTRY = 32


@dataclass(frozen=True)
class Derivatives:
    """The first derivatives, or the negated second ones, in the logarithms of the parameters."""

    mu: np.ndarray
    delta: np.ndarray
    size: np.ndarray


class Likelihood:
    def __init__(self, device: Device, counts: np.ndarray) -> None:
        """`counts` is genes x cells, in float32."""
        self.n_genes, self.n_cells = counts.shape
        self.gene_totals = counts.sum(axis=1, dtype=np.float64)
        self.cell_totals = counts.sum(axis=0, dtype=np.float64)
        self._device = device
        self._kernels = device.kernels(_cpu, _cuda)
        self._counts = device.asarray(counts)
        self._genes, self._values, self._repeats = _distinct_counts(counts)

    def dispersion_terms(self, log_delta: np.ndarray) -> np.ndarray:
        """The part of each gene's log likelihood that depends on delta alone."""
        return self._gamma_sums(gammaln, np.exp(-log_delta)) + self.gene_totals * log_delta

    def mean_terms(
        self, log_mu: np.ndarray, log_delta: np.ndarray, log_size: np.ndarray
    ) -> np.ndarray:
        """The rest of each gene's log likelihood, but for `cell_totals @ log_size` over all."""
        plain, weighted = self._log_sums(log_mu, log_delta, log_size)
        return self.gene_totals * log_mu - weighted - np.exp(-log_delta) * plain

    def cell_changes(
        self, log_mu: np.ndarray, log_delta: np.ndarray, before: np.ndarray, after: np.ndarray
    ) -> np.ndarray:
        """What each cell's log likelihood gains when its log size moves."""
        arguments = self._exponentials(before, after, log_mu + log_delta, -log_delta)
        changes = self._kernels.cell_log_changes(self._device, self._counts, *arguments)
        return self.cell_totals * (after - before) - self._device.to_host(changes)

    def value_and_gradient(
        self, log_mu: np.ndarray, log_delta: np.ndarray, log_size: np.ndarray
    ) -> tuple[float, Derivatives]:
        shapes = np.exp(-log_delta)
        plain, weighted = self._log_sums(log_mu, log_delta, log_size)
        _, of_genes, of_cells = self._share_sums(log_mu, log_delta, log_size, second=False)
        by_gene = self.dispersion_terms(log_delta) + self.gene_totals * log_mu
        value = (by_gene - weighted - shapes * plain).sum() + self.cell_totals @ log_size
        mu = self.gene_totals - of_genes
        delta = mu + shapes * (plain - self._gamma_sums(digamma, shapes))
        return value, Derivatives(mu, delta, self.cell_totals - of_cells)

    def curvature(
        self, log_mu: np.ndarray, log_delta: np.ndarray, log_size: np.ndarray
    ) -> tuple[Derivatives, np.ndarray]:
        """The diagonal of the negated Hessian, and its entry between each gene's mu and delta."""
        shapes = np.exp(-log_delta)
        plain, _ = self._log_sums(log_mu, log_delta, log_size)
        shares, mu, size = self._share_sums(log_mu, log_delta, log_size, second=True)
        gammas = self._gamma_sums(digamma, shapes)
        gammas += shapes * self._gamma_sums(partial(polygamma, 1), shapes)
        delta = mu + shapes * (plain - 2 * shares - gammas)
        return Derivatives(mu, delta, size), mu - shapes * shares

    def _gamma_sums(self, function: Callable[..., np.ndarray], shapes: np.ndarray) -> np.ndarray:
        """Each gene's sum over cells of function(count + shape) - function(shape)."""
        terms = function(self._values + shapes[self._genes]) - function(shapes)[self._genes]
        return np.bincount(self._genes, self._repeats * terms, self.n_genes)

    def _log_sums(
        self, log_mu: np.ndarray, log_delta: np.ndarray, log_size: np.ndarray
    ) -> np.ndarray:
        scales = self._exponentials(log_size, log_mu + log_delta)
        sums = self._kernels.gene_log_sums(self._device, self._counts, *scales)
        return self._device.to_host(sums)

    def _share_sums(
        self, log_mu: np.ndarray, log_delta: np.ndarray, log_size: np.ndarray, *, second: bool
    ) -> list[np.ndarray]:
        """With p = mean / (mean + shape): p summed by gene, then (count + shape) p by gene and by
        cell. For `second` derivatives the last two have p (1 - p) for p."""
        device = self._device
        sizes, scales, shapes = self._exponentials(log_size, log_mu + log_delta, -log_delta)

        def add_up(genes: slice) -> tuple[Array, Array, Array]:
            shares = scales[genes, None] * sizes
            shares /= 1 + shares
            terms = self._counts[genes] + shapes[genes, None]
            terms *= shares * (1 - shares) if second else shares
            return shares.sum(axis=1), terms.sum(axis=1), terms.sum(axis=0)

        most = device.tile_bytes() // (SCRATCH_BYTES_PER_ENTRY * self.n_cells)
        shares, of_genes, of_cells = zip(
            *device.map(add_up, slices_of(self.n_genes, most)), strict=True
        )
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
