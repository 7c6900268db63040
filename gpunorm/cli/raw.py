"""`--raw` where raw.X has other genes than X: the work is on raw's, and X keeps its own."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.io.gene_names import gene_list
from gpunorm.io.write import Snapshot, in_other_genes

RAW_LAYER = "raw.X"


def on_raw_genes(adata: AnnData) -> AnnData:
    work = AnnData(obs=adata.obs.copy(), var=adata.raw.var.copy(), obsm=dict(adata.obsm))
    work.uns.update(adata.uns)
    return work


def places_in_x(adata: AnnData) -> np.ndarray:
    """For each gene of raw, its column of X, or -1. By name, or by id where that finds more."""
    tables = adata.raw.var, adata.var
    raw, own = (gene_list(table) for table in tables)
    pairs = [[table.index for table in tables], (raw.ids, own.ids), (raw.names, own.names)]
    found = [_places(*pair) for pair in pairs if all(each is not None for each in pair)]
    places = max(found, key=lambda each: (each >= 0).sum())
    if not (n_found := (places >= 0).sum()):
        raise InputError(
            f"raw.X has none of the genes of X: {listed(raw.labels, 3)} against "
            f"{listed(own.labels, 3)}. Name them alike, or use --results-only."
        )
    if n_found < adata.n_vars:
        warn(
            f"{adata.n_vars - n_found:,} genes of X are not in raw.X, or not under one name. They "
            "get no results, and values of 0."
        )
    return places


def _places(names: Any, among: Any) -> np.ndarray:
    """A repeated name has no place."""
    names, places = pd.Index(names), pd.Series(np.arange(len(among)), among)
    found = places[~places.index.duplicated(keep=False)].reindex(names, fill_value=-1)
    return np.where(names.duplicated(keep=False), -1, found)


def carry_back(
    work: AnnData, before: Snapshot, adata: AnnData, places: np.ndarray
) -> dict[str, Any]:
    """Puts the results into the input. Returns the layers, which are cut as they are written."""
    layers: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    for path in before.removed(work):
        place, name = path.split("/", 1)
        if place != "layers" and name in getattr(adata, place):
            del getattr(adata, place)[name]
    for path, value in before.changed(work).items():
        place, name = path.split("/", 1)
        if place == "layers":
            layers[path] = in_other_genes(value, places, adata.n_vars)
        elif place in ("var", "varm"):
            getattr(adata, place)[name] = _for_genes_of_x(value, places, adata.n_vars, place)
            columns |= {name: value} if place == "var" else {}
        else:
            getattr(adata, place)[name] = value
    if columns:  # which hold the marked genes that X lacks
        table = pd.DataFrame(columns, work.var_names.rename(None))
        adata.uns["gpunorm"] = {**adata.uns["gpunorm"], "raw_var": table}
    return layers


def _for_genes_of_x(values: Any, places: np.ndarray, n_genes: int, place: str) -> Any:
    rows = np.full(n_genes, -1)
    rows[places[places >= 0]] = np.flatnonzero(places >= 0)
    if place == "var" and values.dtype != bool:
        return pd.api.extensions.take(values, rows, allow_fill=True)
    taken = np.asarray(values)[rows]
    taken[rows < 0] = 0
    return taken
