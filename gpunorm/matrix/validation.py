"""Decides whether a matrix holds counts: from one pass over it, and in doubt from a sample."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpunorm.base.errors import NotCountsError
from gpunorm.base.settings import settings
from gpunorm.matrix import lengths, logs, normalized, rounded
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.flags import FRACTIONAL, GENE_OUT_OF_RANGE, HAS_ONE, MAYBE_DUPLICATE, NEGATIVE
from gpunorm.matrix.gene_sample import sample_of_genes
from gpunorm.matrix.structure import refuse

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
    if found or fractional or not rounded.has_even_totals(survey.totals):
        return found
    cells = np.flatnonzero(survey.totals > 0)
    return rounded.scaled_and_rounded(sample_of_genes(counts, cells, MOST_SAMPLED))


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
    found = normalized.own_units(sample, share) or lengths.per_length(sample)
    if found or not (fractional or marked_as_logs):
        return found
    if marked_as_logs and fractional and sample.max() < normalized.LARGEST_LOG:
        return 'log-transformed: its values are small and fractional, and uns["log1p"] exists'
    return (
        logs.logs_of_counts(sample)
        or logs.logs_of_normalized(sample)
        or normalized.too_little_noise(sample)
        or normalized.unit_variances(sample)
    )


def _where(cells: np.ndarray) -> str:
    return f"in {cells.sum():,} of {cells.size:,} cells (first in cell {np.argmax(cells)})"
