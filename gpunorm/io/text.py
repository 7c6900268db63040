"""Delimited text, as R, pandas, Excel and the pipelines write it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.io.inputs import (
    BLOCK_ENTRIES,
    Parts,
    Reading,
    annotations,
    assemble,
    open_text,
    sparse_rows,
)
from gpunorm.io.text_layout import (
    CELL,
    CELL_FACT,
    COUNT,
    EITHER,
    GENE,
    GENE_FACT,
    MISSING,
    MOST_COLUMNS_WHEN_LONG,
    SEPARATORS,
    TOTAL,
    Layout,
    Line,
    are_names,
    are_numbers,
    fields_of,
    filled_lines,
    find_layout,
    has_cells_in_rows,
    heads_names,
    is_numbering,
    split,
    table_of,
)

HEAD_LINES = 40
#: The rows in which HTSeq and STAR count the reads that belong to no gene.
UNASSIGNED = (
    r"(__|N_)?(no_feature|too_low_aQual|not_aligned|alignment_not_unique|ambiguous)"
    r"|N_(unmapped|multimapping|noFeature)"
)


def read_text(
    path: Path, *, cells_in_rows: bool | None = None, annotation: Sequence[str] | None = None
) -> Reading:
    try:
        counts, layout, labels = _parse(path, annotation)
        headings = [layout.columns[place] for place in layout.counts]
        if is_long(labels, headings):
            X, obs, var, notes = from_long(counts, labels, headings[0], cells_in_rows)
        else:
            X, obs, var, notes = from_wide(counts, labels, headings, cells_in_rows, annotation)
    except InputError as error:
        raise InputError(f"Could not read {path} as a table. {error}") from None
    form = f"text separated by {SEPARATORS[layout.separator]}"
    notes[0] = f"{form}, {notes[0]}, with the header in line {layout.header_line}"
    if (unassigned := var.index.str.fullmatch(UNASSIGNED)).any():
        notes.append(f"left out the reads of no gene: {', '.join(var.index[unassigned])}")
        X, var = X[:, ~unassigned], var[~unassigned].copy()
    return assemble(X, obs, var, notes)


def _parse(
    path: Path, annotation: Sequence[str] | None
) -> tuple[sp.csr_matrix, Layout, pd.DataFrame]:
    """The labels have the header's headings, and the lines' numbers as their index."""
    with open_text(path) as file:
        lines = (line for line in filled_lines(file) if not line.text.startswith("##"))
        if not (head := list(islice(lines, HEAD_LINES))):
            raise InputError("It is empty.")
        layout = find_layout(head, annotation)
        body = (line for line in chain(head, lines) if line.number > layout.header_line)
        height = max(BLOCK_ENTRIES // (len(layout.columns) + 16 * len(layout.labels)), 1)
        parser = RowParser(layout)
        X = sparse_rows(map(parser.parse, iter(lambda: list(islice(body, height)), [])))
    parser.check_marks()
    headings = [layout.columns[place] for place in layout.labels]
    labels = pd.concat(parser.labels).set_axis(headings, axis=1)
    filled = (labels != "").any().to_numpy()
    return X, layout, labels.loc[:, filled] if filled.any() else labels


# Parses the rows of a table a block at a time, and says where one is wrong.


class RowParser:
    """Turns batches of lines into blocks of counts, and keeps their labels."""

    def __init__(self, layout: Layout) -> None:
        self.labels: list[pd.DataFrame] = []
        self._layout = layout
        #: The first number with a point and with a comma, and the marks known to start decimals.
        self._first_seen: dict[str, Line] = {}
        self._decimal: set[str] = set()

    def parse(self, lines: list[Line]) -> np.ndarray:
        layout, separator = self._layout, self._layout.separator
        # No number holds the separator, so the last counts can be cut off whatever is quoted.
        n_first, firsts, lasts = layout.labels[-1] + 1, [], []
        for number, text in lines:
            text = text.rstrip(f" \t{separator}") if n_first < len(layout.columns) else text
            first = text.rsplit(separator.strip(" ") or None, len(layout.columns) - n_first)[0]
            firsts.append(Line(number, first))
            lasts.append(text[len(first) + 1 :])
        try:
            table, widths = table_of(firsts, separator)
        except InputError:  # as after cutting a quoted number in two
            self._explain(lines)
        if (widths < n_first).any() or (table[:, n_first:] != "").any():
            self._explain(lines)
        among_labels = table[:, [place for place in layout.counts if place < n_first]]
        rows = [
            separator.join([*some, last] if n_first < len(layout.columns) else some)
            for some, last in zip(among_labels.tolist(), lasts, strict=True)
        ]
        if separator != ",":
            self._find_marks(lines, rows)
        counts = None
        with suppress(ValueError):
            counts = split(separator.join(rows), separator, decimal=self._mark)
            counts = counts.reshape(len(lines), len(layout.counts))
        if counts is None or counts.ndim < 2 or counts.dtype.kind not in "iuf":
            self._explain(lines)
        if not np.isfinite(counts).all():
            self._explain(lines)
        self.labels.append(pd.DataFrame(table[:, layout.labels], [line.number for line in lines]))
        return counts

    def check_marks(self) -> None:
        """After the last row: refuse 1.234 and 1,234 unless other numbers show what they mean."""
        for mark, line in self._first_seen.items():
            if mark not in self._decimal or (mark == "," and len(self._first_seen) > 1):
                raise InputError(
                    f"Line {line.number} has {line.text!r}, in which {mark!r} may group thousands "
                    "or start decimals. Save the numbers without thousands separators; with commas "
                    "between the columns, a point always starts decimals."
                )

    @property
    def _mark(self) -> str:
        return "," if "," in self._first_seen else "."

    def _find_marks(self, lines: list[Line], rows: list[str]) -> None:
        for (number, _), counts in zip(lines, rows, strict=True):
            for mark in (each for each in ".," if each not in self._decimal and each in counts):
                for value in re.findall(rf"(?<![\w.,])\d*[{mark}]\d+(?![\d.,])", counts):
                    self._first_seen.setdefault(mark, Line(number, value))
                    if not re.fullmatch(r"[1-9]\d{0,2}.\d{3}", value):
                        self._decimal.add(mark)
        if len(self._first_seen) > 1:
            self.check_marks()

    def _explain(self, lines: list[Line]) -> NoReturn:
        layout, places = self._layout, self._layout.counts
        for (number, _), fields in zip(lines, fields_of(lines, layout.separator), strict=True):
            if len(fields) != len(layout.columns):
                raise InputError(
                    f"Line {number}, which starts with {fields[0][:40]!r}, has {len(fields):,} "
                    f"fields, but the table has {len(layout.columns):,}. Fill in missing values "
                    "and remove notes; if it is the last line, the file may be truncated."
                )
            values = [fields[place].replace(self._mark, ".") for place in places]
            wrong = np.flatnonzero(~np.isfinite(pd.to_numeric(values, errors="coerce")))
            if len(wrong) == len(values) > 1 and not any(map(MISSING.fullmatch, values)):
                raise InputError(
                    f"Line {number} holds text and no counts. Remove it; or if it is the header, "
                    f"remove the title in line {layout.header_line}."
                )
            for place in (places[index] for index in wrong):
                remedy = (
                    "Write 0 where a gene was not seen"
                    if MISSING.fullmatch(fields[place])
                    else "Write plain numbers, and put columns of text first"
                )
                raise InputError(
                    f"Line {number} has {fields[place][:40]!r} in the column "
                    f"{layout.columns[place]!r}, which is not a number. {remedy}; or, if it holds "
                    "no counts, name the column in annotation= (--annotation)."
                )
        raise InputError(
            f"Lines {lines[0].number} to {lines[-1].number} are not all plain numbers."
        )


# A table with a row for each gene and a column for each cell, or the other way round.


CHOICE = "Name the columns without counts in annotation= (--annotation), or give it empty."


def from_wide(
    X: sp.csr_matrix,
    labels: pd.DataFrame,
    headings: list[str],
    cells_in_rows: bool | None,
    annotation: Sequence[str] | None,
) -> Parts:
    notes = []
    if {"fov", "cell_ID"} <= set(labels):
        # CosMx numbers the cells of each field anew, and keeps the molecules of no cell as cell 0.
        in_cells = (labels["cell_ID"] != "0").to_numpy()
        X, labels = X[in_cells], labels[in_cells]
        labels.insert(0, "cell", labels["cell_ID"] + "_" + labels["fov"], allow_duplicates=True)
        notes += ["left out the molecules of no cell"] * (not in_cells.all())
    heading, rows = _row_table(labels)
    if cells_in_rows is None:
        cells_in_rows = bool(has_cells_in_rows(heading, rows.index, headings))
    if annotation is None:
        _refuse_long(rows.index, heading, headings)
        _refuse_other_numbers(X, rows.index, headings, cells_in_rows)
    notes.insert(0, "cells x genes" if cells_in_rows else "genes x cells")
    if len(rows.columns):
        notes.append(f"columns kept as annotation: {', '.join(rows.columns)}")
    columns = pd.DataFrame(index=headings)
    return (X, rows, columns, notes) if cells_in_rows else (X.T.tocsr(), columns, rows, notes)


def _row_table(labels: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """The heading of the rows' names, and the other labels by those names."""
    while labels.shape[1] > 1 and _counts_rows(labels) and is_numbering(labels.iloc[:, 0].array):
        labels = labels.iloc[:, 1:]
    corner, place = labels.columns[0], 0
    if labels.shape[1] > 1 and _counts_rows(labels):
        place = 1  # the numbers of a filtered table, or ids, which are kept
    elif not EITHER.fullmatch(corner) and any(k.fullmatch(corner) for k in (GENE_FACT, CELL_FACT)):
        place = next((at for at, heading in enumerate(labels) if heads_names(heading)), 0)
    names = labels.iloc[:, place]
    if (names == "").any():
        raise InputError(f"Line {names.index[names == ''][0]} has no name. Name it or remove it.")
    others = labels.iloc[:, np.arange(labels.shape[1]) != place]
    return names.name, annotations(others, names)


