"""Delimited text, as R, pandas, Excel and the pipelines write it."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError
from gpunorm.io.readers.assembly import BLOCK_ENTRIES, Reading, assemble, sparse_rows
from gpunorm.io.readers.compression import open_text
from gpunorm.io.readers.delimited import SEPARATORS, filled_lines
from gpunorm.io.readers.text_layout import Layout, find_layout
from gpunorm.io.readers.text_long import from_long, is_long
from gpunorm.io.readers.text_rows import RowParser
from gpunorm.io.readers.text_wide import from_wide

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
