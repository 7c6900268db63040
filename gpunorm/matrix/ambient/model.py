"""The model of a sample's empty droplets, and the test of barcodes against it."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import gammaln

from gpunorm.device import Device
from gpunorm.matrix.ambient import _cpu, _cuda

CONCENTRATIONS = 0.01, 10_000
# Equal scores, which were added up in another order, differ by less than this.
ROUNDING = 1e-7


@dataclass(frozen=True)
class Ambient:
    """A Dirichlet-multinomial over the genes whose share is not 0."""

    shares: np.ndarray
    concentration: float

    @classmethod
    def of(cls, empties: csr_matrix, genes: np.ndarray) -> "Ambient":
        """Fits it to whole counts. Every gene in the mask gets a share."""
        from scipy.optimize import minimize_scalar  # which is slow to import

        shares = np.zeros(len(genes))
        shares[genes] = good_turing(empties.sum(axis=0).A1[genes])
        totals, n_barcodes = np.unique(empties.sum(axis=1).A1, return_counts=True)
        # The likelihood is a sum over the distinct pairs of gene and count.
        times = csr_matrix((np.ones(empties.nnz), (empties.indices, empties.data.astype(int))))
        times = times.tocoo()

        def loss(log_concentration: float) -> float:
            concentration = np.exp(log_concentration)
            of_genes = _log_rising(concentration * shares[times.row], times.col)
            return n_barcodes @ _log_rising(concentration, totals) - times.data @ of_genes

        return cls(shares, float(np.exp(minimize_scalar(loss, bounds=np.log(CONCENTRATIONS)).x)))

    def p_values(
        self, barcodes: csr_matrix, device: Device, n_simulations: int, seed: int
    ) -> np.ndarray:
        """The share of simulated droplets of each barcode's total that are no more probable."""
        weights, counts = self.concentration * self.shares, barcodes.data
        # A score is the log probability, without the terms that depend on the total alone.
        terms = _log_rising(weights[barcodes.indices], counts) - gammaln(counts + 1)
        scores = csr_matrix((terms, barcodes.indices, barcodes.indptr), barcodes.shape).sum(1).A1
        totals = barcodes.sum(axis=1).A1.astype(np.int64)
        order = np.lexsort((scores, totals))
        distinct, firsts, group = np.unique(totals[order], return_index=True, return_inverse=True)
        arrays = distinct, np.append(firsts, len(order)), scores[order] + ROUNDING
        tested = _cpu.Tested(len(distinct), *map(device.asarray, arrays))
        # The genes that are drawn most lie together, in the processor's cache.
        shares = np.sort(self.shares[self.shares > 0])
        tables = map(device.asarray, (self.concentration * shares, *_cpu.alias_table(shares)))
        urn = _cpu.Urn(seed, self.concentration, len(shares), *tables)
        placed = device.kernels(_cpu, _cuda).place_simulations(device, urn, tested, n_simulations)
        so_far = np.append(0, np.cumsum(device.to_host(placed), dtype=np.int64))
        return ((1 + so_far[1:] - so_far[firsts][group]) / (1 + n_simulations))[np.argsort(order)]


def _log_rising(start: np.ndarray, length: np.ndarray) -> np.ndarray:
    return gammaln(start + length) - gammaln(start)


def good_turing(counts: np.ndarray) -> np.ndarray:
    """Shares by Gale and Sampson's Simple Good-Turing. Unseen genes share what singletons hold."""
    seen = counts > 0
    values, places, n_genes = np.unique(counts[seen], return_inverse=True, return_counts=True)
    smoothed = values.astype(float)
    if len(values) > 1:
        before = np.append(0, values[:-1])
        after = np.append(values[1:], 2 * values[-1] - before[-1])
        slope = np.polyfit(np.log(values), np.log(2 * n_genes / (after - before)), 1)[0]
        fitted = values * (1 + 1 / values) ** (1 + slope)
        ratios = np.append(n_genes[1:], 0) * (after == values + 1) / n_genes
        turing = (values + 1) * ratios
        errors = (values + 1) * np.sqrt(ratios * (1 + ratios) / n_genes)
        # Turing's estimates hold for as long as they differ clearly from the line.
        differ = (ratios > 0) & (np.abs(turing - fitted) > 1.96 * errors)
        smoothed = np.where(np.logical_and.accumulate(differ), turing, fitted)
    n_unseen = np.count_nonzero(~seen)
    unseen = max(np.count_nonzero(counts == 1), 1) / (counts.sum() + 1) * (n_unseen > 0)
    shares = np.full(len(counts), unseen / max(n_unseen, 1))
    shares[seen] = (1 - unseen) * smoothed[places] / (smoothed @ n_genes)
    return shares
