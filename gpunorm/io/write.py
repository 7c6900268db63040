"""Writes the input, with a command's changes, as an h5ad file or a zarr store."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse as sp
import zarr
from anndata import AnnData
from anndata.io import read_elem

from gpunorm.base.errors import warn
from gpunorm.base.slices import slices_of, slices_within
from gpunorm.io.copying import Duplicate, copy_element, make_room, write_in_place
from gpunorm.io.gene_names import renumbered
from gpunorm.io.h5ad import Input
from gpunorm.matrix import View
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.files import is_on_disk, reading
from gpunorm.matrix.disk.writing import Writer, encoding_of, hdf5_writer, write_blocks, zarr_writer

# Changes to where a file's matrices lie, which the AnnData in memory does not show.


@dataclass
class Arrangement:
    #: From the input's paths to the output's. They are moved in this order.
    moved: dict[str, str] = field(default_factory=dict)
    #: Further elements, by their paths.
    added: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Blocks:
    """A matrix that is made as it is written."""

    shape: tuple[int, int]
    blocks: Callable[[], Iterator[Any]]


def in_other_genes(matrix: Any, places: np.ndarray, n_genes: int) -> Blocks:
    """With each column at its place, unless that is -1, and zeros in the others."""

    def blocks() -> Iterator[Any]:
        for block in matrix.blocks() if isinstance(matrix, View) else _row_blocks(matrix):
            block = sp.csr_matrix(block)
            is_half = block.dtype == np.float16  # which Numba lacks
            yield renumbered(block.astype(np.float32) if is_half else block, places, n_genes)

    return Blocks((matrix.shape[0], n_genes), blocks)


def _row_blocks(matrix: Any) -> Iterator[Any]:
    row_bytes = matrix.shape[1] * matrix.dtype.itemsize
    for rows in slices_of(matrix.shape[0], max(Budget.current().block // row_bytes, 1)):
        with reading():
            block = matrix[rows]
        yield block


# Finds what a command has changed in an AnnData.


TABLES = ("obs", "var")
MAPPINGS = ("layers", "obsm", "varm", "obsp", "varp", "uns")


class Snapshot:
    def __init__(self, adata: AnnData) -> None:
        self._columns = {path: column.copy() for path, column in _columns(adata).items()}
        self._entries = entries(adata)

    def changed(self, adata: AnnData) -> dict[str, Any]:
        """The new or changed elements, by their paths in a file."""
        columns = {
            path: column.values
            for path, column in _columns(adata).items()
            if not column.equals(self._columns.get(path))
        }
        return columns | {
            path: value
            for path, value in entries(adata).items()
            if value is not self._entries.get(path)
        }

    def removed(self, adata: AnnData) -> list[str]:
        before = self._columns.keys() | self._entries.keys()
        return sorted(before - _columns(adata).keys() - entries(adata).keys())


def entries(adata: AnnData) -> dict[str, Any]:
    return {
        f"{mapping}/{name}": getattr(adata, mapping)[name]
        for mapping in MAPPINGS
        for name in getattr(adata, mapping)
        if name is not None  # anndata 0.13 lists X as a layer
    }


def _columns(adata: AnnData) -> dict[str, Any]:
    return {
        f"{table}/{name}": column
        for table in TABLES
        for name, column in getattr(adata, table).items()
    }


def save(
    source: Input,
    before: Snapshot,
    layout: Arrangement,
    path: Path,
    compression: str | None,
    duplicate: Duplicate | None,
) -> None:
    options = {"compression": compression} if compression else {}
    if not source.is_partial:
        with writing(path) as writer:
            _write_whole(writer, source, layout, options)
        return
    changed, removed = before.changed(source.adata) | layout.added, before.removed(source.adata)
    if duplicate is not None:
        duplicate.finish(path)
        changed = {name: value for name, value in changed.items() if name not in duplicate.added}
    with writing(path) as writer:
        if duplicate is None:
            replaced = {*changed, *removed} - layout.moved.keys()
            copy_element(writer, "", source.root, options, leave_out=replaced)
        for old, new in layout.moved.items():
            writer.start(_move, old, new)
        for name in *removed, *changed:
            writer.start(make_room, name)
        for name, value in changed.items():
            write_element(writer, name, value, options)
        writer.start(_list_columns, source.adata)


def save_results(
    adata: anndata.AnnData, before: Snapshot, path: Path, compression: str | None
) -> None:
    """The tables of cells and genes, and what is new, without any matrix of cells x genes."""
    options = {"compression": compression} if compression else {}
    new = before.changed(adata).items()
    elements: dict[str, Any] = {
        table: _without_slashes(getattr(adata, table), table) for table in TABLES
    }
    elements |= {mapping: {} for mapping in MAPPINGS}
    elements |= {
        name: value for name, value in new if not name.startswith(("obs/", "var/", "layers/"))
    }
    with writing(path) as writer:
        for name, value in elements.items():
            write_element(writer, name, value, options)
        writer.start(mark_as_anndata)


@contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """Creates the h5ad file or zarr store, or adds to it."""
    # An input with nullable strings shows that its owner's anndata can read them.
    with anndata.settings.override(allow_write_nullable_strings=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Consolidated metadata|[Zz]arr [Vv]3|autoshard)")
        if path.suffix.lower() != ".zarr":
            with hdf5_writer(path) as writer:
                yield writer
            return
        version = getattr(anndata.settings, "zarr_write_format", 3)  # anndata 0.14 writes only 3
        layout = {} if path.exists() else {"zarr_format": version}
        with zarr_writer(
            zarr.open_group(path, mode="a", use_consolidated=False, **layout)
        ) as writer:
            yield writer
        zarr.consolidate_metadata(path)


def _move(root: Any, old: str, new: str) -> None:
    make_room(root, new)
    if isinstance(root, h5py.Group):
        root.move(old, new)
    else:
        Path(root.store.root, old).rename(Path(root.store.root, new))


def _list_columns(root: Any, adata: anndata.AnnData) -> None:
    for table in TABLES:
        columns, attributes = list(getattr(adata, table).columns), root[table].attrs
        if list(attributes["column-order"]) != columns:
            attributes["column-order"] = columns


def _write_whole(
    writer: Writer, source: Input, layout: Arrangement, options: dict[str, Any]
) -> None:
    adata = source.adata
    elements = {"X": adata.X, "obs": adata.obs, "var": adata.var}
    elements |= {mapping: {} for mapping in MAPPINGS} | entries(adata)
    if (raw := adata.raw) is not None:
        elements |= {"raw": {}, "raw/X": raw.X, "raw/var": raw.var, "raw/varm": dict(raw.varm)}
    for old, new in layout.moved.items():
        elements[new] = elements.pop(old)
    elements |= layout.added
    for name, value in elements.items():
        if value is not None:
            value = _without_slashes(value, name) if isinstance(value, pd.DataFrame) else value
            write_element(writer, name, value, options)
    for name in source.root or ():
        if name not in elements and name.partition(".")[0] != "raw":
            copy_element(writer, name, source.root[name], options)
    writer.start(mark_as_anndata)


def _without_slashes(table: pd.DataFrame, path: str) -> pd.DataFrame:
    """Old files have such columns, but anndata no longer writes them."""
    names = list(table.columns)
    for place, name in enumerate(table.columns):
        if "/" in str(name):
            new = name.replace("/", "_")
            while new in names:
                new += "_"
            names[place] = new
            warn(f"The column {name!r} of {path} is written as {new!r}, without the slash.")
    return table.set_axis(names, axis=1)


def mark_as_anndata(root: Any) -> None:
    root.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
    if "raw" in root:
        root["raw"].attrs.update({"encoding-type": "raw", "encoding-version": "0.1.0"})


def _mark_as_matrix(root: Any, path: str, matrix: Any) -> None:
    """Old layouts lack these attributes."""
    root[path].attrs.update(encoding_of(getattr(matrix, "format", None), matrix.shape))


def write_element(writer: Writer, path: str, value: Any, options: dict[str, Any]) -> None:
    if isinstance(value, View | Blocks):
        write_blocks(writer, path, value.blocks(), value.shape, options)
    elif is_on_disk(value):
        copy_element(writer, path, getattr(value, "group", value), options)
        writer.start(_mark_as_matrix, path, value)
    else:
        writer.start(write_in_place, path, value, options)


# Copies some cells and genes of an h5ad file or a zarr store, a block at a time.


Masks = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Subset:
    """Masks of what is kept."""

    cells: np.ndarray
    genes: np.ndarray
    #: None keeps all genes of `raw`.
    raw_genes: np.ndarray | None


def write_subset(root: Any, subset: Subset, path: Path, replaced: dict[str, Any]) -> None:
    """`replaced` has new values for elements, by their paths."""
    aligned = dict(_aligned_elements(root, subset))
    with writing(path) as writer:
        copy_element(writer, "", root, {}, leave_out={*aligned, *replaced})
        for name, value in replaced.items():
            writer.start(write_in_place, name, value, {})
        for name, masks in aligned.items():
            _write_part(writer, name, root[name], masks)


def _aligned_elements(root: Any, subset: Subset) -> Iterator[tuple[str, Masks]]:
    """The paths of those that follow the cells or genes, with a mask for each such axis."""
    cells, genes = subset.cells, subset.genes
    of_raw = () if subset.raw_genes is None else (subset.raw_genes,)
    elements = {"X": (cells, genes), "obs": (cells,), "var": (genes,)}
    mappings = {"layers": (cells, genes), "obsm": (cells,), "varm": (genes,)}
    mappings |= {"obsp": (cells, cells), "varp": (genes, genes)}
    if hasattr(root.get("raw"), "keys"):
        elements |= {"raw/X": (cells, *of_raw), "raw/var": of_raw}
        mappings |= {"raw/varm": of_raw}
    for mapping, masks in mappings.items():
        elements |= {f"{mapping}/{name}": masks for name in root.get(mapping, ())}
    for name, masks in elements.items():
        if masks and name in root and root[name].attrs.get("encoding-type") != "null":
            yield name, masks


def _write_part(writer: Writer, name: str, element: Any, masks: Masks) -> None:
    encoding = element.attrs.get("encoding-type")
    if encoding in ("csr_matrix", "csc_matrix"):
        _write_sparse(writer, name, element, masks, encoding.removesuffix("_matrix"))
    elif not hasattr(element, "keys") and element.dtype.kind in "biufc":
        shape = (*(int(mask.sum()) for mask in masks), *element.shape[len(masks) :])
        write_blocks(writer, name, _dense_blocks(element, masks), shape, _compression_of(element))
    else:
        with reading():
            value = read_elem(element)
        writer.start(write_in_place, name, _part_of(value, masks), {})


def _part_of(value: Any, masks: Masks) -> Any:
    return value[masks[0]] if len(masks) == 1 or masks[1].all() else value[masks[0]][:, masks[1]]


def _dense_blocks(array: Any, masks: Masks) -> Iterator[np.ndarray]:
    row_bytes = max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1)
    for rows in slices_of(array.shape[0], Budget.current().block // row_bytes):
        with reading():
            block = array[rows]
        yield _part_of(block, (masks[0][rows], *masks[1:]))


def _write_sparse(writer: Writer, name: str, group: Any, masks: Masks, layout: str) -> None:
    """A CSC matrix is written as the CSR matrix of its transpose, which has the same arrays."""
    both = masks if len(masks) == 2 else (masks[0], np.ones(group.attrs["shape"][1], bool))
    major, minor = both if layout == "csr" else both[::-1]
    values, indices = group["data"], group["indices"]
    with reading():
        offsets = group["indptr"][:].astype(np.int64)

    def compute() -> Iterator[Any]:
        costs = np.diff(offsets) * (values.dtype.itemsize + indices.dtype.itemsize)
        for rows in slices_within(costs, Budget.current().block):
            entries = slice(offsets[rows.start], offsets[rows.stop])
            own = offsets[rows.start : rows.stop + 1] - entries.start
            with reading():
                arrays = values[entries], indices[entries], own
                block = scipy.sparse.csr_matrix(arrays, (len(own) - 1, len(minor)))
            yield _part_of(block, (major[rows], minor))

    write_blocks(
        writer, name, compute(), (int(major.sum()), int(minor.sum())), _compression_of(values)
    )
    encoding = encoding_of(layout, (int(both[0].sum()), int(both[1].sum())))
    writer.start(lambda root: root[name].attrs.update(encoding))


def _compression_of(array: Any) -> dict[str, Any]:
    """That of an HDF5 dataset. A zarr store is always compressed."""
    kind = getattr(array, "compression", None)
    return {"compression": kind} if kind in ("gzip", "lzf") else {}
