"""Records a call's parameters under `uns`, in a form that `write_h5ad` accepts."""

from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.version import __version__
from gpunorm.pp.reading import OpenedLayer


def check_key(key_added: Any) -> None:
    """A slash would make a group in the file."""
    if not isinstance(key_added, str) or not key_added or "/" in key_added:
        raise InputError(f"`key_added` must be a name without a slash, not {key_added!r}.")


def record(adata: AnnData, step: str, parameters: dict[str, Any], **notes: str) -> None:
    """Write `uns["gpunorm"][step]`."""
    entry = {"params": storable(parameters), "version": __version__, **notes}
    adata.uns["gpunorm"] = {**adata.uns.get("gpunorm", {}), step: entry}


def storable(parameters: dict[str, Any]) -> dict[str, Any]:
    """None is left out. Labels, masks and generators are noted as "given"."""
    named = {n: v.name if isinstance(v, OpenedLayer) else v for n, v in parameters.items()}
    return {name: _storable(name, value) for name, value in named.items() if value is not None}


def _storable(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if name == "regress_out":
        return np.array(value, object)
    return np.atleast_1d(value) if name == "pool_sizes" else "given"
