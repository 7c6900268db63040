"""A table with a row for each gene and a column for each cell, or the other way round."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError, listed
from gpunorm.io.readers.assembly import Parts, annotations
from gpunorm.io.readers.headings import (
    CELL,
    CELL_FACT,
    COUNT,
    EITHER,
    GENE,
    GENE_FACT,
    TOTAL,
    has_cells_in_rows,
    is_numbering,
)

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
    if len(headings) == 1 and COUNT.fullmatch(headings[0]) and not rows.index.is_unique:
        raise InputError("Its lines repeat names, and need a column of genes and one of cells.")
    if cells_in_rows is None:
        cells_in_rows = bool(has_cells_in_rows(heading, rows.index, headings))
    if annotation is None:
        _refuse_other_numbers(X, rows.index, headings, cells_in_rows)
    notes.insert(0, "cells x genes" if cells_in_rows else "genes x cells")
    if len(rows.columns):
        notes.append(f"columns kept as annotation: {', '.join(rows.columns)}")
    columns = pd.DataFrame(index=headings)
    return (X, rows, columns, notes) if cells_in_rows else (X.T.tocsr(), columns, rows, notes)


def _row_table(labels: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """The heading of the rows' names, and the other labels by those names."""
    first, place = labels.iloc[:, 0], 0
    if labels.shape[1] > 1 and first.str.fullmatch(r"\d+").all():
        second = labels.iloc[:, 1]
        is_filler = is_numbering(first.to_numpy())
        is_name = GENE.fullmatch(second.name) or CELL.fullmatch(second.name)
        is_text = second.is_unique and second.str.contains("[A-Za-z]").all()
        place = int(bool(EITHER.fullmatch(first.name) and (is_name or (is_filler and is_text))))
        if place and is_filler:
            labels, place = labels.iloc[:, 1:], 0
    names = labels.iloc[:, place]
    if (names == "").any():
        raise InputError(f"Line {names.index[names == ''][0]} has no name. Name it or remove it.")
    others = labels.iloc[:, np.arange(labels.shape[1]) != place]
    return names.name, annotations(others, names)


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
                f"The column {columns[edge]!r} has no zeros, and other numbers than the rest. It "
                f"may hold counts, or describe the rows, as a length does. {CHOICE}"
            )


def _is_unlike_counts(X: sp.csr_matrix, column: int, is_cell: bool) -> bool:
    if len(values := X[:, column].data) < X.shape[0]:
        return False
    with_fractions = np.unique(X.indices[(X.data != X.data.round()) | (X.data < 0)])
    if column in with_fractions and len(with_fractions) <= 1 + X.shape[1] // 10:
        return True
    # A gene can be large in every cell, but no cell is in every gene while the others lack most.
    is_fuller = X.shape[0] >= 30 and 2 * X.nnz < np.prod(X.shape) + X.shape[0]
    return is_cell and (
        is_fuller or values.min() > 30 * np.median(X[:, X.shape[1] // 2].toarray() + 1)
    )
