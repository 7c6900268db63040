"""AnnData's own formats and loom: read whole, or opened with their matrices left on disk."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import h5py
import hdf5plugin  # noqa: F401  (it registers zstd, Blosc and other filters with h5py)
import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr
from anndata.io import read_elem, sparse_dataset

from gpunorm.io.inputs import BLOCK_ENTRIES, Reading, assemble, hdf5_values, sparse_rows
from gpunorm.io.slots import AXES, companions_of, follows_axes, from_slots, slots_of
from gpunorm.matrix.disk.files import check_all_stored, explaining


@dataclass(frozen=True)
class Input:
    """What a command has opened."""

    adata: anndata.AnnData
    #: The h5ad file or zarr store, if the input is one.
    root: Any = None
    #: Whether `adata` is only the part of `root` that the commands need. The output is then a copy
    #: of `root` with the changes.
    is_partial: bool = False
    #: How another format was understood, and what was left out.
    notes: Sequence[str] = ()
    #: How many samples were joined, with their counts in X; or 0 for a single input. Their `root`
    #: is the command's own file, which may become the output.
    n_samples: int = 0
    #: Raises an error if `root`, which is read several times, has changed since it was opened.
    require_unchanged: Callable[[], None] = lambda: None
    #: If it was filtered, the sample, reason and metrics of each barcode that it had.
    barcodes: pd.DataFrame | None = None
    #: What stands in for elements of `root` after filtering, by their paths.
    filtered: Mapping[str, Any] = field(default_factory=dict)
    #: The masks of the cells and genes that were kept, if it has been cut.
    kept: Sequence[np.ndarray] = ()
    #: Those of an h5mu file, whose root is like an h5ad without a matrix.
    modalities: Mapping[str, "Input"] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        """Where `root` lies."""
        root = self.root
        return Path(root.store.root if isinstance(root, zarr.Group) else root.file.filename)


@contextmanager
def opened_anndata(path: Path, kind: str) -> Iterator[Input]:
    """Opens an h5ad file or a zarr store, and leaves its matrices on disk."""
    with ExitStack() as files:
        with _reading(path):
            found = _open_anndata(path, kind, files)
        yield found


def read_embeddings(path: Path) -> anndata.AnnData:
    """The cells' table, and the embeddings that have a stored fit. The counts are not read."""
    with _reading(path), opened_root(path) as root:
        if "uns/gpunorm/models" not in root:
            return anndata.AnnData()
        models = (notes := read_elem(root["uns/gpunorm"]))["models"]
        scores = {key: read_elem(root["obsm"][key]) for key in models if f"obsm/{key}" in root}
        obs = read_elem(root["obs"]).reset_index(drop=True).rename(index=str)  # names may repeat
        return anndata.AnnData(obs=obs, obsm=scores, uns={"gpunorm": notes})


def opened_root(path: Path) -> AbstractContextManager[Any]:
    # By absolute path, which Dask's workers open again from their own folders.
    if path.is_dir():
        return nullcontext(zarr.open_group(path.absolute(), mode="r", use_consolidated=False))
    return h5py.File(path.absolute())


def _open_anndata(path: Path, kind: str, files: ExitStack) -> Input:
    root = files.enter_context(opened_root(path))
    if root["obs"].attrs.get("encoding-version") == "0.2.0" or kind == "h5mu":
        groups = root["mod"].items() if kind == "h5mu" else ()
        parts = {name: Input(_needed_part(each), each, is_partial=True) for name, each in groups}
        return Input(_needed_part(root), root, is_partial=True, modalities=parts)
    # Older layouts are left to anndata, and the output is in today's.
    if isinstance(root, zarr.Group):
        return Input(read_anndata(path).adata, root)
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
    # These may become outdated, and must then be there to be removed.
    paths = [p for key in root.get("obsm", ()) for p in companions_of(key, root.get("varm", ()))]
    if "uns/gpunorm" in root:
        parts["uns"] = {"gpunorm": read_elem(root["uns/gpunorm"])}
        fits = parts["uns"]["gpunorm"].get("fits", {}).values()
        paths += [path for fit in fits for path in fit.get("keys", ())]
    for place, key in (path.split("/") for path in paths):
        if place not in ("obs", "var") and key in root.get(place, ()):
            parts.setdefault(place, {})[key] = read_elem(root[place][key])
    if "uns/log1p" in root:  # evidence that X does not hold counts
        parts.setdefault("uns", {})["log1p"] = {}
    if hasattr(root.get("raw"), "keys") and _is_matrix(root["raw"].get("X")):
        parts["raw"] = {"X": _matrix(root["raw/X"]), "var": read_elem(root["raw/var"])}
    return with_names(anndata.AnnData(**parts))


