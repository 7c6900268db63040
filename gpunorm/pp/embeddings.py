"""Embeddings of the counts: the default one, residual PCA and GLM-PCA."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import Seed, as_labels
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.models import embedding, glmpca
from gpunorm.models.residuals import pca
from gpunorm.pp.columns import aligned, cell_option
from gpunorm.pp.lookup import looked_up
from gpunorm.pp.reading import Layer, counts_of
from gpunorm.pp.recording import check_key, record, storable


@on_gpu_of_data
def embed(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    genes: Any = None,
    size_factors: Any = None,
    key_added: str | None = None,
    rng: Seed = 0,
    layer: Layer = None,
    device: DeviceLike = "auto",
) -> None:
    """Principal components in which like cells are neighbours, however deeply each was sequenced.

    Writes scanpy's keys: `obsm["X_pca"]`, `varm["PCs"]` (zero for unused genes) and `uns["pca"]`
    with `params`, `variance` and `variance_ratio`. Features that are not genes are left out. All
    cells share one model, so differences between samples stay for an integration method to judge.

    Parameters
    ----------
    adata
        Holds raw counts.
    n_comps
        The number of components. By default 30, or fewer if there are too few genes or cells.
    genes
        A boolean column of `var`, gene names, a mask or column numbers. By default
        `var["highly_variable"]` where it exists, and otherwise the 2,000 genes of highest deviance.
    size_factors
        A column of `obs`, or one number a cell. By default the cells' totals.
    key_added
        As in scanpy: write to this key of `obsm`, `varm` and `uns` instead.
    rng
        The seed of the eigensolver's start, which affects the result only by rounding.
    layer
        The layer with the counts. By default they are in `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    """
    if key_added is not None:
        check_key(key_added)
    if key_added == "gpunorm":
        raise InputError('uns["gpunorm"] holds the record of all steps. Change `key_added`.')
    counts = counts_of(adata, layer, device)
    given = {"genes": _default_genes(adata, genes), "size_factors": size_factors}
    result = embedding.embed(counts, n_comps, rng=rng, **looked_up(adata, embedding.embed, given))

    parameters = {"n_comps": result.scores.shape[1], "layer": layer, "rng": rng, **given}
    _write_pca(adata, result, parameters, key_added)
    record(adata, "embed", parameters | {"key_added": key_added})


@on_gpu_of_data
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
    rng: Seed = 0,
    layer: Layer = None,
    device: DeviceLike = "auto",
) -> None:
    """PCA of the null model's residuals (Townes, Hicks, Aryee and Irizarry 2019).

    Writes scanpy's keys: `obsm["X_pca"]`, `varm["PCs"]` (zero for unused genes) and `uns["pca"]`
    with `params`, `variance` and `variance_ratio`. Features that are not genes are left out.
    The components follow the cells' depth, so prefer `embed` for clustering.

    Parameters
    ----------
    adata
        Holds raw counts.
    n_comps
        The number of components. By default 50, or fewer if there are too few genes or cells.
    genes
        A boolean column of `var`, gene names, a mask or column numbers. By default
        `var["highly_variable"]` where it exists, and otherwise all genes.
    family, kind, batch, size_factors, theta, clip, rng
        As for `gpunorm.residual_pca`. `batch` and `size_factors` may name a column of `obs`.
    layer
        The layer with the counts. By default they are in `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    """
    options = {"family": family, "kind": kind, "theta": theta, "clip": clip, "rng": rng}
    given = {"genes": _default_genes(adata, genes), "batch": batch, "size_factors": size_factors}
    counts = counts_of(adata, layer, device)
    result = pca.residual_pca(
        counts, n_comps, **looked_up(adata, pca.residual_pca, options | given)
    )

    parameters = {"n_comps": result.scores.shape[1], "layer": layer, **options, **given}
    _write_pca(adata, result, parameters)
    record(adata, "residual_pca", parameters)


@on_gpu_of_data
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
    rng: Seed = 0,
    layer: Layer = None,
    device: DeviceLike = "auto",
) -> None:
    """GLM-PCA (Townes, Hicks, Aryee and Irizarry 2019).

    Writes `obsm["X_glmpca"]`, `varm["glmpca_loadings"]` (zero for unused genes) and
    `uns["glmpca"]` with `params`, `deviance`, `objective`, `converged` and, for the used `genes`,
    `intercepts`, `batch_effects`, `coefficients` and `theta`. Features that are not genes are left
    out.

    Parameters
    ----------
    adata
        Holds raw counts.
    n_comps
        The number of components. By default 30, or as many as a small panel or few cells support.
    genes
        A boolean column of `var`, gene names, a mask or column numbers. By default
        `var["highly_variable"]` where it exists, and otherwise all genes.
    covariates
        Columns of `obs`, or a table or array with a row a cell. A column of labels becomes an
        indicator for each label but the first.
    family, theta, size_factors, batch, penalty, max_iter, tol, rng
        As for `gpunorm.glm_pca`. `batch` and `size_factors` may name a column of `obs`.
    layer
        The layer with the counts. By default they are in `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    """
    options: dict[str, Any] = {"family": family, "penalty": penalty}
    options |= {"theta": aligned(theta, adata.var_names)}
    options |= {"max_iter": max_iter, "tol": tol, "rng": rng}
    counts = counts_of(adata, layer, device)
    given = {"genes": _default_genes(adata, genes), "batch": batch, "size_factors": size_factors}
    table = _covariate_table(adata, covariates)
    found = looked_up(adata, glmpca.glm_pca, given)
    result = glmpca.glm_pca(counts, n_comps, covariates=table, **options, **found)

    parameters = {"n_comps": result.scores.shape[1], "layer": layer, "covariates": covariates}
    parameters |= options | given
    kept = ["deviance", "objective", "converged", "genes"]
    kept += ["intercepts", "batch_effects", "coefficients"]
    adata.obsm["X_glmpca"] = result.scores
    adata.varm["glmpca_loadings"] = _for_all_genes(result.loadings, result.genes, counts.n_genes)
    adata.uns["glmpca"] = {
        "params": storable(parameters),
        "batches": [str(name) for name in result.batches],
        **{name: getattr(result, name) for name in kept},
        **({} if result.theta is None else {"theta": result.theta}),
        **(
            {"covariates": [str(name) for name in table]} if isinstance(table, pd.DataFrame) else {}
        ),
    }
    record(adata, "glm_pca", parameters)


def _write_pca(
    adata: AnnData,
    result: embedding.Embedding | pca.ResidualPCA,
    parameters: dict[str, Any],
    key: str | None = None,
) -> None:
    by_column = isinstance(parameters["genes"], str) and parameters["genes"] == "highly_variable"
    for_scanpy: dict[str, Any] = {"zero_center": True, "use_highly_variable": by_column}
    for_scanpy |= {"mask_var": "highly_variable" if by_column else None}
    adata.obsm[key or "X_pca"] = result.scores
    adata.varm[key or "PCs"] = _for_all_genes(result.loadings, result.genes, adata.n_vars)
    adata.uns[key or "pca"] = {
        "params": storable(parameters) | for_scanpy,
        "variance": result.variance,
        "variance_ratio": result.variance_ratio,
    }


def _covariate_table(adata: AnnData, covariates: Any) -> Any:
    if isinstance(covariates, pd.Series):
        covariates = covariates.to_frame()
    if isinstance(covariates, pd.DataFrame):
        named = dict(covariates.items())
    else:
        names = [covariates] if isinstance(covariates, str) else covariates
        if not isinstance(names, list | tuple | pd.Index) or not all(
            isinstance(name, str) for name in names
        ):
            return covariates
        named = {name: name for name in names}
    columns = {}
    for name, source in named.items():
        column = cell_option(adata, source, "covariates")
        if pd.api.types.is_numeric_dtype(column):
            columns[name] = column.to_numpy(float, na_value=np.nan)
        else:
            labels = as_labels(column, adata.n_obs, str(name))
            for code in np.unique(labels.codes)[1:]:
                columns[f"{name}={labels.names[code]}"] = labels.codes == code
    return pd.DataFrame(columns) if columns else None


def _default_genes(adata: AnnData, genes: Any) -> Any:
    return "highly_variable" if genes is None and "highly_variable" in adata.var else genes


def _for_all_genes(values: np.ndarray, genes: np.ndarray, n_genes: int) -> np.ndarray:
    result = np.zeros((n_genes, *values.shape[1:]))
    result[genes] = values
    return result
