"""Sample sheets: tables with a line for each sample, and a column of paths."""

import os
import re
from pathlib import Path

import pandas as pd

from gpunorm.base.errors import InputError
from gpunorm.io.readers.arguments import as_path
from gpunorm.io.readers.compression import open_text
from gpunorm.io.readers.delimited import Line, filled_lines, table_of
from gpunorm.io.readers.headings import CELL, GENE, is_numbering
from gpunorm.io.study.samples import SAMPLE, SUFFIXES, Sample, names_for

PATH = re.compile(r"(?i)(\w+[-_. ])?(file[-_. ]?(name|path)?|path|folder|dir(ectory)?)s?")
#: The headings of the samples' names, best first.
NAMES = [r"samples?", r"sample[-_. ]?(name|id)", r"name", r"library([-_. ]?id)?", r"id"]
FILE_NAME = re.compile(rf"(?i).+{SUFFIXES}(\.gz|\.bz2|\.xz)?/?")
NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+)([eE][-+]\d+)?", re.ASCII)
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
MISSING = ("", "na", "n/a", "#n/a", "nan")
#: The characters in which a sheet shows itself, and the lines among them that are looked at.
HEAD, HEAD_LINES = 100_000, 40
#: A table with more numbers in a line holds counts: if the files that it names exist, and if not.
MOST_NUMBERS = {True: 50, False: 10}


def is_sheet(path: Path) -> bool:
    try:
        with open_text(path) as file:
            head = file.read(HEAD)
        lines = head.split("\n")[: -1 if len(head) == HEAD else None]
        return _layout(list(filled_lines(lines))[:HEAD_LINES], path.parent) is not None
    except Exception:  # the reader of counts says what is wrong with the file
        return False


def read_sheet(path: Path) -> list[Sample]:
    try:
        with open_text(path) as file:
            lines = list(filled_lines(file))
        return _samples(lines, path.parent)
    except (InputError, UnicodeDecodeError) as error:
        raise InputError(f"Could not read the sample sheet {path}. {error}") from None


def _layout(lines: list[Line], folder: Path) -> tuple[str, int, int] | None:
    """The separator, the header's place among the lines (-1 for none), and the column of paths."""
    found = []
    for separator in "\t;,|":
        try:
            table, widths = table_of(lines, separator)
        except InputError:
            continue
        numbers = [sum(bool(NUMBER.fullmatch(field)) for field in row) for row in table[-2:]]
        for place in range(min(table.shape[1], 100)):
            header, n_there, n_alike = _evidence(list(table[:, place]), folder)
            is_headed = header >= 0 and bool(PATH.fullmatch(table[header, place]))
            of_counts = header >= 0 and any(k.fullmatch(table[header, 0]) for k in (GENE, CELL))
            is_likely = n_there or (not of_counts and (n_alike or is_headed))
            if is_likely and max(numbers) <= MOST_NUMBERS[n_there > 0]:
                rank = n_there > 0, is_headed, n_there, n_alike, widths[-1]
                found.append((rank, separator, header, place))
    return max(found, key=lambda each: each[0])[1:] if found else None


def _evidence(column: list[str], folder: Path) -> tuple[int, int, int]:
    """The header's row, and how many fields below it are paths that exist, or look like files."""
    there = [_exists(field, folder) for field in column]
    alike = [bool(FILE_NAME.fullmatch(field)) for field in column]
    first = next((row for row in range(len(column)) if there[row] or alike[row]), len(column))
    headed = [row for row, field in enumerate(column[: first + 1]) if PATH.fullmatch(field)]
    header = headed[0] if headed else first - 1
    below = [field for field in column[header + 1 :] if field]
    n_there, n_alike = sum(there[header + 1 :]), sum(alike[header + 1 :])
    # In a table of counts, such a column says which of a few files each cell came from.
    repeats = len(below) > 10 and 2 * len(set(below)) < len(below)
    is_rare = not headed and 2 * max(n_there, n_alike) < len(below)
    # Folders may be named by numbers, but counts must not pass for them.
    are_counts = all(map(NUMBER.fullmatch, below)) and not (headed and n_there)
    return (-1, 0, 0) if repeats or is_rare or are_counts else (header, n_there, n_alike)


