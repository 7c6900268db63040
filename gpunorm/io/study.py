"""Joins the samples of a study: in memory, or in a file without holding more than a sample."""

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from anndata.io import read_elem
from anndata.utils import make_index_unique

from gpunorm.base import __version__
from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.progress import progress
from gpunorm.base.slices import slices_of
from gpunorm.io.gene_names import GeneList, Matching, gene_list, match, renumbered
from gpunorm.io.h5ad import opened_anndata
from gpunorm.io.inputs import BLOCK_ENTRIES, compact, sparse_rows
from gpunorm.io.read import READERS, explaining_failure, read_with_notes, reader_for
from gpunorm.io.samples import SAMPLE, Found, Sample
from gpunorm.io.stamps import stamp_samples
from gpunorm.io.write import mark_as_anndata, write_element, writing
from gpunorm.matrix.checks.structure import check_indices
from gpunorm.matrix.disk.files import checked_offsets, is_sparse_on_disk
from gpunorm.matrix.disk.writing import write_blocks

NATIVE = ("h5ad", "zarr")
RAW = "raw/X"
#: A check takes a sample's file, its AnnData, the place of its counts, and those in memory.
Check: TypeAlias = Callable[[Path, AnnData, str, sp.csr_matrix], None]
#: The column of `var` that is True for the genes that every sample measured.
MEASURED = "measured_in_all"


def read_study(found: Found, options: Mapping[str, Any]) -> AnnData:
    """Join the samples in memory, with the layers and the `raw` that all of them have."""
    study = Study(found, options)
    adata = AnnData(study.stacked(), study.obs, study.var, study.uns, obsm=study.obsm)
    adata.varm.update(study.varm)
    left_out = []
    for name, in_all in study.others.items():
        if in_all and name.startswith("layers/"):
            adata.layers[name.removeprefix("layers/")] = study.stacked(name)
        elif in_all and name == RAW:
            raw = Study(found, options, RAW)
            adata.raw = AnnData(raw.stacked(), study.obs[[]], raw.var)
        else:
            left_out.append(name)
    lost = [note for note in study.notes if "added up" in note or note in found.notes]
    lost += [f"left out of the joined samples: {', '.join(left_out)}"] * bool(left_out)
    for note in filter(None, [study.difference, *lost]):
        warn(note)
    return adata


def write_study(study: "Study", path: Path, check: Check) -> None:
    """Join the samples in a file, one at a time. Their counts become its X, as float32."""
    blocks = (block.astype(np.float32, copy=False) for block in study.blocks(check=check))
    with writing(path) as writer:
        for name in "obs", "var", "obsm", "varm", "uns":
            write_element(writer, name, getattr(study, name), {})
        write_blocks(writer, "X", blocks, study.shape, {})
        writer.start(mark_as_anndata)


@dataclass(frozen=True)
class Outline:
    """All that is kept of a sample until its matrix is read."""

    obs: pd.DataFrame
    var: pd.DataFrame
    obsm: dict[str, np.ndarray]
    #: The paths of its other elements, such as "layers/spliced".
    others: list[str]
    notes: list[str]


