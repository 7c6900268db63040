"""`use_raw=`: runs a function of `pp` on `raw.X`, which may have more genes than `X`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_gene_indices, as_switch
from gpunorm.pp.options import gene_names, gene_option, in_memory, is_list_of_names, names_of
from gpunorm.pp.reading import refuse_backed_view
from gpunorm.pp.writing import fit_keys, remove_key

Parameters = ParamSpec("Parameters")
#: These choose genes, among those of their `genes`.
MARKING = ("highly_deviant_genes", "model_gene_variance")


def accepts_raw(function: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """The function declares `use_raw`, and is run on an AnnData of the raw counts.

    All of raw's genes count in totals and size factors. Results are kept for the genes of `var`.
    """

    @wraps(function)
    def on_counts(*args: Any, **options: Any) -> None:
        if not as_switch(options.pop("use_raw", False), "use_raw"):
            return function(*args, **options)
        adata = args[0] if args else options.pop("query" if "query" in options else "adata")
        counted = raw_counts(adata, options.get("layer"))
        places = _places_in_raw(adata, counted.var_names)
        if (places < 0).any():
            raise InputError(_unmatched(adata, counted.var_names, places))
        # Genes that were chosen before `raw` was set are not the present choice.
        counted.var = counted.var.drop(
            columns=[n for n in counted.var if str(n).startswith("highly_") and n not in adata.var]
        )
        for name in "genes", "spike_ins":
            if _is_by_position(options.get(name)):
                chosen = gene_option(adata, options[name], name)
                options[name] = places[as_gene_indices(chosen, adata.n_vars, name)]
        if function.__name__ in MARKING and options.get("genes") is None:
            options["genes"] = places  # only those of `var` can be marked
        before = counted.obs.copy(), counted.var.copy()
        function(counted, *args[1:], **options)
        return _copy_results(counted, *before, adata, places)

    return on_counts


def raw_counts(adata: AnnData, layer: Any) -> AnnData:
    """An AnnData of `raw.X`, which is not copied, with the tables of both."""
    if not isinstance(adata, AnnData) or adata.raw is None:
        raise InputError("`use_raw` needs an AnnData that has `raw`.")
    if layer is not None:
        raise InputError("Give `layer` or `use_raw`, not both.")
    refuse_backed_view(adata)
    var, own = _loaded(adata.raw.var), _loaded(adata.var)
    places = _places_in_raw(adata, var.index)
    own = own[places >= 0].set_axis(places[places >= 0])
    for name, column in own.items():
        if pd.api.types.is_bool_dtype(column) and not column.hasnans:
            is_kept = name == "spike_in" and name in var
            mask = var[name].to_numpy(bool, copy=True) if is_kept else np.zeros(len(var), bool)
            mask[own.index] = column.to_numpy(bool)
            var[name] = mask
        elif name not in var:  # such as feature types and concentrations
            var[name] = column.reindex(range(len(var))).array
    uns = {name: adata.uns[name] for name in ["gpunorm"] if name in adata.uns}
    return AnnData(adata.raw.X, obs=_loaded(adata.obs), var=var, uns=uns)


def _loaded(table: Any) -> pd.DataFrame:
    return in_memory(table).set_axis(names_of(table)).copy()


def _is_by_position(genes: Any) -> bool:
    """Names, of genes or of a column, mean the same in raw."""
    return not (genes is None or isinstance(genes, str) or is_list_of_names(genes))


def _places_in_raw(adata: AnnData, names: pd.Index) -> np.ndarray:
    """-1 for a gene that raw lacks; for all, if its names repeat."""
    if names.equals(own := gene_names(adata)):
        return np.arange(adata.n_vars)
    return names.get_indexer(own) if names.is_unique else np.full(adata.n_vars, -1)


def _unmatched(adata: AnnData, names: pd.Index, places: np.ndarray) -> str:
    cause = f"lacks genes of X: {listed(gene_names(adata)[places < 0], 5)}"
    cause = cause if names.is_unique else "has other genes than X, and repeated names"
    return f"raw {cause}. Use adata.raw.to_adata()."


def _copy_results(
    counted: AnnData, obs: pd.DataFrame, var: pd.DataFrame, adata: AnnData, places: np.ndarray
) -> None:
    """`obs` and `var` are those of `counted` before the call."""
    outdated = fit_keys(adata) - fit_keys(counted)
    adata.uns = {**adata.uns, **counted.uns}  # first, since it detaches a view
    for path in outdated | {f"obs/{name}" for name in obs if name not in counted.obs}:
        remove_key(adata, path)
    tables = (adata.obs, obs, counted.obs, slice(None)), (adata.var, var, counted.var, places)
    for table, before, after, rows in tables:
        for name, column in after.items():
            if name not in before or not column.equals(before[name]):
                table[name] = column.values[rows]
    adata.obsm.update(counted.obsm)
    adata.varm.update({name: values[places] for name, values in counted.varm.items()})
    for name, values in counted.layers.items():
        if name is not None:
            is_whole = np.array_equal(places, np.arange(counted.n_vars))
            adata.layers[name] = values if is_whole else values[:, places]
