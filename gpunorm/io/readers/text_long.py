"""A table with a line for each gene of each cell, as UMI-tools and BD Rhapsody write."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.io.readers.assembly import Parts
from gpunorm.io.readers.headings import CELL, EITHER, GENE, are_numbers, has_cells_in_rows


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
