"""Batches and cell covariates, in the form in which they are fitted."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import Labels, on_host

# A covariate is dropped when its own part is below these shares of its spread and its magnitude.
RANK_TOLERANCE, ROUNDING = 1e-6, 1e-9
# The log size of a cell of size 0, at which its means vanish.
NO_SIZE = -200.0


@dataclass(frozen=True)
class Design:
    """Fitted covariates are `(covariates - means[batch]) @ whitening`."""

    batch_names: np.ndarray
    covariate_names: list[str]
    means: np.ndarray
    whitening: np.ndarray

    def matched(self, covariates: Any, n_cells: int) -> np.ndarray:
        """New cells' covariates in the fit's order: by name where both sides have names."""
        values, names = as_covariates(covariates, n_cells)
        wanted, unnamed = self.covariate_names, [str(n) for n in range(len(self.covariate_names))]
        if len(names) == len(wanted) and (names == wanted or unnamed in (names, wanted)):
            return values
        if sorted(names) != sorted(set(wanted)):
            raise InputError(f"`covariates` must be those of the fit: {listed(wanted)}.")
        return values[:, [names.index(name) for name in wanted]]

    def known_terms(
        self, sizes: np.ndarray, batches: np.ndarray, covariates: np.ndarray
    ) -> np.ndarray:
        """Cells x (log size, 1, fitted covariates)."""
        live = sizes > 0
        log_sizes = np.where(live, np.log(np.where(live, sizes, 1)), NO_SIZE)
        fitted = (covariates - self.means[batches]) @ self.whitening * live[:, None]
        return np.column_stack([log_sizes, live, fitted])


def as_covariates(covariates: Any, n_cells: int) -> tuple[np.ndarray, list[str]]:
    """Cells x covariates, and their names."""
    if covariates is None:
        return np.empty((n_cells, 0)), []
    names = getattr(covariates, "columns", None)
    try:
        values = on_host(covariates).astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(
            "`covariates` must be numbers. Pass a label as `batch`, or as columns of 0 and 1."
        ) from None
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or len(values) != n_cells:
        raise InputError(
            f"`covariates` has shape {values.shape}, but must have a row for each of the "
            f"{n_cells:,} cells."
        )
    names = [str(name) for name in (range(values.shape[1]) if names is None else names)]
    if unusable := [
        n for n, column in zip(names, values.T, strict=True) if not np.isfinite(column).all()
    ]:
        raise InputError(
            f"These covariates have missing or infinite values: {listed(unusable)}. Fill them, or "
            "drop those cells."
        )
    return values, names


def make_design(
    sizes: np.ndarray, batches: Labels, covariates: np.ndarray, names: list[str]
) -> Design:
    """Centre the covariates in each batch and whiten them. Name and drop those that add nothing."""
    codes, values = batches.codes[sizes > 0], covariates[sizes > 0]
    means = np.zeros((len(batches.names), len(names)))
    np.add.at(means, codes, values)
    means /= np.maximum(np.bincount(codes, minlength=len(means)), 1)[:, None]
    centred = values - means[codes]

    negligible = RANK_TOLERANCE * values.std(axis=0) + ROUNDING * np.abs(values).max(axis=0)
    reduced, kept = _triangle(centred / np.sqrt(len(values))), list[int]()
    for column in range(len(names)):
        triangle = _triangle(reduced[:, [*kept, column]])
        if len(triangle) > len(kept) and abs(triangle[-1, -1]) > negligible[column]:
            kept.append(column)
    if dropped := [name for column, name in enumerate(names) if column not in kept]:
        warn(
            "These covariates are constant, or follow from the batches and the earlier covariates, "
            f"and get coefficients of 0: {listed(dropped)}."
        )
    whitening = np.zeros((len(names), len(kept)))
    if kept:
        whitening[kept] = np.linalg.inv(_triangle(reduced[:, kept]))
    return Design(batches.names, names, means, whitening)


def _triangle(columns: np.ndarray) -> Any:
    return np.linalg.qr(columns, mode="r")