def with_all_that_follows_axes(source: Input) -> anndata.AnnData:
    """The needed part, and all else in its file that a subset changes. Matrices stay on disk."""
    root, slots = source.root, slots_of(source.adata)
    with _reading(source.path):
        for slot in AXES:
            if isinstance(entries := slots.get(slot), dict) and slot in root:
                entries |= {n: _unloaded(root[slot][n]) for n in root[slot] if n not in entries}
        for name in root.get("uns", ()):
            if follows_axes(name, entry := root["uns"][name]):
                slots["uns"][name] = read_elem(entry)
        return from_slots(slots)


def _unloaded(element: Any) -> Any:
    is_numeric = not hasattr(element, "keys") and element.dtype.kind in "biufc" and element.size
    is_sparse = element.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")
    return _matrix(element) if is_numeric or is_sparse else read_elem(element)


def _is_matrix(element: Any) -> bool:
    if hasattr(element, "keys"):
        return "indptr" in element
    return getattr(element, "ndim", 0) == 2


def _matrix(element: Any) -> Any:
    return sparse_dataset(element) if hasattr(element, "keys") else element


@contextmanager
def _accepting_old_layouts() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        yield


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    fault = f"Could not read {path}: it is damaged, or does not hold an AnnData"
    with explaining(fault), _accepting_old_layouts():
        yield


def is_zarr_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup"))


@_accepting_old_layouts()
def read_anndata(path: Path) -> Reading:
    with opened_root(path) as root:
        check_all_stored(root)
    read, kind = (anndata.read_zarr, "zarr") if path.is_dir() else (anndata.read_h5ad, "h5ad")
    return Reading(with_names(read(path)), [kind])


def with_names(adata: anndata.AnnData) -> anndata.AnnData:
    """SeuratDisk does not mark every table as one, so anndata takes the names for a column."""
    for table in [adata.obs, adata.var] + ([] if adata.raw is None else [adata.raw.var]):
        if "_index" in table:
            table.index = pd.Index(table.pop("_index").astype(str).to_numpy())
    return adata


#: The attributes of a loom file that hold the names, best first.
CELL_NAMES = ["CellID", "obs_names", "cell_id", "cell_names", "Barcode"]
GENE_NAMES = ["Gene", "var_names", "gene_name", "gene_names", "Accession"]


def read_loom(path: Path) -> Reading:
    """Reads a loom file, which holds genes x cells densely."""
    with h5py.File(path, "r") as file:
        X = _cells_by_genes(file["matrix"])
        obs, obsm = _attributes(file.get("col_attrs", {}), X.shape[0], CELL_NAMES)
        var, varm = _attributes(file.get("row_attrs", {}), X.shape[1], GENE_NAMES)
        reading = assemble(X, obs, var, ["loom"])
        for name, layer in file.get("layers", {}).items():
            reading.adata.layers[name] = _cells_by_genes(layer)
    reading.adata.obsm.update(obsm)
    reading.adata.varm.update(varm)
    return reading


def _cells_by_genes(matrix: h5py.Dataset) -> sp.csr_matrix:
    n_genes, n_cells = matrix.shape
    step = max(BLOCK_ENTRIES // max(n_genes, 1), 1)
    if matrix.chunks is not None and step > matrix.chunks[1]:
        step -= step % matrix.chunks[1]  # or chunks on a border would be decompressed twice
    return sparse_rows(matrix[:, start : start + step].T for start in range(0, n_cells, step))


def _attributes(
    group: Any, length: int, names: list[str]
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """The attributes with one value an item as a table, and the others."""
    values = {name: _unescaped(hdf5_values(dataset)) for name, dataset in group.items()}

    columns = {name: a for name, a in values.items() if a.ndim == 1 and a.dtype.names is None}
    table = pd.DataFrame(columns, index=pd.RangeIndex(length))
    index = next((name for name in names if name in table), None)
    others = {name: array for name, array in values.items() if name not in columns}
    return table if index is None else table.set_index(index), others


def _unescaped(values: np.ndarray) -> np.ndarray:
    """loompy writes what is not ASCII as XML's references, such as &#946;."""
    if values.dtype != object:
        return values
    unescape = partial(re.sub, r"&#(\d+);", lambda reference: chr(int(reference[1])))
    return np.frompyfunc(unescape, 1, 1)(values)
