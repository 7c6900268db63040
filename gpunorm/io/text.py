"""Delimited text, as R, pandas, Excel and the pipelines write it.

A wide table has a row for each gene and a column for each cell, or the other way round. A long one
has a line for each gene of each cell, as UMI-tools, BD Rhapsody and Stereo-seq write.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.io import headings
from gpunorm.io.inputs import Parts, Reading, annotations, assemble, plain_name
from gpunorm.io.text_layout import SEPARATORS, are_names, are_numbers, is_numbering, parse_table

#: The rows in which HTSeq and STAR count the reads that belong to no gene.
UNASSIGNED = ["N_unmapped", "N_multimapping", "N_noFeature"] + [
    prefix + name
    for prefix in ("", "__", "N_")
    for name in ("no_feature", "too_low_aQual", "not_aligned", "alignment_not_unique", "ambiguous")
]
STRANDS = "both strands", "the forward strand", "the reverse strand"
CHOICE = "Name the columns without counts in annotation= (--annotation), or give it empty."


def read_text(
    path: Path, *, cells_in_rows: bool | None = None, annotation: Sequence[str] | None = None
) -> Reading:
    try:
        counts, layout, labels = parse_table(path, annotation)
        columns = [layout.columns[place] for place in layout.counts]
        stem = Path(plain_name(path)).stem.removesuffix("ReadsPerGene.out").rstrip("_.") or "cell"
        if not layout.has_header:
            columns, cells_in_rows = _named_after_file(stem, labels, len(columns)), False
        if (strand := _strand_of_star(counts, labels.iloc[:, 0])) and annotation is None:
            counts, columns = counts[:, STRANDS.index(strand)], [stem]
        if _is_long(labels, columns):
            X, obs, var, notes = _from_long(counts, labels, columns[0], cells_in_rows)
        else:
            X, obs, var, notes = _from_wide(counts, labels, columns, cells_in_rows, annotation)
    except InputError as error:
        raise InputError(f"Could not read {path} as a table. {error}") from None
    header = f"the header in line {layout.header_line}" if layout.has_header else "no header"
    notes[0] = f"text separated by {SEPARATORS[layout.separator]}, {notes[0]}, with {header}"
    notes += [f"took STAR's counts of {strand}"] * bool(strand and annotation is None)
    if (unassigned := var.index.isin(UNASSIGNED)).any():
        notes.append(f"left out the reads of no gene: {', '.join(var.index[unassigned])}")
        X, var = X[:, ~unassigned], var[~unassigned].copy()
    return assemble(X, obs, var, notes)


def _named_after_file(stem: str, labels: pd.DataFrame, n_cells: int) -> list[str]:
    """The cells of a table without a header, if its rows show that the first line is a gene's."""
    names = labels.iloc[:, 0]
    are_ids = headings.GENE_ID.match(names.iloc[0]) and names.is_unique
    is_one_cell = n_cells == 1 and headings.axis_of_names(tuple(names.tolist())) == "genes"
    if not (are_ids or is_one_cell or names.isin(UNASSIGNED).any()):
        raise InputError(
            f"There is no header: line {labels.index[0]} holds numbers. Add a line that names the "
            "columns; if this is it, leave its first field empty."
        )
    return [stem] if n_cells == 1 else [f"{stem}_{number + 1}" for number in range(n_cells)]


def _strand_of_star(counts: sp.csr_matrix, rows: pd.Series) -> str | None:
    """If three columns are STAR's three counts of one cell: that which fits the library."""
    if counts.shape[1] != 3 or rows.iloc[0] != "N_unmapped" or np.ptp(counts[0].toarray()):
        return None
    both, forward, reverse = counts[~rows.isin(UNASSIGNED).to_numpy(bool)].sum(axis=0).A1
    fitting = STRANDS[1 if forward > 4 * reverse else 2 if reverse > 4 * forward else 0]
    return fitting if both >= 0.7 * (forward + reverse) else None  # else they are three cells