def _counts_rows(labels: pd.DataFrame) -> bool:
    """Whether the first column holds numbers that stand before the names."""
    first, second = labels.iloc[:, 0], labels.iloc[:, 1]
    if not (EITHER.fullmatch(first.name) and are_numbers(first)):
        return False
    if is_numbering(first.array):
        return are_names(second) and (heads_names(second.name) or not are_numbers(second))
    return are_names(second) and heads_names(second.name)


def _refuse_long(rows: pd.Index, heading: str, columns: list[str]) -> None:
    """A long table whose cells are numbered, or which has more numbers than the counts."""
    names = rows.to_series()
    if rows.is_unique or not (len(columns) <= MOST_COLUMNS_WHEN_LONG or are_numbers(names)):
        return
    if any(map(COUNT.fullmatch, columns)) or (len(rows) > 3 and not are_names(names)):
        raise InputError(
            f"Its lines repeat the names in the column {heading!r}. If a line is one gene of one "
            "cell, they need a column of genes and one of cells: head these 'gene' and 'cell', "
            "and only the counts 'count'. If a line is a whole gene or cell, and these are its "
            'names, say so with annotation=[] (--annotation "").'
        )


def _refuse_other_numbers(
    X: sp.csr_matrix, rows: pd.Index, columns: list[str], cells_in_rows: bool
) -> None:
    cells, genes = (rows, columns) if cells_in_rows else (columns, rows)
    names = [name for name in cells if TOTAL.fullmatch(name) or GENE_FACT.fullmatch(name)]
    names += [name for name in genes if TOTAL.fullmatch(name) or CELL_FACT.fullmatch(name)]
    if cells_in_rows and {"x", "y"} <= {name.lower() for name in genes}:
        names += [name for name in genes if name.lower() in ("x", "y", "z")]
    if names:
        raise InputError(
            f"The rows or columns {listed(names)} seem to be neither genes nor cells. Remove or "
            f"rename such rows. {CHOICE}"
        )
    for edge in (0, X.shape[1] - 1) if min(X.shape) >= 3 else ():
        if _is_unlike_counts(X, edge, is_cell=not cells_in_rows):
            raise InputError(
                f"The column {columns[edge]!r} has hardly a zero, and other numbers than the rest. "
                f"It may hold counts, or describe the rows, as a length does. {CHOICE}"
            )


