"""The embeddings: `embed`, `integrate`, `residual_pca`, `glm_pca`, `log_pca` and `sctransform`."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels, Seed, as_count, as_generator, as_number, as_switch
from gpunorm.base.progress import is_watched
from gpunorm.device import DeviceLike
from gpunorm.embeddings import default, integration, residuals
from gpunorm.embeddings.glmpca import fit as glmpca
from gpunorm.embeddings.log_pca import fit_log_pca
from gpunorm.embeddings.profiles import divided_by_gene
from gpunorm.embeddings.sctransform import fit as sct
from gpunorm.embeddings.sctransform.residuals import as_sparse, median_of_samples, variable_genes
from gpunorm.io.slots import own_genes_column
from gpunorm.matrix import Counts, View
from gpunorm.matrix.scaling import Scaled
from gpunorm.methods.registry import MADE_FOR
from gpunorm.pp import writing
from gpunorm.pp._normalize import check_target_sum, method_or_factors, normalized, with_samples
from gpunorm.pp.by_type import counts_to_embed, stored_factors
from gpunorm.pp.modalities import by_modality
from gpunorm.pp.options import (
    aligned,
    batch_or_samples,
    cell_option,
    covariate_table,
    gene_column,
    gene_names,
    gene_option,
    looked_up,
    regressors,
)
from gpunorm.pp.raw import takes_counts
from gpunorm.pp.reading import Layer, counts_of
from gpunorm.pp.writing import check_embedding_key, options_in, record, write_embedding
from gpunorm.stats.fit import cell_sizes, chosen_genes
from gpunorm.stats.moments import as_batches

CORRECTED = "sct_counts"


@by_modality
@takes_counts
def embed(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    feature_types: str | None = None,
    genes: Any = None,
    n_top_genes: int | None = None,
    batch: Any = None,
    size_factors: Any = None,
    key_added: str | None = None,
    rng: Seed = 0,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Embed the cells for clusters and UMAP, in components that do not follow their depth.

    Writes scanpy's keys: `obsm["X_pca"]`, `varm["PCs"]` (zero for unused genes) and `uns["pca"]`
    with `params`, `variance` and `variance_ratio`. `uns["gpunorm"]["embed"]["genes_from"]` says
    where the genes came from. All cells share one model, so
    differences between samples stay; `gpunorm.pp.integrate` removes them.

    Parameters
    ----------
    adata
        Holds raw counts. Of a MuData, each modality is embedded.
    n_comps
        The number of components. By default 30, or fewer if there are too few genes or cells.
    feature_types
        `"genes"`, `"peaks"` or `"antibodies"`, also as `var["feature_types"]` spells them. By
        default the first of these that the matrix has. An `obsm["X_pca"]` of another type moves to
        a key such as `"X_pca_genes"`.
    genes
        A boolean column of `var`, gene names, a mask or column numbers. By default
        `var["highly_variable"]` where it exists, and otherwise the 2,000 genes that most surely
        vary more than others of a like mean, among which are the markers of rare types. Of peaks
        and antibodies, all that vary and are seen often enough.
    n_top_genes
        Choose this many genes in that way, whatever `var["highly_variable"]` marks: of `genes`, if
        those are given too.
    batch
        A column of `obs`, or one label a cell. Genes are chosen and weighted by how they vary
        within batches. By default the samples of a study that `gpunorm.read` joined; `False` for
        none.
    size_factors
        A column of `obs`, or one number a cell. By default the cells' totals.
    rng
        A seed. From 450,000 cells on it draws those that give the axes, which hold 99.9% of the
        exact ones' variance. With fewer, it changes only the last digits; or, of peaks, the noise.

    Examples
    --------
    >>> gn.pp.embed(adata)
    >>> adata.obsm["X_pca"].shape
    (200, 30)
    """
    parameters = options_in(locals())
    check_embedding_key(key_added)
    counts = counts_to_embed(adata, layer, device, feature_types)
    batch, used = batch_or_samples(adata, batch), genes_to_embed(adata, counts, genes, n_top_genes)
    given = {"genes": used, "batch": batch, "size_factors": size_factors}
    found = looked_up(adata, default.embed, given)
    result = default.embed(counts, n_comps, n_top_genes=n_top_genes, rng=rng, **found)

    parameters |= given | {"feature_types": counts.feature_type}
    origin = origin_of_genes(adata, result, used, batch, asked=genes is not None)
    write_embedding(adata, counts, result, parameters, batch, genes_from=origin)


