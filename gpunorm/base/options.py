"""Checks the options that methods share: labels, gene choices, per-cell values and numbers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from inspect import signature
from numbers import Integral, Real
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from gpunorm.base.errors import InputError, listed

Seed: TypeAlias = int | np.random.Generator | None
# An option's type declares its axis. In an AnnData, such an option may name a column.
CellOption: TypeAlias = Annotated[Any, "cells"]
GeneOption: TypeAlias = Annotated[Any, "genes"]
SpikeInOption: TypeAlias = Annotated[Any, "spike-ins"]
ConcentrationOption: TypeAlias = Annotated[Any, "concentrations"]
Function = TypeVar("Function", bound=Callable[..., Any])


def takes(options: type) -> Callable[[Function], Function]:
    """Shows the fields of a dataclass in a function's signature, in place of `**options`."""

    def declare(function: Function) -> Function:
        first, *others, _ = (own := signature(function)).parameters.values()
        parameters = [first, *signature(options).parameters.values(), *others]
        function.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return declare


@dataclass(frozen=True)
class Labels:
    #: Each cell's label, as its place in `names`.
    codes: np.ndarray
    #: The distinct labels: sorted, or in a categorical's own order.
    names: np.ndarray

    def number_in(self, chosen: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes[chosen], minlength=len(self.names))

    def members(self, chosen: np.ndarray) -> list[np.ndarray]:
        """For each label, the numbers of its cells that are in the mask."""
        cells = np.flatnonzero(chosen)[np.argsort(self.codes[chosen], kind="stable")]
        return np.split(cells, np.cumsum(self.number_in(chosen))[:-1])


def as_labels(labels: Any, n_cells: int, option: str) -> Labels:
    import pandas as pd

    categorical = getattr(labels, "array", labels)  # unwraps a pandas Series
    if hasattr(categorical, "categories"):
        codes = _per_cell(categorical.codes, n_cells, option, "label")
        names = categorical.categories
    else:
        values = _per_cell(labels, n_cells, option, "label")
        dtype = values.dtype
        if dtype.kind == "U" and isinstance(labels, list | tuple):
            values, dtype = np.array(labels, object), np.dtype(object)  # or a NaN would be "nan"
        values = values.astype(object) if dtype.kind in "ST" else values
        codes, names = pd.factorize(values, sort=True)
        names = names.astype(object if dtype.kind == "T" else dtype)
    if n_missing := np.count_nonzero(codes < 0):
        raise InputError(
            f"`{option}` has missing labels for {n_missing:,} of {n_cells:,} cells, first for cell "
            f'{np.argmax(codes < 0)}. Give them a label of their own, such as "unassigned", or '
            "drop those cells."
        )
    return Labels(codes.astype(np.intp), np.asarray(names))


def as_cell_values(values: Any, n_cells: int, option: str) -> np.ndarray:
    """The option's values as floats, checked to be one a cell, finite and not negative."""
    values = _per_cell(values, n_cells, option, "value")
    try:
        values = values.astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(f"`{option}` must be numbers, one a cell.") from None
    unusable = ~(np.isfinite(values) & (values >= 0))
    if unusable.any():
        cell = np.argmax(unusable)
        raise InputError(
            f"`{option}` must be finite and not negative, but is {values[cell]:.3g} for cell "
            f"{cell}. Correct it or drop such cells ({unusable.sum():,} in all)."
        )
    return values


def require_positive(values: np.ndarray, has_counts: np.ndarray, option: str) -> None:
    zero = has_counts & (values == 0)
    if zero.any():
        raise InputError(
            f"`{option}` must be positive for every cell with counts, but is 0 for cell "
            f"{np.argmax(zero)}. Correct it or drop such cells ({zero.sum():,} in all)."
        )


def as_gene_mask(genes: Any, n_genes: int, option: str = "genes") -> np.ndarray:
    """A boolean mask of the genes, which are given as a mask or as column numbers."""
    mask = np.zeros(n_genes, bool)
    mask[as_gene_indices(genes, n_genes, option)] = True
    return mask


def as_gene_indices(genes: Any, n_genes: int, option: str = "genes") -> np.ndarray:
    """The genes' distinct column numbers in the caller's order, from such numbers or a mask."""
    genes = on_host(genes)
    if genes.dtype == bool:
        if genes.shape != (n_genes,):
            raise InputError(
                f"`{option}` is a mask of length {genes.size:,}, but the matrix has {n_genes:,} "
                "genes. Give one entry a gene; matrices are cells x genes."
            )
        genes = np.flatnonzero(genes)
    if genes.size == 0:
        raise InputError(f"`{option}` selects no gene.")
    if genes.ndim != 1 or genes.dtype.kind not in "iu":
        raise InputError(
            f"`{option}` must be a boolean mask without missing values, or column numbers."
        )
    if genes.min() < 0 or genes.max() >= n_genes:
        raise InputError(f"`{option}` has column numbers outside 0 to {n_genes - 1}.")
    if np.unique(genes).size < genes.size:
        raise InputError(
            f"`{option}` names a column twice. If it is a mask of 0 and 1, make it boolean."
        )
    return genes.astype(np.intp)


def as_count(value: Any, option: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"`{option}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def as_number(value: Any, option: str, *, zero: bool = True, infinity: bool = False) -> float:
    if infinity and isinstance(value, Real) and value == np.inf:
        return np.inf
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf or (value == 0 and not zero):
        least = "0 or more" if zero else "above 0"
        raise InputError(f"`{option}` must be a finite number, {least}, not {value!r}.")
    return float(value)


def as_share(value: Any, option: str, *, zero: bool = True) -> float:
    if as_number(value, option, zero=zero) >= 1:
        raise InputError(f"`{option}` is a share, such as 0.05 for 5%; not {value!r}.")
    return float(value)


def as_switch(value: Any, option: str) -> bool:
    if not isinstance(value, bool | np.bool_ | Integral):
        raise InputError(f"`{option}` must be True or False, not {value!r}.")
    return bool(value)


def as_generator(rng: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise InputError(
            f"`rng` must be a whole number of 0 or more, a NumPy Generator or None, not {rng!r}."
        ) from None


def require_choice(value: Any, choices: Collection[str], option: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"`{option}` must be one of {listed(choices)}; not {value!r}.")


def _per_cell(values: Any, n_cells: int, option: str, noun: str) -> np.ndarray:
    values = on_host(values)
    if values.shape != (n_cells,):
        found = f"length {values.size:,}" if values.ndim == 1 else f"shape {values.shape}"
        raise InputError(
            f"`{option}` has {found}, but the matrix has {n_cells:,} cells. Give one {noun} a "
            "cell; matrices are cells x genes."
        )
    return values


def on_host(values: Any) -> np.ndarray:
    on_gpu = hasattr(values, "get") and hasattr(values, "strides") and not hasattr(values, "index")
    return np.asarray(values.get() if on_gpu else values)
