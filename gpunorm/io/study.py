"""Joins the samples of a study: in memory, or in a file while holding only a few of them."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from anndata.io import read_elem
from anndata.utils import make_index_unique

from gpunorm.base import __version__
from gpunorm.base.errors import InputError, listed
from gpunorm.base.progress import progress
from gpunorm.device import slices_of
from gpunorm.device.base import ahead, background
from gpunorm.io.forms import Sketch, without_other_forms
from gpunorm.io.gene_names import Matching, gene_list, match, renumbered
from gpunorm.io.h5ad import Input, opened_anndata
from gpunorm.io.inputs import BLOCK_ENTRIES, compact, sparse_rows, watched
from gpunorm.io.output import write_through
from gpunorm.io.read import READERS, explaining_failure, read_with_notes, reader_for
from gpunorm.io.samples import SAMPLE, Found, Sample, without_side_tables
from gpunorm.io.slots import stamp_samples
from gpunorm.io.write import mark_as_anndata, write_element, writing
from gpunorm.matrix.checks.structure import check_indices
from gpunorm.matrix.disk.budget import Budget, free_scratch_bytes
from gpunorm.matrix.disk.files import checked_offsets, is_sparse_on_disk
from gpunorm.matrix.disk.packed import PackedRows
from gpunorm.matrix.disk.source import as_stored
from gpunorm.matrix.disk.writing import write_blocks
from gpunorm.matrix.rows import value_dtype

NATIVE = ("h5ad", "zarr")
RAW = "raw/X"
#: A check takes a sample, the place of its counts, and those in memory.
Check: TypeAlias = Callable[["SampleFile", str, sp.csr_matrix], None]
#: Up to so many counts of a study's tables stay in memory, rather than be parsed a second time.
MOST_KEPT = 4 * BLOCK_ENTRIES
#: The column of `var` that is True for the genes that every sample measured.
MEASURED = "measured_in_all"
TYPES = "feature_types"
Result = TypeVar("Result")


def joined(
    found: Found,
    options: Mapping[str, Any],
    element: str,
    all_genes: bool,
    join: Callable[["Study"], Result],
) -> tuple["Study", Result]:
    """Calls `join`, which reads the counts; and again if some samples prove forms of others."""

    def genes_of(path: Path) -> list[str]:
        var = SampleFile(path, options, element).var
        return [*var.index, *var.select_dtypes(exclude=["number", "bool"]).astype(str).values.flat]

    try:
        found = without_side_tables(found, genes_of)
        while True:
            result = join(study := Study(found, options, element, all_genes))
            if (found := without_other_forms(found, study.sketches)) is study.found:
                return study, result
            del result
    except InputError as error:
        raise type(error)(f"{found.context}{error}") from error.__cause__


def element_named(layer: str | None, use_raw: bool) -> str:
    """The path in a file of the counts that these options name."""
    if layer and use_raw:
        raise InputError("Give `layer` or `use_raw`, not both.")
    return RAW if use_raw else f"layers/{layer}" if layer else "X"


def write_study(study: "Study", path: Path, check: Check) -> PackedRows:
    """Join the samples in a file, one at a time. Their counts become its X, as float32.

    Counts that will not fit the memory are also packed, so that the file need not be read again.
    """
    packed = PackedRows(np.dtype(np.float32), n_cells := len(study.obs), 0)

    def blocks() -> Iterator[sp.csr_matrix]:
        n_rows, n_bytes, fitting = 0, 0, Budget.current().kept
        for block in study.blocks(study.element, check):
            yield (block := block.astype(np.float32, copy=False))
            # Values that are not counts hardly shrink. The output can take twice the size.
            is_worth_it = len(packed) == n_rows and packed.n_bytes <= n_bytes / 2
            n_rows, n_bytes = n_rows + block.shape[0], n_bytes + 8 * block.nnz
            if is_worth_it and fitting < n_bytes * n_cells / n_rows < free_scratch_bytes() / 2:
                packed.append(block.data, block.indices, block.indptr[:-1], block.indptr[1:])
                flusher.submit(write_through, path)

    with writing(path) as writer, background() as flusher:
        for name in "obs", "var", "obsm", "varm", "uns":
            write_element(writer, name, getattr(study, name), {})
        write_blocks(writer, "X", blocks(), (n_cells, len(study.var)), {})
        writer.start(mark_as_anndata)
    return packed


class Study:
    """The samples' joined tables, and their matrix a sample at a time.

    Making one checks every file's names and layout, and reads no large matrix.
    """

    def __init__(
        self, found: Found, options: Mapping[str, Any], element: str, all_genes: bool
    ) -> None:
        self.found, self.samples = found, found.samples
        self.element, self.all_genes = element, all_genes
        #: How the samples were joined, and what the user must know to be left out or merged.
        self.notes: list[str] = []
        self.losses = list(found.notes)
        #: These are made as the first matrix is joined.
        self.sketches: list[Sketch] = []
        self._files: list[SampleFile] = []
        paths, lists, last = [sample.path for sample in self.samples], [], None
        with progress("Checking", len(paths), "samples") as advance:
            for path in paths:
                file = SampleFile(path, options, element, room=MOST_KEPT // len(paths))
                self._files.append(file)
                if not file.var.equals(last):
                    last, var = file.var, _sharing_text(file.var)
                    genes = gene_list(var)
                file.var = var
                lists.append(genes)
                advance(1)
        for name in options.keys() - {name for file in self._files for name in file.options}:
            if options[name] not in (None, False):
                option = f"`{name}` (--{name.replace('_', '-')})"
                raise InputError(f"{option} does not apply to the format of any sample.")
        self._matching = match(lists, paths)
        self._join_tables(self._files)
        record = {
            "samples": np.array([sample.name for sample in self.samples], object),
            "paths": np.array(list(map(str, paths)), object),
            "matched_by": "id" if any(self._matching.ids) else "name",
            "version": __version__,
        }
        self.uns = {"gpunorm": {"study": record}}

    def _join_tables(self, files: list["SampleFile"]) -> None:
        tables = [file.var for file in files]
        measured = np.zeros((len(self._matching.names), len(files)), bool)
        for number, (table, at) in enumerate(zip(tables, self._matching.columns, strict=True)):
            measured[at, number] = table.get(MEASURED, True)  # a joined input has its own mask
        self._in_all = in_all = np.asarray(measured.all(axis=1))
        self.var = joined_var(tables, self._matching, in_all, self.all_genes, self.notes)
        self._describe_genes(measured, tables)
        self.varm = {"measured": measured} if self.all_genes and not in_all.all() else {}
        results = {path for file in files for path in file.results if len(files) > 1}
        self.obs = joined_obs(self.samples, [file.obs for file in files], results, self.notes)
        stamp_samples(self.obs, [len(file.obs) for file in files])
        others = Counter(name for file in files for name in file.others)
        self.has_x = others["X"] == len(files)
        self.obsm = {}
        for name in files[0].obsm:
            if len({getattr(each.obsm.get(name), "shape", ())[1:] for each in files}) == 1:
                key = f"{name}_in_file" if f"obsm/{name}" in results else name
                self.obsm[key] = np.concatenate([file.obsm[name] for file in files])
                self.losses += [f"the files' own obsm[{name!r}] is kept as {key!r}"] * (key != name)
                del others[f"obsm/{name}"]
        #: The samples' other elements, and whether each can be joined.
        self.others = {
            name: n == len(files) and name not in results
            for name, n in others.items()
            if name != self.element
        }
        notes = Counter(note for file in files for note in file.notes)
        self.notes += [f"{note}, in {n:,} of the samples" for note, n in notes.items()]

    def _describe_genes(self, measured: np.ndarray, tables: list[pd.DataFrame]) -> None:
        n_genes, n_shared = measured.sum(axis=0), measured.all(axis=1).sum()
        # The genes that a sample alone lacks are those that leaving it out would bring back.
        costs = (~measured[measured.sum(axis=1) == len(self.samples) - 1]).sum(axis=0)
        worst = np.lexsort((n_genes, -costs))[:5]
        if n_shared == 0:
            path = self.samples[worst[0]].path
            raise InputError(f"No gene is in all samples. Leave some out, first {path}.")
        #: Whether the samples have over a quarter of their genes to lose.
        self.loses_many = 4 * n_shared < 3 * n_genes.mean()
        #: This says how the gene lists differ, if they do.
        self.difference = ""
        if n_shared < len(measured):
            lengths = " to ".join(f"{n:,}" for n in sorted({n_genes.min(), n_genes.max()}))
            blamed = (
                f"{self.samples[n].name} lacks {len(measured) - n_genes[n]:,} ({costs[n]:,} alone)"
                for n in worst
                if n_genes[n] < len(measured)
            )
            self.difference = (
                f"The gene lists differ: the samples have {lengths} genes, {len(measured):,} are "
                f"in any, and {n_shared:,} are in all. Of the rest, {', '.join(blamed)}. "
            ) + (
                f'Only the shared genes, marked in var["{MEASURED}"], enter estimates.'
                if self.all_genes
                else "Only the shared genes are kept, unless you give all_genes=True (--all-genes)."
            )
        kinds = {kind for each in tables if TYPES in each for kind in each[TYPES].unique()}
        if lost := sorted(map(str, kinds - set(self.var.get(TYPES, kinds)))):
            self.losses.append(f"left out, as some samples lack them: all of {listed(lost)}")
        pairs = zip(self.samples, self._matching.columns, strict=True)
        merged = {each.name: np.flatnonzero(np.bincount(at) > 1) for each, at in pairs}
        if names := [name for name, genes in merged.items() if genes.size]:
            genes = listed((self._matching.names[gene] for gene in merged[names[0]]), 10)
            where = f"{listed(names, 5)}: {genes}"
            self.losses.append(f"added up the counts of genes that no id tells apart, in {where}")

    def blocks(self, element: str, check: Check) -> Iterator[sp.csr_matrix]:
        """Yield each sample's matrix at this place, over the study's genes."""
        is_first, kept = not self.sketches, self._in_all | self.all_genes
        places = np.where(kept, np.cumsum(kept) - 1, -1)
        read = ahead((file, file.matrix(element, check)) for file in self._files)
        with progress("Joining", len(self._files), "samples") as advance:
            for (file, matrix), columns in zip(read, self._matching.columns, strict=True):
                block = renumbered(matrix, places[columns], len(self.var))
                if is_first:
                    shared = block[:, self._in_all] if self.varm else block
                    self.sketches.append(Sketch.of(shared, file.obs.index.astype(str)))
                yield block
                advance(1)


class SampleFile:
    """One sample, of which first the names alone are read, and later the matrix."""

    def __init__(self, path: Path, options: Mapping[str, Any], element: str, room: int = 0) -> None:
        self.path = path
        with self._naming():
            file, self.kind = reader_for(path)
        self._require_unchanged = watched(file)
        taken = signature(READERS[self.kind]).parameters
        #: The options of `gn.read` that apply to its format.
        self.options = {name: value for name, value in options.items() if name in taken}
        self._read_matrix: Callable[[], sp.csr_matrix] | None = None
        with self.opened(names_only=True) as source:
            adata, place = source.adata, self._place_of(element)
            root = source.root if source.is_partial else None
            # Without X, the layers can still be joined.
            matrix, self.var = (adata.X, adata.var) if place == "X" else matrix_of(adata, place)
            self.obs, self.notes, self.is_logged = adata.obs, source.notes, "log1p" in adata.uns
            if not (len(self.obs) and len(self.var)):
                raise InputError(f"{path} holds no cells, or no genes.")
            if is_sparse_on_disk(matrix):
                checked_offsets(matrix.group, indices=False)
            if self.kind == "text" and matrix.nnz <= room:
                self._read_matrix = lambda: matrix
            slots = "obsm", "varm", "obsp", "varp"
            held = {name: root.get(name, {}) if root else getattr(adata, name) for name in slots}
            self.results, self.obsm = _results(adata, root, held["obsm"]), {}
            for name in held["obsm"]:
                each = held["obsm"][name]
                if hasattr(each, "dtype") and each.ndim == 2 and not sp.issparse(each):
                    self.obsm[name] = each if isinstance(each, np.ndarray) else read_elem(each)
            others = ["X"] * (adata.X is not None) + [RAW] * (adata.raw is not None)
            others += [f"layers/{name}" for name in adata.layers if name is not None]
            others += [f"{slot}/{name}" for slot, names in held.items() for name in names]
            #: The paths of all its elements, such as "layers/spliced".
            self.others = [element if name == place else name for name in others]

    def matrix(self, element: str, check: Check) -> sp.csr_matrix:
        place = self._place_of(element)
        with self._naming(), explaining_failure(self.path, self.kind):
            if self._read_matrix is not None:
                self._require_unchanged()  # since its layout was checked
                matrix = self._read_matrix()
            else:
                with self.opened() as source:
                    matrix = _in_memory(matrix_of(source.adata, place)[0])
            self._require_unchanged()
            if matrix.shape != (len(self.obs), len(self.var)):
                raise InputError("The matrix has not as many cells and genes as it names.")
        check(self, place, matrix)
        return matrix

    def _place_of(self, element: str) -> str:
        """Where an element lies in this file. A format without layers or `raw` has only X."""
        return element if self.kind in NATIVE or (self.kind == "loom" and element != RAW) else "X"

    @contextmanager
    def opened(self, names_only: bool = False) -> Iterator[Input]:
        with self._naming(), explaining_failure(self.path, self.kind):
            if self.kind in NATIVE:
                with opened_anndata(self.path, self.kind) as source:
                    yield source
            else:
                reading = read_with_notes(self.path, names_only, **self.options)
                self._read_matrix = self._read_matrix or reading.read_matrix
                yield Input(reading.adata, notes=reading.notes[1:])

    @contextmanager
    def _naming(self) -> Iterator[None]:
        """Among hundreds of files, an error must say which one it is about."""
        try:
            yield
        except InputError as error:
            if str(self.path) in str(error):
                raise
            raise type(error)(f"In {self.path}: {error}") from error


def _results(adata: AnnData, root: Any, obsm: Iterable[str]) -> set[str]:
    """The paths of a sample's embeddings, clusters and normalized layers, made for it alone."""
    notes, uns = adata.uns.get("gpunorm", {}), root.get("uns", {}) if root else adata.uns
    # scanpy names embeddings X_..., and records a clustering under its column's name.
    embeddings = [name for name in obsm if name.startswith("X_") and "spatial" not in name]
    paths = {f"obsm/{name}" for name in (*embeddings, *notes.get("models", ()))}
    records = (name for name in uns if name in adata.obs and hasattr(uns[name], "keys"))
    paths |= {f"obs/{name}" for name in records if "params" in uns[name]}
    for fit in notes.get("fits", {}).values():
        paths |= {f"layers/{fit.get('key_added')}", *map(str, fit.get("keys", ()))}
    return paths


