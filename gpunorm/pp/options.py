"""Finds what options name in an AnnData: columns, genes, spike-ins and covariates."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_gene_mask, as_labels
from gpunorm.io.samples import SAMPLE
from gpunorm.io.spike_table import read_spike_table
from gpunorm.methods.registry import axes_of, options_of
from gpunorm.stats.moments import as_batches
from gpunorm.stats.regression import Regressors

#: R turns the dash into a point, and Cell Ranger can put a genome's name in front.
ERCC_NAME = r"ERCC-|(?:.+_)?ERCC[-._]\d{5}"


def known_spike_ins(adata: AnnData) -> np.ndarray:
    """The mask `var["spike_in"]`, or without that column the genes that are named as ERCC's."""
    if "spike_in" in adata.var:
        return gene_option(adata, "spike_in")
    named = named_like(adata, ERCC_NAME)
    return named & ~named.all()  # a control experiment has no other genes


def named_like(adata: AnnData, pattern: str) -> np.ndarray:
    return _matches(tuple(gene_names(adata).astype(str).tolist()), pattern).copy()


@lru_cache(maxsize=4)  # each step asks, and so does each sample of a study
def _matches(names: tuple[str, ...], pattern: str) -> np.ndarray:
    return np.asarray(pd.Index(names, object).str.match(pattern, na=False), bool)


def gene_names(adata: AnnData) -> pd.Index:
    return names_of(adata.var)


def cell_option(adata: AnnData, value: Any, option: str) -> Any:
    """The column of `obs` that a string names, or else the value in the order of the cells."""
    if isinstance(value, str):
        return _column(adata.obs, "obs", value, option)
    return aligned(value, names_of(adata.obs))


def batch_or_samples(adata: AnnData, batch: Any) -> Any:
    """The samples of a study are its batches, unless others are given, or `False` for none."""
    if batch is None:
        is_study = "study" in adata.uns.get("gpunorm", {})
        return SAMPLE if is_study and holds_batches(adata, SAMPLE) else None
    return None if batch is False else batch


def samples_of(obs: pd.DataFrame, column: str | None) -> pd.Categorical:
    """Each cell's label in a column, as text; or "all" if there is no such column."""
    codes, names = np.zeros(len(obs), int), pd.Index(["all"])
    if column in obs:
        codes, names = pd.factorize(obs[column], sort=True, use_na_sentinel=False)
    texts = list(map(str, names))
    return pd.Categorical(texts, list(dict.fromkeys(texts))).take(codes)


def holds_batches(adata: AnnData, name: Any) -> bool:
    """Whether a column can serve as batches unasked: every cell has a label, and some share one."""
    if name not in adata.obs:
        return False
    column = _series(adata.obs, name)
    return not column.hasnans and not column.is_unique


def gene_option(adata: AnnData, genes: Any, option: str = "genes") -> Any:
    """A mask or column numbers, from those, from a boolean column of `var`, or from gene names."""
    if isinstance(genes, str):
        return _flags(gene_column(adata, genes, option).astype(object), genes)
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


def _flags(values: pd.Series, name: str) -> np.ndarray:
    if values.isna().any() or not values.isin([False, True]).all():
        raise InputError(
            f"var[{name!r}] must be True or False for every gene, but holds "
            f"{listed(values.unique())}. Make it boolean, or rename it."
        )
    return values.to_numpy(bool)


def looked_up(
    adata: AnnData, function: Callable[..., Any], options: dict[str, Any]
) -> dict[str, Any]:
    """Looks up the columns and genes that a method's options name, by the axes that it declares."""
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


def spike_in_option(adata: AnnData, spike_ins: Any) -> Any:
    """The spike-ins as a mask or column numbers; or None if none are given and none are found."""
    if spike_ins is None:
        marked = known_spike_ins(adata)
        mask = marked if marked.any() else named_like(adata, ERCC_NAME)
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
    """The spike-ins' amounts: from an array, a column of `var`, a table's path or a mapping."""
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


def regressors(adata: AnnData, keys: Any, option: str) -> Regressors:
    """Columns of `obs` as covariates. Of those with labels, that with the most makes the groups."""
    columns, labels = regressed_columns(adata, keys, option)
    grouping = labels[0] if labels else None
    groups = as_batches(columns.pop(grouping, None), adata.n_obs, f"obs[{grouping!r}]")
    table = covariate_table(adata, list(columns))
    if table is None:
        return Regressors(np.empty((adata.n_obs, 0)), [], groups, grouping)
    values = table.to_numpy(np.float64)
    if (lacking := ~np.isfinite(values)).any():
        column = lacking.any(axis=0).argmax()
        raise InputError(
            f"obs[{table.columns[column]!r}] is missing or infinite for "
            f"{lacking[:, column].sum():,} cells, so it cannot be regressed out. Correct it, or "
            "drop those cells."
        )
    return Regressors(values, list(table.columns), groups, grouping)


def regressed_columns(adata: AnnData, keys: Any, option: str) -> tuple[dict[Any, Any], list[str]]:
    """The named columns of `obs`; and the names of those with labels, the most labels first."""
    names = [keys] if isinstance(keys, str) else keys
    if not (hasattr(names, "__len__") and len(names) and all(isinstance(n, str) for n in names)):
        raise InputError(f"`{option}` must name one or more columns of obs, not {keys!r}.")
    columns = {name: cell_option(adata, name, option) for name in names}
    labels = [name for name, each in columns.items() if not pd.api.types.is_numeric_dtype(each)]
    return columns, sorted(labels, key=lambda name: -columns[name].nunique())


def covariate_table(adata: AnnData, covariates: Any) -> Any:
    """A table in which labels are an indicator for each but the first. An array stays as it is."""
    if isinstance(covariates, pd.Series):
        covariates = covariates.to_frame()
    if isinstance(covariates, pd.DataFrame):
        named = dict(covariates.items())
    else:
        names = [covariates] if isinstance(covariates, str) else covariates
        is_list = isinstance(names, list | tuple | pd.Index)
        if not (is_list and all(isinstance(name, str) for name in names)):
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


def names_of(table: Any) -> pd.Index:
    """The index of `obs` or `var`. That of a lazy table may be numbers, if it is not loaded."""
    if isinstance(table, pd.DataFrame):
        return table.index
    names = table.true_index
    return names.rename(None) if names.name == "_index" else names


def in_memory(table: Any) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else table.to_memory()


def loaded(table: Any) -> pd.DataFrame:
    """A copy of `obs` or `var` in memory, with its names."""
    return in_memory(table).set_axis(names_of(table)).copy()
