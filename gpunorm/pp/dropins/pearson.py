"""scanpy's model for Pearson residuals (Lause, Berens and Kobak 2021), in terms of ours."""

import math
from typing import Any

from gpunorm.base.errors import warn
from gpunorm.device import DeviceLike
from gpunorm.matrix import Counts, Matrix, View, as_counts
from gpunorm.matrix.flags import FRACTIONAL
from gpunorm.matrix.validation import Survey, check_signs
from gpunorm.models.residuals.model import fit_null_model


def pearson_counts(X: Matrix, check_values: bool, device: DeviceLike) -> Counts:
    """As in scanpy, fractional values of any kind get a warning at most."""

    def check(counts: Counts, survey: Survey) -> None:
        check_signs(counts, survey)
        warn_of_fractions(survey, check_values)

    return as_counts(X, device, check=check)


def warn_of_fractions(survey: Survey, check_values: bool) -> None:
    if check_values and survey.found & FRACTIONAL:
        warn("Pearson residuals expect raw count data, but non-integers were found.")


def fit_pearson(
    counts: Counts, theta: float, clip: float | None, n_cells: int, batch: Any = None
) -> View:
    """Without `clip`, residuals are clipped at the root of `n_cells`."""
    clip = math.sqrt(n_cells) if clip is None else clip
    return fit_null_model(
        counts, family="negative_binomial", kind="pearson", theta=theta, clip=clip, batch=batch
    )
