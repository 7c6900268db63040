"""The modalities of a MuData: the type of each, and the options that are meant for it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, NotCountsError, listed, warn
from gpunorm.io.slots import subset_of
from gpunorm.methods.registry import MADE_FOR, method_named
from gpunorm.pp.feature_types import EMBEDDED, TYPE_COLUMNS, feature_types_of, type_spelt

#: The modality of each type, the main one first. The usual ones are named as in muon.
KEYS = {"genes": "rna", "peaks": "atac", "antibodies": "prot", "hashtags": "hto"}
KEYS |= {"guides": "guides", "others": "others", "spike-ins": "rna"}
#: The options that every modality gets.
SHARED = ("n_comps", "batch", "log", "key_added", "rng", "layer", "use_raw", "device")


def by_modality(function: Callable[..., None]) -> Callable[..., None]:
    """Lets `normalize` and `embed` take a MuData."""

    @wraps(function)
    def on_each(adata: Any, *n_comps: Any, **options: Any) -> None:
        def work(name: str, own: dict[str, Any]) -> None:
            if isinstance(batch := own.get("batch"), str) and batch not in adata[name].obs:
                own["batch"] = borrowed(batch, adata[name], [adata, *adata.mod.values()])
            if function.__name__ != "embed" or can_be_embedded(name, adata[name]):
                function(adata[name], **own)

        if isinstance(getattr(adata, "mod", None), Mapping):
            options |= {"n_comps": n_comps[0]} if n_comps else {}
            chosen = in_order(adata.mod, options.get("feature_types"))
            for_each(chosen, work, options, options.keys() - SHARED)
        else:
            function(adata, *n_comps, **options)

    return on_each


def in_order(modalities: Mapping[str, AnnData], kind: Any = None) -> dict[str, AnnData]:
    """Those of one type, or all, the main one first. A type that only a key tells goes to `var`."""
    for name, adata in modalities.items():
        is_marked = adata.var.columns.astype(str).str.fullmatch(TYPE_COLUMNS).any()
        if not is_marked and type_spelt(name) not in (None, "genes", type_of(adata)):
            adata.var["feature_types"] = pd.Categorical([type_spelt(name)] * adata.n_vars)
    types = {name: type_of(adata) for name, adata in modalities.items()}
    names = sorted(types, key=lambda name: (list(KEYS).index(types[name]), not type_spelt(name)))
    if not (names := [n for n in names if kind is None or types[n] == type_spelt(str(kind))]):
        raise InputError(f"No modality holds {kind}. They hold {listed(types.values())}.")
    return {name: modalities[name] for name in names}


def type_of(adata: AnnData) -> str:
    return min(np.unique(feature_types_of(adata)).tolist() or ["others"], key=list(KEYS).index)


def for_each(
    modalities: dict[str, AnnData], work: Any, options: dict[str, Any], special: Collection[str]
) -> list[str]:
    """Calls `work` with each modality's name and options. Returns the names of those with counts.

    A `special` option goes where the named method takes it, or else to the main modality.
    """
    main, method, done = next(iter(modalities)), options.get("method", "auto"), []
    if not isinstance(method, Mapping):
        method = {MADE_FOR.get(str(method), type_of(modalities[main])): method}
    methods = {name: method[kind] for kind in method for name in in_order(modalities, kind)}
    takes = {n: {"option", *method_named(m).with_defaults({})} for n, m in methods.items()}
    takers = {option: [n for n in takes if option in takes[n]] or [main] for option in special}
    for name, adata in modalities.items():
        lacks = dict.fromkeys(["raw", "use_raw"], adata.raw is None or not adata.raw.n_vars)
        lacks["layer"] = options.get("layer") not in adata.layers
        lacks["n_comps"] = (options.get("n_comps") or 0) >= adata.n_vars
        own = {n: v for n, v in options.items() if name in takers.get(n, modalities)}
        own = {n: v for n, v in own.items() if name == main or not lacks.get(n)}
        try:
            work(name, own | ({"method": methods.get(name, "auto")} if "method" in options else {}))
            done.append(name)
        except InputError as error:
            if name == main or name in methods or not isinstance(error, NotCountsError):
                before = f" Those done before it: {listed(done)}." * bool(done)
                raise type(error)(f"In the modality {name!r}: {error}{before}") from error
            warn(f"The modality {name!r} is passed over. {error}")
    return done


def can_be_embedded(name: str, adata: AnnData) -> bool:
    if not (can := (kind := type_of(adata)) in EMBEDDED and adata.n_vars > 2):
        warn(f"The modality {name!r} is not embedded, as it holds {adata.n_vars:,} {kind}.")
    return can


def borrowed(column: str, adata: AnnData, holders: Iterable[Any]) -> pd.Series:
    """A column for a modality's cells, from the first other `obs` that has it."""
    if (obs := next((each.obs for each in holders if column in each.obs), None)) is None:
        raise InputError(f"Neither the MuData's obs nor a modality's has a column {column!r}.")
    if not (obs.index.equals(adata.obs_names) or obs.index.is_unique):
        raise InputError(f"Cells share names, so put the column {column!r} in each modality's obs.")
    return obs[column].reindex(adata.obs_names)


def mudata_of(adata: AnnData) -> Any:
    """Splits a joint matrix into a modality for each type of feature."""
    parts = {name: subset_of(adata, *masks) for name, masks in masks_by_modality(adata).items()}
    mdata = import_mudata().MuData(parts)
    mdata.obs = adata.obs.copy()
    return mdata


def masks_by_modality(adata: AnnData) -> dict[str, list[np.ndarray]]:
    """Each modality's masks of the cells, of the features, and of those of `raw`."""
    types: Any = ([] if each is None else feature_types_of(each) for each in (adata, adata.raw))
    own, raw = (pd.Series(each).map(KEYS).to_numpy() for each in types)
    cells = np.ones(adata.n_obs, bool)
    return {key: [cells, own == key, raw == key] for key in KEYS.values() if key in own}


def import_mudata() -> Any:
    try:
        return import_module("mudata")
    except (ImportError, TypeError) as error:  # mudata 0.4.1 raises the latter under anndata 0.14
        raise InputError(
            f'This needs mudata, which does not import ({error}). Run `pip install "mudata<0.4"`.'
        ) from error
