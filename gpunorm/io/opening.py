"""Opens an h5ad file or a zarr store, and leaves its matrices on disk."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from anndata.io import read_elem, sparse_dataset

from gpunorm.base.errors import InputError
from gpunorm.io.readers.native import read_zarr, with_names
from gpunorm.matrix.disk.structure import check_all_stored


@dataclass(frozen=True)
class Dropped:
    """What a command's filters have left out."""

    obs: pd.DataFrame
    totals: np.ndarray
    n_genes: int


@dataclass(frozen=True)
class Input:
    adata: anndata.AnnData
    #: The h5ad file or zarr store, if the input is one.
    root: Any = None
    #: Whether `adata` is only the part of `root` that the commands need. The output is then a copy
    #: of `root` with the changes.
    is_partial: bool = False
    #: How another format was understood, and what was left out.
    notes: Sequence[str] = ()
    #: How many were joined, with their counts in X. 0 for a single input.
    n_samples: int = 0
    #: Whether `root` is the command's own file, which may become the output.
    is_temporary: bool = False
    dropped: Dropped | None = None


@contextmanager
def opened_anndata(path: Path, kind: str) -> Iterator[Input]:
    with ExitStack() as files:
        with _reading(path):
            found = _open_anndata(path, kind, files)
        yield found


def read_embeddings(path: Path, kind: str) -> anndata.AnnData:
    """The cells' table, and the embeddings that have a stored fit. The counts are not read."""
    with ExitStack() as files, _reading(path):
        root = _open_root(path, kind, files)
        if "uns/gpunorm/models" not in root:
            return anndata.AnnData()
        models = read_elem(root["uns/gpunorm/models"])
        scores = {key: read_elem(root["obsm"][key]) for key in models if f"obsm/{key}" in root}
        obs = read_elem(root["obs"]).reset_index(drop=True).rename(index=str)  # names may repeat
        return anndata.AnnData(obs=obs, obsm=scores, uns={"gpunorm": {"models": models}})


def _open_root(path: Path, kind: str, files: ExitStack) -> Any:
    # By absolute path, which Dask's workers open again from their own folders.
    if kind == "zarr":
        return zarr.open_group(path.absolute(), mode="r", use_consolidated=False)
    return files.enter_context(h5py.File(path.absolute()))


def _open_anndata(path: Path, kind: str, files: ExitStack) -> Input:
    root = _open_root(path, kind, files)
    if root["obs"].attrs.get("encoding-version") == "0.2.0":
        return Input(_needed_part(root), root, is_partial=True)
    # Older layouts are left to anndata, and the output is in today's.
    if isinstance(root, zarr.Group):
        return Input(read_zarr(path).adata, root)
    check_all_stored(root, read_later=["X", "raw/X"])  # the others are loaded now
    adata = anndata.read_h5ad(path, backed="r")
    files.callback(adata.file.close)
    return Input(with_names(adata), root)


def _needed_part(root: Any) -> anndata.AnnData:
    """The tables, the record of earlier steps, and the matrices, which stay on disk."""
    parts = {name: read_elem(root[name]) for name in ("obs", "var")}
    if _is_matrix(root.get("X")):
        parts["X"] = _matrix(root["X"])
    layers = root.get("layers", {})
    parts["layers"] = {name: _matrix(layers[name]) for name in layers if _is_matrix(layers[name])}
    if "uns/gpunorm" in root:
        parts["uns"] = {"gpunorm": read_elem(root["uns/gpunorm"])}
        for fit in parts["uns"]["gpunorm"].get("fits", {}).values():  # which may become outdated
            for place, key in (path.split("/") for path in fit.get("keys", ())):
                if place in ("obsm", "varm") and key in root.get(place, ()):
                    parts.setdefault(place, {})[key] = read_elem(root[place][key])
    if "uns/log1p" in root:  # evidence that X does not hold counts
        parts.setdefault("uns", {})["log1p"] = {}
    if hasattr(root.get("raw"), "keys") and _is_matrix(root["raw"].get("X")):
        parts["raw"] = {"X": _matrix(root["raw/X"]), "var": read_elem(root["raw/var"])}
    return with_names(anndata.AnnData(**parts))


def _is_matrix(element: Any) -> bool:
    if hasattr(element, "keys"):
        return "indptr" in element
    return getattr(element, "ndim", 0) == 2


def _matrix(element: Any) -> Any:
    return sparse_dataset(element) if hasattr(element, "keys") else element


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", anndata.OldFormatWarning)
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except (MemoryError, InputError):
        raise
    except Exception as error:  # anndata passes on whatever the file's layout makes it raise
        raise InputError(
            f"Could not read {path}: it is damaged, or does not hold an AnnData ({error})."
        ) from error
