"""The files that name the cells and the genes of a Matrix Market file."""

import re
from pathlib import Path

import pandas as pd
from anndata.utils import make_index_unique

from gpunorm.base.errors import InputError
from gpunorm.io.readers.assembly import annotations
from gpunorm.io.readers.compression import open_text
from gpunorm.io.readers.delimited import filled_lines, table_of
from gpunorm.io.readers.features import GENE_EXPRESSION
from gpunorm.io.readers.headings import (
    CELL,
    EITHER,
    GENE,
    GENE_FACT,
    GENE_ID,
    are_names,
    are_numbers,
    heads_names,
    is_numbering,
)

#: The columns of genes as Cell Ranger orders them, and what a header may call them.
GENE_COLUMNS = {"gene_ids": r"ids?$", "name": r"name|symbol", "feature_types": r"^feature.?types?$"}
TYPE_OF_GENES = r"(?i)gene\Wexpression"


def read_cells(path: Path) -> pd.DataFrame:
    table = read_names(path, r'\s*("|\d+\s+\S+$)')
    names = _best_names(table)
    return annotations(table.drop(columns=names.name), names)


def read_genes(path: Path) -> pd.DataFrame:
    table = read_names(path, r'\s*("|\d+\s|\w*\d[\w.]*\s)')
    table = _by_place(table) if table.columns[0] == "column_1" else _by_heading(table)
    best = _best_names(table)
    ids = table.get("gene_ids", best)
    names = table.pop("name") if "name" in table else best
    is_missing = (names == "") | ((names == "NA") & names.duplicated(keep=False))
    types = table.get("feature_types", pd.Series("", table.index))
    types = types.mask((types == "") | types.str.fullmatch(TYPE_OF_GENES), GENE_EXPRESSION)
    table = table.drop(columns="", errors="ignore") if best.name == "" else table
    return annotations(table.assign(gene_ids=ids, feature_types=types), names.mask(is_missing, ids))


def _best_names(table: pd.DataFrame) -> pd.Series:
    def rank(column: pd.Series) -> tuple[bool, ...]:
        is_headed = bool(GENE.fullmatch(column.name) or CELL.fullmatch(column.name))
        if are_numbers(column):
            return are_names(column) and (is_headed or column.name == table.columns[0]), is_headed
        return are_names(column), heads_names(column.name), True

    return max((column for _, column in table.items()), key=rank)


def _by_place(table: pd.DataFrame) -> pd.DataFrame:
    """Cell Ranger's order is id, name and type. Other files put other things in those places."""
    first, *others = (column for _, column in table.items())
    roles = {first.name: "gene_ids"}
    for place, column in enumerate(others[:2], 1):
        is_text = not are_numbers(column)
        if place == 1 and is_text and are_names(column):
            is_turned = all(map(GENE_ID.match, column)) and not any(map(GENE_ID.match, first))
            roles[column.name] = "name"
            if is_turned and not are_numbers(first):
                roles = {first.name: "name", column.name: "gene_ids"}
        elif column.str.fullmatch(TYPE_OF_GENES).any() or (
            place == 2 and is_text and not (column == "protein_coding").any()
        ):
            return table.rename(columns=roles | {column.name: "feature_types"})
    return table.rename(columns=roles)


def _by_heading(table: pd.DataFrame) -> pd.DataFrame:
    for ours, pattern in GENE_COLUMNS.items():
        found = [name for name in table if re.search(pattern, name, re.IGNORECASE)]
        found = [name for name in found if not GENE_FACT.fullmatch(name)]  # such as seqnames
        if found and ours not in table:
            table = table.rename(columns={found[0]: ours})
    return table


def read_names(path: Path, split_at_spaces: str = '"') -> pd.DataFrame:
    """Text, without a header line or row numbers. Names may hold spaces, so those separate columns
    only if all lines start as the pattern says."""
    try:
        with open_text(path) as file:
            lines = list(filled_lines(file))
        if not lines:
            raise InputError("It is empty.")
        texts = [line.text for line in lines[len(lines) > 2 :]]  # R's header is one field short
        separator = next((each for each in "\t,;" if all(each in text for text in texts)), "\t")
        if "\t" not in texts[0] and separator == "\t":
            words = pd.Series(texts).str.split(n=1, expand=True).fillna("")
            is_table = texts[0].startswith('"') or all(are_names(words[each]) for each in words)
            if is_table and all(re.match(split_at_spaces, text) for text in texts):
                separator = " "
        fields, widths = table_of(lines, separator)
    except InputError as error:
        raise InputError(f"Could not read {path}. {error}") from None
    if is_short := len(widths) > 1 and (widths[1:] == widths[0] + 1).all():
        fields[0] = ["", *fields[0, :-1]]
    table = pd.DataFrame(fields[:, (fields != "").any(axis=0)])
    header = list(table.iloc[0])
    if has_header := is_short or _is_header(header, table.iloc[1:, 0]):
        table = table.iloc[1:]
    is_filler = table.shape[1] > 1 and (not has_header or EITHER.fullmatch(header[0]))
    later = (column for _, column in table.iloc[:, 1:].items())
    if is_filler and is_numbering(table.iloc[:, 0].array) and any(map(are_names, later)):
        table, header = table.iloc[:, 1:], header[1:]
    if not has_header or is_numbering(header) or header[0] in ("V1", "X1"):
        header = [f"column_{place + 1}" for place in range(len(header))]
    return table.set_axis(make_index_unique(pd.Index(header, dtype=object)), axis=1)


def _is_header(fields: list[str], below: pd.Series) -> bool:
    """A mistake here changes the number of names, which the matrix then shows."""
    if below.empty:
        return False
    if fields[0] == "0" and is_numbering(fields):  # as pandas heads columns without names
        return not are_numbers(below)
    is_named = any(kind.fullmatch(field) for field in fields for kind in (GENE, CELL))
    return is_named or EITHER.fullmatch(fields[0]) is not None
