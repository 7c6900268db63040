"""Finds the spike-ins of an AnnData, and their concentrations."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_gene_mask
from gpunorm.io.readers.spike_table import read_spike_table
from gpunorm.pp.columns import (
    gene_column,
    gene_names,
    gene_option,
    is_list_of_names,
    known_spike_ins,
    named_as_ercc,
)


def spike_in_option(adata: AnnData, spike_ins: Any) -> Any:
    """A mask or column numbers; None if none are given and the default finds none."""
    if spike_ins is None:
        marked = known_spike_ins(adata)
        mask = marked if marked.any() else named_as_ercc(adata)
        return mask if mask.any() else None
    if not isinstance(spike_ins, str) or spike_ins in adata.var:
        chosen = gene_option(adata, spike_ins, "spike_ins")
        if is_list_of_names(spike_ins):  # their concentrations may be given in the same order
            return gene_names(adata).get_indexer_for(list(dict.fromkeys(spike_ins)))
        return chosen
    mask = np.asarray(gene_names(adata).astype(str).str.startswith(spike_ins), bool)
    if not mask.any():
        raise InputError(
            f"`spike_ins` is {spike_ins!r}, but var has no such column and no gene's name starts "
            'so. Correct it, or use method="pooled", which needs no spike-ins.'
        )
    return mask


def concentration_option(adata: AnnData, concentration: Any, spike_ins: Any) -> Any:
    """An array, from one, from a column of `var`, from a table's path, or from names' amounts."""
    if concentration is None and "spike_concentration" in adata.var:
        concentration = "spike_concentration"
    if concentration is None or spike_ins is None:
        return None
    if isinstance(concentration, str) and concentration in adata.var:
        return gene_column(adata, concentration, "spike_concentration")
    if isinstance(concentration, str) and not Path(concentration).exists():
        raise InputError(
            f"`spike_concentration` is {concentration!r}, which is neither a file nor a column of "
            f"var. The columns are: {listed(adata.var.columns)}."
        )
    if isinstance(concentration, str | PathLike):
        concentration = read_spike_table(concentration)
    if isinstance(concentration, pd.Series) and concentration.index.dtype.kind not in "iu":
        concentration = concentration.to_dict()
    if not isinstance(concentration, Mapping):
        return concentration
    names = gene_names(adata)[as_gene_mask(spike_ins, adata.n_vars, "spike_ins")]
    if missing := [name for name in names if name not in concentration]:
        raise InputError(
            f"No concentration is given for {len(missing)} of the {len(names)} spike-ins: "
            f"{listed(missing, 5)}. There are some for {listed(concentration, 3)}. Make the names "
            "agree, or choose the spike-ins with `spike_ins`."
        )
    return np.array([concentration.get(name, np.nan) for name in gene_names(adata)])
