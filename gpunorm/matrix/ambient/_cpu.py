"""Simulates empty droplets in Numba. kernels/ambient.cu makes the same draws."""

from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device, kernel, slices_of
from gpunorm.matrix._cpu import STEP, mixed

SIMULATIONS_PER_TASK = 250
# So many factors neither overflow nor vanish, and share one logarithm.
FACTORS_PER_LOG = 16


class Urn(NamedTuple):
    """A Dirichlet-multinomial, with an alias table for drawing genes by their `weights`."""

    seed: int
    concentration: float
    n_genes: int
    weights: Array
    cutoffs: Array
    aliases: Array


class Tested(NamedTuple):
    """Those from `offsets[i]` to `offsets[i + 1]` have `totals[i]`. Both totals and scores rise."""

    n_totals: int
    totals: Array
    offsets: Array
    scores: Array


def place_simulations(device: Device, urn: Urn, tested: Tested, n_simulations: int) -> Array:
    """For each barcode, the simulations whose score is above the one before and at most its own."""
    tasks = slices_of(n_simulations, SIMULATIONS_PER_TASK)
    return sum(device.map(lambda task: _place(urn, tested, task.start, task.stop), tasks))


@kernel
def _place(urn: Urn, tested: Tested, first: int, end: int) -> Array:
    seed, concentration, n_genes, weights, cutoffs, aliases = urn
    _, totals, offsets, scores = tested
    tallies, held = np.zeros(len(scores), np.int32), np.zeros(n_genes, np.int32)
    molecules = np.empty(totals[-1], np.uint32)
    for simulation in range(first, end):
        key, n, score = mixed(np.uint64(seed) + np.uint64(simulation) * STEP), 0, 0.0
        held[:] = 0
        for index in range(len(totals)):
            while n < totals[index]:
                above, below, stop = 1.0, 1.0, min(n + FACTORS_PER_LOG, totals[index])
                for drawn in range(n, stop):
                    bits = mixed(key + np.uint64(drawn) * STEP)
                    # Pólya's urn: a molecule repeats an earlier one, or is drawn afresh.
                    earlier = np.int64(bits >> np.uint64(32)) * 2.0**-32 * (concentration + drawn)
                    if earlier < drawn:
                        gene = molecules[np.uint32(earlier)]
                    else:
                        spot = np.int64(bits & np.uint64(0xFFFFFFFF)) * n_genes
                        gene = np.uint32(spot >> 32)
                        alias = np.uint32(aliases[gene])
                        gene = gene if spot & 0xFFFFFFFF < cutoffs[gene] else alias
                    above *= weights[gene] + held[gene]
                    held[gene] += 1
                    below *= held[gene]
                    molecules[drawn] = gene
                n, score = stop, score + np.log(above / below)
            low, high = offsets[index], offsets[index + 1]
            if score <= scores[high - 1]:
                tallies[low + np.searchsorted(scores[low:high], score)] += 1
    return tallies


@kernel
def alias_table(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Walker's table: a slot gives its own gene below its cutoff, of 2**32, and else its alias."""
    left, aliases = shares * len(shares), np.arange(len(shares)).astype(np.int32)
    small, large = list(np.flatnonzero(left < 1)), list(np.flatnonzero(left >= 1))
    while small and large:
        gene = small.pop()
        aliases[gene] = large[-1]
        left[large[-1]] -= 1 - left[gene]
        if left[large[-1]] < 1:
            small.append(large.pop())
    return (left * 2.0**32).astype(np.int64), aliases
