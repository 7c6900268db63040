"""Counts summed over groups of cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import Labels, as_count, as_switch, require_choice
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.embeddings.integration import combined
from gpunorm.matrix import View, stored, weighted_gene_sums
from gpunorm.matrix.disk.budget import require_for_groups
from gpunorm.pp._embed import batch_columns
from gpunorm.pp.options import in_memory
from gpunorm.pp.raw import raw_counts
from gpunorm.pp.reading import Layer, counts_of, require_anndata
from gpunorm.pp.writing import record
from gpunorm.stats.moments import OfRows, detections_of_rows, sums_in_passes


@on_gpu_of_data
def pseudobulk(
    adata: AnnData,
    by: str | Sequence[str],
    *,
    mode: str = "sum",
    min_cells: int = 1,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> AnnData:
    """Sum the raw counts of each group of cells, as for a test of differences between samples.

    Parameters
    ----------
    adata
        Holds raw counts, and is not changed.
    by
        A column of `obs`, or several, such as `["sample", "cell_type"]`. Each combination that
        occurs is a group.
    mode
        `"sum"`, or `"mean"` for each gene's mean count in the group's cells.
    min_cells
        Groups of fewer cells are left out.
    use_raw
        The counts are in `raw.X`. The result then has raw's genes.

    Returns
    -------
    An AnnData with a row for each group, sorted by the columns of `by` and named by their labels,
    and with all features and their `var`. `X` is a NumPy array: int64, or float64 for means or if a
    sum is not whole. `obs` has the columns of `by`, `n_cells`, and every other column that is
    constant within all groups. For decoupler's filters, `obs["psbulk_cells"]` and
    `obs["psbulk_counts"]` have each group's cells and total count, and `layers["psbulk_props"]`
    the share of its cells that have each gene. The parameters are in
    `uns["gpunorm"]["pseudobulk"]`.

    Examples
    --------
    >>> gn.pp.pseudobulk(adata, "label").shape
    (3, 500)
    """
    require_anndata(adata)
    require_choice(mode, ("sum", "mean"), "mode")
    parameters = {"mode": mode, "min_cells": min_cells, "layer": layer, "use_raw": use_raw or None}
    if as_switch(use_raw, "use_raw"):
        adata, layer = raw_counts(adata, layer)
    names = _names(by)
    codes = combined(batch_columns(adata, names, "by")).codes
    if not (kept := np.bincount(codes) >= as_count(min_cells, "min_cells")).any():
        raise InputError(f"No group has {min_cells:,} cells. Lower `min_cells`, or join groups.")
    obs = _described(in_memory(adata.obs), names, codes, kept)
    counts, sizes = stored(counts_of(adata, layer, device)), obs[["n_cells"]].to_numpy()
    require_for_groups(len(obs), 16 * len(obs) * adata.n_vars)
    X = _by_group(counts, codes, kept, weighted_gene_sums, np.float64)
    shares = _by_group(counts, codes, kept, detections_of_rows, np.float32)
    shares /= sizes
    obs["psbulk_cells"], obs["psbulk_counts"] = obs["n_cells"], X.sum(axis=1)
    if mode == "mean":
        X /= sizes
    elif all((row == np.floor(row)).all() for row in X):
        for row in X:  # in place, since the result may fill much of the budget
            row.view(np.int64)[:] = row.astype(np.int64)
        X = X.view(np.int64)
    result = AnnData(X, obs, in_memory(adata.var).copy(), layers={"psbulk_props": shares})
    record(result, "pseudobulk", parameters)
    result.uns["gpunorm"]["pseudobulk"]["params"]["by"] = names
    return result


def _names(by: str | Sequence[str]) -> list[str]:
    names = list(by) if isinstance(by, list | tuple | pd.Index) else [by]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError("`by` must be the name of a column of obs, or a list of such names.")
    if len(set(names)) < len(names):
        raise InputError(f"`by` names a column twice: {listed(names)}.")
    if "n_cells" in names:
        raise InputError('`by` cannot be "n_cells", which is for the groups\' sizes. Rename it.')
    return [str(name) for name in names]


def _by_group(
    counts: View, codes: np.ndarray, kept: np.ndarray, of_rows: OfRows, dtype: Any
) -> np.ndarray:
    """The sums of the `kept` groups. All other cells make a last group, which is left out."""
    places = np.where(kept, np.cumsum(kept) - 1, kept.sum()).astype(np.int32)
    groups = Labels(places[codes], np.arange(places.max() + 1))
    table, filled = np.empty((len(groups.names), counts.shape[1]), dtype), 0
    for part in sums_in_passes(counts, groups, of_rows, np.ones(len(codes))):
        table[filled : filled + len(part)] = part
        filled += len(part)
    return table[: kept.sum()]


def _described(obs: pd.DataFrame, names: list[str], codes: Any, kept: np.ndarray) -> pd.DataFrame:
    firsts = np.unique(codes, return_index=True)[1]
    leaders = firsts[codes]
    others = [name for name in obs if name not in (*names, "n_cells")]
    table = obs[names + [name for name in others if _is_constant(obs[name], leaders)]]
    table = table.iloc[firsts[kept]].copy()
    for name in table.select_dtypes("category"):
        table[name] = table[name].cat.remove_unused_categories()
    table.insert(len(names), "n_cells", np.bincount(codes)[kept])
    labels = zip(*(map(str, table[name]) for name in names), strict=True)
    return table.set_axis(make_index_unique(pd.Index(["_".join(each) for each in labels])))


def _is_constant(column: pd.Series, leaders: np.ndarray) -> bool:
    """Whether each cell has the value of its group's first. A missing value is one of its own."""
    try:
        values = pd.factorize(column)[0]
    except TypeError:  # lists and the like
        return False
    return bool((values == values[leaders]).all())
