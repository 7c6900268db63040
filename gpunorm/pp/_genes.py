"""Feature selection: `highly_deviant_genes` and `model_gene_variance`."""

from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.options import as_count
from gpunorm.device import DeviceLike
from gpunorm.pp.by_type import stored_factors
from gpunorm.pp.options import batch_or_samples, cell_option, gene_option
from gpunorm.pp.raw import takes_counts
from gpunorm.pp.reading import Layer, counts_of
from gpunorm.pp.writing import record, write_top_genes
from gpunorm.stats.deviance import N_TOP_GENES, gene_deviance, most_deviant
from gpunorm.stats.fit import chosen_genes
from gpunorm.stats.variance import gene_variance


@takes_counts
def highly_deviant_genes(
    adata: AnnData,
    *,
    n_top_genes: int = N_TOP_GENES,
    genes: Any = None,
    family: str = "binomial",
    batch: Any = None,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Mark the genes that best tell cells apart, by `gpunorm.gene_deviance`.

    Writes `var["binomial_deviance"]` (or `"poisson_deviance"`), the masks `var["highly_deviant"]`
    and `var["highly_variable"]`, `var["highly_variable_rank"]` (from 0; NaN for other genes), and
    the parameters to `uns["gpunorm"]["highly_deviant_genes"]`. Genes without counts, and features
    that are not genes, have a deviance of 0 and are never marked.

    Parameters
    ----------
    n_top_genes
        The most genes to mark.
    genes
        The genes to choose from: a boolean column of `var`, gene names, a mask or column numbers.
        The others still count in the cells' totals, and get their deviance.
    family
        `"binomial"` or `"poisson"`.
    batch
        A column of `obs`, or one label a cell. Differences between batches do not count. By
        default the samples of a study that `gpunorm.read` joined; `False` for none.

    Examples
    --------
    >>> gn.pp.highly_deviant_genes(adata, n_top_genes=50)
    >>> print(adata.var["highly_variable"].sum())
    50
    """
    n_top_genes = as_count(n_top_genes, "n_top_genes")
    counts, batch = counts_of(adata, layer, device), batch_or_samples(adata, batch)
    eligible = np.isin(np.arange(counts.n_genes), chosen_genes(counts, gene_option(adata, genes)))
    deviance = gene_deviance(counts, family=family, batch=cell_option(adata, batch, "batch"))
    top = most_deviant(deviance * eligible, n_top_genes)

    adata.var[f"{family}_deviance"] = deviance
    adata.var["highly_deviant"] = np.isin(np.arange(counts.n_genes), top)
    write_top_genes(adata, counts, top)
    parameters = {"n_top_genes": n_top_genes, "family": family, "batch": batch, "layer": layer}
    record(adata, "highly_deviant_genes", parameters | {"genes": genes})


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
