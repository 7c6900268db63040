"""Chooses the genes of an embedding, and writes its components under scanpy's keys."""

from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.pp.columns import gene_column, gene_names
from gpunorm.pp.recording import check_key, storable
from gpunorm.stats.model import StoredFit
from gpunorm.stats.storing import as_arrays, score_checksums


def default_genes(adata: AnnData, genes: Any) -> Any:
    return "highly_variable" if genes is None and "highly_variable" in adata.var else genes


def check_embedding_key(key_added: Any) -> None:
    if key_added is not None:
        check_key(key_added)
    if key_added == "gpunorm":
        raise InputError('uns["gpunorm"] holds the record of all steps. Change `key_added`.')


def write_pca(
    adata: AnnData,
    result: Any,
    parameters: dict[str, Any],
    key: str | None = None,
    batch: Any = None,
) -> None:
    """The result has the fields of `gpunorm.ResidualPCA`."""
    by_column = isinstance(parameters["genes"], str) and parameters["genes"] == "highly_variable"
    for_scanpy: dict[str, Any] = {"zero_center": True, "use_highly_variable": by_column}
    for_scanpy |= {"mask_var": "highly_variable" if by_column else None}
    adata.obsm[key or "X_pca"] = result.scores
    adata.varm[key or "PCs"] = for_all_genes(result.loadings, result.genes, adata.n_vars)
    adata.uns[key or "pca"] = {
        "params": storable(parameters) | for_scanpy,
        "variance": result.variance,
        "variance_ratio": result.variance_ratio,
    }
    store_model(adata, result, key or "X_pca", batch)


def store_model(adata: AnnData, result: StoredFit, key: str, batch: Any = None) -> None:
    """To `uns["gpunorm"]["models"][key]`. The scores are in `obsm[key]`.

    `batch` is kept if it names a column, under which new cells' batches are then looked for.
    """
    names: dict[str, Any] = {"gene_names": gene_names(adata).to_numpy(object)}
    if "gene_ids" in adata.var:
        names["gene_ids"] = gene_column(adata, "gene_ids", "gene_ids").to_numpy(object)
    column = batch if isinstance(batch, str) else None
    stored = as_arrays(replace(result, batch_column=column, **names))
    stored["score_checksums"] = score_checksums(stored.pop("scores"))
    notes = adata.uns.get("gpunorm", {})
    adata.uns["gpunorm"] = {**notes, "models": {**notes.get("models", {}), key: stored}}


def for_all_genes(values: np.ndarray, genes: np.ndarray, n_genes: int) -> np.ndarray:
    result = np.zeros((n_genes, *values.shape[1:]))
    result[genes] = values
    return result
