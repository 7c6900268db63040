"""Opens the input of a command."""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anndata
import h5py
import zarr
from anndata.io import read_elem, sparse_dataset

from gpunorm.counts.disk.structure import check_all_stored
from gpunorm.errors import InputError
from gpunorm.reading import format_of, read_with_notes
from gpunorm.reading.native import read_zarr, with_names
from gpunorm.settings import settings

READING_OPTIONS = ("genome", "feature_types", "cells_in_rows", "annotation")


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

    def announce(self, path: Path) -> None:
        print(f"Read {self.adata.n_obs:,} cells x {self.adata.n_vars:,} genes from {path}")
        for note in self.notes:
            print(f"  {note}")


def with_settings(arguments: argparse.Namespace) -> AbstractContextManager[None]:
    options = {name: getattr(arguments, name) for name in ("memory", "gpu_memory", "assume_counts")}
    # The output's disk is the one that is known to be meant for data of this size.
    scratch = arguments.scratch or settings.scratch or arguments.output.resolve().parent
    given = {name: value for name, value in options.items() if value is not None}
    return settings.override(scratch=scratch, **given)


@contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[Input]:
    path, kind = arguments.input, format_of(arguments.input)
    options = {name: getattr(arguments, name) for name in READING_OPTIONS}
    # With an option, the reader says that it does not apply.
    if kind not in ("h5ad", "zarr") or any(
        value not in (None, False) for value in options.values()
    ):
        reading = read_with_notes(path, **options)
        yield Input(reading.adata, notes=reading.notes)
        return
    with opened_anndata(path, kind) as found:
        counts = f"layers/{arguments.layer}" if arguments.layer else "X"
        check_all_stored(found.root, read_later=["raw/X" if arguments.raw else counts])
        yield found


@contextmanager
def opened_anndata(path: Path, kind: str) -> Iterator[Input]:
    with ExitStack() as files:
        with _reading(path):
            found = _open_anndata(path, kind, files)
        yield found


def raw_of(adata: anndata.AnnData) -> Any:
    if adata.raw is None:
        raise InputError("--raw was given, but the file has no raw.X.")
    return adata.raw


def raw_as_counts(adata: anndata.AnnData) -> anndata.AnnData:
    return anndata.AnnData(raw_of(adata).X, obs=adata.obs, var=adata.raw.var)


def _open_anndata(path: Path, kind: str, files: ExitStack) -> Input:
    # By absolute path, which Dask's workers open again from their own folders.
    if kind == "zarr":
        root = zarr.open_group(path.absolute(), mode="r", use_consolidated=False)
    else:
        root = files.enter_context(h5py.File(path.absolute()))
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
