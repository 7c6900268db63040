"""Turns columns of `obs` into the covariates of a regression."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import as_labels
from gpunorm.pp.columns import cell_option
from gpunorm.stats.batches import as_batches
from gpunorm.stats.model import label_text
from gpunorm.stats.standardizing import Regressors


def regressors(adata: AnnData, keys: Any, option: str) -> Regressors:
    """Of several columns of labels, that with the most makes the groups."""
    names = [keys] if isinstance(keys, str) else keys
    if not (hasattr(names, "__len__") and len(names) and all(isinstance(n, str) for n in names)):
        raise InputError(f"`{option}` must name one or more columns of obs, not {keys!r}.")
    columns = {name: cell_option(adata, name, option) for name in names}
    labels = [name for name, each in columns.items() if not pd.api.types.is_numeric_dtype(each)]
    grouping = max(labels, key=lambda name: columns[name].nunique(), default=None)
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


def covariate_table(adata: AnnData, covariates: Any) -> Any:
    """Labels become an indicator for each but the first. An array is returned as it is."""
    if isinstance(covariates, pd.Series):
        covariates = covariates.to_frame()
    if isinstance(covariates, pd.DataFrame):
        named = dict(covariates.items())
    else:
        names = [covariates] if isinstance(covariates, str) else covariates
        if not isinstance(names, list | tuple | pd.Index) or not all(
            isinstance(name, str) for name in names
        ):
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


def covariates_named(adata: AnnData, names: list[str]) -> pd.DataFrame:
    """The columns of `covariate_table` with these names, for other cells."""
    columns = {}
    for name in names:
        source, _, label = (name, "", None) if name in adata.obs else name.partition("=")
        if source not in adata.obs:
            raise InputError(
                f"The reference was fitted with obs[{source!r}], so the query needs it too."
            )
        column = cell_option(adata, source, "covariates")
        if label is not None:
            labels = as_labels(column, adata.n_obs, f"obs[{source!r}]")
            is_label = [label in (str(each), label_text(each)) for each in labels.names]
            columns[name] = np.array(is_label)[labels.codes]
        elif pd.api.types.is_numeric_dtype(column):
            columns[name] = column.to_numpy(float, na_value=np.nan)
        else:
            raise InputError(f"obs[{source!r}] must hold numbers, as it did in the reference.")
    return pd.DataFrame(columns, range(adata.n_obs))
