"""The slots of an AnnData, and the axes that each follows: for subsets, and for finding changes.

Last come the stamps, which tie the results that later steps take unasked to their cells.
`anndata.concat` keeps a sample's columns and drops `uns`, so the evidence is itself a column,
`"<result>_stamp"`, which names a set of cells. It lasts through subsets, renaming and files, and
joined samples have several. Its last digit is a bit of the result's value, so that a column which
someone has written anew is known as theirs.
"""

import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.anndata_internals import admit_as_matrix, share_with_copies
from gpunorm.base.errors import warn
from gpunorm.device import CpuDevice, Device, device_holding
from gpunorm.matrix import View
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.files import is_on_disk
from gpunorm.matrix.scaling import is_in_memory
from gpunorm.matrix.subset import Subset

#: What the first axes of a slot follow, or those of its entries. Slots are named as in a file.
AXES = {
    "X": ("cells", "genes"),
    "obs": ("cells",),
    "var": ("genes",),
    "layers": ("cells", "genes"),
    "obsm": ("cells",),
    "varm": ("genes",),
    "obsp": ("cells", "cells"),
    "varp": ("genes", "genes"),
    "raw/X": ("cells", "genes of raw"),
    "raw/var": ("genes of raw",),
    "raw/varm": ("genes of raw",),
}
#: The name of the layer in which `use_raw` hands the counts to a function, as results record it.
RAW_LAYER = "raw.X"
TABLES = ("obs", "var")
MAPPINGS = ("layers", "obsm", "varm", "obsp", "varp", "uns")
#: What describes the scores under each usual key of `obsm`.
COMPANIONS = {
    "X_pca": ("varm/PCs", "uns/pca"),
    "X_glmpca": ("varm/glmpca_loadings", "uns/glmpca"),
    "X_integrated": ("varm/batch_factors",),
}
#: The arrays of a GLM-PCA in `uns` that follow its `genes`, and the axis along which they do.
GLMPCA_AXES = {"intercepts": 0, "batch_effects": 1, "coefficients": 0, "theta": 0}

# A command's matrices wait in its AnnData, to be computed or cut as they are written.
admit_as_matrix(View, Subset)
FACTORS, GENES = "size_factors", "highly_variable"
#: Stamped factors keep this share of their bits through any rounding, and others about half.
LEAST_AGREEING = 0.95


def slots_of(adata: AnnData) -> dict[str, Any]:
    """Each slot's value, or the dictionary of its entries. Nothing is copied."""
    slots = {"X": adata.X, "obs": adata.obs, "var": adata.var}
    slots |= {mapping: _entries_of(adata, mapping) for mapping in MAPPINGS}
    if (raw := adata.raw) is not None:
        slots |= {"raw/X": raw.X, "raw/var": raw.var, "raw/varm": dict(raw.varm)}
    return slots


def from_slots(slots: Mapping[str, Any]) -> AnnData:
    raw = {slot[4:]: value for slot, value in slots.items() if slot.startswith("raw/")}
    own = {slot: value for slot, value in slots.items() if not slot.startswith("raw/")}
    if raw and is_on_disk(raw["X"]):
        share_with_copies(raw["X"])
    return AnnData(**own, raw=raw or None)


def elements_of(adata: AnnData) -> dict[str, Any]:
    """All that the AnnData holds, by the paths in a file. A group comes first, as an empty one."""
    elements: dict[str, Any] = {} if adata.raw is None else {"raw": {}}
    for slot, value in slots_of(adata).items():
        if isinstance(value, dict):
            elements |= {slot: {}} | {f"{slot}/{name}": each for name, each in value.items()}
        elif value is not None:
            elements[slot] = value
    return elements


def _entries_of(adata: AnnData, mapping: str) -> dict[str, Any]:
    entries = getattr(adata, mapping)
    # anndata 0.13 lists X as a layer without a name.
    return {name: entries[name] for name in entries if name is not None}


def companions_of(key: str, varm: Container[str]) -> list[str]:
    """The paths of the loadings and summary that an embedding under `obsm[key]` may have."""
    as_added = [f"varm/{key}", f"uns/{key}"] if key in varm else []
    return [*COMPANIONS.get(key, [f"varm/{key}_factors"]), *as_added]


