"""scanpy's last steps: `scale`, `regress_out` and `pca`."""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base import options
from gpunorm.base.errors import InputError
from gpunorm.device import DeviceLike
from gpunorm.io.slots import own_genes_column
from gpunorm.matrix import Matrix, View
from gpunorm.matrix.opening import as_matrix
from gpunorm.matrix.scaling import is_writable, stored
from gpunorm.matrix.subset import restricted_view
from gpunorm.pp.dropins.arguments import Places, Slot, column_of, dropin, preset
from gpunorm.pp.options import cell_option, gene_option, regressed_columns, regressors
from gpunorm.pp.writing import for_all_genes, write_pca
from gpunorm.stats.moments import as_batches
from gpunorm.stats.pca.components import components_of
from gpunorm.stats.regression import regressed, standardized

ScaleResult = namedtuple("ScaleResult", ["scaled", "mean", "std"])
SOLVERS = ("arpack", "auto", "covariance_eigh", "full", "lobpcg", "randomized", "tsqr")
PcaResult = namedtuple("PcaResult", ["embedding", "loadings"])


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
    limit = (
        np.inf if max_value is None else options.as_number(max_value, "max_value", infinity=True)
    )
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
    mask = options.on_host(mask)
    if mask.dtype != bool or mask.shape != (n_cells,) or not mask.any():
        raise InputError(
            f"`mask` must be True or False for each of the {n_cells:,} cells, not all False."
        )
    return mask


@dropin("layer", "obsm", "copy", "mask_var", "use_highly_variable", "random_state")
def pca(
    data: AnnData | Matrix,
    n_comps: int | None = None,
    *,
    use: Any = None,
    out: Any = False,
    zero_center: bool = True,
    svd_solver: str | None = None,
    chunked: bool = False,
    chunk_size: int | None = None,
    rng: options.Seed = 0,
    return_info: bool = False,
    mask: Any = ...,
    dtype: Any = "float32",
    key_added: str | None = None,
    device: DeviceLike = "auto",
) -> Any:
    """The principal components of a matrix as it is, as `scanpy.pp.pca` gives them.

    Writes `obsm["X_pca"]`, `varm["PCs"]` (zero for unused genes) and `uns["pca"]`. A sparse matrix
    is never made dense.

    Parameters
    ----------
    data
        An AnnData; or a matrix, for which the scores are returned.
    out
        Where `embedding` and `loadings` go: `"obsm.new"` names all three keys. True returns them.
    zero_center
        If false, the genes' means are not taken off, which gives a truncated SVD.
    svd_solver, chunked, chunk_size
        Accepted and without effect: the result is always exact, and always computed in chunks.
    return_info
        For a matrix: also return the components, their shares of the variance, and their variances.
    mask
        A mask, a column of `var`, or None for all genes. By default, `var["highly_variable"]` if
        that exists.
    dtype
        Of the scores, which are computed in float32.

    Examples
    --------
    >>> gn.pp.normalize_total(adata)
    >>> gn.pp.log1p(adata)
    >>> gn.pp.pca(adata, 10)
    """
    if svd_solver is not None:
        options.require_choice(svd_solver, SOLVERS, "svd_solver")
    if dtype not in ("float32", "float64", np.float32, np.float64, float):
        raise InputError(f'`dtype` must be "float32" or "float64", not {dtype!r}.')
    usual = ("X_pca", "PCs") if key_added is None else (key_added, key_added)
    slots = {"embedding": Slot("obsm", usual[0]), "loadings": Slot("varm", usual[1])}
    places, of_obsm = Places(data, use, out, **slots), use.where == "obsm"
    if out is not True and "embedding" not in places.slots:
        raise InputError("`out` must name the `embedding`, whose key is also that in `uns`.")
    if of_obsm and mask is not ... and mask is not None:
        raise InputError("`mask` chooses genes, so it cannot be used with `obsm`.")

    view = stored(as_matrix(places.matrix, device))
    mask, chosen = chosen_genes(data, None if of_obsm else mask, view.shape[1])
    genes = np.flatnonzero(chosen)
    view = restricted_view(view.taking(genes), genes)
    found = components_of(view, n_comps, options.as_generator(rng), zero_center)
    found = replace(found, scores=found.scores.astype(dtype, copy=False))
    if not isinstance(data, AnnData):
        more = found.loadings.T, found.variance_ratio, found.variance
        return (found.scores, *more) if return_info else found.scores
    if out is True:
        return PcaResult(found.scores, for_all_genes(found.loadings, genes, len(chosen)))

    key = key_added if out is False else places.slots["embedding"].key
    noted = {"obsm" if of_obsm else "layer": use.key} if use.key is not None else {}
    write_pca(data, found, None if of_obsm else genes, mask, key, zero_center=zero_center, **noted)
    if isinstance(out, Mapping) and not of_obsm:
        places.deliver((found.scores, data.varm.pop(key)))
    return None


def chosen_genes(data: Any, mask: Any, n_genes: int) -> tuple[Any, np.ndarray]:
    """`mask` as scanpy records it, which is a column's name, the values or None; and its values."""
    is_annotated = isinstance(data, AnnData)
    if mask is ...:
        mask = own_genes_column(data) if is_annotated else None
    if (mask := column_of(data, mask, "var", "mask")) is None:
        return None, np.ones(n_genes, bool)
    values = gene_option(data, mask, "mask") if is_annotated else mask
    values = options.as_gene_mask(values, n_genes, "mask").copy()
    return mask if isinstance(mask, str) else values, values
