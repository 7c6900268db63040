"""The embedding in which batches are joined."""

from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels, Seed, as_generator
from gpunorm.device import DeviceLike
from gpunorm.embeddings import integration
from gpunorm.embeddings.profiles import divided_by_gene
from gpunorm.pp import writing
from gpunorm.pp._embed import genes_to_embed, origin_of_genes
from gpunorm.pp.by_type import counts_to_embed
from gpunorm.pp.options import batch_or_samples, cell_option, gene_option
from gpunorm.pp.raw import takes_counts
from gpunorm.pp.reading import Layer
from gpunorm.pp.writing import check_embedding_key, options_in, record
from gpunorm.stats.moments import as_batches


@takes_counts
def integrate(
    adata: AnnData,
    batch: Any = None,
    n_comps: int | None = None,
    *,
    feature_types: str | None = None,
    genes: Any = None,
    n_top_genes: int | None = None,
    size_factors: Any = None,
    key_added: str | None = None,
    rng: Seed = 0,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Embed the cells so that like cells of different batches lie together.

    Each gene gets a factor for each batch, which is fitted to the counts within the clusters that
    batches share. The cells are embedded as by `embed` with those factors, and Harmony (Korsunsky
    et al. 2019) removes what is left. Real differences between batches go too, so do not integrate
    over a condition that you study.

    Writes `obsm["X_integrated"]`, for `sc.pp.neighbors(adata, use="obsm.X_integrated")`, and
    `varm["batch_factors"]`, whose columns are named in `uns["gpunorm"]["integrate"]["batches"]`.
    The fit is stored, for `gpunorm.pp.project`. The counts and `obsm["X_pca"]` stay as they are.

    Parameters
    ----------
    batch
        A column of `obs`, a list of such columns, or one label a cell. By default the samples of a
        study that `gpunorm.read` joined. Each combination of several columns has its own factors.
    n_comps
        The number of components. By default 30, or fewer if there are too few genes or cells.
    feature_types, genes, n_top_genes
        As for `gpunorm.pp.embed`. Genes are chosen within the batches.
    size_factors
        A column of `obs`, or one number a cell. By default totals in which the most abundant genes
        count less.
    key_added
        Write to this key of `obsm` instead, and the factors to `varm[key_added + "_factors"]`.
    rng
        The seed of the sample to which the factors are fitted, and of the clusters.

    Examples
    --------
    >>> adata.obs["donor"] = ["a", "b"] * 100
    >>> gn.pp.integrate(adata, "donor")
    >>> adata.obsm["X_integrated"].shape, adata.varm["batch_factors"].shape
    ((200, 30), (500, 2))
    """
    parameters = options_in(locals())
    check_embedding_key(key_added)
    if key_added == "X_pca":
        raise InputError('obsm["X_pca"] is for uncorrected components. Choose another `key_added`.')
    counts = counts_to_embed(adata, layer, device, feature_types)
    batch = batch_or_samples(adata, batch)
    names = column_names(adata, batch)
    used = genes_to_embed(adata, counts, genes, n_top_genes)
    columns, generator = batch_columns(adata, names or [batch]), as_generator(rng)
    given = {"genes": gene_option(adata, used), "n_top_genes": n_top_genes}
    given["size_factors"] = cell_option(adata, size_factors, "size_factors")
    fit, batches, factors = integration.integrate(counts, columns, n_comps, generator, **given)

    key, column = key_added or "X_integrated", next(iter(names), None)
    fit = replace(fit, further_batch_columns=np.array(names[1:]) if names[1:] else None)
    if key_added is None:
        writing.set_aside(adata, key, counts.feature_type)
    writing.write_scores(adata, key, fit.scores)
    adata.varm[f"{key_added or 'batch'}_factors"] = factors.T
    writing.store_model(adata, divided_by_gene(counts, factors, batches.codes), fit, key, column)
    parameters |= {"batch": ", ".join(names) or batch, "n_comps": fit.scores.shape[1]}
    parameters |= {"genes": used, "feature_types": counts.feature_type}
    origin = origin_of_genes(adata, fit, used, parameters["batch"], asked=genes is not None)
    labels = batches.names.astype(str).astype(object)
    record(adata, "integrate", parameters, batches=labels, genes_from=origin)


def batch_columns(adata: AnnData, columns: list[Any], option: str = "batch") -> list[Labels]:
    """The batches of each column of `obs`, or of each array of labels."""
    places = (f"obs[{each!r}]" if isinstance(each, str) else "batch" for each in columns)
    return [
        as_batches(cell_option(adata, each, option), adata.n_obs, place)
        for each, place in zip(columns, places, strict=True)
    ]


def column_names(adata: AnnData, batch: Any) -> list[str]:
    """The columns that `batch` names. There are none if it has a label for each cell."""
    if batch is None or (isinstance(batch, list | tuple) and not batch):
        raise InputError("`batch` must name a column of obs, such as the sample or the protocol.")
    if isinstance(batch, str):
        return [batch]
    if not (isinstance(batch, list | tuple) and all(isinstance(each, str) for each in batch)):
        return []
    are_labels = len(batch) == adata.n_obs and not all(each in adata.obs for each in batch)
    return [] if are_labels else list(dict.fromkeys(batch))
