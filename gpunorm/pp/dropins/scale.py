"""scanpy's `scale` and `regress_out`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import as_number, on_host
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Matrix, View
from gpunorm.matrix.opening import as_matrix
from gpunorm.matrix.scaling import is_writable, stored
from gpunorm.pp.options import cell_option, regressed_columns, regressors
from gpunorm.pp.reading import Slot, to_change
from gpunorm.stats.moments import as_batches
from gpunorm.stats.regression import regressed, standardized


@on_gpu_of_data
def scale(
    data: AnnData | Matrix,
    *,
    zero_center: bool = True,
    max_value: float | None = None,
    copy: bool = False,
    layer: str | None = None,
    obsm: str | None = None,
    mask_obs: np.ndarray | str | None = None,
    device: DeviceLike = "auto",
) -> AnnData | Matrix | None:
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
    copy
        Change and return a copy.
    layer, obsm
        What to scale instead of `X`.
    mask_obs
        A mask or a boolean column of `obs`: only those cells count, and are scaled.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.normalize_total(adata)
    >>> gn.pp.log1p(adata)
    >>> gn.pp.scale(adata, max_value=10)
    """
    limit = np.inf if max_value is None else as_number(max_value, "max_value", infinity=True)
    if not isinstance(data, AnnData):
        if layer is not None or obsm is not None or isinstance(mask_obs, str):
            raise InputError("`layer`, `obsm` and the name of a mask need an AnnData.")
        view = _opened(data, device, np.float64, overwrite=not copy)
        cells = _as_cell_mask(mask_obs, view.shape[0])
        return standardized(view, limit, centre=zero_center, cells=cells).values.compute()

    slot, adata = Slot(layer, obsm), to_change(data, copy=copy)
    view = _opened(slot.get(adata), device, np.float64, overwrite=not slot.is_shared(adata))
    cells = _as_cell_mask(cell_option(adata, mask_obs, "mask_obs"), adata.n_obs)
    result = standardized(view, limit, centre=zero_center, cells=cells)
    slot.set(adata, result.values.compute())
    if obsm is None:
        which = "" if cells is None else " with mask"
        which = f" of {mask_obs}" if isinstance(mask_obs, str) else which
        adata.var[f"mean{which}"], adata.var[f"std{which}"] = result.means, result.deviations
    return adata if copy else None


@on_gpu_of_data
def regress_out(
    adata: AnnData,
    keys: str | Sequence[str],
    *,
    layer: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
    device: DeviceLike = "auto",
) -> AnnData | None:
    """Remove the effects of columns of `obs` from each gene, as `scanpy.pp.regress_out` does.

    The result is dense. To embed it without storing it, use `gpunorm.pp.log_pca`.

    Parameters
    ----------
    adata
        Its matrix is overwritten.
    keys
        Columns of `obs`, with numbers or labels, in any mix.
    layer
        What to change instead of `X`.
    n_jobs
        Ignored: all threads are used.
    copy
        Change and return a copy.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.normalize_total(adata)
    >>> gn.pp.log1p(adata)
    >>> gn.pp.regress_out(adata, "label")
    """
    slot, adata = Slot(layer), to_change(adata, copy=copy)
    X, (columns, labels) = slot.get(adata), regressed_columns(adata, keys, "keys")
    further = [as_batches(columns.pop(name), adata.n_obs, f"obs[{name!r}]") for name in labels[1:]]
    design = regressors(adata, list(columns), "keys")
    integers_as = np.float32 if X.dtype.itemsize <= 4 else np.float64
    view = _opened(X, device, integers_as, overwrite=not slot.is_shared(adata))
    slot.set(adata, regressed(view, design.values, design.groups, further).compute())
    return adata if copy else None


def _opened(X: Matrix, device: DeviceLike, integers_as: Any, *, overwrite: bool) -> View:
    matrix = as_matrix(X, device, integers_as)
    values = X.data if hasattr(X, "indptr") else X
    matrix.source.overwrites = overwrite and hasattr(values, "strides") and is_writable(values)
    return stored(matrix)


def _as_cell_mask(mask: Any, n_cells: int) -> np.ndarray | None:
    if mask is None:
        return None
    mask = on_host(mask)
    if mask.dtype != bool or mask.shape != (n_cells,) or not mask.any():
        raise InputError(
            f"`mask_obs` must be True or False for each of the {n_cells:,} cells, not all False."
        )
    return mask
