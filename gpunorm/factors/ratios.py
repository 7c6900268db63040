"""The size factors of bulk RNA-seq, DESeq's and TMM: robust averages of ratios to a reference.

Both work on tiles: sparse rows padded to a rectangle, in which one sort orders many cells' values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import GeneOption, require_choice
from gpunorm.device import Array, Device
from gpunorm.matrix import Counts, Rows, rows_on_host, stored
from gpunorm.matrix.row_ops import gene_totals
from gpunorm.stats.fit import (
    FactorFit,
    InObs,
    InUns,
    InVar,
    cells_with_counts,
    centred,
    in_genes,
    warn_if_depth_is_left,
)
from gpunorm.stats.moments import group_sums
from gpunorm.stats.tallies import cells_per_gene

DESEQ_VARIANTS, TMM_VARIANTS = ("poscounts", "plain", "nonzero"), ("tmm", "tmmwsp")
# The shares of the genes that TMM drops at each end, by log-ratio (M) and by abundance (A).
RATIO_TRIM, ABUNDANCE_TRIM = 0.3, 0.05
# Below these, a log-ratio and a cell's upper quartile count as 0.
NEGLIGIBLE, SMALLEST_QUARTILE = 1e-6, 1e-20
# Room for the sixteen or so float64 arrays that are made from a tile.
BYTES_PER_ENTRY = 128


@dataclass(frozen=True)
class Tile:
    """Cells x the most non-zeros that any of them has. Padding has the value 0, and any gene."""

    device: Device
    values: Array  # float64
    genes: Array


@dataclass(frozen=True)
class DeseqFactors(FactorFit):
    #: The geometric mean with which a gene's counts are compared; 0 for a gene that is not used.
    reference: InVar


def deseq_size_factors(
    counts: Counts, *, variant: str = "poscounts", genes: GeneOption = None
) -> DeseqFactors:
    """Each cell's median ratio of its non-zero counts to their genes' geometric means.

    Anders and Huber (2010), Genome Biology 11:R106.
    """
    require_choice(variant, DESEQ_VARIANTS, "variant")
    counts = in_genes(counts, genes)
    n_cells = len(cells_with_counts(counts))
    n_detected = cells_per_gene(counts)
    log_sums = counts.device.to_host(counts.sum(_sums_of_logs))
    usable = n_detected >= (n_cells if variant == "plain" else 1)
    if not usable.any():
        raise InputError(
            'Every gene is zero in some cell, which leaves none for variant="plain". Use '
            'variant="poscounts", or method="pooled", which is made for sparse counts.'
        )
    n_averaged = np.maximum(n_detected, 1) if variant == "nonzero" else n_cells
    reference = usable * np.exp(log_sums / n_averaged)
    medians = for_tiles(partial(_median_ratios, counts.device.asarray(reference)), counts, usable)
    warn_if_depth_is_left(medians, counts.totals, "deseq")
    return DeseqFactors(centred(medians), reference)


def _sums_of_logs(rows: Rows) -> Array:
    logs = rows.device.xp.log(rows.values + (rows.values == 0), dtype=np.float64)
    return gene_totals(replace(rows, values=logs))


def _median_ratios(reference: Array, tile: Tile) -> Array:
    xp, detected = tile.device.xp, tile.values > 0
    ratios = xp.sort(xp.where(detected, tile.values / reference.take(tile.genes), np.inf), axis=1)
    n_ratios = detected.sum(axis=1)
    lower, upper = (entries_at(tile, ratios, (n_ratios - half) // 2)[:, 0] for half in (1, 0))
    return xp.where(n_ratios > 0, xp.sqrt(lower * upper), 0)


@dataclass(frozen=True)
class TmmFactors(FactorFit):
    #: In proportion to the effective library size, `norm_factor` times the cell's total.
    size_factors: np.ndarray
    #: edgeR's normalization factors, whose geometric mean is 1. An empty cell has 0.
    norm_factor: InObs
    reference_cell: InUns[int]


@dataclass(frozen=True)
class _Reference:
    #: The reference cell's counts, one a gene, and their total.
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
    """
    require_choice(variant, TMM_VARIANTS, "variant")
    counts = in_genes(counts, genes)
    cells = cells_with_counts(counts)
    reference_cell = choose_reference(counts, cells, by_quartile=variant == "tmm")
    trimmed_means = partial(
        _trimmed_means, _as_reference(counts, reference_cell), variant == "tmmwsp"
    )
    logs = for_tiles(trimmed_means, counts, counts.genes, counts.totals[:, None])[cells]
    norm_factors = np.zeros(counts.n_cells)
    norm_factors[cells] = np.exp2(logs - logs.mean())
    factors = centred(norm_factors * counts.totals)
    warn_if_depth_is_left(factors, counts.totals, "tmm")
    return TmmFactors(factors, norm_factors, reference_cell)


