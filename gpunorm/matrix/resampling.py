"""Deals every count at random into two halves, which are made a chunk at a time when used.

A draw depends on the seed, the cell and the gene alone: not on the chunks, the form of the
matrix or the device.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gpunorm.base.options import Seed, as_generator
from gpunorm.device import Array
from gpunorm.matrix import _cpu_split, _cuda_split
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.rows import Rows


def split_counts(
    counts: Counts, rng: Seed, dispersions: np.ndarray | None = None
) -> tuple[Counts, Counts]:
    """Two halves that add up to the counts. A cell can be empty in one of them.

    The split is binomial, so the halves of Poisson counts are independent. Given each gene's
    negative binomial dispersion, it is wider, so that the halves of such counts are uncorrelated.
    The fraction of a count goes whole to one half.
    """
    seed = int(as_generator(rng).integers(1 << 62))
    dispersions = np.zeros(counts.n_genes) if dispersions is None else dispersions
    # The variance of a beta-binomial split, from a coin that is tilted one way or the other.
    tilts = np.sqrt(dispersions / (1 + dispersions)) / 2

    def half(second: bool) -> Counts:
        return replace(counts, resample=partial(_half, seed, tilts, second)).summed_over(
            counts.genes
        )

    return half(False), half(True)


def _half(seed: int, tilts: np.ndarray, second: bool, rows: Rows, cells: Array) -> Rows:
    """The entries of the result lie in row order, without gaps."""
    device, xp = rows.device, rows.device.xp
    lengths = rows.ends - rows.starts
    ends = xp.cumsum(lengths)
    n_entries = int(ends[-1])  # synchronizes
    values, genes = xp.empty(n_entries, rows.values.dtype), xp.empty(n_entries, np.int32)
    half = Rows(device, rows.n_genes, values, genes, ends - lengths, ends)
    split_rows = device.kernels(_cpu_split, _cuda_split).split_rows
    split_rows(rows, cells, seed, device.asarray(tilts), second, half)
    return half
