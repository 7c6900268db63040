"""Parses a table of text: finds its separator, header and columns of labels, and reads its rows."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, takewhile
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError, listed
from gpunorm.io import headings
from gpunorm.io.inputs import BLOCK_ENTRIES, open_text, sparse_rows

NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
MISSING = re.compile(r"|-|#?n/?a|nan|null|none", re.IGNORECASE)
#: These stand where a count should, and are no names of cells.
UNREADABLE = re.compile(rf"{MISSING.pattern}|inf|#.*!|\d+(\s\d{{3}})+", re.IGNORECASE)
#: The separators that are tried, in order of preference.
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
#: This mark stands as a field of its own after each line, while the lines are split together.
LINE_END = "\x1e"
#: The layout is worked out from this many lines at the start.
HEAD_LINES = 40


class Line(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class Layout:
    separator: str
    #: Without a header, this is the line above the counts.
    header_line: int
    has_header: bool
    #: The headings of all columns.
    columns: list[str]
    #: The places of the columns that name or describe a row.
    labels: list[int]

    @cached_property
    def counts(self) -> list[int]:
        return sorted(set(range(len(self.columns))) - set(self.labels))


def parse_table(
    path: Path, annotation: Sequence[str] | None
) -> tuple[sp.csr_matrix, Layout, pd.DataFrame]:
    """The counts, the layout and the columns of labels, whose index is the lines' numbers."""
    with open_text(path) as file:
        lines = (line for line in filled_lines(file) if not line.text.startswith("##"))
        if not (head := list(islice(lines, HEAD_LINES))):
            raise InputError("It is empty.")
        layout = _find_layout(head, annotation)
        body = (line for line in chain(head, lines) if line.number > layout.header_line)
        height = max(BLOCK_ENTRIES // (len(layout.columns) + 16 * len(layout.labels)), 1)
        parser = _RowParser(layout)
        X = sparse_rows(map(parser.parse, iter(lambda: list(islice(body, height)), [])))
    parser.check_marks()
    labels = pd.concat(parser.labels).set_axis([layout.columns[p] for p in layout.labels], axis=1)
    filled = (labels != "").any().to_numpy()
    return X, layout, labels.loc[:, filled] if filled.any() else labels


def _find_layout(head: list[Line], annotation: Collection[str] | None) -> Layout:
    """Work out a table's layout from its first lines that are not blank."""
    if len(head) == 1 + sum(line.text.startswith("#") for line in head[:-1]):
        raise InputError(f"It is no table of counts, only a header: {head[-1].text[:60]!r}.")
    separator = _separator(head[len(head) // 2 :][-5:])
    rows = _fields_of(head, separator)
    # Of equally common widths, the last wins: R's header is one field short.
    widths = Counter(len(row) for row in rows[::-1] if row[1:] and any(map(_is_number, row)))
    width = widths.most_common(1)[0][0]
    first = next((i for i in range(len(rows)) if not _is_title(rows[i : i + 2], width)), len(rows))
    body = list(zip(*(row for row in rows[first + 1 :] if len(row) == width), strict=True))
    if not body:
        raise InputError("There are no rows of counts below a header.")
    columns = _headings(rows[first], head[first].number, body)
    start = head[first].number - (columns is None)
    named = columns or ["", *(f"column_{place + 1}" for place in range(1, width))]
    layout = Layout(separator, start, bool(columns), named, _labels(named, body, annotation))
    if not layout.counts:
        raise InputError("No column holds counts: all hold text, or describe the rows.")
    if unnamed := [place + 1 for place in layout.counts if not named[place]]:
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


def _headings(header: list[str], line: int, body: list[tuple[str, ...]]) -> list[str] | None:
    """A heading for each column of the body; or None if the first line holds counts itself."""
    has_corner = _is_corner(header[0])
    # R leaves out the corner, and calls columns without names V1, V2 and so on.
    is_whole = header[0] != "V1" and headings.heads_names(header[0])
    if len(header) == len(body) - 1 and not (is_whole and _is_number(body[1][0])):
        header, has_corner = ["", *header], True
    if len(header) != len(body):
        raise InputError(
            f"The header, line {line}, has {len(header):,} fields, but the rows have "
            f"{len(body):,}. Give every column a name."
        )
    pairs = zip(header[1:], body[1:], strict=True)
    names = [name for name, below in pairs if _is_number(below[0]) and not MISSING.fullmatch(name)]
    n_numbers = sum(map(_is_number, names))
    if n_numbers > len(names) / 2 and not (has_corner and len(set(names)) == len(names)):
        return None
    if not has_corner and all(map(UNREADABLE.fullmatch, header[1:])):
        return None
    if all(map(_is_number, body[0])) and not (has_corner or headings.is_count(header[0])):
        raise InputError(
            f"The rows have no names: the first column, {header[0]!r}, holds numbers. Add a "
            "column of names; if this is it, call it 'id'."
        )
    return header


def _labels(
    columns: list[str], body: list[tuple[str, ...]], annotation: Collection[str] | None
) -> list[int]:
    """The places of the columns that hold no counts."""
    if unknown := set(annotation or ()) - set(columns):
        raise InputError(
            f"`annotation` names {listed(sorted(unknown))}, which it has no column of."
        )
    places = range(len(columns))
    given = {place for place in places if columns[place] in (annotation or ())}
    has_cells = any(map(headings.names_cells, columns)) or {"x", "y"} <= {*map(str.lower, columns)}
    names_both = has_cells and any(map(headings.names_genes, columns))
    if names_both and len(columns) <= headings.MOST_COLUMNS_WHEN_LONG:
        counts = [p for p in places if headings.is_count(columns[p]) and p not in given]
        if len(counts) == 1:
            return [place for place in places if place not in counts]

    def is_label(place: int) -> bool:
        name, values = columns[place], body[place]
        # GC is also a gene, and so describes the rows only where they may be genes.
        axis = headings.axis_of_heading(columns[0])
        # Lengths and positions are seldom zero, unlike the counts of a cell called LN_GC.
        may_be_cell = 3 * sum(not value.strip("0.") for value in values if value) > len(values)
        is_known = (
            (headings.describes_genes(name) and axis != "cells" and not may_be_cell)
            or (headings.describes_cells(name) and axis != "genes")
            or (headings.names_either(name) and len(values) > 3 and is_numbering(values))
            or headings.names_an_axis(name)
        )
        if place == 0 or place in given or (annotation is None and is_known):
            return True
        if all(map(MISSING.fullmatch, values)):
            return _is_corner(name)
        # Numbers that we cannot read, such as "1 234" or "5%", must not pass for text.
        return not any(map(_is_number, values)) and any(value[:1].isalpha() for value in values)

    return sorted(given.union(takewhile(is_label, places)))


def _is_corner(heading: str) -> bool:
    return bool(headings.names_either(heading) or headings.axis_of_heading(heading))


def _is_number(field: str) -> bool:
    return NUMBER.fullmatch(field) is not None


class _RowParser:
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
            numbers = _split(separator.join(rows), separator, decimal=self._mark)
            counts = numbers.reshape(len(lines), len(layout.counts))
        if counts is None or counts.dtype.kind not in "iuf" or not np.isfinite(counts).all():
            self._explain(lines)
        self.labels.append(pd.DataFrame(table[:, layout.labels], [line.number for line in lines]))
        return counts

    def check_marks(self) -> None:
        """Refuse 1.234 and 1,234, unless other numbers of the table show what they mean."""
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
        """Raise an error that names the first wrong line or value."""
        layout, places = self._layout, self._layout.counts
        for (number, _), fields in zip(lines, _fields_of(lines, layout.separator), strict=True):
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


# Lines, fields and names, which the readers of mtx files and sample sheets also use.


def filled_lines(file: Iterable[str]) -> Iterator[Line]:
    """The lines that are not empty. Spreadsheets write an empty row as a run of separators."""
    for number, text in enumerate(file, 1):
        if "\0" in text:
            raise InputError("It is not encoded as UTF-8, or is not text. Save it as UTF-8.")
        if text.strip(' \t\n,;|"'):
            yield Line(number, text.rstrip("\n"))


def table_of(lines: Sequence[Line], separator: str) -> tuple[np.ndarray, np.ndarray]:
    """The lines' fields as text, filled up with empty ones; and each line's number of fields."""
    text = separator.join(f"{line.text}{separator}{LINE_END}" for line in lines)
    fields = np.array([], object)
    with suppress(pd.errors.ParserError):
        fields = _split(text, separator, dtype=object)
    is_end = fields == LINE_END
    if is_end.sum() != len(lines):
        unclosed = next((line for line in lines if line.text.count('"') % 2), lines[0])
        raise InputError(f"A quote is not closed in line {unclosed.number}.")
    widths = np.diff(np.flatnonzero(is_end), prepend=-1) - 1
    table = np.full((len(lines), widths.max()), "", object)
    table[np.arange(widths.max()) < widths[:, None]] = [field.strip() for field in fields[~is_end]]
    return table, widths


def _fields_of(lines: Sequence[Line], separator: str) -> list[list[str]]:
    """Each line's fields as text, without the empty ones at its end."""
    table, _ = table_of(lines, separator)
    return [list(row[: 1 + max(np.flatnonzero(row != ""), default=0)]) for row in table]


def _split(text: str, separator: str, **options: Any) -> np.ndarray:
    """Split text into one column of fields, since pandas is slow over a wide table's columns."""
    column = pd.read_csv(
        io.StringIO(text + separator),
        sep="\0",
        lineterminator=separator,
        names=[0],
        na_filter=False,
        skip_blank_lines=separator == " ",
        skipinitialspace=True,
        low_memory=False,
        **options,
    )
    return column[0].to_numpy()


def are_numbers(column: pd.Series) -> bool:
    return bool(column.str.fullmatch(r"-?[\d.]+").all())


def are_names(column: pd.Series) -> bool:
    """Whether a column can hold names, which seldom repeat, unlike types or chromosomes."""
    given = column[~column.isin(["", "NA"])]
    return 2 * given.nunique() > len(given)


def is_numbering(values: Sequence[str]) -> bool:
    """Whether the values count up from 0 or 1, as pandas and R number the rows."""
    first = int(values[0] == "1")
    return all(value == str(number) for number, value in enumerate(values, first))