def choose_reference(counts: Counts, cells: np.ndarray, *, by_quartile: bool) -> int:
    """The cell with the most typical upper quartile; if most quartiles are 0, the richest cell."""
    n_expressed = int(np.count_nonzero(group_sums(stored(counts))[0, counts.genes]))

    def measure(tile: Tile) -> Array:
        xp = tile.device.xp
        richness = xp.sqrt(tile.values).sum(axis=1)
        quartiles = _upper_quartiles(tile, n_expressed) if by_quartile else xp.zeros_like(richness)
        return xp.stack([richness, quartiles], axis=1)

    found = for_tiles(measure, counts, counts.genes)
    richness, quartiles = found[cells, 0], found[cells, 1] / counts.totals[cells]
    if np.median(quartiles) < SMALLEST_QUARTILE:
        # Equal sums differ in their last digits with the order of adding; the first is taken.
        return int(cells[np.argmax(richness >= richness.max() * (1 - 1e-12))])
    return int(cells[np.argmin(np.abs(quartiles - quartiles.mean()))])


def _upper_quartiles(tile: Tile, n_genes: int) -> Array:
    """Each cell's upper quartile over `n_genes` values, of which the tile may lack zeros."""
    xp, (height, width) = tile.device.xp, tile.values.shape
    place, fraction = divmod(0.75 * (n_genes - 1), 1)
    column = int(place) - (n_genes - width)
    if column < -1:
        return xp.zeros(height)
    ordered = xp.sort(tile.values, axis=1)
    lower = ordered[:, column] if column >= 0 else xp.zeros(height)
    return lower + fraction * (ordered[:, min(column + 1, width - 1)] - lower)


def _as_reference(counts: Counts, cell: int) -> _Reference:
    values = rows_on_host(counts, np.array([cell])).toarray()[0] * counts.genes
    order, put = np.argsort(-values, kind="stable"), counts.device.asarray
    total = float(counts.totals[cell])
    return _Reference(put(values), total, put(values[order]), put(np.argsort(order)))


def _trimmed_means(reference: _Reference, pair_singles: bool, tile: Tile, totals: Array) -> Array:
    """Each cell's trimmed mean of log2 ratios to the reference, weighted by their precision.

    It is 0 if none is kept, or if the cells are alike. The counts' own ratios and products are
    ranked, in which ties stay ties. M and A have the same order, but rounding would split their
    ties, differently on each device.
    """
    xp, ours, theirs = tile.device.xp, tile.values, reference.values.take(tile.genes)
    if pair_singles:
        ours, theirs = _with_singles_paired(reference, tile, theirs)
    products, ratios = ours * theirs, ours / theirs
    paired = products > 0
    if pair_singles:
        kept = trimmed_by_position(tile, paired, RATIO_TRIM, ratios, (ours + 0.5) / (theirs + 0.5))
        kept &= trimmed_by_position(tile, paired, ABUNDANCE_TRIM, products)
    else:
        kept = trimmed_by_average_rank(tile, paired, RATIO_TRIM, ratios)
        kept &= trimmed_by_average_rank(tile, paired, ABUNDANCE_TRIM, products)

    ratios = xp.where(paired, ratios * (reference.total / totals), 1)
    extremes = xp.maximum(ratios.max(axis=1), 1 / ratios.min(axis=1))
    variances = (1 / ours - 1 / totals) + (1 / theirs - 1 / reference.total)
    weights = xp.where(kept, 1 / (variances + NEGLIGIBLE * pair_singles), 0)
    means = (weights * xp.log2(ratios)).sum(axis=1) / weights.sum(axis=1)
    return xp.where(kept.any(axis=1) & (xp.log2(extremes) >= NEGLIGIBLE), means, 0)


def _with_singles_paired(reference: _Reference, tile: Tile, theirs: Array) -> tuple[Array, Array]:
    """The two cells' counts: their shared genes in order, then each one's others, descending."""
    xp, (height, width) = tile.device.xp, tile.values.shape
    shared = tile.values * theirs > 0
    keys = xp.where(shared, tile.genes - len(reference.values), 1 / tile.values)
    order = xp.argsort(keys, axis=1)

    # A cell with `width` genes needs no more than the reference's `width` largest counts.
    taken = xp.zeros((height, width + 1), np.uint8)
    places = xp.where(shared, xp.minimum(reference.places.take(tile.genes), width), width)
    taken[xp.arange(height)[:, None], places] = 1
    singles = reference.descending.take(xp.argsort(taken[:, :width], axis=1, kind="stable"))

    after_shared = xp.arange(width) - shared.sum(axis=1)[:, None]
    singles = xp.take_along_axis(singles, xp.maximum(after_shared, 0), axis=1)
    theirs = xp.where(after_shared < 0, xp.take_along_axis(theirs, order, axis=1), singles)
    return xp.take_along_axis(tile.values, order, axis=1), theirs