def _from_wide(
    X: sp.csr_matrix,
    labels: pd.DataFrame,
    columns: list[str],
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
        cells_in_rows = headings.has_cells_in_rows(heading, rows.index.tolist(), columns)
    if annotation is None:
        _refuse_long(rows.index, heading, columns)
        _refuse_other_numbers(X, rows.index.tolist(), columns, bool(cells_in_rows))
    if cells_in_rows is None:
        headings.require_genes_in_rows(rows.index, columns)
    notes.insert(0, "cells x genes" if cells_in_rows else "genes x cells")
    if len(rows.columns):
        notes.append(f"columns kept as annotation: {', '.join(rows.columns)}")
    across = pd.DataFrame(index=columns)
    return (X, rows, across, notes) if cells_in_rows else (X.T.tocsr(), across, rows, notes)


def _row_table(labels: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """The heading of the rows' names, and the other labels by those names."""
    while labels.shape[1] > 1 and _counts_rows(labels) and is_numbering(labels.iloc[:, 0].array):
        labels = labels.iloc[:, 1:]
    corner, place = labels.columns[0], 0
    is_fact = headings.describes_genes(corner) or headings.describes_cells(corner)
    if labels.shape[1] > 1 and _counts_rows(labels):
        place = 1  # the numbers of a filtered table, or ids, which are kept
    elif is_fact and not headings.names_either(corner):
        place = next((at for at, heading in enumerate(labels) if headings.heads_names(heading)), 0)
    names = labels.iloc[:, place]
    if (names == "").any():
        raise InputError(f"Line {names.index[names == ''][0]} has no name. Name it or remove it.")
    others = labels.iloc[:, np.arange(labels.shape[1]) != place]
    return names.name, annotations(others, names)


def _counts_rows(labels: pd.DataFrame) -> bool:
    """Whether the first column holds numbers that stand before the names."""
    first, second = labels.iloc[:, 0], labels.iloc[:, 1]
    if not (headings.names_either(first.name) and are_numbers(first)):
        return False
    is_text_after_numbering = is_numbering(first.array) and not are_numbers(second)
    return are_names(second) and (headings.heads_names(second.name) or is_text_after_numbering)


def _refuse_long(rows: pd.Index, heading: str, columns: list[str]) -> None:
    """Refuse a table that may be a long one, with numbered cells or further columns of numbers."""
    names = rows.to_series()
    is_wide = len(columns) > headings.MOST_COLUMNS_WHEN_LONG
    if rows.is_unique or (is_wide and not are_numbers(names)):
        return
    if any(map(headings.is_count, columns)) or (len(rows) > 3 and not are_names(names)):
        raise InputError(
            f"Its lines repeat the names in the column {heading!r}. If a line is one gene of one "
            "cell, they need a column of genes and one of cells: head these 'gene' and 'cell', "
            "and only the counts 'count'. If a line is a whole gene or cell, and these are its "
            'names, say so with annotation=[] (--annotation "").'
        )


def _refuse_other_numbers(
    X: sp.csr_matrix, rows: list[str], columns: list[str], cells_in_rows: bool
) -> None:
    """Refuse rows and columns that seem to hold totals, lengths or positions, and no counts."""
    cells, genes = (rows, columns) if cells_in_rows else (columns, rows)
    names = [name for name in cells if headings.is_total(name) or headings.describes_genes(name)]
    names += _unlike_genes(tuple(genes))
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


@lru_cache(maxsize=1)  # the files of a plate list the same genes
def _unlike_genes(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if headings.is_total(name) or headings.describes_cells(name)]


def _is_unlike_counts(X: sp.csr_matrix, column: int, is_cell: bool) -> bool:
    values = X[:, column].data
    # A gene can be large in every cell, but no cell is in every gene while the others lack most.
    if is_cell and len(values) >= 0.9 * X.shape[0]:
        is_fuller = len(values) == X.shape[0] >= 30 and 2 * X.nnz < np.prod(X.shape) + X.shape[0]
        usual = np.median(X[:, X.shape[1] // 2].toarray() + 1)
        if is_fuller or np.quantile(values, 0.25) > 30 * usual:
            return True
    if len(values) < X.shape[0]:
        return False
    with_fractions = np.unique(X.indices[(X.data != X.data.round()) | (X.data < 0)])
    return column in with_fractions and len(with_fractions) <= 1 + X.shape[1] // 10


def _is_long(labels: pd.DataFrame, columns: list[str]) -> bool:
    """Whether a single column of counts belongs to a long table, and is not a single cell."""
    if len(columns) > 1 or labels.shape[1] < 2:
        return False
    is_named = all(_named(labels)) or _has_spots(labels)
    return is_named or all(column.duplicated().any() for column in _first_two(labels))


def _has_spots(labels: pd.DataFrame) -> bool:
    spots = labels.head().filter(regex="^[xyXY]$")
    is_headed = sorted(map(str.lower, spots)) == ["x", "y"] and _named(labels)[1]
    return bool(is_headed) and are_numbers(spots.iloc[-1])


def _from_long(
    counts: sp.csr_matrix, labels: pd.DataFrame, heading: str, cells_in_rows: bool | None
) -> Parts:
    """Pivot a long table. Where no heading tells, `cells_in_rows` puts the cells in column one."""
    if has_spots := _has_spots(labels):
        counts, labels = _in_cells(counts, labels)
    if all(places := _named(labels)):
        cells, genes = (labels.iloc[:, each[0]] for each in places)
    else:
        first, second = _first_two(labels)
        if cells_in_rows is None:
            cells_in_rows = headings.has_cells_in_rows(first.name, first.unique(), second.unique())
        if cells_in_rows is None:
            raise InputError(
                f"It has a line for each pair of {first.name!r} and {second.name!r}, either of "
                "which may be the cells. Name the columns 'gene' and 'cell', or say whether the "
                "first has the cells, with cells_in_rows= (--cells-in-rows or --genes-in-rows)."
            )
        cells, genes = (first, second) if cells_in_rows else (second, first)
    (rows, cell_names), (columns, gene_names) = pd.factorize(cells), pd.factorize(genes)
    spots = labels[["x", "y"] if has_spots else []]  # a cell's several spots are added up
    repeated = spots.assign(pair=rows * len(gene_names) + columns).duplicated().to_numpy()
    unnamed = (cell_names == "")[rows] | (gene_names == "")[columns]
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
    obs = spots.groupby(rows).mean().set_axis(cell_names)
    var = labels.iloc[np.unique(columns, return_index=True)[1], places[1][1:]]
    return X, obs, annotations(var, gene_names.to_series()), [note]


def _in_cells(counts: sp.csr_matrix, labels: pd.DataFrame) -> tuple[sp.csr_matrix, pd.DataFrame]:
    """The lines of a table of spots that belong to cells. Without cells, each spot is one."""
    labels = labels.rename(columns={"label": "cell label", "X": "x", "Y": "y"})
    if not (places := _named(labels)[0]):
        labels["spot"] = labels["x"] + "_" + labels["y"]
    for name in "xy":  # few of the positions differ
        codes, texts = pd.factorize(labels[name])
        labels[name] = pd.to_numeric(texts, errors="coerce")[codes]
    if not places:
        return counts, labels
    # Some tools number the cells from 0, and others give that to all the spots between cells.
    cells = labels.iloc[:, places[0]]
    x = labels["x"].groupby(cells)
    widths = x.max() - x.min() + 1
    is_background = widths.get("0", 0) > 3 * widths.drop("0", errors="ignore").max()
    kept = ~(is_background & (cells == "0").to_numpy(bool))
    return counts[kept], labels[kept]


def _named(labels: pd.DataFrame) -> list[list[int]]:
    """The places of the columns that are headed as cells, and as genes."""
    tests = headings.names_cells, headings.names_genes
    return [[at for at, name in enumerate(labels) if test(name)] for test in tests]


def _first_two(labels: pd.DataFrame) -> list[pd.Series]:
    """The first two columns of labels, after any row numbers."""
    first = labels.iloc[:, 0]
    is_numbered = headings.names_either(first.name) and first.is_unique and are_numbers(first)
    start = int(labels.shape[1] > 2 and bool(is_numbered))
    return [labels.iloc[:, place] for place in (start, start + 1)]
