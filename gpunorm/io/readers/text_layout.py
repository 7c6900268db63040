"""Works out from the first lines of a table its separator, its header and its label columns."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from statistics import median_high

from gpunorm.base.errors import InputError, listed
from gpunorm.io.readers.delimited import SEPARATORS, Line, fields_of
from gpunorm.io.readers.headings import (
    CELL,
    CELL_FACT,
    COUNT,
    EITHER,
    GENE,
    GENE_FACT,
    axis_of_heading,
    heads_names,
    is_numbering,
)

NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
MISSING = re.compile(r"|-|#?n/?a|nan|null|none", re.IGNORECASE)
# Beyond this, a table with the headings of genes and of cells has a column a gene after all.
MOST_COLUMNS_WHEN_LONG = 10


@dataclass(frozen=True)
class Layout:
    separator: str
    header_line: int
    #: A heading for every column.
    columns: list[str]
    #: The places of the columns that name or describe a row.
    labels: list[int]

    @cached_property
    def counts(self) -> list[int]:
        return sorted(set(range(len(self.columns))) - set(self.labels))


def find_layout(head: list[Line], annotation: Collection[str] | None) -> Layout:
    """`head` is the first lines that are not blank."""
    separator = _separator(head[len(head) // 2 :][-5:])
    rows = fields_of(head, separator)
    # Of equally common widths, the last wins: R's header is one field short.
    widths = Counter(len(row) for row in rows[::-1] if row[1:] and any(map(_is_number, row)))
    width = widths.most_common(1)[0][0]
    first = next((i for i in range(len(rows)) if not _is_title(rows[i : i + 2], width)), len(rows))
    body = list(zip(*(row for row in rows[first + 1 :] if len(row) == width), strict=True))
    if not body:
        raise InputError("There are no rows of counts below a header.")
    columns = _headings(rows[first], head[first].number, body)
    layout = Layout(separator, head[first].number, columns, _labels(columns, body, annotation))
    if not layout.counts:
        raise InputError("No column holds counts: all hold text, or describe the rows.")
    if unnamed := [place + 1 for place in layout.counts if not columns[place]]:
        raise InputError(
            f"Column {unnamed[0]} has no name in the header, line {layout.header_line}. Name it or "
            "remove it."
        )
    return layout


def _separator(lines: list[Line]) -> str:
    def numbers_a_line(separator: str) -> int:
        return median_high(
            sum(_is_number(field.strip(' "')) for field in line.text[:9999].split(separator))
            * (separator in line.text)
            for line in lines
        )

    # Spaces also pad the other separators, so they are the last resort.
    best = max(SEPARATORS, key=lambda each: min(numbers_a_line(each), 0.5 if each == " " else 1e9))
    if not numbers_a_line(best):
        raise InputError(
            "It is no table of counts: a row must be a name and numbers, separated by one of "
            f"{', '.join(SEPARATORS.values())}, but one is {lines[-1].text.strip()[:60]!r}."
        )
    return best


def _is_title(rows: list[list[str]], width: int) -> bool:
    """Whether the first of two consecutive rows stands above the header."""
    row, below = rows[0], rows[-1]
    if row[0].startswith("#"):
        return len(row) != width or not _is_number(below[-1])
    n_filled = sum(map(bool, row))
    return n_filled < width - 1 and (n_filled <= width / 2 or not _is_number(below[-1]))


def _headings(header: list[str], line: int, body: list[tuple[str, ...]]) -> list[str]:
    has_corner = _is_corner(header[0])
    # R leaves out the corner, and calls columns without names V1, V2 and so on.
    is_whole = header[0] != "V1" and heads_names(header[0])
    if len(header) == len(body) - 1 and not (is_whole and _is_number(body[1][0])):
        header, has_corner = ["", *header], True
    if len(header) != len(body):
        raise InputError(
            f"The header, line {line}, has {len(header):,} fields, but the rows have "
            f"{len(body):,}. Give every column a name."
        )
    pairs = zip(header[1:], body[1:], strict=True)
    names = [
        name for name, values in pairs if _is_number(values[0]) and not MISSING.fullmatch(name)
    ]
    n_numbers = sum(map(_is_number, names))
    if n_numbers > len(names) / 2 and not (has_corner and len(set(names)) == len(names)):
        raise InputError(
            f"There is no header: line {line} holds numbers. Add a line that names the columns; "
            "if this is it, leave its first field empty."
        )
    if all(map(_is_number, body[0])) and not (has_corner or COUNT.fullmatch(header[0])):
        raise InputError(
            f"The rows have no names: the first column, {header[0]!r}, holds numbers. Add a "
            "column of names; if this is it, call it 'id'."
        )
    return header


def _labels(
    columns: list[str], body: list[tuple[str, ...]], annotation: Collection[str] | None
) -> list[int]:
    if unknown := set(annotation or ()) - set(columns):
        raise InputError(
            f"`annotation` names {listed(sorted(unknown))}, which it has no column of."
        )
    places = range(len(columns))
    given = {place for place in places if columns[place] in (annotation or ())}
    names_both = all(any(map(kind.fullmatch, columns)) for kind in (GENE, CELL))
    if names_both and len(columns) <= MOST_COLUMNS_WHEN_LONG:
        counts = [p for p in places if COUNT.fullmatch(columns[p]) and p not in given]
        if len(counts) == 1:
            return [place for place in places if place not in counts]

    def is_label(place: int) -> bool:
        name, values = columns[place], body[place]
        # GC is also a gene, and so describes the rows only where they may be genes.
        axis = axis_of_heading(columns[0])
        # Lengths and positions are seldom zero, unlike the counts of a cell called LN_GC.
        may_be_cell = 3 * sum(not value.strip("0.") for value in values if value) > len(values)
        is_known = (
            (GENE_FACT.fullmatch(name) and axis != "cells" and not may_be_cell)
            or (CELL_FACT.fullmatch(name) and axis != "genes")
            or (EITHER.fullmatch(name) and len(values) > 3 and is_numbering(values))
            or GENE.fullmatch(name)
            or CELL.fullmatch(name)
        )
        if place == 0 or place in given or (annotation is None and is_known):
            return True
        if all(map(MISSING.fullmatch, values)):
            return _is_corner(name)
        # Numbers that we cannot read, such as "1 234" or "5%", must not pass for text.
        return not any(map(_is_number, values)) and any(value[:1].isalpha() for value in values)

    return sorted(given.union(takewhile(is_label, places)))


def _is_corner(heading: str) -> bool:
    return bool(EITHER.fullmatch(heading) or axis_of_heading(heading))


def _is_number(field: str) -> bool:
    return NUMBER.fullmatch(field) is not None