@takes_counts
def residual_pca(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    genes: Any = None,
    family: str = "binomial",
    kind: str = "deviance",
    batch: Any = None,
    size_factors: Any = None,
    theta: float = 100.0,
    clip: float | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Embed the cells by `gpunorm.residual_pca`, as with scry.

    Writes scanpy's keys: `obsm["X_pca"]`, `varm["PCs"]` (zero for unused genes) and `uns["pca"]`
    with `params`, `variance` and `variance_ratio`. Features that are not genes are left out.
    The components follow the cells' depth, so prefer `embed` for clustering.

    Parameters
    ----------
    family, kind, batch, size_factors, theta, clip, rng
        As for `gpunorm.residual_pca`. `batch` and `size_factors` may name a column of `obs`.

    Examples
    --------
    >>> gn.pp.residual_pca(adata, 10)
    """
    parameters = options_in(locals())
    check_embedding_key(key_added)
    counts = counts_of(adata, layer, device)
    parameters["genes"] = genes_to_embed(adata, counts, genes)
    found = looked_up(adata, residuals.residual_pca, _passed_on(parameters))
    result = residuals.residual_pca(counts, n_comps, **found)
    write_embedding(adata, counts, result, parameters, batch)


@takes_counts
def glm_pca(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    family: str = "poisson",
    theta: Any = None,
    genes: Any = None,
    size_factors: Any = None,
    batch: Any = None,
    covariates: Any = None,
    penalty: float = 1.0,
    max_iter: int = 200,
    tol: float = 3e-5,
    key_added: str | None = None,
    rng: Seed = 0,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Embed the cells by GLM-PCA, a model of the counts that can allow for covariates.

    Townes, Hicks, Aryee and Irizarry (2019). Writes `obsm["X_glmpca"]`, `varm["glmpca_loadings"]`
    (zero for unused genes) and `uns["glmpca"]` with `params`, `deviance`, `objective`, `converged`
    and, for the used `genes`, `intercepts`, `batch_effects`, `coefficients` and `theta`. Features
    that are not genes are left out.

    Parameters
    ----------
    n_comps
        The number of components. By default 30, or as many as a small panel or few cells support.
    covariates
        Columns of `obs`, or a table or array with a row a cell. A column of labels becomes an
        indicator for each label but the first.
    family, theta, size_factors, batch, penalty, max_iter, tol, rng
        As for `gpunorm.glm_pca`. `batch` and `size_factors` may name a column of `obs`.

    Examples
    --------
    >>> gn.pp.glm_pca(adata, 3)
    >>> adata.obsm["X_glmpca"].shape
    (200, 3)
    """
    parameters = options_in(locals())
    check_embedding_key(key_added)
    counts = counts_of(adata, layer, device)
    parameters["genes"] = genes_to_embed(adata, counts, genes)
    table = covariate_table(adata, covariates)
    found = looked_up(adata, glmpca.glm_pca, _passed_on(parameters))
    found["theta"] = aligned(theta, adata.var_names)
    result = glmpca.glm_pca(counts, n_comps, covariates=table, **found)

    parameters |= {"n_comps": result.scores.shape[1], "key_added": None}
    kept = ["deviance", "objective", "converged", "genes"]
    kept += ["intercepts", "batch_effects", "coefficients", "theta"]
    summary: dict[str, Any] = {"params": writing.storable(parameters)}
    summary["batches"] = [str(name) for name in result.batches]
    summary |= {name: each for name in kept if (each := getattr(result, name)) is not None}
    if isinstance(table, pd.DataFrame):
        summary["covariates"] = [str(name) for name in table]
    loadings = writing.for_all_genes(result.loadings, result.genes, counts.n_genes)
    writing.write_scores(adata, key_added or "X_glmpca", result.scores)
    adata.varm[key_added or "glmpca_loadings"] = loadings
    adata.uns[key_added or "glmpca"] = summary
    writing.store_model(adata, counts, result, key_added or "X_glmpca", batch)
    record(adata, "glm_pca", parameters | {"key_added": key_added})


@takes_counts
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
    use_raw: bool = False,
    device: DeviceLike = "auto",
    **options: Any,
) -> None:
    """The usual PCA of log values, straight from the counts and with little memory.

    It takes the place of scanpy's `normalize_total`, `log1p`, `regress_out`, `scale` and `pca`, and
    leaves the counts as they are. Writes `obsm["X_pca"]`, `varm["PCs"]` (zero for unused genes) and
    `uns["pca"]`. Features that are not genes are left out.

    Parameters
    ----------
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
        Take the log values of this method of `gpunorm.pp.normalize` instead. `"tfidf"` gives LSI:
        the SVD of all peaks' uncentred values, with standardized scores.
    target_sum
        As for `gpunorm.pp.normalize`. With the totals as factors, 1e4 gives scanpy's usual values.
    **options
        Those of `method`.

    Examples
    --------
    >>> gn.pp.log_pca(adata, 10, target_sum=1e4, scale=True, max_value=10)
    """
    parameters = options_in(locals()) | options
    check_embedding_key(key_added)
    limit = np.inf if max_value is None else max_value
    limit = as_number(limit, "max_value", zero=False, infinity=True)
    if max_value is not None and not scale:
        raise InputError("`max_value` clips scaled values. Add `scale=True`, or leave it out.")
    generator, made_for = as_generator(rng), MADE_FOR.get(str(method))
    counts = counts_to_embed(adata, layer, device, None, made_for or "genes")
    if method is None and size_factors is None:
        size_factors = stored_factors(adata, counts)
    chosen = chosen_genes(counts, gene_option(adata, genes := genes_to_embed(adata, counts, genes)))
    design = None if regress_out is None else regressors(adata, regress_out, "regress_out")

    factors, logs = log_values(adata, counts, method, size_factors, target_sum, options)
    clip = limit if scale else None
    result = fit_log_pca(counts, logs, chosen, n_comps, factors, design, clip, generator)

    parameters |= {"genes": genes, "size_factors": size_factors, "scale": bool(scale)}
    parameters["feature_types"] = made_for and counts.feature_type
    write_embedding(adata, counts, result, parameters, design and design.grouping)


