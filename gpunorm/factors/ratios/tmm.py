"""The trimmed mean of M-values."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.options import (
    GeneOption,
    require_choice,
)
from gpunorm.device import Array
from gpunorm.factors.ratios.reference_cell import choose_reference, counts_of_cell
from gpunorm.factors.ratios.tiles import Tile, for_tiles
from gpunorm.factors.ratios.trimming import trimmed_by_average_rank, trimmed_by_position
from gpunorm.matrix import Counts, Rows
from gpunorm.stats.fit import FactorFit, InObs, InUns
from gpunorm.stats.sizes import cells_with_counts, centred, in_genes, warn_if_depth_is_left

VARIANTS = ("tmm", "tmmwsp")
# The shares of the genes that are dropped at each end, by log-ratio (M) and by abundance (A).
RATIO_TRIM, ABUNDANCE_TRIM = 0.3, 0.05
NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class TmmFactors(FactorFit):
    #: In proportion to the effective library size, `norm_factor` times the cell's total.
    size_factors: np.ndarray
    #: edgeR's normalization factors, whose geometric mean is 1. An empty cell has 0.
    norm_factor: InObs
    reference_cell: InUns[int]


@dataclass(frozen=True)
class _Reference:
    #: One a gene.
    values: Array
    total: float
    #: The values in descending order, and each gene's place among them.
    descending: Array
    places: Array


def tmm_size_factors(
    counts: Counts, *, variant: str = "tmm", genes: GeneOption = None
) -> TmmFactors:
    """Totals, corrected by a trimmed mean of each cell's log-ratios to a reference cell.

    Robinson and Oshlack (2010), Genome Biology 11:R25.

    Parameters
    ----------
    variant
        `"tmm"` uses the genes that both cells have. `"tmmwsp"` also pairs the counts that only one
        of them has, by size.
    genes
        A boolean mask or column numbers: the genes to use.
    """
    require_choice(variant, VARIANTS, "variant")
    counts = in_genes(counts, genes)
    cells = cells_with_counts(counts)
    reference_cell = choose_reference(counts, cells, by_quartile=variant == "tmm")
    reference, mask = _as_reference(counts, reference_cell), counts.device.asarray(counts.genes)
    trimmed_means = _tmm if variant == "tmm" else _tmmwsp

    def of_rows(rows: Rows, totals: Array) -> Array:
        return for_tiles(lambda *tile: trimmed_means(reference, *tile), rows, mask, totals[:, None])

    logs = counts.stack(of_rows, counts.totals)[cells]
    norm_factors = np.zeros(counts.n_cells)
    norm_factors[cells] = np.exp2(logs - logs.mean())
    factors = centred(norm_factors * counts.totals)
    warn_if_depth_is_left(factors, counts.totals, "tmm")
    return TmmFactors(factors, norm_factors, reference_cell)


def _as_reference(counts: Counts, cell: int) -> _Reference:
    values = counts_of_cell(counts, cell)
    order, put = np.argsort(-values, kind="stable"), counts.device.asarray
    total = float(counts.totals[cell])
    return _Reference(put(values), total, put(values[order]), put(np.argsort(order)))


# Both variants rank the counts' own ratios and products, in which equal values stay equal. M and A
# have the same order, but rounding would split their ties, differently on each device.


def _tmm(reference: _Reference, tile: Tile, totals: Array) -> Array:
    ours, theirs = tile.values, reference.values.take(tile.genes)
    products = ours * theirs
    paired = products > 0
    kept = trimmed_by_average_rank(tile, paired, RATIO_TRIM, ours / theirs)
    kept &= trimmed_by_average_rank(tile, paired, ABUNDANCE_TRIM, products)
    return _weighted_means(tile, ours, theirs, totals, reference.total, kept, 0)


def _tmmwsp(reference: _Reference, tile: Tile, totals: Array) -> Array:
    ours, theirs = _with_singles_paired(reference, tile)
    products = ours * theirs
    paired = products > 0
    shrunk = (ours + 0.5) / (theirs + 0.5)
    kept = trimmed_by_position(tile, paired, RATIO_TRIM, ours / theirs, shrunk)
    kept &= trimmed_by_position(tile, paired, ABUNDANCE_TRIM, products)
    return _weighted_means(tile, ours, theirs, totals, reference.total, kept, NEGLIGIBLE)


def _with_singles_paired(reference: _Reference, tile: Tile) -> tuple[Array, Array]:
    """The two cells' counts: their shared genes in order, then each one's others, descending."""
    xp, (height, width) = tile.device.xp, tile.values.shape
    theirs = reference.values.take(tile.genes)
    shared = tile.values * theirs > 0
    order = xp.argsort(
        xp.where(shared, tile.genes - len(reference.values), 1 / tile.values), axis=1
    )

    # A cell with `width` genes needs no more than the reference's `width` largest counts.
    taken = xp.zeros((height, width + 1), np.uint8)
    places = xp.where(shared, xp.minimum(reference.places.take(tile.genes), width), width)
    taken[xp.arange(height)[:, None], places] = 1
    singles = reference.descending.take(xp.argsort(taken[:, :width], axis=1, kind="stable"))

    after_shared = xp.arange(width) - shared.sum(axis=1)[:, None]
    singles = xp.take_along_axis(singles, xp.maximum(after_shared, 0), axis=1)
    theirs = xp.where(after_shared < 0, xp.take_along_axis(theirs, order, axis=1), singles)
    return xp.take_along_axis(tile.values, order, axis=1), theirs


def _weighted_means(
    tile: Tile,
    ours: Array,
    theirs: Array,
    our_totals: Array,
    their_total: float,
    kept: Array,
    added_variance: float,
) -> Array:
    """Of the kept M-values, by their precision. 0 without any, or if the two cells are alike."""
    xp = tile.device.xp
    ratios = xp.where(ours * theirs > 0, ours / theirs * (their_total / our_totals), 1)
    extremes = xp.maximum(ratios.max(axis=1), 1 / ratios.min(axis=1))
    variances = (1 / ours - 1 / our_totals) + (1 / theirs - 1 / their_total) + added_variance
    weights = xp.where(kept, 1 / variances, 0)
    means = (weights * xp.log2(ratios)).sum(axis=1) / weights.sum(axis=1)
    return xp.where(kept.any(axis=1) & (xp.log2(extremes) >= NEGLIGIBLE), means, 0)
