"""Drops cells or genes from an AnnData, in place."""

from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.device import Device, DeviceLike, device_holding, resolve_device
from gpunorm.matrix.disk import is_on_disk
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.subsetting import subset_on_disk
from gpunorm.matrix.scaling.values import is_in_memory
from gpunorm.matrix.subsetting import subset_in_memory
from gpunorm.pp.dropins.slots import parts_of, to_change


def keep_cells(adata: AnnData, cells: np.ndarray, device: DeviceLike) -> None:
    """Those of a mask."""
    _keep(adata, np.asarray(cells, bool), np.ones(adata.n_vars, bool), device)


def keep_genes(adata: AnnData, genes: np.ndarray, device: DeviceLike) -> None:
    """Those of a mask. `raw` keeps all of its own."""
    _keep(adata, np.ones(adata.n_obs, bool), np.asarray(genes, bool), device)


def _keep(adata: AnnData, cells: np.ndarray, genes: np.ndarray, device: DeviceLike) -> None:
    if cells.all() and genes.all():
        return
    parts, cutter = parts_of(to_change(adata)), _Cutter(resolve_device(device))
    masks = {"layers": (cells, genes), "obsm": (cells,), "varm": (genes,)}
    masks |= {"obsp": (cells, cells), "varp": (genes, genes)}
    # What is not a matrix is left to anndata, which also knows about categories and colours.
    others = {
        name: {key: each for key, each in parts[name].items() if not cutter.takes(each)}
        for name in masks
    }
    rest = AnnData(obs=parts["obs"], var=parts["var"], uns=parts["uns"], **others)
    rest = rest[tuple(slice(None) if mask.all() else mask for mask in (cells, genes))].copy()

    parts |= {"obs": rest.obs, "var": rest.var, "uns": rest.uns}
    if parts["X"] is not None:
        parts["X"] = cutter.cut(parts["X"], cells, genes)
    for name, own in masks.items():
        parts[name] = {
            key: getattr(rest, name)[key] if key in others[name] else cutter.cut(each, *own)
            for key, each in parts[name].items()
        }
    if "raw" in parts:
        parts["raw"]["X"] = cutter.cut(parts["raw"]["X"], cells)
    # Only now, so that an error leaves the AnnData as it was. This also detaches a backing file.
    AnnData.__init__(adata, AnnData(**parts))


class _Cutter:
    """Matrices are cut where they lie, since moving them would take longer than that."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # What is read from disk shares one budget.
        self._loaded_bytes = 0

    def takes(self, X: Any) -> bool:
        is_lazy = hasattr(X, "dask") and hasattr(X, "blocks")
        return is_lazy or is_on_disk(X) or is_in_memory(X, device_holding(X, self._device))

    def cut(self, X: Any, *masks: np.ndarray) -> Any:
        if all(mask.all() for mask in masks):
            return X
        if hasattr(X, "dask"):
            from gpunorm.matrix.dask.subsetting import subset_lazily

            return subset_lazily(X, *masks)
        if not is_on_disk(X):
            return subset_in_memory(X, *masks, device=self._device)
        X = subset_on_disk(X, *masks, room=Budget.current().kept - self._loaded_bytes)
        if not is_on_disk(X):
            self._loaded_bytes += (
                X.data.nbytes + X.indices.nbytes if hasattr(X, "nnz") else X.nbytes
            )
        return X