class Study:
    """The samples' joined tables, and their matrix a sample at a time.

    Making one checks every file's names and layout, and reads no large matrix.
    """

    def __init__(self, found: Found, options: Mapping[str, Any], element: str = "X") -> None:
        self.samples, self.element, self._context = found.samples, element, found.context
        self.notes = list(found.notes)
        #: This says how the gene lists differ, if they do.
        self.difference = ""
        with self._in_context():
            self._files = [SampleFile.at(sample.path, options) for sample in self.samples]
            taken = {name for file in self._files for name in file.options}
            for name, value in options.items():
                if value not in (None, False) and name not in taken:
                    option = f"`{name}` (--{name.replace('_', '-')})"
                    raise InputError(f"{option} does not apply to the format of any sample.")
            outlines, lists = self._outlines()
            self._matching = match(lists, [sample.path for sample in self.samples])
            self._join_tables(outlines)

    def _outlines(self) -> tuple[list[Outline], list[GeneList]]:
        outlines: list[Outline] = []
        lists: list[GeneList] = []
        last = None
        with progress("Checking", len(self._files), "samples") as advance:
            for file in self._files:
                outline = file.outline(self.element)
                if not (len(outline.obs) and len(outline.var)):
                    raise InputError(f"{file.path} holds no cells, or no genes.")
                if not outline.var.equals(last):
                    last, var = outline.var, sharing_text(outline.var)
                    genes = gene_list(var)
                outlines.append(replace(outline, var=var))
                lists.append(genes)
                advance(1)
        return outlines, lists

    def _join_tables(self, outlines: list[Outline]) -> None:
        tables = [outline.var for outline in outlines]
        measured = measured_genes(tables, self._matching)
        self._describe_genes(measured)
        self.obs = joined_obs(self.samples, [outline.obs for outline in outlines], self.notes)
        self.var = joined_var(tables, self._matching, np.asarray(measured.all(axis=1)), self.notes)
        self.varm = {} if measured.all() else {"measured": measured}
        self.obsm = {
            name: np.concatenate([outline.obsm[name] for outline in outlines])
            for name in outlines[0].obsm
            if len({getattr(each.obsm.get(name), "shape", ())[1:] for each in outlines}) == 1
        }
        self._lengths = [len(outline.obs) for outline in outlines]
        stamp_samples(self.obs, self._lengths)
        others = Counter(name for outline in outlines for name in outline.others)
        #: The samples' other elements, and whether all have each.
        self.others = {
            name: n == len(outlines)
            for name, n in others.items()
            if name.removeprefix("obsm/") not in self.obsm or not name.startswith("obsm/")
        }
        notes = Counter(note for outline in outlines for note in outline.notes)
        self.notes += [f"{note}, in {n:,} of the samples" for note, n in notes.items()]

    def _describe_genes(self, measured: np.ndarray) -> None:
        n_genes, n_shared = measured.sum(axis=0), measured.all(axis=1).sum()
        # The genes that a sample alone lacks are those that leaving it out would bring back.
        costs = (~measured[measured.sum(axis=1) == len(self.samples) - 1]).sum(axis=0)
        worst = self.samples[np.lexsort((n_genes, -costs))[0]]
        if n_shared == 0:
            raise InputError(f"No gene is in all samples. Leave some out, first {worst.path}.")
        if n_shared < len(measured):
            lengths = " to ".join(f"{n:,}" for n in sorted({n_genes.min(), n_genes.max()}))
            self.difference = (
                f"The gene lists differ: the samples have {lengths} genes, "
                f"{len(measured):,} are in any, and {n_shared:,} are in all"
                + f" ({costs.max():,} more without {worst.name})" * bool(costs.max())
                + f'. Only those, marked in var["{MEASURED}"], enter estimates.'
            )
        pairs = zip(self.samples, self._matching.columns, strict=True)
        if names := [sample.name for sample, at in pairs if np.bincount(at).max() > 1]:
            some = listed(names, 5)
            self.notes.append(f"added up the counts of genes that no id tells apart, in {some}")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.obs), len(self.var)

    @property
    def uns(self) -> dict[str, Any]:
        record = {
            "samples": np.array([sample.name for sample in self.samples], object),
            "paths": np.array([str(sample.path) for sample in self.samples], object),
            "matched_by": "id" if self._matching.by_id else "name",
            "version": __version__,
        }
        return {"gpunorm": {"study": record}}

    def blocks(self, element: str | None = None, check: Check | None = None) -> Iterator[Any]:
        """Yield each sample's matrix over all genes. `element` may name a further layer."""
        seen: dict[bytes, Path] = {}
        with self._in_context(), progress("Joining", len(self._files), "samples") as advance:
            for number, file in enumerate(self._files):
                block = self._block(number, element or self.element, check)
                first = seen.setdefault(_fingerprint(block), file.path)
                if first is not file.path and element is None and block.nnz:
                    raise InputError(
                        f"{first} and {file.path} hold the same counts. Give each sample once."
                    )
                yield block
                advance(1)

    def stacked(self, element: str | None = None) -> sp.csr_matrix:
        return sp.vstack(list(self.blocks(element)), format="csr")

    def _block(self, number: int, element: str, check: Check | None) -> sp.csr_matrix:
        file, columns = self._files[number], self._matching.columns[number]
        with file.opened(element) as (adata, _, _):
            matrix = in_memory(matrix_of(adata, place := file.place_of(element))[0])
            if matrix.shape != (self._lengths[number], len(columns)):
                raise InputError("The matrix does not have a row for each cell and gene it names.")
            if check is not None:
                check(file.path, adata, place, matrix)
        return renumbered(matrix, columns, self.shape[1])

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise type(error)(f"{self._context}{error}") from error.__cause__


