"""Feature selection by the variance above a trend."""

from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.options import as_count
from gpunorm.device import DeviceLike
from gpunorm.pp.by_type import stored_factors
from gpunorm.pp.options import cell_option, gene_option
from gpunorm.pp.raw import takes_counts
from gpunorm.pp.reading import Layer, counts_of
from gpunorm.pp.writing import record, write_top_genes
from gpunorm.stats.deviance import N_TOP_GENES
from gpunorm.stats.fit import chosen_genes
from gpunorm.stats.variance import gene_variance


@takes_counts
def model_gene_variance(
    adata: AnnData,
    *,
    size_factors: Any = None,
    batch: Any = None,
    n_top_genes: int = N_TOP_GENES,
    genes: Any = None,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Mark the genes that vary more than others of their mean (Lun, McCarthy and Marioni 2016).

    As scran's `modelGeneVar`, on log2(1 + count / size factor), which is never stored. Writes
    `var["variance_mean"]`, `["variance_total"]`, the trend `["variance_tech"]`, what is above it
    `["variance_bio"]`, `["variance_p"]` and `["variance_fdr"]`; scran's `DM` as
    `["distance_to_median"]`; `["highly_variable"]` and `["highly_variable_rank"]` (from 0; NaN for
    other genes); and the parameters to `uns["gpunorm"]["model_gene_variance"]`. Empty cells are
    left out. Features that are not genes get NaN, and are never marked.

    Parameters
    ----------
    size_factors
        A column of `obs`, or one number a cell. They are scaled to average 1. By default
        `obs["size_factors"]` where that exists, and otherwise the cells' totals.
    batch
        A column of `obs`, or one label a cell. Each batch gets a trend of its own, and the results
        are averaged with equal weights, so differences between batches do not count.
    n_top_genes
        The most genes to mark, by falling `variance_bio`. Only those above the trend are marked.
    genes
        The genes to choose from: a boolean column of `var`, gene names, a mask or column numbers.
        The others still count in the totals and the trend.

    Examples
    --------
    >>> gn.pp.model_gene_variance(adata, n_top_genes=50)
    >>> print(adata.var["highly_variable"].sum())
    50
    """
    n_top_genes = as_count(n_top_genes, "n_top_genes")
    counts = counts_of(adata, layer, device)
    if size_factors is None:
        size_factors = stored_factors(adata, counts)
    eligible = chosen_genes(counts, gene_option(adata, genes))
    factors = cell_option(adata, size_factors, "size_factors")
    found = gene_variance(counts, size_factors=factors, batch=cell_option(adata, batch, "batch"))
    ranked = found.top(counts.n_genes)

    for name in "mean", "total", "tech", "bio", "p", "fdr":
        adata.var[f"variance_{name}"] = getattr(found, name)
    adata.var["distance_to_median"] = found.distance_to_median
    write_top_genes(adata, counts, ranked[np.isin(ranked, eligible)][:n_top_genes])
    parameters = {"size_factors": size_factors, "batch": batch, "n_top_genes": n_top_genes}
    record(adata, "model_gene_variance", parameters | {"layer": layer, "genes": genes})
