"""The matrix that a drop-in reads and replaces: `X`, a layer or an entry of `obsm`."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.device import CpuDevice, device_holding
from gpunorm.matrix import Matrix
from gpunorm.matrix.disk import is_on_disk
from gpunorm.pp.tables import is_lazy_table


@dataclass(frozen=True)
class Slot:
    layer: str | None = None
    obsm: str | None = None

    @property
    def name(self) -> str:
        """As scanpy records it under `computed_on`."""
        return self.layer or self.obsm or "adata.X"

    def get(self, adata: AnnData) -> Matrix:
        if not isinstance(adata, AnnData):
            raise InputError(f"This function takes an AnnData, not {type(adata).__name__}.")
        if self.layer is not None and self.obsm is not None:
            raise InputError("Give `layer` or `obsm`, not both.")
        if self.layer is None and self.obsm is None:
            if (X := adata.X) is None:
                raise InputError("X is empty. Choose a `layer`.")
            return X
        mapping, where = (adata.layers, "layers") if self.obsm is None else (adata.obsm, "obsm")
        if self.name not in mapping:
            present = [name for name in mapping if name is not None]
            raise InputError(f"There is no {self.name!r} in {where}, only: {listed(present)}.")
        matrix = mapping[self.name]
        matrix = matrix.to_memory() if is_lazy_table(matrix) else matrix
        return matrix.to_numpy(copy=True) if isinstance(matrix, pd.DataFrame) else matrix

    def is_shared(self, adata: AnnData) -> bool:
        """As after `adata.raw = adata` or `adata.layers["counts"] = csr_matrix(adata.X)`."""
        layers = [layer for name, layer in adata.layers.items() if name is not None]
        held = [*layers, *adata.obsm.values()]
        if not adata.isbacked:  # where these would be read from the file
            held += [adata.X, getattr(adata.raw, "X", None)]
        matrix = self.get(adata)
        return sum(each is matrix or _overlap(each, matrix) for each in held) > 1

    def set(self, adata: AnnData, matrix: Matrix) -> None:
        if self.layer is not None:
            adata.layers[self.layer] = matrix
        elif self.obsm is not None:
            if is_lazy_table(table := adata.obsm[self.obsm]):
                table = table.to_memory().set_axis(adata.obs_names)
            if isinstance(table, pd.DataFrame):
                matrix = pd.DataFrame(matrix, table.index, table.columns)
            adata.obsm[self.obsm] = matrix
        elif adata.isbacked:
            # Assigning X would overwrite the counts in the file.
            AnnData.__init__(adata, **parts_of(adata) | {"X": matrix})
        elif matrix is not adata.X:
            adata.X = matrix


def to_change(adata: AnnData, *, inplace: bool = True, copy: bool = False) -> AnnData:
    """The AnnData that gets the results: a copy, or else the given one, no longer a view."""
    if copy and not inplace:
        raise InputError("`copy=True` cannot be used with `inplace=False`.")
    if not inplace or not isinstance(adata, AnnData):
        return adata
    if adata.is_view and adata.isbacked:
        raise InputError(
            "A view of a backed AnnData cannot hold results. Load it with `.to_memory()`."
        )
    if copy:
        on_disk = any(map(is_on_disk, [adata.X, *adata.layers.values()]))
        return AnnData(**_copied(parts_of(adata))) if on_disk else adata.copy()
    if adata.is_view:
        warn("The AnnData was a view, and is now a copy.")
        adata.uns = deepcopy(dict(adata.uns))  # setting an attribute detaches a view
    return adata


def _overlap(first: Any, second: Any) -> bool:
    """Whether two matrices' values may lie in the same memory."""
    if isinstance(first, pd.DataFrame):
        return any(_overlap(column.to_numpy(), second) for _, column in first.items())
    home, other = (device_holding(each, CpuDevice()) for each in (first, second))
    values = [
        each.data if hasattr(each, "indptr") or hasattr(each, "col") else each
        for each in (first, second)
    ]
    in_memory = home.kind == other.kind and all(isinstance(v, home.xp.ndarray) for v in values)
    return in_memory and bool(home.xp.may_share_memory(*values))


def parts_of(adata: AnnData) -> dict[str, Any]:
    parts = {name: getattr(adata, name) for name in ("X", "obs", "var", "uns")}
    for name in "layers", "obsm", "varm", "obsp", "varp":
        parts[name] = {key: each for key, each in getattr(adata, name).items() if key is not None}
    if (raw := adata.raw) is not None:
        parts["raw"] = {"X": raw.X, "var": raw.var, "varm": dict(raw.varm)}
    return parts


def _copied(part: Any) -> Any:
    """What is on disk is shared, since we never write to it."""
    if isinstance(part, dict):
        return {key: _copied(each) for key, each in part.items()}
    return part if is_on_disk(part) else deepcopy(part)
