"""Checks the input of a fitted embedding's `transform`."""

from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import DeviceLike
from gpunorm.matrix import Counts, Matrix, as_counts


def as_new_counts(X: Matrix, genes_in_totals: np.ndarray, device: DeviceLike) -> Counts:
    counts = as_counts(X, device)
    if counts.n_genes != len(genes_in_totals):
        raise InputError(
            f"The new counts have {counts.n_genes:,} genes, but the fitted matrix had "
            f"{len(genes_in_totals):,}. Pass the same columns, chosen or not."
        )
    return counts.restricted_to(genes_in_totals)


def require_as_in_fit(value: Any, was_given: bool, option: str) -> None:
    if (value is not None) != was_given:
        had = "with" if was_given else "without"
        raise InputError(f"The model was fitted {had} `{option}`, so transform {had} it too.")