def subset_of(
    adata: AnnData,
    cells: np.ndarray,
    genes: np.ndarray,
    genes_of_raw: np.ndarray | None = None,
    *,
    device: Device | None = None,
    lazily: bool = False,
) -> AnnData:
    """A new AnnData of the masked cells and genes. By default, `raw` keeps all of its own genes.

    Matrices are cut where they lie, since moving them would take longer than that. With `lazily`,
    one on disk stays there, behind a `Subset`.
    """
    slots, cut = slots_of(adata), _cutter(device := device or CpuDevice(), lazily)
    if genes_of_raw is None:
        genes_of_raw = np.ones(0 if adata.raw is None else adata.raw.X.shape[1], bool)
    masks = {"cells": cells, "genes": genes, "genes of raw": genes_of_raw}
    # What is not a matrix is left to anndata, which also drops emptied categories and colours.
    others = {
        slot: {name: each for name, each in slots[slot].items() if not _is_matrix(each, device)}
        for slot in MAPPINGS
        if slot in AXES
    }
    colours = {name: each for name, each in slots["uns"].items() if _are_colours(name, each)}
    rest = AnnData(obs=slots["obs"], var=slots["var"], uns=colours, **others)
    rest = rest[tuple(slice(None) if mask.all() else mask for mask in (cells, genes))].copy()
    done = slots_of(rest)
    kept = {"obs": rest.obs, "var": rest.var}
    kept["uns"] = {name: _renumbered(name, each, masks) for name, each in slots["uns"].items()}
    kept["uns"] |= rest.uns
    for slot in [slot for slot in AXES if slot not in TABLES and slots.get(slot) is not None]:
        own = [masks[axis] for axis in AXES[slot]]
        if isinstance(value := slots[slot], dict):
            kept[slot] = {
                name: done[slot][name] if name in others.get(slot, ()) else cut(each, *own)
                for name, each in value.items()
            }
        else:
            kept[slot] = cut(value, *own)
    return from_slots(kept)


def _is_matrix(X: Any, device: Device) -> bool:
    is_lazy = hasattr(X, "dask") and hasattr(X, "blocks")
    return is_lazy or is_on_disk(X) or is_in_memory(X, device_holding(X, device))


def _cutter(device: Device, lazily: bool) -> Callable[..., Any]:
    loaded_bytes = 0  # what is read from disk shares one budget

    def cut(X: Any, *masks: np.ndarray) -> Any:
        nonlocal loaded_bytes
        if all(mask.all() for mask in masks):
            return X
        if not _is_matrix(X, device):  # the tables of `raw`
            return X[masks[0]]
        if not is_on_disk(X):
            return Subset(X, *masks).taken(device, 0)
        if lazily:
            return Subset(X, *masks)
        X = Subset(X, *masks).taken(device, room := Budget.current().kept - loaded_bytes)
        if is_on_disk(X):
            loaded_bytes += room // 4  # the most that a packed matrix holds
        else:
            loaded_bytes += X.data.nbytes + X.indices.nbytes if hasattr(X, "nnz") else X.nbytes
        return X

    return cut


def follows_axes(name: str, entry: Any) -> bool:
    """Whether a subset can change this entry of `uns`, which may still be in its file."""
    return name.endswith("_colors") or _is_glmpca(entry)


def _are_colours(name: str, entry: Any) -> bool:
    is_list = isinstance(entry, list | tuple | np.ndarray) and np.ndim(entry) == 1
    return is_list and name.endswith("_colors")


def _is_glmpca(entry: Any) -> bool:
    return hasattr(entry, "keys") and all(name in entry for name in ("genes", "intercepts"))


def _renumbered(name: str, entry: Any, masks: dict[str, np.ndarray]) -> Any:
    """An entry of `uns` for the kept genes. A GLM-PCA names its genes by their column numbers."""
    if not (isinstance(entry, Mapping) and _is_glmpca(entry)):
        return entry
    is_of_raw = entry.get("params", {}).get("layer") == RAW_LAYER
    genes, kept = np.asarray(entry["genes"]), masks["genes of raw" if is_of_raw else "genes"]
    if kept.all() or genes.dtype.kind not in "iu":
        return entry
    if (genes >= len(kept)).any():
        warn(f'uns["{name}"] was fitted to other genes than the input has, and is left as it is.')
        return entry
    stays = kept[genes]
    arrays = {
        key: np.compress(stays, entry[key], axis)
        for key, axis in GLMPCA_AXES.items()
        if key in entry
    }
    return {**entry, **arrays, "genes": (np.cumsum(kept) - 1)[genes[stays]]}


class Snapshot:
    """The state of an AnnData, against which its later changes are found."""

    def __init__(self, adata: AnnData) -> None:
        self._columns = {path: column.copy() for path, column in _columns(adata).items()}
        self._entries = _entries(adata)
        self._arrays = {name: column.values for name, column in adata.var.items()}

    def changed(self, adata: AnnData) -> dict[str, Any]:
        """The new or changed elements, by their paths in a file."""
        columns = {
            path: column.values
            for path, column in _columns(adata).items()
            if not column.equals(self._columns.get(path))
        }
        return columns | {
            path: value
            for path, value in _entries(adata).items()
            if value is not self._entries.get(path)
        }

    def written(self, adata: AnnData) -> dict[str, Any]:
        """What has `changed`, and the columns of `var` that were written with the same values."""
        columns = {name: column.values for name, column in adata.var.items()}
        return self.changed(adata) | {
            f"var/{name}": values
            for name, values in columns.items()
            if isinstance(values, np.ndarray)
            and not np.may_share_memory(values, self._arrays.get(name))
        }

    def removed(self, adata: AnnData) -> list[str]:
        """The paths of the elements that are gone."""
        before = self._columns.keys() | self._entries.keys()
        return sorted(before - _columns(adata).keys() - _entries(adata).keys())