def trimmed_by_average_rank(tile: Tile, present: Array, share: float, key: Array) -> Array:
    """Marks what is left when a share is dropped from each end. Ties stay or go together."""
    xp, n_present = tile.device.xp, present.sum(axis=1)
    n_dropped = (n_present * share).astype(np.int64)
    key = xp.where(present, key, np.inf)
    ordered = xp.sort(key, axis=1)
    low, high = (entries_at(tile, ordered, at) for at in (n_dropped, n_present - n_dropped - 1))

    def stays(limit: Array) -> Array:
        rank = ((key < limit).sum(axis=1) + (key <= limit).sum(axis=1) + 1) / 2
        return (key == limit) & ((rank >= n_dropped + 1) & (rank <= n_present - n_dropped))[:, None]

    return ((key > low) & (key < high) | stays(low) | stays(high)) & present


def trimmed_by_position(tile: Tile, present: Array, share: float, *keys: Array) -> Array:
    """Trims likewise, but breaks ties in a key by the next key, and at last by column."""
    n_present = present.sum(axis=1)
    n_dropped = (n_present * share).astype(np.int64)
    up_to_high = _first(tile, present, n_present - n_dropped, keys)
    return up_to_high & ~_first(tile, present, n_dropped, keys)


def _first(tile: Tile, tied: Array, wanted: Array, keys: tuple[Array, ...]) -> Array:
    """Marks each row's `wanted` first entries among the `tied` ones, in the order of the keys."""
    xp = tile.device.xp
    chosen = xp.zeros_like(tied)
    for key in keys:
        key = xp.where(tied, key, np.inf)
        limit = entries_at(tile, xp.sort(key, axis=1), wanted - 1)
        below = key < limit
        chosen, tied, wanted = chosen | below, tied & (key == limit), wanted - below.sum(axis=1)
    return chosen | tied & (tied.cumsum(axis=1, dtype=np.int32) <= wanted[:, None])


def for_tiles(
    function: Callable[..., Array], counts: Counts, genes: np.ndarray, *per_cell: Array
) -> np.ndarray:
    """Stacks `function(tile, *per_cell)`, an entry or a row a cell, over the masked genes."""
    mask = counts.device.asarray(genes)

    def of_rows(rows: Rows, *per_row: Array) -> Array:
        device, blocks = rows.device, similar_rows(rows)

        def apply(block: np.ndarray) -> Array:
            members = device.asarray(block)
            with np.errstate(divide="ignore", invalid="ignore"):  # in padding, which is masked
                return function(tile_of(rows[members], mask), *(a[members] for a in per_row))

        results = device.xp.concatenate(device.map(apply, blocks))
        return results[device.asarray(np.argsort(np.concatenate(blocks)))]

    return counts.stack(of_rows, *per_cell)


def similar_rows(rows: Rows) -> list[np.ndarray]:
    """The row numbers, in blocks of like length that fit a tile and need little padding."""
    lengths = np.maximum(rows.device.to_host(rows.ends - rows.starts), 1)  # synchronizes
    order = np.argsort(-lengths, kind="stable")
    descending, budget = lengths[order], rows.device.tile_bytes() // BYTES_PER_ENTRY
    blocks, start = [], 0
    while start < len(order):
        width = int(descending[start])
        half_as_long = len(order) - np.searchsorted(descending[::-1], width // 2, "right")
        stop = min(start + max(budget // width, 1), int(half_as_long))
        blocks.append(order[start:stop])
        start = stop
    return blocks


def tile_of(rows: Rows, gene_mask: Array) -> Tile:
    """The rows as a tile, in which genes outside the mask have the value 0."""
    device, xp = rows.device, rows.device.xp
    lengths = rows.ends - rows.starts
    width = int(lengths.max())  # synchronizes
    if width == 0:
        return Tile(device, xp.zeros((len(rows), 1)), xp.zeros((len(rows), 1), np.intp))
    columns = xp.arange(width)
    entries = xp.minimum(rows.starts[:, None] + columns, xp.maximum(rows.ends - 1, 0)[:, None])
    genes = rows.genes.take(entries).astype(np.intp)
    counted = (columns < lengths[:, None]) & gene_mask.take(genes)
    return Tile(device, rows.values.take(entries).astype(np.float64) * counted, genes)


def entries_at(tile: Tile, array: Array, columns: Array) -> Array:
    """One entry of each row, as a column. Places beyond an end give the entry at that end."""
    xp = tile.device.xp
    return xp.take_along_axis(array, xp.clip(columns, 0, array.shape[1] - 1)[:, None], axis=1)