def matrix_of(adata: AnnData, element: str) -> tuple[Any, pd.DataFrame]:
    """The matrix at a path such as "layers/counts", and the table of its genes."""
    if element == RAW:
        if adata.raw is None:
            raise InputError("`use_raw` (--raw) was given, but the file has no raw.X.")
        return adata.raw.X, adata.raw.var
    if element == "X":
        if adata.X is None:
            raise InputError("X is empty. Say where the counts are, with --layer or --raw.")
        return adata.X, adata.var
    if (name := element.removeprefix("layers/")) not in adata.layers:
        layers = listed(filter(None, adata.layers))
        raise InputError(f"There is no layer {name!r}. The layers are: {layers}.")
    return adata.layers[name], adata.var


def _in_memory(matrix: Any) -> sp.csr_matrix:
    """A matrix as checked CSR in memory, and as float32 unless that would round a value."""
    if is_sparse_on_disk(matrix):
        stored = as_stored(matrix, value_dtype(matrix.dtype))
        rows = stored.read_csr(slice(0, len(stored.offsets) - 1))
        matrix = rows if matrix.format == "csr" else rows.T
    if not sp.issparse(matrix):
        parts = slices_of(matrix.shape[0], max(BLOCK_ENTRIES // matrix.shape[1], 1))
        return sparse_rows(matrix[part] for part in parts)
    if matrix.format == "csc":
        check_indices(matrix.indices, matrix.shape[0], "row")
    matrix = sp.csr_matrix(matrix)
    check_indices(matrix.indices, matrix.shape[1], "column")
    matrix.data = compact(matrix.data)
    return matrix


def _sharing_text(var: pd.DataFrame) -> pd.DataFrame:
    """A copy whose strings are shared, since hundreds of samples list the same genes."""
    shared = np.frompyfunc(lambda value: sys.intern(value) if type(value) is str else value, 1, 1)
    var = var.set_axis(pd.Index(shared(var.index.astype(str).to_numpy(object)), object))
    for name in (name for name, dtype in var.dtypes.items() if dtype.kind == "O"):
        var[name] = pd.Series(shared(var[name].to_numpy(object)), var.index, object)
    return var


# The joined tables of cells and of genes.


def joined_obs(
    samples: Sequence[Sample], tables: Sequence[pd.DataFrame], results: set[str], notes: list[str]
) -> pd.DataFrame:
    """All cells' annotation, with their samples and the columns of the sample sheet."""
    codes = np.repeat(np.arange(len(samples)), [len(table) for table in tables])
    names = [sample.name for sample in samples]
    parts: dict[str, dict[int, pd.Series]] = {}
    for number, table in enumerate(tables):
        for heading, column in table.items():
            parts.setdefault(heading, {})[number] = column
    starts = np.cumsum([0, *map(len, tables)])
    own = {heading: _joined(columns, starts) for heading, columns in parts.items()}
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
    for heading in [heading for heading in own if heading in ours or f"obs/{heading}" in results]:
        column = own.pop(heading)
        if heading not in ours or not column.astype(object).equals(ours[heading].astype(object)):
            new = f"{heading}_in_file"
            while new in own or new in ours:
                new += "_"
            own[new] = column
            notes.append(f"the files' own column {heading!r} is kept as {new!r}")
    # A file keeps the cells' names under _index.
    named = {f"{n}_in_file" if n == "_index" else n: each for n, each in (ours | own).items()}
    obs = pd.DataFrame(named, copy=False)
    obs.index = cells
    return obs


def _joined(parts: dict[int, pd.Series], starts: np.ndarray) -> pd.Series:
    """Join one column of the numbered samples, with missing values for the cells of the others."""
    dtypes = [part.dtype for part in parts.values()]
    if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
        lists = [dtype.categories for dtype in dtypes]
        # The longest list sets the order, since a subset loses the categories that it has not.
        order = pd.Index(dict.fromkeys(chain(max(lists, key=len), *lists)))
        if order.inferred_type != "mixed-integer":
            is_ordered = all(dtype.ordered for dtype in dtypes) and any(map(order.equals, lists))
            dtypes = [pd.CategoricalDtype(order, is_ordered)]
    dtype = dtypes[0] if len(set(dtypes)) == 1 else object
    column = pd.concat([part.astype(dtype) for part in parts.values()], ignore_index=True)
    column = storable(column) if column.dtype == object else column
    if len(column) == starts[-1]:
        return column
    rows = np.full(starts[-1], -1)
    rows[np.concatenate([np.arange(*starts[n : n + 2]) for n in parts])] = np.arange(len(column))
    column = column.convert_dtypes() if column.dtype.kind in "biu" else column
    return pd.Series(column.array.take(rows, allow_fill=True), copy=False)


def storable(column: pd.Series) -> pd.Series:
    """Convert a column of objects to a type that a file can hold, with its missing values."""
    kind, is_whole = pd.api.types.infer_dtype(column.dropna()), column.notna().all()
    if kind == "boolean":
        return column.astype(bool if is_whole else "boolean")
    for dtype in ("Int64", "UInt64") if kind == "integer" else ():
        limits, given = np.iinfo(dtype.lower()), column.dropna()
        if limits.min <= given.min() and given.max() <= limits.max:
            return column.astype(dtype.lower() if is_whole else dtype)
    if kind in ("floating", "mixed-integer-float"):
        return pd.to_numeric(column.where(column.notna(), np.nan))
    return column.map(str, na_action="ignore").astype(object).astype("category")


def joined_var(
    tables: Sequence[pd.DataFrame],
    matching: Matching,
    in_all: np.ndarray,
    all_genes: bool,
    notes: list[str],
) -> pd.DataFrame:
    """All genes' annotation: the columns on which the samples agree, unlike their statistics."""
    names = pd.Index(matching.names, object)
    distinct = {id(table): (table, at) for table, at in zip(tables, matching.columns, strict=True)}
    var = pd.DataFrame(index=pd.RangeIndex(len(names)))
    headings = dict.fromkeys(heading for table in tables for heading in table)
    differing = []
    for heading in (each for each in headings if each not in ("original_name", MEASURED)):
        # Each gene gets its first value, with which the other samples may agree.
        values, is_set, agree = np.full(len(names), None), np.zeros(len(names), bool), True
        for table, columns in (each for each in distinct.values() if heading in each[0]):
            given = table[heading].notna().to_numpy()
            own, at = table[heading].to_numpy(object)[given], columns[given]
            values[at[~is_set[at]]], is_set[at] = own[~is_set[at]], True
            agree = agree and bool((values[at] == own).all())
        # Numbers and flags that only some samples have are those samples' statistics.
        is_text = pd.api.types.infer_dtype(values) == "string" or heading.startswith("spike_")
        agree = agree and (is_text or all(heading in table for table in tables))
        if heading == "spike_in":
            var[heading] = values == True  # noqa: E712
        elif agree or heading.startswith(("feature_", "gene_ids", "genome")):
            var[heading] = storable(pd.Series(values, dtype=object))
        else:
            differing.append(heading)
    if differing:
        notes.append(f"left out of var, since the samples differ in them: {', '.join(differing)}")
    if any(matching.ids) and matching.ids != matching.names:
        var["gene_ids"] = pd.Series([each or "" for each in matching.ids], dtype=object)
    # Scaling by spike-ins must not take one that a sample lacks for a zero.
    spike_ins = np.asarray(var.get("spike_in", names.str.match(r"(.+_)?ERCC[-._]\d{5}")), bool)
    if (spike_ins & ~in_all).any():
        var["spike_in"] = spike_ins & in_all
    var, names = var.assign(**{MEASURED: in_all})[in_all | all_genes], names[in_all | all_genes]
    if not names.is_unique:
        var, names = var.assign(original_name=names), make_index_unique(names)
    return var.set_axis(names)
