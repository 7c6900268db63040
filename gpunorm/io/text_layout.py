"""Parses a table of text: finds its separator, header and columns of labels, and reads its rows."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, dropwhile, groupby, islice, takewhile
from pathlib import Path
from statistics import median_high
from string import digits
from typing import NamedTuple, TypeAlias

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
FRACTION = re.compile(r"(?<![\w.,])\d*[.,]\d+(?![\d.,])[eE]?")
#: In such a number, the mark may group thousands or start decimals.
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
SWAPPED_MARKS = str.maketrans(".,", ",.")
#: The separators that are tried, in order of preference.
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
NOT_TEXT = 'It is not encoded as UTF-8, or is not text. Save it so; in Excel, as "CSV UTF-8".'
#: The layout is worked out from this many lines at the start.
HEAD_LINES = 40
#: Lines by their numbers, the fields of one, and the labels and counts of several.
Lines: TypeAlias = dict[int, str]
Row: TypeAlias = tuple[str, ...]
Block: TypeAlias = tuple[np.ndarray, np.ndarray]


class Layout(NamedTuple):
    separator: str
    #: Without a header, this is the line above the counts.
    header_line: int
    has_header: bool
    #: The headings of all columns.
    columns: list[str]
    #: The places of the columns that name or describe a row, and of the others.
    labels: list[int]
    counts: list[int]


def parse_table(
    path: Path, annotation: Sequence[str] | None
) -> tuple[sp.csr_matrix, Layout, pd.DataFrame]:
    """The counts, the layout and the columns of labels, whose index is the lines' numbers."""
    with open_text(path) as file:
        lines = (line for line in filled_lines(file) if not line[1].startswith("##"))
        layout = _find_layout(head := dict(islice(lines, HEAD_LINES)), annotation)
        body = dropwhile(lambda line: line[0] <= layout.header_line, chain(head.items(), lines))
        height = max(BLOCK_ENTRIES // (len(layout.columns) + 16 * len(layout.labels)), 1)
        parser = _RowParser(layout)
        X = sparse_rows(map(parser.parse, iter(lambda: dict(islice(body, height)), {})))
    parser.check_marks()
    labels = pd.concat(parser.labels).set_axis([layout.columns[p] for p in layout.labels], axis=1)
    filled = labels.to_numpy().any(axis=0).astype(bool)
    return X, layout, labels.loc[:, filled] if filled.any() else labels


def _find_layout(head: Lines, annotation: Collection[str] | None) -> Layout:
    """Work out a table's layout from its first lines that are not blank."""
    if not (texts := list(head.values())):
        raise InputError("It is empty.")
    if all(text.startswith("#") for text in texts[:-1]):
        raise InputError(f"It is no table of counts, only a header: {texts[-1][:60]!r}.")
    separator = _separator(texts[len(texts) // 2 :][-5:])
    rows = fields_of(head, separator)
    rows = [row[: 1 + max(compress(range(len(row)), row), default=0)] for row in rows]  # no padding
    # Of equally common widths, the last wins: R's header is one field short.
    widths = Counter(len(row) for row in rows[::-1] if row[1:] and any(map(_is_number, row)))
    width = widths.most_common(1)[0][0]
    first = next((i for i in range(len(rows)) if not _is_title(rows[i : i + 2], width)), len(rows))
    body = list(zip(*(row for row in rows[first + 1 :] if len(row) == width), strict=True))
    if not body:
        raise InputError("There are no rows of counts below a header.")
    columns = _headings(rows[first], line := list(head)[first], body)
    named = columns or ["", *(f"column_{place + 1}" for place in range(1, width))]
    labels = _labels(named, body, annotation)
    if not (counts := sorted(set(range(width)) - set(labels))):
        raise InputError("No column holds counts: all hold text, or describe the rows.")
    if unnamed := [place + 1 for place in counts if not named[place]]:
        raise InputError(f"Column {unnamed[0]} has no name in line {line}. Name it or remove it.")
    return Layout(separator, line - (columns is None), bool(columns), named, labels, counts)


def _separator(lines: list[str]) -> str:
    def numbers_a_line(separator: str) -> int:
        rows = (line[:9999].split(separator) * (separator in line) for line in lines)
        return median_high(sum(_is_number(field.strip(' "')) for field in row) for row in rows)

    # Spaces also pad the other separators, so they are the last resort.
    best = max(SEPARATORS, key=lambda each: min(numbers_a_line(each), 0.5 if each == " " else 1e9))
    if not numbers_a_line(best):
        raise InputError(
            "It is no table of counts: a row must be a name and numbers, separated by one of "
            f"{', '.join(SEPARATORS.values())}, but one is {lines[-1].strip()[:60]!r}."
        )
    return best


def _is_title(rows: list[Row], width: int) -> bool:
    """Whether the first of two consecutive rows stands above the header."""
    row, below = rows[0], rows[-1]
    if row[0].startswith("#"):
        return len(row) != width or not _is_number(below[-1])
    n_filled = sum(map(bool, row))
    return n_filled < width - 1 and (n_filled <= width / 2 or not _is_number(below[-1]))


def _headings(header: Row, line: int, body: list[Row]) -> list[str] | None:
    """A heading for each column of the body; or None if the first line holds counts itself."""
    has_corner = _is_corner(header[0])
    # R leaves out the corner, and calls columns without names V1, V2 and so on.
    is_whole = header[0] != "V1" and headings.heads_names(header[0])
    if len(header) == len(body) - 1 and not (is_whole and _is_number(body[1][0])):
        header, has_corner = ("", *header), True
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
    return list(header)


def _labels(columns: list[str], body: list[Row], annotation: Collection[str] | None) -> list[int]:
    """The places of the columns that hold no counts."""
    if unknown := set(annotation or ()) - set(columns):
        raise InputError(f"It has no column of {listed(sorted(unknown))}, named in `annotation`.")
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
        #: The mark that starts decimals, once a number shows it; and the first line in doubt.
        self._mark, self._doubt = "." * (layout.separator == ","), (0, "")

    def parse(self, lines: Lines) -> np.ndarray:
        if not (found := _loaded(lines, self._layout, np.int64, {})):
            self._find_mark(lines)
            swap = SWAPPED_MARKS if "," in (self._mark or self._doubt[1]) else {}
            found = _loaded(lines, self._layout, float, swap) or _checked(lines, self._layout, swap)
        self.labels.append(pd.DataFrame(found[0], np.fromiter(lines, int), dtype=object))
        return found[1]

    def check_marks(self) -> None:
        """Refuse 1.234 and 1,234, unless other numbers of the table show what they mean."""
        number, value = self._doubt
        if (mark := value.strip(digits)) not in self._mark:
            raise InputError(
                f"Line {number} has {value!r}, in which {mark!r} may group thousands or start "
                "decimals. Save the numbers without thousands separators; with commas between the "
                "columns, a point always starts decimals."
            )

    def _find_mark(self, lines: Lines) -> None:
        for number, text in takewhile(lambda _: not self._mark, lines.items()):
            if "." in text or "," in text:
                row = fields_of({number: text}, self._layout.separator)[0]
                counts = " ".join([row[place] for place in self._layout.counts if place < len(row)])
                for value in FRACTION.findall(counts) if "." in counts or "," in counts else ():
                    if not GROUPED.fullmatch(value):
                        self._mark = value.strip(f"{digits}eE")
                    elif not self._doubt[0]:
                        self._doubt = number, value
        if self._mark:
            self.check_marks()


def _loaded(lines: Lines, layout: Layout, kind: type, swap: dict[int, int]) -> Block | None:
    """The labels and counts, if NumPy can read them. It is quick for narrow and wide tables."""
    padding = f" \t{layout.separator}"
    texts = [(text.translate(swap) if swap else text).rstrip(padding) for text in lines.values()]
    runs = groupby(range(len(layout.columns)), layout.labels.__contains__)
    fields = [("", object if is_label else kind, (len(list(run)),)) for is_label, run in runs]
    delimiter = layout.separator.strip(" ") or None
    # Before version 2.3, NumPy only warns when it cuts a fraction to an integer.
    with suppress(ValueError, Warning), warnings.catch_warnings(action="error"):
        table = np.loadtxt(texts, fields, None, delimiter, quotechar='"', ndmin=1)
        parts = [table[name] for name in table.dtype.fields or ()]
        counts = np.hstack([part for part in parts if part.dtype != object])
        codes, names = pd.factorize(np.hstack([p for p in parts if p.dtype == object]).ravel())
        if np.isfinite(counts).all() and ' "' not in {name[:2] for name in names}:
            names = np.array([(n.translate(swap) if swap else n).strip() for n in names], object)
            return names[codes].reshape(len(lines), len(layout.labels)), counts
    return None


def _checked(lines: Lines, layout: Layout, swap: dict[int, int]) -> Block:
    """The labels and counts, field by field; or an error that names the first wrong line."""
    rows, width = fields_of(lines, layout.separator), len(layout.columns)
    for number, row in zip(lines, rows, strict=True):
        if len(row) < width or any(row[width:]):
            raise InputError(
                f"Line {number}, which starts with {row[0][:40]!r}, has {len(row):,} fields, but "
                f"the table has {width:,}. Fill in missing values and remove notes; if it is the "
                "last line, the file may be truncated."
            )
    table = np.array([row[:width] for row in rows], object)
    texts = table[:, layout.counts]
    counts = pd.to_numeric([text.translate(swap) for text in texts.flat], errors="coerce")
    is_wrong = ~np.isfinite(counts := counts.reshape(texts.shape))
    for at, place in np.argwhere(is_wrong)[:1]:
        number, text = list(lines)[at], texts[at, place]
        if is_wrong[at].all() and layout.counts[1:] and not any(map(MISSING.fullmatch, texts[at])):
            raise InputError(
                f"Line {number} holds text and no counts. Remove it; or if it is the header, "
                f"remove the title in line {layout.header_line}."
            )
        remedy = "Write plain numbers without thousands separators, and put columns of text first"
        remedy = "Write 0 where a gene was not seen" if MISSING.fullmatch(text) else remedy
        raise InputError(
            f"Line {number} has {text[:40]!r} in the column "
            f"{layout.columns[layout.counts[place]]!r}, which is not a number. {remedy}; or, if it "
            "holds no counts, name the column in annotation= (--annotation)."
        )
    return table[:, layout.labels], counts


# Lines, fields and names, which the readers of mtx files, sample sheets and spike-ins also use.


def filled_lines(file: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not empty. Spreadsheets write an empty row as a run of separators."""
    for number, text in enumerate(file, 1):
        if "\0" in text:
            raise InputError(NOT_TEXT)
        if text.strip(' \t\n,;|"'):
            yield number, text.strip(" \n")


def read_lines(path: Path) -> Lines:
    try:
        with open_text(path) as file:
            return dict(filled_lines(file))
    except UnicodeDecodeError:
        raise InputError(NOT_TEXT) from None


def fields_of(lines: Lines, separator: str) -> list[Row]:
    csv.field_size_limit(2**31 - 1)  # featureCounts' title lists all its inputs in one field
    # An open quote swallows the next line, so an empty one is added for the last.
    reader = csv.reader([*lines.values(), ""], delimiter=separator, skipinitialspace=True)
    rows = [tuple(map(str.strip, row)) for row in reader]
    if len(rows) <= len(lines):
        unclosed = (number for number, text in lines.items() if text.count('"') % 2)
        raise InputError(f"A quote is not closed in line {next(unclosed, min(lines))}.")
    return rows[:-1]


def are_numbers(column: pd.Series) -> bool:
    return all(re.fullmatch(r"-?[\d.]+", text) for text in column)


def are_names(column: pd.Series) -> bool:
    """Whether a column can hold names, which seldom repeat, unlike types or chromosomes."""
    given = column[~column.isin(["", "NA"])]
    return 2 * given.nunique() > len(given)


def is_numbering(values: Sequence[str]) -> bool:
    """Whether the values count up from 0 or 1, as pandas and R number the rows."""
    first = int(values[0] == "1")
    return all(value == str(number) for number, value in enumerate(values, first))
