"""Recognizes a droplet matrix from which the empty droplets have not been removed."""

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.settings import settings

# The deepest barcodes, with this share of all molecules, are surely cells. So are all that reach
# this fraction of their depth.
SURE_SHARE, CELL_FRACTION = 0.1, 0.1
# The others are empty droplets if they are the majority, and their median is below this total and
# this many times below the cells'. Shallow cells beside deep ones fail the first test, and bins or
# beads, whose totals have a single peak, the second.
MOST_COUNTS_WHEN_EMPTY, LEAST_GAP = 200, 15
# A few outliers among very shallow cells do not make the rest empty.
FEWEST_CELLS, LEAST_COUNTS_OF_CELLS = 10, 100
# Nor does a long tail, as on a panel of marker genes: the cells must form a peak of their own,
# unless they are outnumbered by this much.
OVERWHELMING_MAJORITY = 50


def describe_empty_droplets(totals: np.ndarray) -> str | None:
    """What shows them, and the remedy; or None. Barcodes without any counts do no harm."""
    totals = totals[totals > 0]
    if settings.assume_counts or totals.size == 0 or np.median(totals) >= MOST_COUNTS_WHEN_EMPTY:
        return None
    ascending = np.sort(totals)
    molecules = np.cumsum(ascending)
    sure = min(np.searchsorted(molecules, (1 - SURE_SHARE) * molecules[-1]), len(totals) - 1)
    threshold = CELL_FRACTION * ascending[sure]
    empty, cells = np.split(ascending, [np.searchsorted(ascending, threshold)])
    if not FEWEST_CELLS <= len(cells) <= len(empty):
        return None
    of_empty, of_cells = np.median(empty), np.median(cells)
    if of_cells < max(LEAST_GAP * of_empty, LEAST_COUNTS_OF_CELLS):
        return None
    outnumbered = len(empty) >= OVERWHELMING_MAJORITY * len(cells)
    if not (outnumbered or _has_valley(ascending, of_empty, of_cells)):
        return None
    least = int(float(f"{threshold:.1g}"))
    return (
        f"The matrix looks unfiltered: {len(empty):,} barcodes have a median of {of_empty:,.0f} "
        f"counts, and only {len(cells):,} look like cells, with a median of {of_cells:,.0f}. Empty "
        "droplets would set the scale for the cells. Use the filtered matrix, or filter this one, "
        f"as with sc.pp.filter_cells(adata, min_counts={least}) (--min-counts {least} on the "
        "command line). If all are cells, set gn.settings.assume_counts = True (--assume-counts)."
    )


def _has_valley(ascending: np.ndarray, low: float, high: float) -> bool:
    """Whether some twofold range of totals on the way has clearly fewer barcodes than the last."""
    centres = np.geomspace(low, high, 30)
    n_near = np.diff(np.searchsorted(ascending, np.outer(centres, [0.5**0.5, 2**0.5]))).ravel()
    return bool(n_near.min() < 0.75 * n_near[-1])


def refuse_empty_droplets(totals: np.ndarray) -> None:
    if description := describe_empty_droplets(totals):
        raise InputError(description)
