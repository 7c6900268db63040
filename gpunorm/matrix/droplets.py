"""Recognizes a droplet matrix from which the empty droplets have not been removed.

The totals raise a suspicion. Only then is a sample read, to tell empty droplets, which all hold the
same ambient RNA, from shallow cells, which differ as deep ones do.
"""

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.settings import settings
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.depth_peaks import Crowd, suspect_crowds
from gpunorm.matrix.gene_sample import sample_of_genes
from gpunorm.matrix.variation import profile_variation

N_SHALLOW, N_CELLS = 1000, 200
# Empty droplets have less than this share of the cells' variation, by so many standard errors.
SHARE_OF_VARIATION, STANDARD_ERRORS = 0.15, 2
# A crowd below this total, and this many times below the cells, is empty unless its profiles show
# otherwise. At a few counts they show nothing.
SURELY_SHALLOW, SURE_GAP = 200, 15
# Any other crowd must be shown to be empty. Droplets are loaded so that most get no cell; and their
# genes' shares vary by under a seventh, which is this variance.
EMPTY_PER_CELL, MOST_VARIATION = 3, 0.02


def describe_empty_droplets(counts: Counts) -> str | None:
    """What shows them, and the remedy; or None. Barcodes without any counts do no harm."""
    if settings.assume_counts:
        return None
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
        "command line). If all are cells, set gn.settings.assume_counts = True (--assume-counts)."
    )


def _is_empty(counts: Counts, crowd: Crowd) -> bool:
    totals = counts.totals
    # The deeper half of the crowd says the most.
    shallow = np.flatnonzero((totals >= crowd.depth) & (totals < crowd.high))
    (of_crowd, error), (of_cells, error_of_cells) = (
        profile_variation(sample_of_genes(counts, barcodes, most), crowd.depth)
        for barcodes, most in (
            (shallow, N_SHALLOW),
            (np.flatnonzero(totals >= crowd.high), N_CELLS),
        )
    )
    excess = of_crowd - SHARE_OF_VARIATION * of_cells
    doubt = STANDARD_ERRORS * np.hypot(error, SHARE_OF_VARIATION * error_of_cells)
    if (
        crowd.apart
        and crowd.depth < SURELY_SHALLOW
        and crowd.depth_of_cells >= SURE_GAP * crowd.depth
    ):
        return bool(excess <= doubt)
    # Cells of one kind also vary little beside a mixture of kinds, so more must agree.
    n_cells = np.count_nonzero(totals >= crowd.high)
    outnumbered = np.count_nonzero(totals) - n_cells >= EMPTY_PER_CELL * n_cells
    uniform = of_crowd <= MOST_VARIATION + STANDARD_ERRORS * error
    return bool(outnumbered and uniform and excess < -doubt)


def refuse_empty_droplets(counts: Counts) -> None:
    if description := describe_empty_droplets(counts):
        raise InputError(description)