def _is_unlike_counts(X: sp.csr_matrix, column: int, is_cell: bool) -> bool:
    values = X[:, column].data
    # A gene can be large in every cell, but no cell is in every gene while the others lack most.
    if is_cell and len(values) >= 0.9 * X.shape[0]:
        is_fuller = len(values) == X.shape[0] >= 30 and 2 * X.nnz < np.prod(X.shape) + X.shape[0]
        if is_fuller or np.quantile(values, 0.25) > 30 * np.median(
            X[:, X.shape[1] // 2].toarray() + 1
        ):
            return True
    if len(values) < X.shape[0]:
        return False
    with_fractions = np.unique(X.indices[(X.data != X.data.round()) | (X.data < 0)])
    return column in with_fractions and len(with_fractions) <= 1 + X.shape[1] // 10


# A table with a line for each gene of each cell, as UMI-tools and BD Rhapsody write.


def is_long(labels: pd.DataFrame, headings: list[str]) -> bool:
    """Otherwise, a single column of counts is a single cell."""
    if len(headings) > 1 or labels.shape[1] < 2:
        return False
    return all(_named(labels)) or all(column.duplicated().any() for column in _first_two(labels))


def from_long(
    counts: sp.csr_matrix, labels: pd.DataFrame, heading: str, cells_in_rows: bool | None
) -> Parts:
    """Where the headings do not tell, `cells_in_rows` says that the first column has the cells."""
    if all(places := _named(labels)):
        cells, genes = (labels.iloc[:, each[0]] for each in places)
    else:
        first, second = _first_two(labels)
        if cells_in_rows is None:
            cells_in_rows = has_cells_in_rows(first.name, first.unique(), second.unique())
        if cells_in_rows is None:
            raise InputError(
                f"It has a line for each pair of {first.name!r} and {second.name!r}, either of "
                "which may be the cells. Name the columns 'gene' and 'cell', or say whether the "
                "first has the cells, with cells_in_rows= (--cells-in-rows or --genes-in-rows)."
            )
        cells, genes = (first, second) if cells_in_rows else (second, first)
    (rows, cell_names), (columns, gene_names) = pd.factorize(cells), pd.factorize(genes)
    repeated = pd.Series(rows * len(gene_names) + columns).duplicated().to_numpy()
    unnamed = np.asarray((cells == "") | (genes == ""))
    for wrong, fault in (unnamed, "lacks a gene or cell"), (repeated, "repeats a gene of its cell"):
        if wrong.any():
            raise InputError(
                f"Line {labels.index[wrong][0]} {fault}. Give each cell a name of its own, and "
                "each of its genes one line."
            )
    for names in cell_names, gene_names:
        folded = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
        if (alike := folded.duplicated(keep=False)).any():
            warn(f"Names that differ only in spelling are kept apart: {listed(names[alike], 6)}.")
    X = sp.csr_matrix((counts.toarray().ravel(), (rows, columns)))
    X.eliminate_zeros()
    note = f"a line for each {genes.name!r} of each {cells.name!r}, counted in {heading!r}"
    return X, pd.DataFrame(index=cell_names), pd.DataFrame(index=gene_names), [note]


def _named(labels: pd.DataFrame) -> list[list[int]]:
    """The places of the columns that are headed as cells, and as genes."""
    return [[at for at, name in enumerate(labels) if kind.fullmatch(name)] for kind in (CELL, GENE)]


def _first_two(labels: pd.DataFrame) -> list[pd.Series]:
    first = labels.iloc[:, 0]
    is_numbered = EITHER.fullmatch(first.name) and first.is_unique and are_numbers(first)
    start = int(labels.shape[1] > 2 and bool(is_numbered))
    return [labels.iloc[:, place] for place in (start, start + 1)]