def _fingerprint(block: sp.csr_matrix) -> bytes:
    """A hash that is the same for a copy in another format, or with cells renamed or reordered."""
    weights = np.random.default_rng(0).random(block.shape[1]).astype(block.dtype)
    return hashlib.sha256(np.sort(block @ weights).tobytes()).digest()


# One sample, of which first the names alone are read, and later the matrix.


@dataclass(frozen=True)
class SampleFile:
    path: Path
    kind: str
    #: The options of `gn.read` that apply to its format.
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
        """Where an element lies in this file. A format without layers or `raw` has only X."""
        has_it = self.kind in NATIVE or (self.kind == "loom" and element != RAW)
        return element if has_it else "X"

    @contextmanager
    def opened(
        self, element: str, names_only: bool = False
    ) -> Iterator[tuple[AnnData, Any, list[str]]]:
        """Yield the AnnData, the open file if that holds more, and the reader's notes."""
        with naming(self.path), explaining_failure(self.path, self.kind):
            if self.kind in NATIVE:
                with opened_anndata(self.path, self.kind) as found:
                    yield found.adata, found.root if found.is_partial else None, []
                return
            is_quick = names_only and "names_only" in signature(READERS[self.kind]).parameters
            reading = read_with_notes(self.path, **self.options, names_only=is_quick or None)
            yield reading.adata, None, reading.notes[1:]


def matrix_of(adata: AnnData, element: str) -> tuple[Any, pd.DataFrame]:
    """The matrix at a path such as "layers/counts", and the table of its genes."""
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
    """A matrix as checked CSR in memory, and as float32 unless that would round a value."""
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
    """Add the path to an error, which among hundreds of files must say which one it is about."""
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
    """A copy whose strings are shared, since hundreds of samples list the same genes."""

    def shared(values: Any) -> np.ndarray:
        each = [sys.intern(value) if type(value) is str else value for value in values.tolist()]
        return np.array(each, object)

    index = pd.Index(shared(var.index.astype(str)), object)
    columns = dict(var.set_axis(index).items())
    for name, column in columns.items():
        if column.dtype.kind == "O":
            columns[name] = pd.Series(shared(column), index, object)
    return pd.DataFrame(columns, index)


# The joined tables of cells and of genes.


def joined_obs(
    samples: Sequence[Sample], tables: Sequence[pd.DataFrame], notes: list[str]
) -> pd.DataFrame:
    """All cells' annotation, with their samples and the columns of the sample sheet."""
    codes = np.repeat(np.arange(len(samples)), [len(table) for table in tables])
    names = [sample.name for sample in samples]
    own = {
        heading: _joined([table.get(heading) for table in tables], list(map(len, tables)))
        for heading in dict.fromkeys(heading for table in tables for heading in table)
    }
    ours = {SAMPLE: pd.Series(pd.Categorical.from_codes(codes, names))}
    for heading in dict.fromkeys(heading for sample in samples for heading in sample.facts):
        facts = storable(pd.Series([sample.facts.get(heading) for sample in samples], dtype=object))
        ours[heading] = facts.take(codes).reset_index(drop=True)
    cells = pd.Index(np.concatenate([table.index.astype(str) for table in tables]), object)
    if not cells.is_unique:
        ours.setdefault("original_name", pd.Series(cells, dtype=object))
        renamed = [f"{cell}_{names[code]}" for cell, code in zip(cells, codes, strict=True)]
        cells = make_index_unique(pd.Index(renamed, object))
        notes.append("some cells have the same name, so every cell's name got its sample's")
    for heading in [heading for heading in own if heading in ours]:
        column = own.pop(heading)
        if not column.astype(object).equals(ours[heading].astype(object)):
            new = f"{heading}_in_file"
            while new in own or new in ours:
                new += "_"
            own[new] = column
            notes.append(f"the files' own column {heading!r} is kept as {new!r}")
    return pd.DataFrame(ours | own).set_axis(cells)