def _exists(field: str, folder: Path) -> bool:
    # Unlike Path's, this takes a name that is too long for one that does not exist.
    return bool(field.strip("./")) and os.path.exists(folder / as_path(field))  # noqa: PTH110


def _samples(lines: list[Line], folder: Path) -> list[Sample]:
    separator, header, place = _layout(lines[:HEAD_LINES], folder) or (",", -1, 0)
    is_remark = [line.text.startswith("#") and n != header for n, line in enumerate(lines)]
    lines = [line for n, line in enumerate(lines) if n >= header and not is_remark[n]]
    fields, widths = table_of(lines, separator)
    table = pd.DataFrame(fields, [line.number for line in lines], dtype=object)
    if header >= 0:
        if len(lines) > 1 and (widths[1:] == widths[0] + 1).all() and fields[1:, -1].any():
            raise InputError("Its header is one field short. In R, write it with row.names=FALSE.")
        headings, table = [field.lstrip("# ").replace("/", "_") for field in fields[0]], table[1:]
    elif (fields != "").any(axis=0).sum() > 2:
        raise InputError("It needs a header line, such as sample,path,donor.")
    else:
        headings = ["path" if column == place else SAMPLE for column in table]
    for number, text in table[place].items():
        if not _exists(text, folder):
            fault = f"names {text!r}, which does not exist" if text else "has no path"
            raise InputError(f"Line {number} {fault}. Paths start from the sheet's folder.")
    paths = [folder / as_path(text) for text in table[place]]
    facts = _facts(table.drop(columns=place), headings)
    names = _names(facts) or names_for(paths)
    typed = {name: _typed(column, separator) for name, column in facts.items() if name != SAMPLE}
    return [
        Sample(name, path, {heading: values[row] for heading, values in typed.items()})
        for row, (name, path) in enumerate(zip(names, paths, strict=True))
    ]


def _facts(table: pd.DataFrame, headings: list[str]) -> dict[str, pd.Series]:
    facts = {}
    for place, column in table.items():
        heading = SAMPLE if headings[place].lower() == SAMPLE else headings[place]
        if not column.any() or (not heading and is_numbering(list(column))):
            continue
        if not heading and place > 0:
            number = column.index[column != ""][0]
            raise InputError(f"Line {number} has {column[number]!r} under no heading.")
        # R and pandas write the names of the rows without a heading.
        heading = heading or ("row_name" if SAMPLE in map(str.lower, headings) else SAMPLE)
        if heading in facts:
            raise InputError(f"Two columns are headed {heading!r}.")
        facts[heading] = column
    return facts


def _names(facts: dict[str, pd.Series]) -> list[str] | None:
    headings = (name for pattern in NAMES for name in facts if re.fullmatch(pattern, name, re.I))
    if (heading := next(headings, None)) is None:
        return None
    if (lacking := facts[heading] == "").any():
        raise InputError(f"Line {lacking.idxmax()} has no name under {heading!r}.")
    return list(facts[heading])


def _typed(column: pd.Series, separator: str) -> list[object]:
    """Numbers where all clearly are, so that 007 stays as it is; None for a missing value."""
    given = {text: text for text in column if text.lower() not in MISSING}
    if separator == ";":  # which goes with decimal commas, and with points for thousands
        given = {text: "" if GROUPED.fullmatch(text) else text.replace(",", ".") for text in given}
    if given and all(map(NUMBER.fullmatch, given.values())):
        kind = float if re.search("[.eE]", "".join(given.values())) else int
        numbers = {text: kind(plain) for text, plain in given.items()}
        if len(set(numbers.values())) == len(numbers):  # 1.1 and 1.10 are labels
            return [numbers.get(text) for text in column]
    return [text or None for text in column]
