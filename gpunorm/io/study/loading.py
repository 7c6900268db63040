"""Reads one sample of a study: first its names alone, and later its matrix."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from anndata.io import read_elem

from gpunorm.base.errors import InputError, listed
from gpunorm.base.slices import slices_of
from gpunorm.io.opening import opened_anndata
from gpunorm.io.readers.assembly import BLOCK_ENTRIES, compact, sparse_rows
from gpunorm.io.readers.formats import READERS, explaining_failure, read_with_notes, reader_for
from gpunorm.matrix.disk.elements import is_sparse_on_disk
from gpunorm.matrix.disk.structure import checked_offsets
from gpunorm.matrix.structure import check_indices

NATIVE = ("h5ad", "zarr")
RAW = "raw/X"


@dataclass(frozen=True)
class Outline:
    """All that is kept of a sample until its matrix is read."""

    obs: pd.DataFrame
    var: pd.DataFrame
    obsm: dict[str, np.ndarray]
    #: The paths of its other elements, such as "layers/spliced".
    others: list[str]
    notes: list[str]


@dataclass(frozen=True)
class SampleFile:
    path: Path
    kind: str
    #: Those of `read` that apply to its format.
    options: Mapping[str, Any]

    @classmethod
    def at(cls, path: Path, options: Mapping[str, Any]) -> "SampleFile":
        with naming(path):
            kind = reader_for(path)[1]
        taken = signature(READERS[kind]).parameters
        return cls(path, kind, {name: value for name, value in options.items() if name in taken})

    def outline(self, element: str) -> Outline:
        with self.opened(element, names_only=True) as (adata, root, notes):
            matrix, var = matrix_of(adata, self.place_of(element))
            if is_sparse_on_disk(matrix):
                checked_offsets(matrix.group, indices=False)
            holder = {name: getattr(adata, name) for name in ("obsm", "varm", "obsp", "varp")}
            holder = {name: root.get(name, {}) for name in holder} if root else holder
            obsm = {name: _array(holder["obsm"][name]) for name in holder["obsm"]}
            others = ["X"] * (adata.X is not None) + [RAW] * (adata.raw is not None)
            others += [f"layers/{name}" for name in adata.layers if name is not None]
            others += [f"{place}/{name}" for place, names in holder.items() for name in names]
            others.remove(self.place_of(element))
            arrays = {name: array for name, array in obsm.items() if array is not None}
            return Outline(adata.obs, var, arrays, others, notes)

    def place_of(self, element: str) -> str:
        """A format without layers or `raw` has its counts in X."""
        has_it = self.kind in NATIVE or (self.kind == "loom" and element != RAW)
        return element if has_it else "X"

    @contextmanager
    def opened(
        self, element: str, names_only: bool = False
    ) -> Iterator[tuple[AnnData, Any, list[str]]]:
        """Also the open file, where the AnnData is only a part of it; and the reader's notes."""
        with naming(self.path), explaining_failure(self.path, self.kind):
            if self.kind in NATIVE:
                with opened_anndata(self.path, self.kind) as found:
                    yield found.adata, found.root if found.is_partial else None, []
                return
            is_quick = names_only and "names_only" in signature(READERS[self.kind]).parameters
            reading = read_with_notes(self.path, **self.options, names_only=is_quick or None)
            yield reading.adata, None, reading.notes[1:]


def matrix_of(adata: AnnData, element: str) -> tuple[Any, pd.DataFrame]:
    """With the table of its genes."""
    if element == RAW:
        if adata.raw is None:
            raise InputError("--raw was given, but the file has no raw.X.")
        return adata.raw.X, adata.raw.var
    if element == "X":
        if adata.X is None:
            raise InputError("X is empty.")
        return adata.X, adata.var
    if (name := element.removeprefix("layers/")) not in adata.layers:
        layers = listed(filter(None, adata.layers))
        raise InputError(f"There is no layer {name!r}. The layers are: {layers}.")
    return adata.layers[name], adata.var


def in_memory(matrix: Any) -> sp.csr_matrix:
    """As float32, unless that would round a value."""
    matrix = matrix.to_memory() if is_sparse_on_disk(matrix) else matrix
    if not sp.issparse(matrix):
        rows = slices_of(matrix.shape[0], max(BLOCK_ENTRIES // matrix.shape[1], 1))
        return sparse_rows(matrix[part] for part in rows)
    if matrix.format == "csc":
        check_indices(matrix.indices, matrix.shape[0], "row")
    matrix = sp.csr_matrix(matrix)
    check_indices(matrix.indices, matrix.shape[1], "column")
    matrix.data = compact(matrix.data)
    return matrix


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Among hundreds of files, an error must say which one it is about."""
    try:
        yield
    except InputError as error:
        if str(path) in str(error):
            raise
        raise type(error)(f"In {path}: {error}") from error


def _array(element: Any) -> np.ndarray | None:
    if getattr(element, "ndim", 0) != 2 or not hasattr(element, "dtype") or sp.issparse(element):
        return None
    return element if isinstance(element, np.ndarray) else read_elem(element)


def sharing_text(var: pd.DataFrame) -> pd.DataFrame:
    """Hundreds of samples list the same genes, whose names should be in memory once."""

    def shared(values: Any) -> np.ndarray:
        each = [sys.intern(value) if type(value) is str else value for value in values.tolist()]
        return np.array(each, object)

    index = pd.Index(shared(var.index.astype(str)), object)
    return pd.DataFrame(
        {
            name: pd.Series(shared(column), index, object)
            if column.dtype.kind == "O"
            else column.set_axis(index)
            for name, column in var.items()
        },
        index,
    )
