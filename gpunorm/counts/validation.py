"""Decides from one pass over a matrix whether it holds counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpunorm.errors import InputError, NotCountsError

# What a row holds, as bits; kernels/counts.cu has the same values.
NEGATIVE = 1
FRACTIONAL = 2
GENE_OUT_OF_RANGE = 4
MAYBE_DUPLICATE = 8

# log2(1 + counts per million) cannot reach this, and other log scales stay lower still.
LARGEST_LOGGED_VALUE = 20
EQUAL_TOTALS_TOLERANCE = 1e-3

REMEDY = "Pass the raw counts"


@dataclass(frozen=True)
class Survey:
    #: Each row's total, and its bits.
    totals: np.ndarray
    flags: np.ndarray
    #: The largest value of each chunk.
    largest: np.ndarray

    @cached_property
    def found(self) -> int:
        """The bits that any row has."""
        return int(np.bitwise_or.reduce(self.flags))

    @property
    def may_have_duplicates(self) -> bool:
        return bool(self.found & MAYBE_DUPLICATE)


def check_structure(survey: Survey) -> None:
    if survey.found & GENE_OUT_OF_RANGE:
        damaged = (survey.flags & GENE_OUT_OF_RANGE) != 0
        raise InputError(
            f"The sparse matrix is damaged: column indices are out of range {_where(damaged)}."
        )


def check_counts(survey: Survey) -> None:
    check_signs(survey)
    if survey.found & FRACTIONAL:
        _check_fractional_counts(survey)


def check_signs(survey: Survey) -> None:
    not_finite = ~np.isfinite(survey.totals)
    if not_finite.any():
        kind = "NaN" if np.isnan(survey.totals[np.argmax(not_finite)]) else "infinite"
        raise NotCountsError(
            f"The matrix has {kind} values {_where(not_finite)}. {REMEDY}, with 0 where a gene "
            "was not seen."
        )
    if survey.found & NEGATIVE:
        negative = (survey.flags & NEGATIVE) != 0
        raise NotCountsError(
            f"The matrix has negative values {_where(negative)}, so it is scaled or otherwise "
            f"transformed. {REMEDY}."
        )


def _check_fractional_counts(survey: Survey) -> None:
    remedy = f"{REMEDY} or, if these are counts after all, round them."
    totals = survey.totals[survey.totals > 0]
    if totals.size > 1 and np.ptp(totals) <= EQUAL_TOTALS_TOLERANCE * totals.max():
        raise NotCountsError(
            "The matrix looks already normalized: its values are fractional and every cell adds "
            f"up to {totals.mean():,.6g}. {remedy}"
        )
    if survey.largest.max() < LARGEST_LOGGED_VALUE:
        raise NotCountsError(
            "The matrix looks already log-transformed or normalized: its values are fractional "
            f"and the largest is {survey.largest.max():.3g}. {remedy}"
        )


def _where(cells: np.ndarray) -> str:
    return f"in {cells.sum():,} of {cells.size:,} cells (first in cell {np.argmax(cells)})"
