"""scanpy's `pca`."""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import Seed, as_gene_mask, as_generator, require_choice
from gpunorm.device import DeviceLike
from gpunorm.io.stamps import own_genes_column
from gpunorm.matrix import Matrix
from gpunorm.matrix.opening import as_matrix
from gpunorm.matrix.scaling import stored
from gpunorm.matrix.subset import restricted_view
from gpunorm.pp.dropins.arguments import Places, Slot, column_of, dropin
from gpunorm.pp.options import gene_option
from gpunorm.pp.writing import for_all_genes, write_pca
from gpunorm.stats.pca.components import components_of

SOLVERS = ("arpack", "auto", "covariance_eigh", "full", "lobpcg", "randomized", "tsqr")
PcaResult = namedtuple("PcaResult", ["embedding", "loadings"])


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
    rng: Seed = 0,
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
        require_choice(svd_solver, SOLVERS, "svd_solver")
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
    found = components_of(view, n_comps, as_generator(rng), zero_center)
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
    values = as_gene_mask(values, n_genes, "mask").copy()
    return mask if isinstance(mask, str) else values, values
