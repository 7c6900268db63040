"""Tells whether a sample still holds its empty droplets, for the check and for cell calling.

The curve of log total against log rank raises a suspicion, if it falls off a cliff from the cells
to a plateau. Only then are barcodes read, to tell empty droplets, which all hold the same ambient
RNA, from shallow cells, which are like the deep ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import Labels, as_labels
from gpunorm.base.settings import settings
from gpunorm.device import Device
from gpunorm.matrix.ambient.model import Ambient
from gpunorm.matrix.counts import Counts, evenly, groups_on_host

#: EmptyDrops takes barcodes of at most this total as ambient. Twice as much is still likely to be
#: so, and is the least that cells must have if that test is not to lose many.
AMBIENT_TOTAL = 100
# A plateau above that total must be as long as the loading of droplets makes it, and no higher.
EMPTY_PER_CELL, HIGHEST_PLATEAU = 5, 1000
# A well has more droplets than this, and seldom as many cells.
FEWEST_DROPLETS = 20_000
# Cells lie this many times above the plateau, and are more than a few outliers.
LEAST_GAP, FEWEST_CELLS, LEAST_SHARE_OF_MOLECULES = 6, 10, 0.05
# Empty droplets have less than this share of the cells' variation, or are this overwhelming.
SHARE_OF_VARIATION, SURELY_EMPTY_PER_CELL = 0.25, 10
# Thinned to the ambient total, this share of cells differs from real empty droplets at this level.
SHARE_CALLED, LEVEL = 0.75, 0.01
# The places on the curve for each doubling of the total, and the barcodes read of a plateau.
STEPS, N_READ = 8, 1000


@dataclass(frozen=True)
class Cliff:
    """The totals at which a barcode-rank curve falls from the cells to a plateau."""

    #: Half of the molecules below the cliff are in barcodes of at most this total.
    plateau: float
    steepest: float
    knee: float
    #: Whether the totals alone show that the plateau is empty, or so little that it needs proof.
    is_sure: bool = False
    needs_proof: bool = True


def refuse_empty_droplets(counts: Counts, batch: Any = None) -> None:
    if description := describe_empty_droplets(counts, batch):
        raise InputError(description)


def describe_empty_droplets(counts: Counts, batch: Any = None) -> str | None:
    """A message on the empty droplets, or None. Barcodes without any counts do no harm.

    Each sample of a study is judged by itself. Another matrix is judged whole, and by `batch`.
    """
    # The test rests on the noise of counts, which values that are only assumed to be so may lack.
    if settings.assume_cells or settings.assume_counts:
        return None
    if "empty droplets" not in counts.verdicts:
        counts.verdicts["empty droplets"] = _description(counts, counts.samples)
    if counts.verdicts["empty droplets"] or batch is None or counts.samples is not None:
        return counts.verdicts["empty droplets"]
    return _description(counts, batch)


def _description(counts: Counts, batch: Any) -> str | None:
    samples = as_samples(batch, counts.n_cells)
    if not (cliffs := unfiltered_samples(counts, samples)):
        return None
    first, names = min(cliffs), samples.names[sorted(cliffs)].tolist()
    least = int(np.ceil(float(f"{cliffs[first].steepest:.2g}")))
    totals = counts.totals[(samples.codes == first) & (counts.totals > 0)]
    cells = totals[totals >= least]
    subject = f"The sample {listed(names[:1])}" if len(samples.names) > 1 else "The matrix"
    others = f" So it is with {listed(names[1:], 5)}." * (len(names) > 1)
    return (
        f"{subject} looks unfiltered: {len(totals) - len(cells):,} barcodes have under {least:,} "
        f"counts, and only {len(cells):,} look like cells, with a median of "
        f"{np.median(cells):,.0f}.{others} Empty droplets would set the scale for the cells. Call "
        'the cells with gn.pp.qc(adata) and keep those of obs["qc_pass"] (--qc on the command '
        "line), or use the filtered matrix, or a threshold such as "
        f"gn.pp.filter_cells(adata, min_counts={least}) (--min-counts {least} on the command "
        "line). If all are cells, set gn.settings.assume_cells = True (--assume-cells)."
    )


def as_samples(batch: Any, n_cells: int) -> Labels:
    if batch is None:
        return Labels(np.zeros(n_cells, np.intp), np.array(["all"]))
    return batch if isinstance(batch, Labels) else as_labels(batch, n_cells, "batch")


def unfiltered_samples(counts: Counts, samples: Labels) -> dict[int, Cliff]:
    """The samples that are mostly empty droplets, by number, with the cliff above those."""
    totals = counts.totals
    n_low = samples.number_in((totals > 0) & (totals <= HIGHEST_PLATEAU))
    if not (may_be := n_low > samples.number_in(totals > HIGHEST_PLATEAU)).any():
        return {}
    found, suspects, groups = {}, [], []
    for sample, own in enumerate(samples.members(may_be[samples.codes] & (totals > 0))):
        depths = totals[own]
        for cliff in suspect_cliffs(np.sort(depths)):
            if cliff.is_sure:
                found[sample] = cliff
                break
            near = (depths >= cliff.plateau / 2) & (depths < cliff.steepest)
            cells = own[depths >= cliff.steepest]
            groups += [evenly(own[near], N_READ), evenly(cells, N_READ // 4)]
            suspects.append((sample, cliff))
    # The highest cliff of a sample comes last, and so decides.
    read = groups_on_host(counts, groups[::-1])
    for sample, cliff in reversed(suspects):
        if _is_ambient(next(read), next(read), cliff, counts.device):
            found[sample] = cliff
    return found


def suspect_cliffs(ascending: np.ndarray) -> Iterator[Cliff]:
    """The cliffs below which the totals are those of empty droplets, from the highest down."""
    molecules, knee = np.cumsum(ascending), 0.0
    n_ambient = np.searchsorted(ascending, AMBIENT_TOTAL, "right")
    for steepest, own_knee in reversed(list(cliffs_of(ascending))):
        n_below = np.searchsorted(ascending, steepest)
        cells, below = ascending[n_below:], molecules[n_below - 1]
        if below > (1 - LEAST_SHARE_OF_MOLECULES) * molecules[-1]:
            continue
        depth = float(np.median(cells))
        # Above the stray barcodes, these may be empty droplets of which the cells are a shoulder.
        highest = min(HIGHEST_PLATEAU, cells[-FEWEST_CELLS:][0] / LEAST_GAP)
        if not knee and len(cells) >= FEWEST_DROPLETS and AMBIENT_TOTAL < depth <= highest:
            yield Cliff(depth, LEAST_GAP * depth / 2, LEAST_GAP * depth)
        # A lower knee could be that of the empty droplets, above the stray barcodes.
        knee = max(knee, own_knee)
        plateau = ascending[np.searchsorted(molecules, below / 2)]
        n_on_plateau = n_below - np.searchsorted(ascending, plateau / 2)
        if n_on_plateau < EMPTY_PER_CELL * len(cells) or plateau > HIGHEST_PLATEAU:
            plateau = min(plateau, AMBIENT_TOTAL)
            if min(n_ambient, n_below) <= len(cells):
                continue
        if depth >= max(LEAST_GAP * plateau, 2 * AMBIENT_TOTAL):
            overwhelms = n_below >= SURELY_EMPTY_PER_CELL * len(cells)
            is_sure = overwhelms and plateau <= AMBIENT_TOTAL
            needs_proof = not overwhelms and plateau > 2 * AMBIENT_TOTAL
            yield Cliff(float(plateau), steepest, knee, bool(is_sure), bool(needs_proof))


def cliffs_of(ascending: np.ndarray) -> Iterator[tuple[float, float]]:
    """The totals at the steepest point and at the knee of each cliff, from the lowest up.

    The curve of one population only steepens as the totals fall. Below a cliff it flattens again,
    to half of the slope, by more than chance.
    """
    if len(ascending) < 2 * FEWEST_CELLS or ascending[-FEWEST_CELLS] <= AMBIENT_TOTAL:
        return
    places = 2 ** np.arange(0.5, np.log2(ascending[-FEWEST_CELLS]), 1 / STEPS)
    lower, upper = len(ascending) - np.searchsorted(ascending, np.outer([0.5**0.5, 2**0.5], places))
    # How far the log rank moves while the total halves, and how far it may by chance.
    runs = np.log(lower / np.maximum(upper, 1))
    longest = np.log((lower + 2 * np.sqrt(lower - upper + 1)) / np.maximum(upper, 1))
    flattest = steepest = 0
    for place, run in enumerate(runs):
        is_cliff = 2 * longest[steepest] < runs[flattest]
        # At the knee the slope has halved, and is at most 2.
        if is_cliff and (run >= max(2 * runs[steepest], np.log(2) / 2) or place == len(runs) - 1):
            floor = steepest + np.flatnonzero(runs[steepest:place] == runs[steepest])
            # All that lies above a gap is on top of the cliff.
            knee = floor[-1] if runs[steepest] == 0 else place
            yield float(places[floor[len(floor) // 2]]), float(places[knee])
            flattest = steepest = place
        elif run > runs[flattest] and not is_cliff:
            flattest = steepest = place
        elif run < runs[steepest]:
            steepest = place


def _is_ambient(cells: csr_matrix, plateau: csr_matrix, cliff: Cliff, device: Device) -> bool:
    """Shallow cells vary as the deep ones do, and EmptyDrops cannot tell the two apart."""
    excess, error = _excess_variation(cells, plateau)
    is_uniform = excess <= (-2 if cliff.needs_proof else 2) * error
    if is_uniform or cliff.needs_proof or cliff.plateau > 2 * AMBIENT_TOTAL:
        return is_uniform
    # Real empty droplets can vary as much, with the debris that they hold.
    kept = np.repeat(np.minimum(AMBIENT_TOTAL / cells.sum(axis=1).A1, 1), np.diff(cells.indptr))
    cells.data = np.random.default_rng(0).binomial(cells.data.astype(int), kept).astype(float)
    cells.eliminate_zeros()
    model = Ambient.of(plateau, plateau.getnnz(axis=0) + cells.getnnz(axis=0) > 0)
    return bool(np.mean(model.p_values(cells, device, N_READ, 0) <= LEVEL) >= SHARE_CALLED)


def _excess_variation(cells: csr_matrix, plateau: csr_matrix) -> tuple[float, float]:
    """How much more the plateau's profiles vary than empty droplets' may, and the error of that.

    A fourth of the cells give the directions in which cells differ.
    """
    # A mitochondrion, or a piece of a red blood cell, changes the most abundant genes.
    sums = plateau.sum(axis=0).A1
    genes = np.flatnonzero((sums > 0) & (sums <= np.quantile(np.append(sums[sums > 0], 0), 0.99)))
    cells, plateau = cells[:, genes], plateau[:, genes]
    is_model = np.arange(cells.shape[0]) % 4 == 0
    models = cells[is_model].toarray()
    expected = np.outer(models.sum(axis=1), models.sum(axis=0) / max(models.sum(), 1))
    directions = np.log((models + 1) / (expected + 1)).T
    own, error = _variation(plateau, directions)
    most, its_error = SHARE_OF_VARIATION * np.array(_variation(cells[~is_model], directions))
    return own - most, float(np.hypot(error, its_error))


def _variation(barcodes: csr_matrix, directions: np.ndarray) -> tuple[float, float]:
    """The covariance of two halves of the genes along the directions, and its standard error.

    It is the same at any depth. A variance would be inflated in real empty droplets, which hold
    a gene twice far more often than chance has it.
    """
    steps = []
    for half in slice(0, None, 2), slice(1, None, 2):
        own = barcodes[:, half]
        scores = own @ directions[half] / np.maximum(own.sum(axis=1).A, 1)
        # Barcodes are compared with nearby ones, since joined samples differ in their ambient RNA.
        steps.append(scores - np.roll(scores, 1 + len(scores) // 50, axis=0))
    products = (steps[0] * steps[1]).sum(axis=1)
    return float(products.mean()), float(products.std() * np.sqrt(2 / len(products)))