def _joined(parts: list[pd.Series | None], lengths: list[int]) -> pd.Series:
    """Join one column of all samples, with missing values for a sample that lacks it."""
    if all(part is not None and part.dtype == getattr(parts[0], "dtype", None) for part in parts):
        column = pd.concat(parts, ignore_index=True)
        return storable(column) if column.dtype == object else column
    values = [
        np.full(length, None) if part is None else part.to_numpy(object)
        for part, length in zip(parts, lengths, strict=True)
    ]
    return storable(pd.Series(np.concatenate(values), dtype=object))


def storable(column: pd.Series) -> pd.Series:
    """Convert a column of objects to a type that a file can hold, with its missing values."""
    kind, is_whole = pd.api.types.infer_dtype(column.dropna()), column.notna().all()
    if kind == "boolean":
        return column.astype(bool if is_whole else "boolean")
    if kind == "integer":
        return column.astype("int64" if is_whole else "Int64")
    if kind in ("floating", "mixed-integer-float"):
        return pd.to_numeric(column.where(column.notna(), np.nan))
    return column.map(str, na_action="ignore").astype(object).astype("category")


def measured_genes(tables: Sequence[pd.DataFrame], matching: Matching) -> np.ndarray:
    """The genes x samples mask of what was measured. A joined input has such a mask of its own."""
    measured = np.zeros((len(matching.names), len(tables)), bool)
    for sample, (table, columns) in enumerate(zip(tables, matching.columns, strict=True)):
        measured[columns, sample] = table[MEASURED].to_numpy(bool) if MEASURED in table else True
    return measured


def joined_var(
    tables: Sequence[pd.DataFrame], matching: Matching, in_all: np.ndarray, notes: list[str]
) -> pd.DataFrame:
    """All genes' annotation: the columns on which the samples agree, unlike their statistics."""
    names = pd.Index(matching.names, object)
    distinct = {id(table): (table, at) for table, at in zip(tables, matching.columns, strict=True)}
    var = pd.DataFrame(index=pd.RangeIndex(len(names)))
    headings = dict.fromkeys(heading for table in tables for heading in table)
    differing = []
    for heading in (each for each in headings if each not in ("original_name", MEASURED)):
        values, agree = _merged(heading, list(distinct.values()), len(names))
        if heading == "spike_in":
            var[heading] = values == True  # noqa: E712
        elif agree or heading.startswith(("feature_", "gene_ids", "genome")):
            var[heading] = storable(pd.Series(values, dtype=object))
        else:
            differing.append(heading)
    if differing:
        notes.append(f"left out of var, since the samples differ in them: {', '.join(differing)}")
    if matching.by_id and matching.ids != matching.names:
        var["gene_ids"] = pd.Series([each or "" for each in matching.ids], dtype=object)
    # Scaling by spike-ins must not take one that a sample lacks for a zero.
    spike_ins = np.asarray(var.get("spike_in", names.str.match(r"(.+_)?ERCC[-._]\d{5}")), bool)
    if (spike_ins & ~in_all).any():
        var["spike_in"] = spike_ins & in_all
    if not names.is_unique:
        var["original_name"], names = names, make_index_unique(names)
    return var.assign(**{MEASURED: in_all}).set_axis(names)


def _merged(
    heading: str, tables: list[tuple[pd.DataFrame, np.ndarray]], n_genes: int
) -> tuple[Any, bool]:
    """Each gene's first value in a column, and whether all other samples agree with it."""
    values, is_set, agree = np.full(n_genes, None), np.zeros(n_genes, bool), True
    for table, columns in tables:
        if heading in table:
            given = table[heading].notna().to_numpy()
            own, at = table[heading].to_numpy(object)[given], columns[given]
            values[at[~is_set[at]]] = own[~is_set[at]]
            is_set[at] = True
            agree = agree and bool((values[at] == own).all())
    return values, agree
