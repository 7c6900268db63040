"""Writes fits, components and a call's parameters to an AnnData, and removes what they outdate.

The keys of a normalization's fit carry the method's name, and last as long as the layer or the size
factors that they describe. `uns["gpunorm"]["fits"][method]` lists them. All that goes to `uns` is
in a form that `write_h5ad` accepts.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base import __version__
from gpunorm.base.anndata_internals import remove_entry
from gpunorm.base.errors import InputError, warn
from gpunorm.embeddings.fit import PCAFit, StoredFit, with_profiles
from gpunorm.embeddings.store import as_arrays, score_checksums, sealed
from gpunorm.io.gene_names import other_names
from gpunorm.io.slots import COMPANIONS, RAW_LAYER, companions_of, stamp_factors, stamp_genes
from gpunorm.matrix import Counts
from gpunorm.pp.feature_types import type_to_embed
from gpunorm.pp.options import gene_names, loaded
from gpunorm.pp.reading import OpenedLayer
from gpunorm.stats.fit import Fit
from gpunorm.stats.pca.components import Components

#: The columns of `Fit.factor_columns`, which replace one another as a whole.
FACTOR_COLUMNS = ("size_factors", "size_factor_status", "size_factor_se")


def store_fit(
    adata: AnnData,
    counts: Counts,
    fit: Fit,
    parameters: dict[str, Any],
    key_added: str | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Stores a method's fit. Returns the parameters, with what the method chose for itself; and
    notes on where the results lie.

    What belongs to a layer under another key stays, and the new names then start with this key.
    """
    parameters, factors = parameters | fit.chosen_options(), fit.factor_columns()
    notes = dict(adata.uns.get("gpunorm", {}))
    fits, method = dict(notes.get("fits", {})), parameters["method"]
    has_factors = notes.get("size_factors", {})

    def prefix_beside(owner: Any) -> str:
        is_there = owner in adata.layers or RAW_LAYER in adata.layers  # which hides the others
        is_another = owner and key_added and owner != key_added
        return f"{key_added}_" if is_there and is_another else ""

    of_factors = has_factors.get("fit", has_factors.get("params", {}).get("method"))
    prefix = prefix_beside(fits.get(of_factors, {}).get("key_added"))
    own = prefix_beside(fits.get(method, {}).get("key_added")) + method
    for name, old in list(fits.items()):
        if old.get("key_added") == key_added:
            fits[name] = {field: value for field, value in old.items() if field != "key_added"}
        # Size factors describe the counts, so only other size factors replace them.
        in_use = "key_added" in fits[name] or (name == of_factors and (prefix or not factors))
        if name == own or not in_use:
            for path in fits.pop(name).get("keys", ()):
                remove_key(adata, path)

    paths = _write_arrays(adata, own, fit)
    for name in FACTOR_COLUMNS if factors else ():
        if factors.get(name) is None:
            remove_key(adata, f"obs/{prefix}{name}")
        else:
            adata.obs[prefix + name] = _as_column(factors[name])
            paths += [f"obs/{prefix}{name}"] * bool(prefix)
    summary = fit.stored_in("uns") | {"keys": paths or None, "key_added": key_added}
    adata.uns["gpunorm"] = notes | {"fits": fits | {own: _storable_result(summary)}}
    places = {"fit": own, **fit.notes()}
    if factors and not prefix:
        stamp_factors(adata, counts.totals)
        of_type = {} if counts.feature_type == "genes" else {"feature_type": counts.feature_type}
        record(adata, "size_factors", parameters, **places, **of_type)
    return parameters, places | ({"factors": f"{prefix}size_factors"} if factors else {})


def store_types(adata: AnnData, fits: dict[str, tuple[Fit, str]], key_added: str) -> dict[str, Any]:
    """Stores the fits and methods of a layer's other types of feature. Returns notes on each."""
    stored, notes = adata.uns["gpunorm"]["fits"], {}
    for kind, (fit, method) in fits.items():
        prefix = f"{key_added}_" * (kind in stored)  # which is then another layer's
        notes[kind] = {"method": method, "fit": prefix + kind} | fit.chosen_options() | fit.notes()
        paths, factors = _write_arrays(adata, prefix + kind, fit), fit.factor_columns()
        if factors and notes[kind]["method"] != "none":
            notes[kind]["factors"] = column = f"{prefix}size_factors_{kind}"
            adata.obs[column] = factors["size_factors"]
            paths.append(f"obs/{column}")
        summary = fit.stored_in("uns") | {"keys": paths or None, "key_added": key_added}
        stored[prefix + kind] = _storable_result(summary)
    return {kind: storable(each) for kind, each in notes.items()}


