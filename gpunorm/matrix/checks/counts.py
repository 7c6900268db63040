"""Checks that a matrix holds counts, from the totals and flags that one pass over it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpunorm.base.errors import NotCountsError
from gpunorm.base.settings import settings
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.checks.normalized import MOST_SAMPLED, describe_normalizing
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

REMEDY = "Pass the raw counts"


@dataclass(frozen=True)
class Survey:
    """Each cell's total, and its flags, such as `NEGATIVE`, from one pass over the matrix."""

    totals: np.ndarray
    flags: np.ndarray
    #: The totals with antibodies and spike-ins, if `totals` leaves those out.
    full_totals: np.ndarray | None = None

    @cached_property
    def found(self) -> int:
        """The flags that any cell has."""
        return int(np.bitwise_or.reduce(self.flags))

    @property
    def may_have_duplicates(self) -> bool:
        return bool(self.found & MAYBE_DUPLICATE)


Check = Callable[[Counts, Survey], None]


def check_counts(counts: Counts, survey: Survey, *, marked_as_logs: bool = False) -> None:
    """Refuse values that are not finite, are negative, or look normalized.

    `marked_as_logs` is scanpy's note of a log, which stays when the counts are put back.
    """
    check_signs(counts, survey)
    if settings.assume_counts:
        return
    if evidence := describe_normalizing(counts, survey.flags, survey.full_totals, marked_as_logs):
        raise NotCountsError(
            f"The matrix looks already {evidence}. {REMEDY} or, if these are counts after all, set "
            "gn.settings.assume_counts = True (--assume-counts on the command line)."
        )


def check_signs(counts: Counts, survey: Survey) -> None:
    check_finite(survey)
    if survey.found & NEGATIVE:
        negative = (survey.flags & NEGATIVE) != 0
        raise NotCountsError(
            f"The matrix has negative values {_where(negative)}, so it is scaled or otherwise "
            f"transformed. {REMEDY}."
        )


def check_finite(survey: Survey) -> None:
    not_finite = ~np.isfinite(survey.totals)
    if not_finite.any():
        kind = "NaN" if np.isnan(survey.totals[np.argmax(not_finite)]) else "infinite"
        raise NotCountsError(
            f"The matrix has {kind} values {_where(not_finite)}. {REMEDY}, with 0 where a gene "
            "was not seen."
        )


def check_structure(survey: Survey) -> None:
    if survey.found & GENE_OUT_OF_RANGE:
        damaged = (survey.flags & GENE_OUT_OF_RANGE) != 0
        refuse(f"column indices are out of range {_where(damaged)}")


def _where(cells: np.ndarray) -> str:
    return f"in {cells.sum():,} of {cells.size:,} cells (first in cell {np.argmax(cells)})"


def survey_of_genes(counts: Counts, of_all: Survey) -> Survey:
    """The survey without antibodies or spike-ins. Whole numbers mostly take no further pass."""
    flags = of_all.flags
    if of_all.found & (NEGATIVE | FRACTIONAL) or not _ones_are_in_genes(counts, flags):
        genes = counts.device.asarray(counts.genes)
        flags = counts.stack(lambda rows: _flags(rows, genes))
    return Survey(counts.totals, flags, of_all.totals)


def _ones_are_in_genes(counts: Counts, flags: np.ndarray) -> bool:
    """Whether the cells' 1s are in genes. An antibody's 1 must not vouch for scaled genes."""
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
