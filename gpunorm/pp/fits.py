"""Stores what a normalization method has fitted, and removes what that outdates.

A fit's keys carry the method's name, and last as long as the layer or the size factors that they
describe. `uns["gpunorm"]["fits"][method]` lists them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.pp.recording import record
from gpunorm.stats.fit import Fit

#: Those of `Fit.factor_columns`, which replace one another as a whole.
FACTOR_COLUMNS = ("size_factors", "size_factor_status", "size_factor_se")


def store_fit(
    adata: AnnData, fit: Fit, parameters: dict[str, Any], key_added: str | None = None
) -> dict[str, Any]:
    """Returns the parameters, with what the method chose for itself."""
    parameters, factors = parameters | fit.chosen_options(), fit.factor_columns()
    method = parameters["method"]
    notes = dict(adata.uns.get("gpunorm", {}))
    fits = dict(notes.get("fits", {}))
    # Size factors describe the counts, so only other size factors replace them.
    has_factors = notes.get("size_factors", {}).get("params", {}).get("method")
    for name, old in list(fits.items()):
        if old.get("key_added") == key_added:
            fits[name] = {field: value for field, value in old.items() if field != "key_added"}
        in_use = "key_added" in fits[name] or (name == has_factors and not factors)
        if name == method or not in_use:
            for path in fits.pop(name).get("keys", ()):
                remove_key(adata, path)

    summary = fit.stored_in("uns") | {"keys": _write_arrays(adata, method, fit)}
    fits[method] = _storable(summary | {"key_added": key_added})
    adata.uns["gpunorm"] = notes | {"fits": fits}
    if factors:
        for name in FACTOR_COLUMNS:
            if factors.get(name) is None:
                remove_key(adata, f"obs/{name}")
            else:
                adata.obs[name] = _as_column(factors[name])
        record(adata, "size_factors", parameters, **fit.notes())
    return parameters


def fit_keys(adata: AnnData) -> set[str]:
    """Of all fits, such as "var/deseq_reference"."""
    fits = adata.uns.get("gpunorm", {}).get("fits", {})
    return {str(path) for fit in fits.values() for path in fit.get("keys", ())}


def _write_arrays(adata: AnnData, method: str, fit: Fit) -> list[str] | None:
    paths = []
    for table in ("obs", "var"):
        for name, values in fit.stored_in(table).items():
            place, key = table if values.ndim == 1 else f"{table}m", f"{method}_{name}"
            getattr(adata, place)[key] = _as_column(values)
            paths.append(f"{place}/{key}")
    return paths or None


def _as_column(values: np.ndarray) -> Any:
    return pd.Categorical(values) if values.ndim == 1 and values.dtype.kind in "OU" else values


def remove_key(adata: AnnData, path: str) -> None:
    place, key = path.split("/", 1)
    table = getattr(adata, place)
    if key in table:
        # A lazy table wraps the one to change.
        is_lazy = place in ("obs", "var") and not isinstance(table, pd.DataFrame)
        del (table.ds if is_lazy else table)[key]


def _storable(value: Any) -> Any:
    if isinstance(value, Mapping):
        # Keys may be users' labels, and a slash would make a group in the file.
        return {
            str(name).replace("/", "_"): _storable(each)
            for name, each in value.items()
            if each is not None
        }
    if isinstance(value, list | tuple | np.ndarray):
        array = np.asarray(value)
        return array.astype(str).astype(object) if array.dtype.kind in "OU" else array
    return value.item() if isinstance(value, np.generic) else value
