"""Stores what a normalization method has fitted, and removes what that outdates.

A fit's keys carry the method's name, and last as long as the layer or the size factors that they
describe. `uns["gpunorm"]["fits"][method]` lists them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.fitted import fitted_parameters
from gpunorm.pp.recording import record


def store_fit(
    adata: AnnData, result: Any, parameters: dict[str, Any], key_added: str | None = None
) -> None:
    method, factors = parameters["method"], getattr(result, "size_factors", None)
    notes = dict(adata.uns.get("gpunorm", {}))
    fits = dict(notes.get("fits", {}))
    # Size factors describe the counts, so only other size factors replace them.
    has_factors = notes.get("size_factors", {}).get("params", {}).get("method")
    for name, old in list(fits.items()):
        if old.get("key_added") == key_added:
            fits[name] = {field: value for field, value in old.items() if field != "key_added"}
        in_use = "key_added" in fits[name] or (name == has_factors and factors is None)
        if name == method or not in_use:
            for path in fits.pop(name).get("keys", ()):
                _remove(adata, path)

    fit = fitted_parameters(result, "uns") | {"keys": _write_arrays(adata, method, result)}
    fits[method] = _storable(fit | {"key_added": key_added})
    adata.uns["gpunorm"] = notes | {"fits": fits}
    if factors is not None:
        _write_factors(adata, result, parameters)


def _write_arrays(adata: AnnData, method: str, result: Any) -> list[str] | None:
    paths = []
    for table in ("obs", "var"):
        for name, values in fitted_parameters(result, table).items():
            place, key = table if values.ndim == 1 else f"{table}m", f"{method}_{name}"
            is_text = values.ndim == 1 and values.dtype.kind in "OU"
            getattr(adata, place)[key] = pd.Categorical(values) if is_text else values
            paths.append(f"{place}/{key}")
    return paths or None


def _write_factors(adata: AnnData, result: Any, parameters: dict[str, Any]) -> None:
    adata.obs["size_factors"] = result.size_factors
    if hasattr(result, "status"):
        adata.obs["size_factor_status"] = pd.Categorical(result.status)
    else:
        _remove(adata, "obs/size_factor_status")
    if getattr(result, "standard_errors", None) is not None:
        adata.obs["size_factor_se"] = result.standard_errors
    else:
        _remove(adata, "obs/size_factor_se")
    if hasattr(result, "min_mean"):
        parameters = parameters | {"min_mean": result.min_mean}
    choice = {"requested": "auto", "reason": result.reason} if hasattr(result, "reason") else {}
    record(adata, "size_factors", parameters, **choice)


def _remove(adata: AnnData, path: str) -> None:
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
