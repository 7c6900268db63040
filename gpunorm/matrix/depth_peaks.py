"""Finds, from the totals alone, crowds of shallow barcodes that might be empty droplets."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# Barcodes are counted in twofold ranges of totals, at this many places for each doubling.
STEPS = 8
# A valley has under this share of the barcodes of a peak beyond it, and by more than chance.
VALLEY_SHARE, STANDARD_ERRORS = 0.75, 3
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


@dataclass(frozen=True)
class Crowd:
    #: Its barcodes have totals from `low` up to `high`. Those beyond would be the cells.
    low: float
    high: float
    #: The median totals of both.
    depth: float
    depth_of_cells: float
    #: Whether the cells stand apart, and are no mere shoulder of the crowd.
    apart: bool


def suspect_crowds(totals: np.ndarray) -> Iterator[Crowd]:
    """The deepest first, since a raw matrix has stray barcodes far below its empty droplets."""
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
        if _is_well_below(heights[bottom], min(height, heights[top])):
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


def _is_well_below(few: int, many: int) -> bool:
    return bool(few < VALLEY_SHARE * many and many - few > STANDARD_ERRORS * np.sqrt(many + few))


def _outnumbering(ascending: np.ndarray) -> Iterator[tuple[float, float, bool]]:
    molecules = np.cumsum(ascending)
    sure = min(np.searchsorted(molecules, (1 - SURE_SHARE) * molecules[-1]), len(ascending) - 1)
    threshold = float(CELL_FRACTION * ascending[sure])
    n_below = np.searchsorted(ascending, threshold)
    if n_below >= OVERWHELMING_MAJORITY * (len(ascending) - n_below):
        yield 0.0, threshold, True
