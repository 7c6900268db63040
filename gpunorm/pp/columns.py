"""Finds the columns of `obs` and `var`, and the genes, that options name."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.pp.tables import names_of

#: R turns the dash into a point, and Cell Ranger can put a genome's name in front.
ERCC_NAME = r"ERCC-|(?:.+_)?ERCC[-._]\d{5}"


def known_spike_ins(adata: AnnData) -> np.ndarray:
    """The mask `var["spike_in"]`, or without that column the genes that are named as ERCC's."""
    if "spike_in" in adata.var:
        return _flags(adata.var, "spike_in")
    named = named_as_ercc(adata)
    return named & ~named.all()  # a control experiment has no other genes


def named_as_ercc(adata: AnnData) -> np.ndarray:
    return named_like(adata, ERCC_NAME)


def named_like(adata: AnnData, pattern: str) -> np.ndarray:
    return np.asarray(gene_names(adata).astype(str).str.match(pattern, na=False), bool)


def gene_names(adata: AnnData) -> pd.Index:
    return names_of(adata.var)


def cell_option(adata: AnnData, value: Any, option: str) -> Any:
    """The column of `obs` that a string names, or else the value in the order of the cells."""
    if isinstance(value, str):
        return _column(adata.obs, "obs", value, option)
    return aligned(value, names_of(adata.obs))


def gene_option(adata: AnnData, genes: Any, option: str = "genes") -> Any:
    """A mask or column numbers, from those, from a boolean column of `var`, or from gene names."""
    if isinstance(genes, str):
        gene_column(adata, genes, option)
        return _flags(adata.var, genes)
    genes = aligned(genes, names := gene_names(adata))
    if not is_list_of_names(genes):
        return genes
    if unknown := pd.Index(genes).difference(names).tolist():
        raise InputError(f"`{option}` names genes that are not in var_names: {listed(unknown)}.")
    return names.isin(genes)


def is_list_of_names(genes: Any) -> bool:
    on_host = isinstance(genes, list | tuple | np.ndarray | pd.Index | pd.Series)
    return on_host and len(genes) > 0 and all(isinstance(gene, str) for gene in genes)


def gene_column(adata: AnnData, name: str, option: str) -> pd.Series:
    return _column(adata.var, "var", name, option)


def aligned(value: Any, names: pd.Index) -> Any:
    """A Series over the same names in another order is matched by name, as pandas would."""
    if not isinstance(value, pd.Series) or value.index.equals(names) or len(value) != len(names):
        return value
    return value[names] if value.index.is_unique and names.isin(value.index).all() else value


def _column(table: pd.DataFrame, table_name: str, name: str, option: str) -> pd.Series:
    if name not in table:
        raise InputError(
            f"`{option}` is {name!r}, but {table_name} has no such column. Its columns are: "
            f"{listed(table.columns)}."
        )
    return _series(table, name)


def _series(table: pd.DataFrame, name: str) -> pd.Series:
    """The tables of a lazy AnnData are not pandas, and are read a column at a time."""
    return (table if isinstance(table, pd.DataFrame) else table[[name]].to_memory())[name]


def _flags(var: pd.DataFrame, name: str) -> np.ndarray:
    values = _series(var, name).astype(object)
    if values.isna().any() or not values.isin([False, True]).all():
        raise InputError(
            f"var[{name!r}] must be True or False for every gene, but holds "
            f"{listed(values.unique())}. Make it boolean, or rename it."
        )
    return values.to_numpy(bool)
