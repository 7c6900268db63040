"""The files that name the cells and the genes of a Matrix Market file."""

import re
from pathlib import Path

import pandas as pd

from gpunorm.base.errors import InputError
from gpunorm.io.readers.assembly import annotations
from gpunorm.io.readers.compression import open_text
from gpunorm.io.readers.delimited import filled_lines, table_of
from gpunorm.io.readers.features import GENE_EXPRESSION
from gpunorm.io.readers.headings import CELL, EITHER, GENE, is_numbering

#: The columns of genes as Cell Ranger orders them, and what a header may call them.
GENE_COLUMNS = {"gene_ids": r"ids?$", "name": r"name|symbol", "feature_types": r"^feature.?types?$"}


def read_cells(path: Path) -> pd.DataFrame:
    table = read_names(path, r'\s*("|\d+\s+\S+$)')
    unique = [name for name in table if table[name].is_unique]
    names = next(filter(CELL.fullmatch, unique), [*unique, table.columns[0]][0])
    return annotations(table.drop(columns=names), table[names])


def read_genes(path: Path) -> pd.DataFrame:
    """Without a header, the columns are id, name and type, of which the last may be missing."""
    table = read_names(path, r'\s*("|\d+\s|\w*\d[\w.]*\s)')
    if table.columns[0] == "column_1":
        table.columns = [*GENE_COLUMNS, *table.columns[3:]][: table.shape[1]]
    for ours, pattern in GENE_COLUMNS.items():
        found = [name for name in table if re.search(pattern, name, re.IGNORECASE)]
        if found and ours not in table:
            table = table.rename(columns={found[0]: ours})
    ids = table.get("gene_ids", table.iloc[:, 0])
    names = table.pop("name") if "name" in table else ids
    types = table.get("feature_types", pd.Series("", table.index))
    types = types.mask(types.str.fullmatch(r"(?i)(gene\Wexpression)?"), GENE_EXPRESSION)
    return annotations(
        table.assign(gene_ids=ids, feature_types=types), names.where(names != "", ids)
    )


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
        if "\t" not in texts[0] and all(re.match(split_at_spaces, text) for text in texts):
            separator = " " if separator == "\t" else separator
        table = pd.DataFrame(table_of(lines, separator)[0])
    except InputError as error:
        raise InputError(f"Could not read {path}. {error}") from None
    table = table.loc[:, (table != "").any()]
    header, rest = list(table.iloc[0]), table.iloc[1:]
    is_numbered = table.shape[1] > 1 and len(rest) > 0 and is_numbering(rest.iloc[:, 0].to_numpy())
    if is_numbered and not header[0].isdecimal():
        header = header[1:] if header[-1] else header[:-1]
        table = rest.iloc[:, 1:]
        return table.set_axis(header, axis=1) if _is_header(header) else _unheaded(table)
    if _is_header(header):
        return rest.set_axis(header, axis=1).rename(columns={"": "id"})
    has_numbers = table.shape[1] > 1 and is_numbering(table.iloc[:, 0].to_numpy())
    return _unheaded(table.iloc[:, int(has_numbers) :])


def _is_header(fields: list[str]) -> bool:
    is_named = any(kind.fullmatch(field) for field in fields for kind in (GENE, CELL))
    return is_named or (len(fields) > 1 and all(map(EITHER.fullmatch, fields[:2])))


def _unheaded(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_axis([f"column_{place + 1}" for place in range(table.shape[1])], axis=1)
