"""The PCA of log-normalized values, from raw counts."""

from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import Seed, as_generator, as_number
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts, View
from gpunorm.pp.columns import gene_option
from gpunorm.pp.components import check_embedding_key, default_genes, write_pca
from gpunorm.pp.covariates import regressors
from gpunorm.pp.reading import Layer, counts_of
from gpunorm.pp.recording import record
from gpunorm.pp.scaling import check_target_sum, method_or_factors, normalized
from gpunorm.stats.pca import components_of
from gpunorm.stats.sizes import chosen_genes
from gpunorm.stats.standardizing import regressed, standardized


@on_gpu_of_data
def log_pca(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    genes: Any = None,
    size_factors: Any = None,
    scale: bool = False,
    max_value: float | None = None,
    regress_out: Any = None,
    method: str | None = None,
    target_sum: float | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
    layer: Layer = None,
    device: DeviceLike = "auto",
    **options: Any,
) -> None:
    """The principal components of log(1 + count / size factor), which are never stored.

    It takes the place of scanpy's `normalize_total`, `log1p`, `regress_out`, `scale` and `pca`, and
    leaves the counts as they are. Writes `obsm["X_pca"]`, `varm["PCs"]` (zero for unused genes) and
    `uns["pca"]`. Features that are not genes are left out.

    Parameters
    ----------
    adata
        Holds raw counts.
    n_comps
        The number of components. By default 50, or fewer if there are too few genes or cells.
    genes
        A boolean column of `var`, gene names, a mask or column numbers. By default
        `var["highly_variable"]` where it exists, and otherwise all genes.
    size_factors
        A column of `obs`, or one number a cell. They are scaled to average 1. By default
        `obs["size_factors"]` where that exists, and otherwise the cells' totals.
    scale
        Give each gene a variance of 1, after any regression.
    max_value
        With `scale`, clip the values to plus or minus this.
    regress_out
        Columns of `obs`, with numbers or labels, whose linear effects are removed from each gene.
    method
        Take the log values of this method of `gpunorm.pp.normalize` instead.
    target_sum
        As for `gpunorm.pp.normalize`. With the totals as factors, 1e4 gives scanpy's usual values.
    key_added
        As in scanpy: write to this key of `obsm`, `varm` and `uns` instead.
    rng
        The seed of the eigensolver's start, which affects the result only by rounding.
    layer
        The layer with the counts. By default they are in `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    **options
        Those of `method`.
    """
    check_embedding_key(key_added)
    limit = (
        np.inf
        if max_value is None
        else as_number(max_value, "max_value", zero=False, infinity=True)
    )
    if max_value is not None and not scale:
        raise InputError("`max_value` clips scaled values. Add `scale=True`, or leave it out.")
    counts, generator = counts_of(adata, layer, device), as_generator(rng)
    if method is None and size_factors is None and "size_factors" in adata.obs:
        size_factors = "size_factors"
    chosen = chosen_genes(counts, gene_option(adata, genes := default_genes(adata, genes)))
    design = None if regress_out is None else regressors(adata, regress_out, "regress_out")

    values = log_values(adata, counts, method, size_factors, target_sum, options).taking(chosen)
    if design is not None:
        values = regressed(values, *design)
    if scale:
        values = standardized(values, limit).values
    result = components_of(values, chosen, n_comps, generator)

    parameters = {"n_comps": len(result.variance), "genes": genes, "size_factors": size_factors}
    parameters |= {"scale": bool(scale), "max_value": max_value, "regress_out": regress_out}
    parameters |= {
        "method": method,
        "target_sum": target_sum,
        "layer": layer,
        "rng": rng,
        **options,
    }
    write_pca(adata, result, parameters, key_added)
    record(adata, "log_pca", parameters | {"key_added": key_added})


def log_values(
    adata: AnnData,
    counts: Counts,
    method: str | None,
    size_factors: Any,
    target_sum: float | None,
    options: dict[str, Any],
) -> View:
    """Without a method or factors, by library size."""
    if method is None:
        method = "library" if size_factors is None else "auto"
    chosen, options = method_or_factors(method, size_factors, options)
    check_target_sum(target_sum, chosen)
    return normalized(adata, counts, chosen, options, target_sum=target_sum)[1]
