"""Writes the input, with a command's changes, as an h5ad file or a zarr store."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anndata
import h5py
import pandas as pd
import zarr

from gpunorm.base.errors import warn
from gpunorm.base.progress import step
from gpunorm.base.settings import ThreadPool
from gpunorm.io import copying
from gpunorm.io.copying import copy_element, make_room, write_in_place
from gpunorm.io.h5ad import Input
from gpunorm.io.slots import MAPPINGS, TABLES, Snapshot, elements_of
from gpunorm.matrix import View
from gpunorm.matrix.disk.files import is_on_disk, settling_zarr
from gpunorm.matrix.disk.writing import Writer, encoding_of, hdf5_writer, write_blocks
from gpunorm.matrix.subset import Subset


@dataclass
class Arrangement:
    """Changes to where a file's matrices lie, which the AnnData in memory does not show."""

    #: From the input's paths to the output's. They are moved in this order.
    moved: dict[str, str] = field(default_factory=dict)
    #: Further elements, by their paths.
    added: dict[str, Any] = field(default_factory=dict)


@step("Writing")
def save(
    source: Input,
    before: Snapshot,
    layout: Arrangement,
    path: Path,
    compression: str | None,
    duplicate: copying.Duplicate | None,
) -> None:
    """Writes the input with all that has changed since `before`."""
    options = {"compression": compression} if compression else {}
    if not source.is_partial:
        elements = elements_of(source.adata)
        for old, new in layout.moved.items():
            elements[new] = elements.pop(old)
        _write_whole(path, elements | layout.added, source.root or (), options)
        return
    changed, removed = before.changed(source.adata) | layout.added, before.removed(source.adata)
    is_copied, written = duplicate is not None and not source.filtered, set()
    if duplicate is not None:
        duplicate.finish(path)
        written = duplicate.added
        changed = {n: value for n, value in changed.items() if n not in written or n in source.root}
    with writing(path) as writer:
        if not is_copied:
            replaced = {*changed, *removed} - layout.moved.keys()
            copy_element(writer, "", source.root, options, leave_out={*replaced, *source.filtered})
            for name, value in source.filtered.items():
                if name not in replaced and name not in written:
                    write_element(writer, name, value, options)
        for old, new in layout.moved.items():
            writer.start(_move, old, new)
        for name in *removed, *changed:
            writer.start(make_room, name)
        for name, value in changed.items():
            write_element(writer, name, value, options)
        writer.start(_list_columns, source.adata)


def save_results(
    adata: anndata.AnnData, results: dict[str, Any], path: Path, compression: str | None
) -> None:
    """Writes the tables of cells and genes, and the other results by their paths."""
    options = {"compression": compression} if compression else {}
    elements: dict[str, Any] = {table: getattr(adata, table) for table in TABLES}
    elements |= {mapping: {} for mapping in MAPPINGS}
    elements |= {name: each for name, each in results.items() if name.split("/")[0] not in TABLES}
    _write_whole(path, elements, (), options)


@contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """Creates the h5ad file or zarr store, or adds to it; or a modality, as in a.h5mu/mod/rna."""
    # An input with nullable strings shows that its owner's anndata can read them.
    with anndata.settings.override(allow_write_nullable_strings=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Consolidated metadata|[Zz]arr [Vv]3|autoshard)")
        file = path.parent.parent if path.parent.parent.is_file() else path
        if file.suffix.lower() != ".zarr":
            with hdf5_writer(file, "/" if file == path else f"mod/{path.name}") as writer:
                if file != path:
                    writer.start(h5py.Group.clear)  # of what has held its place
                yield writer
            return
        version = getattr(anndata.settings, "zarr_write_format", 3)  # anndata 0.14 writes only 3
        layout = {} if path.exists() else {"zarr_format": version}
        root = zarr.open_group(path, mode="a", use_consolidated=False, **layout)
        with settling_zarr(), ThreadPool(1) as pool:
            yield (writer := Writer(pool, root))
            writer.wait()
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


def _write_whole(path: Path, elements: dict[str, Any], root: Any, options: dict[str, Any]) -> None:
    """Writes an AnnData of these elements, and of any others that lie in an input's `root`."""
    with writing(path) as writer:
        for name, value in elements.items():
            value = _without_slashes(value, name) if isinstance(value, pd.DataFrame) else value
            write_element(writer, name, value, options)
        for name in root:
            if name not in elements and name.partition(".")[0] != "raw":
                copy_element(writer, name, root[name], options)
        writer.start(mark_as_anndata)


def _without_slashes(table: pd.DataFrame, path: str) -> pd.DataFrame:
    """Renames the columns with a slash, which old files have but anndata no longer writes."""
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


def write_element(writer: Writer, path: str, value: Any, options: dict[str, Any]) -> None:
    if isinstance(value, View | Subset):
        blocks, options = copying.blocks_to_write(value, options)
        write_blocks(writer, path, blocks, value.shape, options)
    elif is_on_disk(value):
        copy_element(writer, path, getattr(value, "group", value), options)
        encoding = encoding_of(getattr(value, "format", None), value.shape)  # old layouts lack it
        writer.start(copying.write_attributes, path, encoding)
    elif isinstance(value, pd.DataFrame):
        writer.start(_write_table, path, value, options)
    else:
        writer.start(write_in_place, path, value, options)


def _write_table(root: Any, path: str, table: pd.DataFrame, options: dict[str, Any]) -> None:
    """A column with a slash, which anndata reads but may not write, stays as the input had it."""
    nested = [name for name in table if "/" in str(name)]
    write_in_place(root, path, table.drop(columns=nested) if nested else table, options)
    for name in nested:
        root.require_group(f"{path}/{name}".rpartition("/")[0])
        write_in_place(root, f"{path}/{name}", table[name].values, options)
        root[path].attrs["column-order"] = list(table)
