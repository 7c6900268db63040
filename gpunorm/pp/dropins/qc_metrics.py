"""scanpy's `calculate_qc_metrics`, and the filters by those numbers."""

import warnings
from collections import namedtuple
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.anndata_internals import replace_contents
from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_count
from gpunorm.device import DeviceLike, resolve_device
from gpunorm.io.slots import subset_of
from gpunorm.matrix import Matrix
from gpunorm.pp.dropins.arguments import OF_GENES, Places, Slot, dropin
from gpunorm.pp.options import gene_option, names_of
from gpunorm.pp.raw import for_genes_of_x, places_in_raw, raw_of
from gpunorm.pp.reading import to_change
from gpunorm.stats._cpu_tallies import Request
from gpunorm.stats.tallies import tally

QcMetricsResult = namedtuple("QcMetricsResult", ["obs", "var"])
Filtered: TypeAlias = AnnData | tuple[np.ndarray, np.ndarray] | None


@dropin("layer", "inplace", reads=OF_GENES)
def calculate_qc_metrics(
    adata: AnnData,
    *,
    expr_type: str = "counts",
    var_type: str = "genes",
    qc_vars: Collection[str] | str = (),
    percent_top: Collection[int] | None = (50, 100, 200, 500),
    use: Any = None,
    use_raw: bool = False,
    out: Any = True,
    log1p: bool = True,
    parallel: bool | None = None,
    device: DeviceLike = "auto",
) -> QcMetricsResult | None:
    """Measure the quality of cells and genes, as `scanpy.pp.calculate_qc_metrics` does.

    For cells: `n_genes_by_counts`, `total_counts`, `pct_counts_in_top_50_genes` and so on, and for
    each of `qc_vars`, such as `mt`, `total_counts_mt` and `pct_counts_mt`. For genes:
    `n_cells_by_counts`, `mean_counts`, `pct_dropout_by_counts` and `total_counts`.

    Parameters
    ----------
    adata
        Its matrix may hold any values, and is not changed.
    expr_type, var_type
        The words that stand for "counts" and "genes" in the columns' names.
    qc_vars
        Boolean columns of `var`, each of which marks a set of genes.
    percent_top
        For each number N, the share of a cell's counts in its N most abundant genes. None leaves
        that out.
    use, use_raw
        What to describe instead of `X`, such as `"layers.counts"`.
    out
        True returns a table for the cells and one for the genes, as `obs` and `var`. False writes
        their columns to `obs` and `var`, and `"obsm.qc"` the tables to `obsm` and `varm`.
    log1p
        Add log(1 + x) of the totals, the means and the cells' numbers of genes, as `log1p_...`.
    parallel
        Has no effect, as in scanpy.

    Examples
    --------
    >>> gn.pp.calculate_qc_metrics(adata, out=False)
    >>> deep = adata[adata.obs["total_counts"] > 500]
    """
    if parallel is not None:
        warnings.warn("`parallel` is deprecated, and has no effect.", FutureWarning, stacklevel=4)
    places = Places(adata, use, out, obs=Slot("obsm", "qc"), var=Slot("varm", "qc"))
    owner = raw_of(adata, use.key) if use_raw else adata
    X = owner.X if use_raw else places.matrix
    n_cells, n_genes = X.shape[:2]
    names = _listed(qc_vars, "qc_vars")
    sets = np.array([_members(adata, owner, name) for name in names], bool)
    ranks = _ranks(percent_top, n_genes)
    in_raw = places_in_raw(adata) if use_raw and out is not True else np.arange(n_genes)
    found = tally(X, Request.everything(ranks, sets.reshape(len(names), n_genes)), device)

    obs: dict[str, np.ndarray] = {}
    var: dict[str, np.ndarray] = {}

    def add(table: dict[str, np.ndarray], name: str, values: np.ndarray) -> None:
        table[name] = values
        if log1p:
            table[f"log1p_{name}"] = np.log1p(values)

    summed = _dtype_of_sums(X)
    fraction = summed if summed.kind == "f" else np.dtype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):  # an empty cell's shares are NaN
        add(obs, f"n_{var_type}_by_{expr_type}", _numbers(found.cell_detections, X, "csr"))
        add(obs, f"total_{expr_type}", found.cell_totals.astype(summed))
        for rank, top in zip(ranks[::-1], found.top_totals[::-1], strict=True):
            obs[f"pct_{expr_type}_in_top_{rank}_{var_type}"] = top / found.cell_totals * 100
        for name, totals in zip(names, found.set_totals, strict=True):
            add(obs, f"total_{expr_type}_{name}", totals := totals.astype(summed))
            obs[f"pct_{expr_type}_{name}"] = totals / obs[f"total_{expr_type}"] * 100
        var[f"n_cells_by_{expr_type}"] = _numbers(found.gene_detections, X, "csc")
        add(var, f"mean_{expr_type}", (found.gene_totals / n_cells).astype(fraction))
        var[f"pct_dropout_by_{expr_type}"] = (1 - found.gene_detections / n_cells) * 100
        add(var, f"total_{expr_type}", found.gene_totals.astype(summed))

    if out is not True:
        owner, var = adata, {name: for_genes_of_x(values, in_raw) for name, values in var.items()}
    if out is not False:
        tables = pd.DataFrame(obs, names_of(adata.obs)), pd.DataFrame(var, names_of(owner.var))
        return places.deliver(QcMetricsResult(*tables))
    for table, columns in (adata.obs, obs), (adata.var, var):
        for name, values in columns.items():
            table[name] = values
    return None


