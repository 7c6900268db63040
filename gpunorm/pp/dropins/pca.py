"""scanpy's `pca`."""

import warnings
from dataclasses import replace
from types import EllipsisType
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import Seed, as_gene_mask, as_generator, require_choice
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.io.stamps import own_genes_column
from gpunorm.matrix import Matrix
from gpunorm.matrix.opening import as_matrix
from gpunorm.matrix.scaling import stored
from gpunorm.matrix.subset import restricted_view
from gpunorm.pp.options import gene_option
from gpunorm.pp.reading import Slot, to_change
from gpunorm.pp.writing import check_embedding_key, write_pca
from gpunorm.stats.pca.components import components_of

SOLVERS = ("arpack", "auto", "covariance_eigh", "full", "lobpcg", "randomized", "tsqr")


@on_gpu_of_data
def pca(
    data: AnnData | Matrix,
    n_comps: int | None = None,
    *,
    layer: str | None = None,
    obsm: str | None = None,
    zero_center: bool = True,
    svd_solver: str | None = None,
    chunked: bool = False,
    chunk_size: int | None = None,
    random_state: Seed = 0,
    return_info: bool = False,
    mask_var: np.ndarray | str | EllipsisType | None = ...,
    use_highly_variable: bool | None = None,
    dtype: Any = "float32",
    key_added: str | None = None,
    copy: bool = False,
    device: DeviceLike = "auto",
) -> Any:
    """The principal components of a matrix as it is, as `scanpy.pp.pca` gives them.

    Writes `obsm["X_pca"]`, `varm["PCs"]` (zero for unused genes) and `uns["pca"]`. A sparse matrix
    is never made dense.

    Parameters
    ----------
    data
        An AnnData; or a matrix, for which the scores are returned.
    n_comps
        By default 50, or fewer if there are too few genes or cells.
    layer, obsm
        What to use instead of `X`.
    zero_center
        If false, the genes' means are not taken off, which gives a truncated SVD.
    svd_solver, chunked, chunk_size
        Accepted and without effect: the result is always exact, and always computed in chunks.
    random_state
        A seed, which changes only the last digits of the result.
    return_info
        For a matrix: also return the components, their shares of the variance, and their variances.
    mask_var
        A mask, a column of `var`, or None for all genes. By default, `var["highly_variable"]` if
        that exists.
    use_highly_variable
        scanpy's deprecated form of `mask_var`.
    dtype
        Of the scores, which are computed in float32.
    key_added
        Write to this key of `obsm`, `varm` and `uns` instead.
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
    >>> gn.pp.pca(adata, 10)
    """
    if svd_solver is not None:
        require_choice(svd_solver, SOLVERS, "svd_solver")
    if dtype not in ("float32", "float64", np.float32, np.float64, float):
        raise InputError(f'`dtype` must be "float32" or "float64", not {dtype!r}.')
    check_embedding_key(key_added)
    if isinstance(data, AnnData):
        adata = to_change(data, copy=copy)
        X, mask = Slot(layer, obsm).get(adata), None
        if obsm is None:
            mask_var = chosen_mask(adata, mask_var, use_highly_variable)
            mask = gene_option(adata, mask_var, "mask_var")
        elif mask_var is not ... and mask_var is not None:
            raise InputError("`mask_var` chooses genes, so it cannot be used with `obsm`.")
    elif layer is not None or obsm is not None or isinstance(mask_var, str):
        raise InputError("`layer`, `obsm` and the name of a mask need an AnnData.")
    else:
        X, mask = data, None if mask_var is ... else mask_var

    view = stored(as_matrix(X, device))
    n_genes = view.shape[1]
    mask = None if mask is None else as_gene_mask(mask, n_genes, "mask_var").copy()
    genes = np.arange(n_genes) if mask is None else np.flatnonzero(mask)
    view = restricted_view(view.taking(genes), genes)
    found = components_of(view, n_comps, as_generator(random_state), zero_center)
    found = replace(found, scores=found.scores.astype(dtype, copy=False))
    if not isinstance(data, AnnData):
        more = found.loadings.T, found.variance_ratio, found.variance
        return (found.scores, *more) if return_info else found.scores

    noted = {name: key for name, key in (("layer", layer), ("obsm", obsm)) if key is not None}
    mask_var = mask_var if isinstance(mask_var, str) else mask
    used = genes if obsm is None else None
    write_pca(adata, found, used, mask_var, key_added, zero_center=zero_center, **noted)
    return adata if copy else None


def chosen_mask(adata: AnnData, mask_var: Any, use_highly_variable: bool | None) -> Any:
    """`mask_var`, with its default and its deprecated form resolved."""
    if use_highly_variable is not None:
        if mask_var is not ...:
            raise InputError("Give `mask_var` or `use_highly_variable`, not both.")
        message = "`use_highly_variable` is deprecated. Use `mask_var`."
        warnings.warn(message, FutureWarning, stacklevel=4)
        return "highly_variable" if use_highly_variable else None
    if mask_var is ...:
        return own_genes_column(adata)
    return mask_var
