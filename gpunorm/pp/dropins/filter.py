"""scanpy's `filter_cells` and `filter_genes`."""

from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from anndata import AnnData

from gpunorm.base.anndata_internals import replace_contents
from gpunorm.base.errors import InputError, listed
from gpunorm.device import DeviceLike, resolve_device
from gpunorm.io.slots import subset_of
from gpunorm.matrix import Matrix
from gpunorm.pp.dropins.arguments import Places, Slot, dropin
from gpunorm.pp.dropins.qc_metrics import dtype_of_sums
from gpunorm.pp.reading import to_change
from gpunorm.stats._cpu_tallies import Request
from gpunorm.stats.tallies import tally

Filtered: TypeAlias = AnnData | tuple[np.ndarray, np.ndarray] | None


@dropin("inplace")
def filter_cells(
    data: AnnData | Matrix,
    *,
    min_counts: int | None = None,
    min_genes: int | None = None,
    max_counts: int | None = None,
    max_genes: int | None = None,
    out: Any = False,
    copy: bool = False,
    device: DeviceLike = "auto",
) -> Filtered:
    """Drop cells by their total or their number of genes, as `scanpy.pp.filter_cells` does.

    Takes one bound a call, and writes `obs["n_counts"]` or `obs["n_genes"]`. A file is never
    changed: what is kept of it is loaded if it fits the budget. A Dask array stays lazy.

    Parameters
    ----------
    data
        An AnnData, or a matrix, which is not changed.
    min_counts, max_counts
        The least or the largest total of a cell that is kept.
    min_genes, max_genes
        The same for its number of values above zero.
    out
        Another column for the numbers, such as `"obs.size"`. True changes nothing.

    Returns
    -------
    For a matrix, or with `out=True`: a mask of the cells to keep, and each cell's number.

    Examples
    --------
    >>> gn.pp.filter_cells(adata, min_genes=200)
    """
    bounds = {"min_counts": min_counts, "min_genes": min_genes}
    bounds |= {"max_counts": max_counts, "max_genes": max_genes}
    return _filter(data, "cells", bounds, out, copy, device)


@dropin("inplace")
def filter_genes(
    data: AnnData | Matrix,
    *,
    min_counts: int | None = None,
    min_cells: int | None = None,
    max_counts: int | None = None,
    max_cells: int | None = None,
    out: Any = False,
    copy: bool = False,
    device: DeviceLike = "auto",
) -> Filtered:
    """Drop genes by their total or their number of cells, as `scanpy.pp.filter_genes` does.

    Takes one bound a call, and writes `var["n_counts"]` or `var["n_cells"]`. A matrix on disk or
    on Dask is treated as by `filter_cells`.

    Parameters
    ----------
    data
        An AnnData, or a matrix, which is not changed.
    min_counts, max_counts
        The least or the largest total of a gene that is kept.
    min_cells, max_cells
        The same for its number of values above zero.
    out
        Another column for the numbers, such as `"var.size"`. True changes nothing.

    Returns
    -------
    For a matrix, or with `out=True`: a mask of the genes to keep, and each gene's number.

    Examples
    --------
    >>> gn.pp.filter_genes(adata, min_cells=3)
    """
    bounds = {"min_counts": min_counts, "min_cells": min_cells}
    bounds |= {"max_counts": max_counts, "max_cells": max_cells}
    return _filter(data, "genes", bounds, out, copy, device)


def _filter(
    data: Any, axis: str, bounds: dict[str, Any], out: Any, copy: bool, device: DeviceLike
) -> Filtered:
    option, bound = _the_bound(bounds)
    side, unit = option.split("_")
    if copy and out is not True:
        data = to_change(data, copy=True)
    column = Slot("obs" if axis == "cells" else "var", f"n_{unit}")
    places = Places(data, Slot(), out, numbers=column)
    numbers = _numbers(places.matrix, axis, unit == "counts", device)
    kept = numbers >= bound if side == "min" else numbers <= bound
    if out is True or not places.is_annotated:
        return kept, numbers
    keep(data, axis, kept, device)
    places.deliver(numbers[kept])
    return data if copy else None


def _the_bound(bounds: dict[str, Any]) -> tuple[str, Any]:
    given = {option: bound for option, bound in bounds.items() if bound is not None}
    if len(given) != 1:
        raise InputError(f"Give exactly one of {listed(bounds)} a call; not {listed(given)}.")
    ((option, bound),) = given.items()
    if not isinstance(bound, Real) or bound != bound:
        raise InputError(f"`{option}` must be a number, not {bound!r}.")
    return option, bound


def _numbers(X: Matrix, axis: str, totals: bool, device: DeviceLike) -> np.ndarray:
    if axis == "cells":
        found = tally(X, Request(cell_totals=totals, cell_detections=not totals), device)
        numbers = found.cell_totals if totals else found.cell_detections
    else:
        found = tally(X, Request(gene_totals=totals, gene_detections=not totals), device)
        numbers = found.gene_totals if totals else found.gene_detections
    return numbers.astype(dtype_of_sums(X) if totals else np.int64)


def keep(adata: AnnData, axis: str, mask: np.ndarray, device: DeviceLike) -> None:
    """Drops the "cells" or the "genes" that are not in the mask. `raw` keeps all of its genes."""
    if not (mask := np.asarray(mask, bool)).all():
        masks = {"cells": np.ones(adata.n_obs, bool), "genes": np.ones(adata.n_vars, bool)}
        cells, genes = (masks | {axis: mask}).values()
        # Only once the subset is made, so that an error leaves the AnnData as it was.
        kept = subset_of(to_change(adata), cells, genes, device=resolve_device(device))
        replace_contents(adata, kept)