def _dtype_of_sums(X: Matrix) -> np.dtype:
    """The type of NumPy's sums of the matrix, except that float16 would overflow."""
    dtype = X.dtype if hasattr(X, "dtype") else np.asarray(X).dtype
    if dtype.kind == "f":
        return np.dtype(np.float64 if dtype.itemsize >= 8 else np.float32)
    return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def _numbers(detections: np.ndarray, X: Matrix, layout: str) -> np.ndarray:
    """The detections in scanpy's type, which is that of the offsets along the axis that has any."""
    has_offsets = getattr(X, "format", None) == layout and hasattr(X, "indptr")
    return detections.astype(X.indptr.dtype if has_offsets else np.int64)


def _members(adata: AnnData, owner: Any, name: Any) -> np.ndarray:
    if not isinstance(name, str):
        raise InputError(f"`qc_vars` must be names of boolean columns of var, not {name!r}.")
    if owner is adata or names_of(owner.var).equals(names_of(adata.var)):
        return gene_option(adata if name in adata.var else owner, name, "qc_vars")
    if name not in owner.var:
        raise InputError(f"`raw` has other genes than X, so `qc_vars` needs raw.var[{name!r}].")
    return gene_option(owner, name, "qc_vars")


def _ranks(percent_top: Any, n_genes: int) -> np.ndarray:
    ranks = {as_count(each, "percent_top") for each in _listed(percent_top, "percent_top")}
    if n_genes and max(ranks, default=0) > n_genes:
        raise InputError(
            f"`percent_top` asks for the top {max(ranks):,} genes, but there are only "
            f"{n_genes:,}. Give smaller numbers, or None."
        )
    return np.array(sorted(ranks, reverse=True), np.int32)


def _listed(values: Any, option: str) -> list[Any]:
    if values is None or values is False:
        return []
    if not isinstance(values, Iterable):
        raise InputError(f"`{option}` must be a list, not {values!r}.")
    return [values] if isinstance(values, str) else list(values)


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
    return _filter("cells", **locals())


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
    return _filter("genes", **locals())


def _filter(axis: str, data: Any, out: Any, copy: bool, device: Any, **bounds: Any) -> Filtered:
    option, bound = _the_bound(bounds)
    side, unit = option.split("_")
    if copy and out is not True:
        data = to_change(data, copy=True)
    column = Slot("obs" if axis == "cells" else "var", f"n_{unit}")
    places = Places(data, Slot(), out, numbers=column)
    numbers = _measured(places.matrix, axis, unit == "counts", device)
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


def _measured(X: Matrix, axis: str, totals: bool, device: DeviceLike) -> np.ndarray:
    field = ("cell" if axis == "cells" else "gene") + ("_totals" if totals else "_detections")
    wanted: dict[str, Any] = {field: True}
    numbers = getattr(tally(X, Request(**wanted), device), field)
    return numbers.astype(_dtype_of_sums(X) if totals else np.int64)


def keep(adata: AnnData, axis: str, mask: np.ndarray, device: DeviceLike) -> None:
    """Drops the "cells" or the "genes" that are not in the mask. `raw` keeps all of its genes."""
    if not (mask := np.asarray(mask, bool)).all():
        masks = {"cells": np.ones(adata.n_obs, bool), "genes": np.ones(adata.n_vars, bool)}
        cells, genes = (masks | {axis: mask}).values()
        # Only once the subset is made, so that an error leaves the AnnData as it was.
        kept = subset_of(to_change(adata), cells, genes, device=resolve_device(device))
        replace_contents(adata, kept)
