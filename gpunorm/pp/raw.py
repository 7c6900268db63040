"""Counts in `raw.X`, which may have other genes than `X`: for `use_raw=` and for `--raw`.

All of raw's genes count in totals and size factors. Results are kept for the genes of `X`.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import as_gene_indices, as_switch
from gpunorm.device import Device, on_gpu_of_data, resolve_device
from gpunorm.io.gene_names import places_among
from gpunorm.io.slots import RAW_LAYER, Snapshot
from gpunorm.io.study import MEASURED
from gpunorm.matrix import View
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.subset import Subset
from gpunorm.pp.options import gene_option, is_list_of_names, loaded
from gpunorm.pp.reading import refuse_backed_view
from gpunorm.pp.writing import embedded_type, fit_keys, remove_key, set_aside, write_scores

Parameters = ParamSpec("Parameters")
#: These choose genes, among those of their `genes`.
MARKING = ("highly_deviant_genes", "model_gene_variance")
#: What cell calling keeps in `varm`, where it outlasts the empty droplets.
OF_DROPLETS = ("ambient", "background_mean", "background_deviation")


def takes_counts(function: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Runs a public function on its data's GPU; with `use_raw`, on the `raw_counts`."""

    @on_gpu_of_data
    @wraps(function)
    def on_counts(*args: Any, **options: Any) -> None:
        if not as_switch(options.pop("use_raw", False), "use_raw"):
            return function(*args, **options)
        adata = args[0] if args else options.pop("query" if "query" in options else "adata")
        counted, options["layer"] = raw_counts(adata, options.get("layer"))
        places = places_in_raw(adata)
        for name in "genes", "spike_ins":
            if _is_by_position(options.get(name)):
                chosen = gene_option(adata, options[name], name)
                options[name] = _found(places[as_gene_indices(chosen, adata.n_vars, name)])
        if function.__name__ in MARKING and options.get("genes") is None:
            options["genes"] = _found(places)  # only those of `var` can be marked
        before = Snapshot(counted)
        function(counted, *args[1:], **options)
        carry_back(counted, before, adata, places, resolve_device(options.get("device", "auto")))
        return None

    return on_counts


def _is_by_position(genes: Any) -> bool:
    """Names, of genes or of a column, mean the same in raw."""
    return not (genes is None or isinstance(genes, str) or is_list_of_names(genes))


def _found(places: np.ndarray) -> np.ndarray:
    return places[places >= 0]


def raw_of(adata: AnnData, layer: Any) -> Any:
    if not isinstance(adata, AnnData) or adata.raw is None:
        raise InputError(
            "`use_raw` (--raw) needs an AnnData that has `raw`, but there is no raw.X."
        )
    if layer is not None:
        raise InputError("Give `layer` or `use_raw`, not both.")
    return adata.raw


def raw_counts(adata: AnnData, layer: Any) -> tuple[AnnData, str]:
    """An AnnData of raw's genes, with what `var` says of them; and its layer that is `raw.X`."""
    raw = raw_of(adata, layer)
    refuse_backed_view(adata)
    var, own = loaded(raw.var), loaded(adata.var)
    # Genes that were chosen before `raw` was set are not the present choice.
    var = var.drop(columns=[n for n in var if str(n).startswith("highly_") and n not in own])
    places = places_of(own, var)
    own = own[places >= 0].set_axis(_found(places))
    for name, column in own.items():
        if pd.api.types.is_bool_dtype(column) and not column.hasnans:
            is_kept = name in ("spike_in", MEASURED) and name in var
            mask = var[name].to_numpy(bool, copy=True) if is_kept else np.zeros(len(var), bool)
            mask[own.index] = column.to_numpy(bool)
            var[name] = mask
        elif name not in var or len(own) == len(var):  # such as feature types and concentrations
            var[name] = column.reindex(range(len(var))).array
    uns = {name: adata.uns[name] for name in ["gpunorm"] if name in adata.uns}
    counted = AnnData(obs=loaded(adata.obs), var=var, uns=uns, layers={RAW_LAYER: raw.X})
    for name in (name for name in OF_DROPLETS if name in adata.varm):
        counted.varm[name] = for_genes_of_x(adata.varm[name], places_of(var, loaded(adata.var)))
    return counted, RAW_LAYER


def places_of(var: pd.DataFrame, of_raw: pd.DataFrame) -> np.ndarray:
    return np.arange(len(var)) if var.index.equals(of_raw.index) else places_among(var, of_raw)


def places_in_raw(adata: AnnData) -> np.ndarray:
    """For each gene of `X`, its column in `raw.X`. Warns of those that have none, and -1."""
    own, raw = loaded(adata.var), loaded(adata.raw.var)
    places = places_of(own, raw)
    if (places < 0).all():
        raise InputError(
            f"raw.X has none of the genes of X: {listed(raw.index, 3)} against "
            f"{listed(own.index, 3)}. Name them alike, or work on adata.raw.to_adata() "
            "(--results-only on the command line)."
        )
    if (lacking := places < 0).any():
        warn(
            f"{lacking.sum():,} genes of X are not in raw.X, or not under one name: "
            f"{listed(own.index[lacking], 5)}. They get no results, and values of 0."
        )
    return places


def carry_back(
    counted: AnnData, before: Snapshot, adata: AnnData, places: np.ndarray, device: Device
) -> None:
    """Makes the changes in `adata` that the AnnData of its `raw_counts` has had since `before`."""
    changed, outdated = before.written(counted), fit_keys(adata) - fit_keys(counted)
    adata.uns = {**adata.uns}  # first, since it detaches a view
    for path in outdated.union(before.removed(counted)):
        remove_key(adata, path)
    for path, value in changed.items():
        slot, name = path.split("/", 1)
        if slot in ("var", "varm"):
            value = for_genes_of_x(value, places)
        elif slot == "obsm" and not _keeps_fit(name, counted, adata):
            if name in ("X_pca", "X_integrated"):
                moved = set_aside(adata, name, embedded_type(counted, name))
                counted.uns["gpunorm"].get("models", {}).update(moved)
            write_scores(adata, name, value)  # `counted` did not have what these outdate
        elif slot == "layers":
            is_deferred, value = isinstance(value, View), in_genes_of_x(value, places)
            if isinstance(value, Subset) and not is_deferred:
                value = value.taken(device, Budget.current().kept)
        getattr(adata, slot)[name] = value


def _keeps_fit(key: str, *both: AnnData) -> bool:
    new, old = (each.uns.get("gpunorm", {}).get("models", {}).get(key) for each in both)
    return new is old is not None


def for_genes_of_x(values: Any, places: np.ndarray) -> Any:
    """A result with a row for each gene of raw, for those of `X`. Absent ones get NaN, or zeros."""
    if (places >= 0).all():
        return values[places]
    if values.ndim == 1 and values.dtype != bool:
        return pd.api.extensions.take(values, places, allow_fill=True)
    taken = np.asarray(values)[places]
    taken[places < 0] = 0
    return taken


def in_genes_of_x(matrix: Any, places: np.ndarray) -> Any:
    """A matrix with the genes of raw, as a `Subset` with those of `X` if they are others."""
    numbers, cells = np.arange(matrix.shape[1]), np.ones(matrix.shape[0], bool)
    if np.array_equal(places, numbers):
        return matrix
    is_in_order = places[0] >= 0 and (np.diff(places) > 0).all()
    return Subset(matrix, cells, np.isin(numbers, places) if is_in_order else places)
