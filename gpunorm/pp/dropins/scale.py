"""scanpy's `scale` and `regress_out`."""

from collections import namedtuple
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import as_number, on_host
from gpunorm.device import DeviceLike
from gpunorm.matrix import Matrix, View
from gpunorm.matrix.opening import as_matrix
from gpunorm.matrix.scaling import is_writable, stored
from gpunorm.pp.dropins.arguments import Places, Slot, column_of, dropin, preset
from gpunorm.pp.options import cell_option, regressed_columns, regressors
from gpunorm.stats.moments import as_batches
from gpunorm.stats.regression import regressed, standardized

ScaleResult = namedtuple("ScaleResult", ["scaled", "mean", "std"])


@dropin("layer", "obsm", "copy", "mask_obs")
def scale(
    data: AnnData | Matrix,
    *,
    zero_center: bool = True,
    max_value: float | None = None,
    use: Any = None,
    out: Any = False,
    mask: Any = None,
    device: DeviceLike = "auto",
) -> ScaleResult | Matrix | None:
    """Give each gene a mean of 0 and a variance of 1, as `scanpy.pp.scale` does.

    Writes `var["mean"]` and `var["std"]`. Centred values are dense, and float32 for float32 input.
    To embed them without storing them, use `gpunorm.pp.log_pca`.

    Parameters
    ----------
    data
        An AnnData, or a matrix, for which the result is returned. Floats may be overwritten.
    zero_center
        If false, the means stay, and a sparse matrix stays sparse.
    max_value
        Clip the values to this and, if they are centred, to minus this.
    out
        Where the results go: `scaled`, by default to `use`, `mean` and `std`. True returns them.
    mask
        A mask or a boolean column of `obs`: only those cells count, and are scaled.

    Examples
    --------
    >>> gn.pp.normalize_total(adata)
    >>> gn.pp.log1p(adata)
    >>> gn.pp.scale(adata, max_value=10)
    """
    limit = np.inf if max_value is None else as_number(max_value, "max_value", infinity=True)
    if zero_center is None and preset("scale"):
        raise InputError("Give `zero_center`, which has no default under scanpy's preset.")
    column = column_of(data, mask, "obs", "mask")
    which = "" if mask is None else " with mask"
    if isinstance(column, str):
        which = f" of {column}" if column is mask else f" of A.obs[{column!r}]"
    # The columns of a matrix in `obsm` are not genes.
    keys = {name: None if use.where == "obsm" else name + which for name in ("mean", "std")}
    places = Places(data, use, out, scaled=use, **{n: Slot("var", k) for n, k in keys.items()})
    view = _opened(places, device, np.float64)
    cells = cell_option(data, column, "mask") if places.is_annotated else mask
    found = standardized(view, limit, centre=zero_center, cells=_as_cell_mask(cells, view.shape[0]))
    return places.deliver(ScaleResult(found.values.compute(), found.means, found.deviations))


@dropin("layer", "copy", "keys")
def regress_out(
    adata: AnnData,
    covariates: Any = None,
    *,
    use: Any = None,
    out: Any = False,
    n_jobs: int | None = None,
    device: DeviceLike = "auto",
) -> Matrix | None:
    """Remove the effects of columns of `obs` from each gene, as `scanpy.pp.regress_out` does.

    The result is dense. To embed it without storing it, use `gpunorm.pp.log_pca`.

    Parameters
    ----------
    adata
        Its matrix is overwritten.
    covariates
        Columns of `obs` or anndata's references, with numbers or labels, in any mix.
    n_jobs
        Ignored: all threads are used.

    Examples
    --------
    >>> gn.pp.normalize_total(adata)
    >>> gn.pp.log1p(adata)
    >>> gn.pp.regress_out(adata, "label")
    """
    places = Places(adata, use, out, values=use)
    X, table = places.matrix, AnnData(obs=_covariates(adata, covariates))
    columns, labels = regressed_columns(table, list(table.obs), "covariates")
    further = [as_batches(columns.pop(name), adata.n_obs, f"obs[{name!r}]") for name in labels[1:]]
    design = regressors(table, list(columns), "covariates")
    view = _opened(places, device, np.float32 if X.dtype.itemsize <= 4 else np.float64)
    return places.deliver(regressed(view, design.values, design.groups, further).compute())


def _covariates(adata: AnnData, covariates: Any) -> pd.DataFrame:
    table = pd.DataFrame(index=np.arange(adata.n_obs).astype(str))
    for given in covariates if pd.api.types.is_list_like(covariates) else [covariates]:
        column = column_of(adata, given, "obs", "covariates")
        if column is given and not isinstance(given, str):
            raise InputError(f"`covariates` must name one or more columns of obs, not {given!r}.")
        table[str(given)] = pd.Series(cell_option(adata, column, "covariates")).array
    return table


def _opened(places: Places, device: DeviceLike, integers_as: Any) -> View:
    matrix = as_matrix(X := places.matrix, device, integers_as)
    values = X.data if hasattr(X, "indptr") else X
    is_in_memory = hasattr(values, "strides")
    matrix.source.overwrites = is_in_memory and is_writable(values) and places.may_overwrite
    return stored(matrix)


def _as_cell_mask(mask: Any, n_cells: int) -> np.ndarray | None:
    if mask is None:
        return None
    mask = on_host(mask)
    if mask.dtype != bool or mask.shape != (n_cells,) or not mask.any():
        raise InputError(
            f"`mask` must be True or False for each of the {n_cells:,} cells, not all False."
        )
    return mask
