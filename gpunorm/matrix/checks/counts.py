"""Decides whether a matrix holds counts: from one pass over it, and in doubt from a sample."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpunorm.base.errors import NotCountsError
from gpunorm.base.settings import settings
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.checks import normalized
from gpunorm.matrix.checks.structure import refuse
from gpunorm.matrix.counts import Counts, sample_of_genes
from gpunorm.matrix.rows import (
    FRACTIONAL,
    GENE_OUT_OF_RANGE,
    HAS_ONE,
    MAYBE_DUPLICATE,
    N_TEMPORARIES,
    NEGATIVE,
    Rows,
    entries_of,
    tiles_of,
)

MOST_SAMPLED = 300
REMEDY = "Pass the raw counts"


@dataclass(frozen=True)
class Survey:
    #: Each row's total, and its bits.
    totals: np.ndarray
    flags: np.ndarray
    #: Where those leave out the features that are not genes, the totals that include them.
    full_totals: np.ndarray | None = None

    @cached_property
    def found(self) -> int:
        """The bits that any row has."""
        return int(np.bitwise_or.reduce(self.flags))

    @property
    def may_have_duplicates(self) -> bool:
        return bool(self.found & MAYBE_DUPLICATE)


Check = Callable[[Counts, Survey], None]


def check_structure(survey: Survey) -> None:
    if survey.found & GENE_OUT_OF_RANGE:
        damaged = (survey.flags & GENE_OUT_OF_RANGE) != 0
        refuse(f"column indices are out of range {_where(damaged)}")


def check_counts(counts: Counts, survey: Survey, *, marked_as_logs: bool = False) -> None:
    """`marked_as_logs` is scanpy's note of a log. It stays when the counts are put back."""
    check_signs(counts, survey)
    if settings.assume_counts:
        return
    if evidence := _evidence_of_normalizing(counts, survey, marked_as_logs):
        raise NotCountsError(
            f"The matrix looks already {evidence}. {REMEDY} or, if these are counts after all, set "
            "gn.settings.assume_counts = True (--assume-counts on the command line)."
        )


def check_finite(survey: Survey) -> None:
    not_finite = ~np.isfinite(survey.totals)
    if not_finite.any():
        kind = "NaN" if np.isnan(survey.totals[np.argmax(not_finite)]) else "infinite"
        raise NotCountsError(
            f"The matrix has {kind} values {_where(not_finite)}. {REMEDY}, with 0 where a gene "
            "was not seen."
        )


def check_signs(counts: Counts, survey: Survey) -> None:
    check_finite(survey)
    if survey.found & NEGATIVE:
        negative = (survey.flags & NEGATIVE) != 0
        raise NotCountsError(
            f"The matrix has negative values {_where(negative)}, so it is scaled or otherwise "
            f"transformed. {REMEDY}."
        )


def _evidence_of_normalizing(counts: Counts, survey: Survey, marked_as_logs: bool) -> str | None:
    fractional = bool(survey.found & FRACTIONAL)
    for totals in survey.totals, survey.full_totals:
        if totals is not None and (found := normalized.equal_totals(totals, fractional)):
            return found
    found = _evidence_in_doubtful_cells(counts, survey, marked_as_logs)
    if found or fractional or not normalized.has_even_totals(survey.totals):
        return found
    cells = np.flatnonzero(survey.totals > 0)
    return normalized.scaled_and_rounded(sample_of_genes(counts, cells, MOST_SAMPLED))


def _evidence_in_doubtful_cells(counts: Counts, survey: Survey, marked_as_logs: bool) -> str | None:
    fractional, has_counts = bool(survey.found & FRACTIONAL), survey.totals > 0
    # Whole numbers that include a 1 are counts, which spares most matrices any further look.
    doubtful = has_counts & (survey.flags & (FRACTIONAL | HAS_ONE) != HAS_ONE)
    doubtful = has_counts if marked_as_logs else doubtful
    share = float(doubtful.sum() / max(int(has_counts.sum()), 1))
    if share < normalized.SHARE_WITH_MANY:
        return None
    cells = np.flatnonzero(doubtful)
    sample = sample_of_genes(counts, cells, MOST_SAMPLED)
    found = normalized.own_units(sample, share) or normalized.per_length(sample)
    if found or not (fractional or marked_as_logs):
        return found
    if marked_as_logs and fractional and sample.max() < normalized.LARGEST_LOG:
        return 'log-transformed: its values are small and fractional, and uns["log1p"] exists'
    return (
        normalized.logs_of_counts(sample)
        or normalized.logs_of_normalized(sample)
        or normalized.too_little_noise(sample)
        or normalized.unit_variances(sample)
    )


def _where(cells: np.ndarray) -> str:
    return f"in {cells.sum():,} of {cells.size:,} cells (first in cell {np.argmax(cells)})"


# What the genes of a matrix hold, when its antibodies or spike-ins may hold something else.


def survey_of_genes(counts: Counts, of_all: Survey) -> Survey:
    """Whole numbers, the usual case, take no further pass."""
    flags = of_all.flags
    if of_all.found & (NEGATIVE | FRACTIONAL) or not _ones_are_in_genes(counts, flags):
        genes = counts.device.asarray(counts.genes)
        flags = counts.stack(lambda rows: _flags(rows, genes))
    return Survey(counts.totals, flags, of_all.totals)


def _ones_are_in_genes(counts: Counts, flags: np.ndarray) -> bool:
    """An antibody's count of 1 must not vouch for genes that were scaled and rounded."""
    cells = np.flatnonzero((flags & HAS_ONE != 0) & (counts.totals > 0))
    if cells.size == 0:
        return True
    return bool((sample_of_genes(counts, cells, MOST_SAMPLED) == 1).getnnz(axis=1).all())


def _flags(rows: Rows, genes: np.ndarray) -> np.ndarray:
    device, xp = rows.device, rows.device.xp

    def of_tile(tile: slice) -> np.ndarray:
        entries, lengths = entries_of(rows[tile]), rows.ends[tile] - rows.starts[tile]
        values, ends = entries.values * genes[entries.genes], xp.cumsum(lengths)
        masked = Rows(device, rows.n_genes, values, entries.genes, ends - lengths, ends)
        return device.kernels(_cpu, _cuda).survey_rows(masked)[1]

    return xp.concatenate([of_tile(tile) for tile in tiles_of(rows, n_arrays=N_TEMPORARIES)])
