"""Two halves of the genes, which share the cells' makeup but neither their noise nor depth."""

from dataclasses import dataclass

import numpy as np

from gpunorm.comparison.candidates import Counted
from gpunorm.comparison.thinning import thinned

#: The share of the cells that are too shallow to be thinned.
SHALLOW_SHARE = 0.25


@dataclass(frozen=True)
class GeneHalves:
    as_measured: Counted
    thinned: Counted
    #: The mask of the cells whose depths in the two are independent.
    scored: np.ndarray


def gene_halves(whole: Counted, own: np.ndarray, rng: np.random.Generator) -> GeneHalves:
    """Each has half of the embedded genes, half of the others, and all spike-ins.

    Depth that a method leaves would make the halves agree, so one is thinned to random depths.
    Those vary twofold, since some methods need cells that differ in depth.
    """
    in_first = np.zeros(len(own), bool)
    for genes in whole.embedded, ~whole.embedded:
        in_first[rng.permutation(np.flatnonzero(genes))[::2]] = True
    first, second = in_first | ~own, ~in_first | ~own
    half = whole.adata[:, second]
    totals = half.X @ own[second].astype(np.float64)
    least = np.quantile(totals[totals > 0], SHALLOW_SHARE, method="lower")
    targets = least * rng.uniform(0.5, 1, len(totals))
    shares = targets / np.maximum(totals, targets)
    return GeneHalves(
        Counted(whole.adata[:, first].copy(), whole.embedded[first]),
        Counted(thinned(half, shares, rng), whole.embedded[second], shares),
        scored=totals >= least,
    )