def log_values(
    adata: AnnData,
    counts: Counts,
    method: str | None,
    size_factors: Any,
    target_sum: float | None,
    options: dict[str, Any],
) -> tuple[np.ndarray | None, View]:
    """The size factors as given or estimated, and the values. Without a method or factors, the
    totals are used, and no factors are returned."""
    name = method or ("library" if size_factors is None else "auto")
    chosen, all_options = method_or_factors(name, size_factors, options)
    check_target_sum(target_sum, chosen)
    all_options = with_samples(adata, all_options)
    fit, values = normalized(adata, counts, chosen, all_options, target_sum=target_sum)
    if size_factors is not None:
        return cell_sizes(counts, cell_option(adata, size_factors, "size_factors")), values
    if name == "clr" and isinstance(values.transform, Scaled):
        return 1 / values.per_cell[0], values
    by_totals = name == "library" and not options
    return None if by_totals else fit.factor_columns().get("size_factors"), values


@takes_counts
def sctransform(
    adata: AnnData,
    *,
    n_top_genes: int = 3000,
    batch: Any = None,
    regress_out: Any = None,
    n_comps: int | None = None,
    corrected_counts: bool = False,
    n_cells: int = sct.N_CELLS,
    n_genes: int = sct.N_GENES,
    key_added: str | None = None,
    rng: Seed = 0,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Choose genes and embed the cells as Seurat's `SCTransform` (v2) and `RunPCA` do.

    Choudhary and Satija (2022), Genome Biology 23:27. Writes `var["sct_theta"]`,
    `var["sct_intercept"]` and `var["sct_residual_variance"]`, which are NaN for genes that under 5
    cells detect and for features that are not genes; `var["highly_variable"]` and
    `var["highly_variable_rank"]` (from 0); `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`; and the
    parameters to `uns["gpunorm"]["sctransform"]`. The counts stay as they are. The model is
    stored, for `gpunorm.pp.project`.

    Parameters
    ----------
    n_top_genes
        The number of variable genes: those of highest residual variance.
    batch
        A column of `obs`, or one label a cell. Each sample gets its own model, and is centred and
        regressed by itself. The three columns of `var` then hold medians over the samples, and the
        same keys of `varm` a column for each. The components use the variable genes that every
        sample keeps.
    regress_out
        Columns of `obs`, with numbers or labels, whose linear effects are removed from the
        residuals before the PCA: Seurat's `vars.to.regress`.
    corrected_counts
        Also write the sparse `layers["sct_counts"]`: the counts as they would be at the median
        total. With `batch`, at the lowest of the samples' medians, as by `PrepSCTFindMarkers`.
    n_cells, n_genes
        The most cells and genes of a sample that are drawn to estimate its model.
    rng
        The seed of those draws.

    Examples
    --------
    >>> gn.pp.sctransform(adata, n_top_genes=50, n_comps=10)
    >>> print(adata.var["highly_variable"].sum())
    50
    """
    parameters = options_in(locals())
    check_embedding_key(key_added)
    n_top_genes, generator = as_count(n_top_genes, "n_top_genes"), as_generator(rng)
    draws, name = sct.random_draws(n_cells, n_genes, generator), getattr(layer, "name", layer)
    if as_switch(corrected_counts, "corrected_counts") and name == CORRECTED:
        raise InputError(f"The corrected counts would overwrite the layer {CORRECTED!r}.")
    if n_comps is not None:
        as_count(n_comps, "n_comps")
    counts = counts_of(adata, layer, device)
    samples = as_batches(cell_option(adata, batch, "batch"), counts.n_cells)
    design = None if regress_out is None else regressors(adata, regress_out, "regress_out")

    models = sct.fit_samples(counts, samples, draws)
    top = variable_genes(models.residual_variance, n_top_genes, np.asarray(gene_names(adata), str))
    result = sct.fit_pca(counts, samples, models, top, n_comps, design, generator)
    if corrected_counts:
        adata.layers[CORRECTED] = as_sparse(models.corrected(counts, samples.codes))

    for field in "theta", "intercept", "residual_variance":
        key, table = f"sct_{field}", getattr(models, field)
        adata.var[key] = median_of_samples(table)
        if batch is not None:
            adata.varm[key] = table.T.copy()
        elif key in adata.varm:
            del adata.varm[key]
    writing.write_top_genes(adata, counts, top)

    grouping = batch if len(samples.names) > 1 else design and design.grouping
    of_pca = parameters | {"genes": "highly_variable", "corrected_counts": None}
    write_embedding(adata, counts, result, of_pca, grouping)
    parameters |= {"n_comps": len(result.variance), "clip": models.clip}
    notes = {} if batch is None else {"samples": samples.names.astype(str).astype(object)}
    record(adata, "sctransform", parameters, **notes)


def _passed_on(parameters: dict[str, Any]) -> dict[str, Any]:
    others = "n_comps", "covariates", "key_added", "layer"
    return {name: value for name, value in parameters.items() if name not in others}


def genes_to_embed(
    adata: AnnData, counts: Counts, genes: Any, n_top_genes: int | None = None
) -> Any:
    """Marks in `var` are not taken unasked for other features: a few thousand peaks are too few."""
    is_open = genes is None and n_top_genes is None and counts.feature_type == "genes"
    return own_genes_column(adata) if is_open else genes


def origin_of_genes(
    adata: AnnData, fit: default.Embedding, genes: Any, batch: Any, *, asked: bool
) -> str:
    """Says where the genes came from. A person is told if marks in `var` were taken unasked."""
    named = f'var["{genes}"]' if isinstance(genes, str) else "the given genes"
    if fit.gene_ranks is not None:
        within = f'obs["{batch}"]' if isinstance(batch, str) else "the given batches"
        how = "chosen by their variation" + f" within {within}" * (batch is not None)
        return how if genes is None else f"{how}, from {named}"
    if genes is None:
        return "all peaks that are seen often enough"
    if isinstance(genes, str) and "highly_deviant" in adata.var:
        marks = (gene_column(adata, name, "genes").to_numpy() for name in ("highly_deviant", genes))
        named += ", the most deviant, which miss rare types' markers" * np.array_equal(*marks)
    if not asked and is_watched():
        advice = "Pass n_top_genes=2000 to have them chosen afresh."
        print(f"Embedded the genes of {named}. {advice}", file=sys.stderr)
    return named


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