def fit_keys(adata: AnnData) -> set[str]:
    """The paths of all that stored fits have written, such as "var/deseq_reference"."""
    fits = adata.uns.get("gpunorm", {}).get("fits", {})
    return {str(path) for fit in fits.values() for path in fit.get("keys", ())}


def _write_arrays(adata: AnnData, method: str, fit: Fit) -> list[str]:
    paths = []
    for table in ("obs", "var"):
        for name, values in fit.stored_in(table).items():
            place, key = table if values.ndim == 1 else f"{table}m", f"{method}_{name}"
            getattr(adata, place)[key] = _as_column(values)
            paths.append(f"{place}/{key}")
    return paths


def _as_column(values: np.ndarray) -> Any:
    if values.ndim > 1 or values.dtype.kind not in "OU":
        return values
    # pandas would make and hash a string for every cell, where most have their neighbour's.
    firsts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    return pd.Categorical(values[firsts]).repeat(np.diff(firsts, append=len(values)))


def remove_key(adata: AnnData, path: str) -> None:
    place, key = path.split("/", 1)
    if key in (table := getattr(adata, place)):
        remove_entry(table, key)


def _storable_result(value: Any) -> Any:
    if isinstance(value, Mapping):
        # Keys may be users' labels, and a slash would make a group in the file.
        parts = {str(name).replace("/", "_"): each for name, each in value.items()}
        return {name: _storable_result(each) for name, each in parts.items() if each is not None}
    if isinstance(value, list | tuple | np.ndarray):
        array = np.asarray(value)
        return array.astype(str).astype(object) if array.dtype.kind in "OU" else array
    return value.item() if isinstance(value, np.generic) else value


def check_embedding_key(key_added: Any, option: str = "key_added") -> None:
    if key_added is not None:
        check_key(key_added, option)
    if key_added == "gpunorm":
        raise InputError(f'uns["gpunorm"] holds the record of all steps. Change `{option}`.')


def write_top_genes(adata: AnnData, counts: Counts, top: np.ndarray) -> None:
    """Marks the genes with these column numbers as highly variable, and ranks them in order."""
    ranks = np.full(adata.n_vars, np.nan, np.float32)
    ranks[top] = np.arange(len(top))
    adata.var["highly_variable"], adata.var["highly_variable_rank"] = ~np.isnan(ranks), ranks
    stamp_genes(adata, counts.totals)


def write_embedding(
    adata: AnnData, counts: Counts, fit: PCAFit, given: dict[str, Any], batch: Any, **notes: Any
) -> None:
    """Writes an embedding under scanpy's keys, stores its model, and records the call."""
    parameters, key = given | {"n_comps": fit.scores.shape[1]}, given["key_added"]
    by_column = isinstance(given["genes"], str) and given["genes"] == "highly_variable"
    if key is None:
        set_aside(adata, "X_pca", counts.feature_type)
    write_pca(adata, fit, fit.genes, "highly_variable" if by_column else None, key)
    adata.uns[key or "pca"]["params"] |= storable(parameters | {"key_added": None})
    store_model(adata, counts, fit, key or "X_pca", batch)
    record(adata, fit.kind, parameters, **notes)


def write_pca(
    adata: AnnData,
    found: PCAFit | Components,
    genes: np.ndarray | None,
    mask_var: Any = None,
    key: str | None = None,
    **parameters: Any,
) -> None:
    """Writes the keys of scanpy's `pca`. `genes` is None for the components of a key of `obsm`."""
    by_column = isinstance(mask_var, str) and mask_var == "highly_variable"
    usual = {"zero_center": True, "use_highly_variable": by_column, "mask_var": mask_var}
    summary = {"variance": found.variance, "variance_ratio": found.variance_ratio}
    write_scores(adata, key or "X_pca", found.scores)
    if genes is None:
        summary["components"] = found.loadings
    else:
        adata.varm[key or "PCs"] = for_all_genes(found.loadings, genes, adata.n_vars)
    adata.uns[key or "pca"] = {"params": usual | parameters, **summary}


