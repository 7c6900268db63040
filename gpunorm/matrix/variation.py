"""How much barcodes differ in their profiles, beyond the chance of drawing molecules.

Two molecules of one barcode are more often of the same gene than two of different barcodes. That
excess is the same at any depth, and is 0 where all barcodes draw from one profile.
"""

import numpy as np
import scipy.sparse

# Barcodes are compared with this many neighbours in the matrix, since joined samples each have
# their own ambient RNA.
NEIGHBOURS = 50
# A few small cells among empty droplets must not decide, so the highest values are capped.
TRIMMED, FEW_PAIRS = 0.05, 3
FEWEST_BARCODES = 5


def profile_variation(sample: scipy.sparse.csr_matrix, depth: float) -> tuple[float, float]:
    """The squared relative spread of the genes' shares, and its standard error.

    Genes that a barcode of this `depth` rarely holds count less.
    """
    sample = sample.rint()
    sample = sample[sample.sum(axis=1).A1 >= 2]
    totals = sample.sum(axis=1).A1
    if (n := len(totals)) < FEWEST_BARCODES:
        return 0.0, np.inf
    blocks = np.array_split(np.arange(n), max(n // NEIGHBOURS, 1))
    excess, expected = zip(*(_excess(sample[block], depth) for block in blocks), strict=True)
    if (scale := np.mean(expected)) <= 0:
        return 0.0, np.inf
    values = np.concatenate(excess) / scale
    # At a few counts, a single gene that is drawn twice makes a barcode stand out, by this much.
    one_pair = 2 * depth / (scale * (totals * (totals - 1)))
    values = np.minimum(values, np.maximum(np.quantile(values, 1 - TRIMMED), FEW_PAIRS * one_pair))
    # If no barcode happens to hold such a pair, the values agree, and yet nothing is known.
    error = max(values.std() / np.sqrt(n), 1 / np.sqrt((1 / one_pair).sum()) / 2)
    return float(values.mean()), float(error)


def _excess(block: scipy.sparse.csr_matrix, depth: float) -> tuple[np.ndarray, float]:
    """Each barcode's squared distance from the others' profile, and that profile's square."""
    n, totals = block.shape[0], block.sum(axis=1).A1
    owners = np.repeat(np.arange(n), np.diff(block.indptr))
    shares = block.data / totals[owners]
    sums = np.bincount(block.indices, shares)[block.indices]
    weighted = shares / (sums / n + 1 / depth)
    within = np.bincount(owners, weighted * (block.data - 1) / (totals[owners] - 1), n)
    between = np.bincount(owners, weighted * (sums - shares) / (n - 1), n)
    return within - 2 * between + between.mean(), float(between.mean())
