"""Recognizes TPM and FPKM: a cell's factor times a gene's factor times a whole number.

The gene's factor cancels between two cells. So all genes with equal counts in both have exactly one
ratio, that of the cells' factors, although their values differ.
"""

import numpy as np
import scipy.sparse

from gpunorm.matrix.normalized import FEWEST_CELLS, LEAST_UNIT_RATIO

MOST_PAIRS, SHARE_OF_PAIRS = 50, 0.2
# How closely log ratios agree: in float32, after rounding to some decimals, and in rounded logs.
TOLERANCES = (4e-6, 2e-4, 2e-3, 1.5e-2)
# More genes share the ratio, by this many, than lie within so many tolerances on either side.
FEWEST_TIES, FLANK = 4, 10
# Counts themselves share ratios such as 2 or 3/2.
DENOMINATORS = np.arange(1, 7)
# From 0, where all fractional parts are equally common, to 1, where all are the same.
CROWDING = 0.25


def per_length(sample: scipy.sparse.csr_matrix) -> str | None:
    if sample.shape[0] < FEWEST_CELLS or near_whole_numbers(sample):
        return None
    # Cells with few genes are paired with cells with many, so that their factors differ.
    order, half = np.argsort(sample.getnnz(axis=1), kind="stable"), sample.shape[0] // 2
    firsts = np.arange(0, half, -(-half // MOST_PAIRS))
    shared = [_share_a_ratio(_log_ratios(sample, order[i], order[i + half])) for i in firsts]
    if sum(shared) < max(SHARE_OF_PAIRS * len(shared), 2):
        return None
    return (
        "normalized by depth and gene length, as TPM and FPKM are: between two cells, many genes "
        "with different values have exactly the same ratio"
    )


def near_whole_numbers(sample: scipy.sparse.csr_matrix) -> bool:
    """Whether fractional values crowd around whole numbers, as corrected counts do."""
    values = sample.data[sample.data > 0.5]
    if (values == values.round()).all():
        return False
    return bool(abs(np.exp(2j * np.pi * values[:: len(values) // 10_000 + 1]).mean()) > CROWDING)


def _log_ratios(sample: scipy.sparse.csr_matrix, first: int, second: int) -> np.ndarray:
    """Ascending, and once for each pair of values."""
    (genes, values), (other_genes, others) = (
        _with_gene_factors(sample, i) for i in (first, second)
    )
    _, here, there = np.intersect1d(genes, other_genes, assume_unique=True, return_indices=True)
    pairs = np.unique(values[here] + 1j * others[there])
    return np.sort(np.log(pairs.real / pairs.imag))


def _with_gene_factors(sample: scipy.sparse.csr_matrix, cell: int) -> tuple[np.ndarray, np.ndarray]:
    """The cell's genes and values, except whole multiples of its smallest value."""
    row = slice(*sample.indptr[cell : cell + 2])
    genes, values = sample.indices[row], sample.data[row]
    multiples = values / values.min()
    kept = np.abs(multiples - multiples.round()) > TOLERANCES[0] * multiples
    # Where most values are such multiples, the rest differs from them by rounding or sharing.
    kept &= kept.mean() > 0.5
    return genes[kept], values[kept]


def _share_a_ratio(ratios: np.ndarray) -> bool:
    if len(ratios) < FEWEST_TIES:
        return False
    for tolerance in TOLERANCES:
        n_tied = np.searchsorted(ratios, ratios + tolerance) - np.arange(len(ratios))
        start, ties = ratios[n_tied.argmax()], n_tied.max()
        around = np.searchsorted(ratios, start + tolerance * np.array([-FLANK, FLANK + 1]))
        if ties >= FEWEST_TIES + (around[1] - around[0] - ties):
            return _is_of_cell_factors(np.exp(abs(start + tolerance / 2)), tolerance)
    return False


def _is_of_cell_factors(ratio: float, tolerance: float) -> bool:
    multiples = ratio * DENOMINATORS
    # With a wide tolerance, nearly any ratio is close to some fraction.
    simple = np.abs(np.log(multiples.round() / multiples)) <= tolerance
    simple &= (DENOMINATORS <= 2) | (multiples * DENOMINATORS * tolerance < 0.1)
    return bool(ratio >= LEAST_UNIT_RATIO and not simple.any())