def set_aside(adata: AnnData, key: str, new_type: str) -> dict[str, Any]:
    """Keeps what a usual key holds of another type of feature, as `"<key>_<that type>"`.

    Returns the stored fit that has moved, by its new key.
    """
    if key not in adata.obsm or (held := embedded_type(adata, key)) == new_type:
        return {}
    kind, new = (type_to_embed(adata, None, each) for each in (held, new_type))
    if kind == new:
        return {}
    write_scores(adata, aside := f"{key}_{kind}", adata.obsm[key])
    for place, name in (path.split("/") for path in COMPANIONS[key]):
        if name in (table := getattr(adata, place)):
            table[aside + "_factors" * name.endswith("_factors")] = table[name]
    models = (notes := adata.uns.get("gpunorm", {})).get("models", {})
    moved = {aside: models[key]} if key in models else {}
    adata.uns["gpunorm"] = {**notes, "models": {**models, **moved}}
    warn(f"obsm[{key!r}] held the embedding of the {kind}, which is now obsm[{aside!r}].")
    return moved


def embedded_type(adata: AnnData, key: str) -> str:
    """The type of feature that the scores under a usual key were made of."""
    if key == "X_pca" and "pca" in adata.uns:  # scanpy replaces this, but would leave a model
        return str(adata.uns["pca"].get("params", {}).get("feature_types", "genes"))
    fit = adata.uns.get("gpunorm", {}).get("models", {}).get(key, {})
    return str(np.asarray(fit.get("model", {}).get("feature_type", "genes")))


def write_scores(adata: AnnData, key: str, scores: np.ndarray) -> None:
    """Writes `obsm[key]`, and removes the loadings, summary and fit of the scores that it held."""
    adata.obsm[key] = scores
    for path in companions_of(key, adata.varm):
        remove_key(adata, path)
    notes = dict(adata.uns.get("gpunorm", {}))
    if key in (models := dict(notes.get("models", {}))):
        step = str(models.pop(key).get("kind"))
        added = notes.get(step, {}).get("params", {}).get("key_added")
        if added == key or (added is None and key in COMPANIONS):
            notes.pop(step, None)
        adata.uns["gpunorm"] = notes | {"models": models}


def store_model(
    adata: AnnData, counts: Counts, result: StoredFit, key: str, batch: Any = None
) -> None:
    """Stores a fit in `uns["gpunorm"]["models"][key]`, but for its scores, which are in `obsm`.

    It gets the profiles of `counts`, for mapping. `batch` is kept if it names a column, under which
    new cells' batches are then looked for.
    """
    names: dict[str, Any] = {"gene_names": gene_names(adata).to_numpy(object)}
    names |= other_names(loaded(adata.var))
    column = batch if isinstance(batch, str) else None
    stored = as_arrays(replace(with_profiles(result, counts), batch_column=column, **names))
    stored["score_checksums"] = score_checksums(stored.pop("scores"))
    notes = adata.uns.get("gpunorm", {})
    adata.uns["gpunorm"] = {**notes, "models": {**notes.get("models", {}), key: sealed(stored)}}


def for_all_genes(values: np.ndarray, genes: np.ndarray, n_genes: int) -> np.ndarray:
    result = np.zeros((n_genes, *values.shape[1:]))
    result[genes] = values
    return result


def check_key(key_added: Any, option: str = "key_added") -> None:
    """Refuses a key that is no name, or whose slash would make a group in the file."""
    if not isinstance(key_added, str) or not key_added or "/" in key_added:
        raise InputError(f"`{option}` must be a name without a slash, not {key_added!r}.")


def options_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """The parameters to record, from the `locals()` at the very start of a public function."""
    others = "adata", "query", "reference", "use_raw", "device", "options"
    return {name: value for name, value in arguments.items() if name not in others}


def record(adata: AnnData, step: str, parameters: dict[str, Any], **notes: Any) -> None:
    """Write `uns["gpunorm"][step]`."""
    entry = {"params": storable(parameters), "version": __version__, **notes}
    adata.uns["gpunorm"] = {**adata.uns.get("gpunorm", {}), step: entry}


def storable(parameters: dict[str, Any]) -> dict[str, Any]:
    """The parameters that are not None. Labels, masks and generators are noted as "given"."""
    named = {n: v.name if isinstance(v, OpenedLayer) else v for n, v in parameters.items()}
    return {name: _noted(name, value) for name, value in named.items() if value is not None}


def _noted(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if name == "regress_out":
        return np.array(value, object)
    return np.atleast_1d(value) if name == "pool_sizes" else "given"
