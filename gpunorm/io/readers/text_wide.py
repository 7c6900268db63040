"""A table with a row for each gene and a column for each cell, or the other way round."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError, listed
from gpunorm.io.readers.assembly import Parts, annotations
from gpunorm.io.readers.headings import (
    CELL_FACT,
    COUNT,
    EITHER,
    GENE_FACT,
    TOTAL,
    are_names,
    are_numbers,
    has_cells_in_rows,
    heads_names,
    is_numbering,
)
from gpunorm.io.readers.text_layout import MOST_COLUMNS_WHEN_LONG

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
