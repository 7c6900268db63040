"""Makes a method's options hold for a sample of the cells, and for any half of the genes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.options import as_gene_indices, as_gene_mask, on_host
from gpunorm.comparison.candidates import Candidate
from gpunorm.pp.columns import aligned, gene_option
from gpunorm.pp.spike_ins import concentration_option, spike_in_option


def options_for_sample(
    candidate: Candidate, adata: AnnData, chosen: np.ndarray, sample: AnnData
) -> dict[str, Any]:
    """Values for cells are cut to the `chosen` ones. Those for genes join the sample's `var`."""
    options = candidate.options
    arrays = {name: value for name, value in options.items() if _is_array(value)}
    changed = {}
    for name in arrays.keys() & {name for name, axis in candidate.axes.items() if axis == "cells"}:
        if len(values := aligned(arrays[name], adata.obs_names)) == adata.n_obs:
            is_table = isinstance(values, pd.Series | pd.DataFrame)
            changed[name] = values.iloc[chosen] if is_table else on_host(values)[chosen]

    def add_column(name: str, values: np.ndarray) -> None:
        changed[name] = column = f"{name} (column {sample.var.shape[1]} of the comparison)"
        sample.var[column] = values

    if "genes" in arrays:
        add_column("genes", as_gene_mask(gene_option(adata, arrays["genes"]), adata.n_vars))
    if not arrays.keys() & {"spike_ins", "spike_concentration"}:
        return {**options, **changed}
    if (spike_ins := spike_in_option(adata, options.get("spike_ins"))) is not None:
        columns = as_gene_indices(spike_ins, adata.n_vars, "spike_ins")
        add_column("spike_ins", as_gene_mask(columns, adata.n_vars))
        if "spike_concentration" in arrays:
            amounts = on_host(concentration_option(adata, arrays["spike_concentration"], columns))
            if amounts.shape == columns.shape:
                amounts = pd.Series(amounts, columns).reindex(range(adata.n_vars)).to_numpy()
            if amounts.shape == (adata.n_vars,):
                add_column("spike_concentration", amounts)
    return {**options, **changed}


def _is_array(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | Mapping)
