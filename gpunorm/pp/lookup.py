"""Looks up the columns and genes that a method's options name, by the axes that it declares."""

from collections.abc import Callable
from typing import Any

from anndata import AnnData

from gpunorm.methods.registry import axes_of, options_of
from gpunorm.pp.columns import cell_option, gene_option
from gpunorm.pp.spike_ins import concentration_option, spike_in_option


def looked_up(
    adata: AnnData, function: Callable[..., Any], options: dict[str, Any]
) -> dict[str, Any]:
    found, declared = dict(options), options_of(function)
    for name, axis in axes_of(function).items():
        value = options.get(name, declared[name].default)
        if axis == "spike-ins":
            found[name] = spike_ins = spike_in_option(adata, value)
        elif axis == "concentrations":  # which are declared after the spike-ins
            found[name] = concentration_option(adata, value, spike_ins)
        elif name == "clusters" and isinstance(value, str) and value == "ranks":
            # The paper's clustering, unless a column has that name.
            found[name] = cell_option(adata, value, name) if value in adata.obs else value
        # A default, such as clusters="auto", is no column's name.
        elif name in options and not (isinstance(value, str) and value == declared[name].default):
            found[name] = (cell_option if axis == "cells" else gene_option)(adata, value, name)
    return found
