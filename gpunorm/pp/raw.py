"""`use_raw=`: runs a function of `pp` on `raw.X`, which may have more genes than `X`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_gene_indices, as_switch
from gpunorm.pp.columns import gene_option

Parameters = ParamSpec("Parameters")


def accepts_raw(function: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """The function declares `use_raw`, and is run on an AnnData of the raw counts.

    All of raw's genes count in totals and size factors. Results are kept for the genes of `var`.
    """

    @wraps(function)
    def on_counts(*args: Any, **options: Any) -> None:
        if not as_switch(options.pop("use_raw", False), "use_raw"):
            return function(*args, **options)
        adata = args[0] if args else options.pop("query" if "query" in options else "adata")
        if not isinstance(adata, AnnData) or adata.raw is None:
            raise InputError("`use_raw` needs an AnnData that has `raw`.")
        if options.get("layer") is not None:
            raise InputError("Give `layer` or `use_raw`, not both.")
        places = _places_in_raw(adata)
        counted = _of_raw(adata, places)
        if options.get("genes") is not None:
            options["genes"] = places[
                as_gene_indices(gene_option(adata, options["genes"]), adata.n_vars)
            ]
        elif function.__name__ == "highly_deviant_genes":  # only those of `var` can be marked
            options["genes"] = places
        before = counted.var.copy()
        function(counted, *args[1:], **options)
        return _copy_results(counted, before, adata, places)

    return on_counts


def _places_in_raw(adata: AnnData) -> np.ndarray:
    names = adata.raw.var_names
    if names.equals(adata.var_names):
        return np.arange(adata.n_vars)
    if not names.is_unique:
        raise InputError(
            "raw has other genes than X, and repeated names. Use adata.raw.to_adata()."
        )
    if ((places := names.get_indexer(adata.var_names)) < 0).any():
        raise InputError(
            f"raw lacks genes of X: {listed(adata.var_names[places < 0], 5)}. Use "
            "adata.raw.to_adata()."
        )
    return places


def _of_raw(adata: AnnData, places: np.ndarray) -> AnnData:
    """With the masks of `var`, such as the chosen genes."""
    var = adata.raw.var.copy()
    for name, column in adata.var.select_dtypes(bool).items():
        is_kept = name == "spike_in" and name in var
        mask = var[name].to_numpy(bool, copy=True) if is_kept else np.zeros(len(var), bool)
        mask[places] = column
        var[name] = mask
    uns = {name: adata.uns[name] for name in ["gpunorm"] if name in adata.uns}
    return AnnData(adata.raw.X, obs=adata.obs.copy(), var=var, uns=uns)


def _copy_results(
    counted: AnnData, before: pd.DataFrame, adata: AnnData, places: np.ndarray
) -> None:
    adata.obs = counted.obs
    for name, column in counted.var.items():
        if name not in before or not column.equals(before[name]):
            adata.var[name] = column.array[places]
    adata.obsm.update(counted.obsm)
    adata.varm.update({name: values[places] for name, values in counted.varm.items()})
    adata.uns.update(counted.uns)
    for name, values in counted.layers.items():
        if name is not None:
            is_whole = np.array_equal(places, np.arange(counted.n_vars))
            adata.layers[name] = values if is_whole else values[:, places]