def _entries(adata: AnnData) -> dict[str, Any]:
    return {
        f"{mapping}/{name}": entry
        for mapping in MAPPINGS
        for name, entry in _entries_of(adata, mapping).items()
    }


def _columns(adata: AnnData) -> dict[str, Any]:
    return {
        f"{table}/{name}": column.reset_index(drop=True)  # or it would keep the names alive
        for table in TABLES
        for name, column in getattr(adata, table).items()
    }


def own_factors(adata: Any) -> str | None:
    """The column of size factors to take unasked, if these cells have one."""
    if FACTORS not in adata.obs:
        return None
    factors, (sets, bits) = _values(adata.obs, FACTORS), _read_stamps(adata.obs, FACTORS)
    if not sets:
        is_foreign = "size_factor_status" in adata.obs and _average_one_in_parts(factors)
    else:
        is_stamped = (bits == _bits(factors)).sum() > LEAST_AGREEING * (bits >= 0).sum()
        is_foreign = len(sets) > 1 and is_stamped
    if is_foreign:
        warn(
            f'obs["{FACTORS}"] was made for each of the joined samples alone, so the totals are '
            "used. Run gpunorm.pp.size_factors on all cells."
        )
    return None if is_foreign else FACTORS


def own_genes_column(adata: Any) -> str | None:
    """The column of chosen genes to take unasked, if these cells have one."""
    if GENES not in adata.var:
        return None
    sets, bits = _read_stamps(adata.var, GENES)
    is_stamped = sets and np.array_equal(bits == 1, _values(adata.var, GENES) == 1)
    if not is_stamped or _read_stamps(adata.obs, GENES)[0] == sets - {None}:
        return GENES
    warn(f'var["{GENES}"] was made for other cells, such as one joined sample, and is not used.')
    return None


def stamp_factors(adata: Any, totals: np.ndarray) -> None:
    """Notes that the size factors were made for the cells with these totals."""
    _stamp(adata.obs, FACTORS, [_name_of(totals)], _bits(_values(adata.obs, FACTORS)))


def stamp_samples(obs: pd.DataFrame, lengths: Sequence[int]) -> None:
    """Notes that size factors are each sample's own, unless they were made for all together."""
    sets = _read_stamps(obs, FACTORS)[0]
    if FACTORS in obs and len(lengths) > 1 and len(sets) != 1:
        numbers = np.arange(len(lengths))
        codes = np.repeat(2 * numbers, lengths) + _bits(_values(obs, FACTORS))
        _stamp(obs, FACTORS, [f"sample{n}" for n in numbers], codes)


def stamp_genes(adata: Any, totals: np.ndarray) -> None:
    """Notes that the marked genes were chosen for the cells with these totals."""
    _stamp(adata.var, GENES, names := [_name_of(totals)], _values(adata.var, GENES).astype(int))
    _stamp(adata.obs, GENES, names, np.ones(len(totals), np.int8))


def _stamp(table: Any, result: str, sets: list[str], codes: np.ndarray) -> None:
    stamps = [f"{name}-{bit}" for name in sets for bit in (0, 1)]
    table[f"{result}_stamp"] = pd.Categorical.from_codes(codes, stamps)


def _read_stamps(table: Any, result: str) -> tuple[set[str | None], np.ndarray]:
    """The sets of cells that are named, and each row's bit. A missing stamp gives None and -1."""
    if f"{result}_stamp" not in table:
        return set(), np.empty(0)
    codes, stamps = pd.factorize(_column(table, f"{result}_stamp"))
    sets = {str(each)[:-2] for each in stamps} | ({None} if (codes < 0).any() else set())
    return sets, np.array([*(str(each).endswith("1") for each in stamps), -1])[codes]


def _name_of(totals: np.ndarray) -> str:
    return f"{zlib.crc32(totals.astype(np.float32).tobytes()):08x}"


def _bits(factors: np.ndarray) -> np.ndarray:
    """One bit of a hash of each number's first three digits."""
    leading = factors.astype(np.float32).view(np.uint32) >> 14
    return (leading * np.uint32(0x9E3779B1) >> 31).astype(np.int8)


def _average_one_in_parts(factors: np.ndarray) -> bool:
    """Earlier versions left no stamp, but their factors average exactly 1 in each joined sample."""
    excess = np.cumsum(factors[(factors > 0) & (np.abs(factors - 1) > 1e-6)] - 1)
    return bool(np.count_nonzero(np.abs(excess) < 1e-8) > 1)


def _column(table: Any, name: str) -> pd.Series:
    return (table if isinstance(table, pd.DataFrame) else table[[name]].to_memory())[name]


def _values(table: Any, name: str) -> np.ndarray:
    return pd.to_numeric(_column(table, name), errors="coerce").to_numpy(float, na_value=np.nan)
