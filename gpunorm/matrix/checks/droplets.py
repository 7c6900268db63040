"""Checks that the empty droplets have been removed from a droplet matrix.

The totals raise a suspicion. Only then is a sample read, to tell empty droplets, which all hold the
same ambient RNA, from shallow cells, which differ as deep ones do.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from gpunorm.base.errors import InputError
from gpunorm.base.settings import settings
from gpunorm.matrix.counts import Counts, sample_of_genes

# Barcodes are counted in twofold ranges of totals, at this many places for each doubling.
STEPS = 8
# A valley has under this share of the barcodes of a peak beyond it, and by more than chance.
VALLEY_SHARE, VALLEY_STANDARD_ERRORS = 0.75, 3
# A crowd is suspect if it has at most this total, and the cells have so many times more.
MOST_COUNTS_WHEN_EMPTY, LEAST_GAP = 1000, 4
# A few outliers among very shallow cells do not make the rest empty.
FEWEST_CELLS, LEAST_COUNTS_OF_CELLS = 10, 100
# Without a valley, a peak ends this many half widths above its top. The tail of a single peak has
# less than this share of the molecules beyond.
HALF_WIDTHS, SHARE_OF_SHOULDER = 2.5, 0.2
# The deepest barcodes, with this share of all molecules, are surely cells, and so are all that
# reach this fraction of their depth. They need no peak where they are outnumbered by this much.
SURE_SHARE, CELL_FRACTION, OVERWHELMING_MAJORITY = 0.1, 0.1, 50

# The sample has up to this many barcodes of a suspect crowd, and of the cells. Too few say nothing.
N_SHALLOW, N_CELLS, FEWEST_BARCODES = 1000, 200, 5
# Barcodes are compared with this many neighbours, since joined samples differ in their ambient RNA.
NEIGHBOURS = 50
# A few small cells among empty droplets must not decide, so this share of the highest variations
# is capped, though not below what so many pairs of like molecules give.
TRIMMED, FEW_PAIRS = 0.05, 3
# Empty droplets have less than this share of the cells' variation, by so many standard errors.
SHARE_OF_VARIATION, STANDARD_ERRORS = 0.15, 2
# A crowd below this total, and this many times below the cells, is empty unless its profiles show
# otherwise. At a few counts they show nothing.
SURELY_SHALLOW, SURE_GAP = 200, 15
# Any other crowd must be shown to be empty. Droplets are loaded so that most get no cell; and their
# genes' shares vary by under a seventh, which is this variance.
EMPTY_PER_CELL, MOST_VARIATION = 3, 0.02


def refuse_empty_droplets(counts: Counts) -> None:
    if description := describe_empty_droplets(counts):
        raise InputError(description)


def describe_empty_droplets(counts: Counts) -> str | None:
    """A message on the empty droplets, or None. Barcodes without any counts do no harm."""
    # The test rests on the noise of counts, which values that are only assumed to be so may lack.
    if settings.assume_cells or settings.assume_counts:
        return None
    if "empty droplets" not in counts.findings:
        counts.findings["empty droplets"] = _description(counts)
    return counts.findings["empty droplets"]


def _description(counts: Counts) -> str | None:
    totals = counts.totals
    crowd = next((each for each in suspect_crowds(totals) if _is_empty(counts, each)), None)
    if crowd is None:
        return None
    least = int(np.ceil(float(f"{crowd.high:.2g}")))
    empty, cells = totals[(totals > 0) & (totals < least)], totals[totals >= least]
    return (
        f"The matrix looks unfiltered: {len(empty):,} barcodes have under {least:,} counts, and "
        f"only {len(cells):,} look like cells, with a median of {crowd.depth_of_cells:,.0f}. Empty "
        "droplets would set the scale for the cells. Use the filtered matrix, or filter this one, "
        f"as with sc.pp.filter_cells(adata, min_counts={least}) (--min-counts {least} on the "
        "command line). If all are cells, set gn.settings.assume_cells = True (--assume-cells)."
    )


@dataclass(frozen=True)
class Crowd:
    #: The crowd's shallow barcodes have totals from `low` up to `high`. Beyond lie the cells.
    low: float
    high: float
    #: The median totals of the crowd, and of the cells.
    depth: float
    depth_of_cells: float
    #: Whether the cells stand apart, and are no mere shoulder of the crowd.
    apart: bool


def suspect_crowds(totals: np.ndarray) -> Iterator[Crowd]:
    """Yield the crowds of shallow barcodes that, by their totals, might be empty droplets.

    The deepest comes first, since a raw matrix has stray barcodes far below its empty droplets.
    """
    totals = totals[totals > 0]
    if (totals >= LEAST_COUNTS_OF_CELLS).sum() < FEWEST_CELLS:
        return
    ascending = np.sort(totals)
    for low, high, apart in (*reversed(list(_peaks(ascending))), *_outnumbering(ascending)):
        first, end = np.searchsorted(ascending, [low, high])
        crowd, cells = ascending[first:end], ascending[end:]
        if not (crowd.size and FEWEST_CELLS <= len(cells) <= end):
            continue
        depth, of_cells = float(np.median(crowd)), float(np.median(cells))
        deep_enough = of_cells >= max(LEAST_GAP * depth, LEAST_COUNTS_OF_CELLS)
        if deep_enough and depth <= MOST_COUNTS_WHEN_EMPTY:
            yield Crowd(low, high, depth, of_cells, apart)


def _peaks(ascending: np.ndarray) -> Iterator[tuple[float, float, bool]]:
    """The bounds of each peak that has something above it, and whether that is another peak."""
    centres = 2 ** np.arange(np.log2(max(ascending[0], 1)), np.log2(ascending[-1]) + 1, 1 / STEPS)
    heights = np.diff(np.searchsorted(ascending, np.outer(centres, [0.5**0.5, 2**0.5]))).ravel()
    low, top, bottom = 0.0, 0, 0
    for place, height in enumerate(heights):
        few, many = heights[bottom], min(height, heights[top])
        if few < VALLEY_SHARE * many and many - few > VALLEY_STANDARD_ERRORS * np.sqrt(many + few):
            floor = bottom + np.flatnonzero(heights[bottom:place] == heights[bottom])
            valley = float(centres[floor[len(floor) // 2]])
            yield low, valley, True
            low, top, bottom = valley, place, place
        elif height > heights[top]:
            top = bottom = place
        elif height < heights[bottom]:
            bottom = place
    half_width = np.argmax(heights[top:] <= heights[top] / 2) / STEPS
    end = float(centres[top] * 2 ** (HALF_WIDTHS * half_width))
    if ascending[ascending >= end].sum() >= SHARE_OF_SHOULDER * ascending.sum():
        yield low, end, False


def _outnumbering(ascending: np.ndarray) -> Iterator[tuple[float, float, bool]]:
    """The bounds of the shallow barcodes, if they outnumber the sure cells overwhelmingly."""
    molecules = np.cumsum(ascending)
    sure = min(np.searchsorted(molecules, (1 - SURE_SHARE) * molecules[-1]), len(ascending) - 1)
    threshold = float(CELL_FRACTION * ascending[sure])
    n_below = np.searchsorted(ascending, threshold)
    if n_below >= OVERWHELMING_MAJORITY * (len(ascending) - n_below):
        yield 0.0, threshold, True


def _is_empty(counts: Counts, crowd: Crowd) -> bool:
    totals = counts.totals
    # The deeper half of the crowd says the most.
    shallow = np.flatnonzero((totals >= crowd.depth) & (totals < crowd.high))
    cells, depth = np.flatnonzero(totals >= crowd.high), crowd.depth
    of_crowd, error = profile_variation(sample_of_genes(counts, shallow, N_SHALLOW), depth)
    of_cells, error_of_cells = profile_variation(sample_of_genes(counts, cells, N_CELLS), depth)
    excess = of_crowd - SHARE_OF_VARIATION * of_cells
    doubt = STANDARD_ERRORS * np.hypot(error, SHARE_OF_VARIATION * error_of_cells)
    if crowd.apart and depth < SURELY_SHALLOW and crowd.depth_of_cells >= SURE_GAP * depth:
        return bool(excess <= doubt)
    # Cells of one kind also vary little beside a mixture of kinds, so more must agree.
    outnumbered = np.count_nonzero(totals) - len(cells) >= EMPTY_PER_CELL * len(cells)
    uniform = of_crowd <= MOST_VARIATION + STANDARD_ERRORS * error
    return bool(outnumbered and uniform and excess < -doubt)


def profile_variation(sample: scipy.sparse.csr_matrix, depth: float) -> tuple[float, float]:
    """The squared relative spread of the genes' shares between barcodes, and its standard error.

    Two molecules of one barcode are more often of the same gene than two of different barcodes.
    That excess is the same at any depth, and is 0 where all barcodes draw from one profile. Genes
    that a barcode of this `depth` rarely holds count less.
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
