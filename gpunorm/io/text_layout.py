"""How a table of text is laid out: its lines, its separator, and what its headings say of it."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpunorm.base.errors import InputError, listed

NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
MISSING = re.compile(r"|-|#?n/?a|nan|null|none", re.IGNORECASE)
# Beyond this, a table with the headings of genes and of cells has a column a gene after all.
MOST_COLUMNS_WHEN_LONG = 10


# Lines of delimited text, which pandas splits into fields and numbers.


#: In order of preference.
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
#: Stands as a field of its own after each line.
LINE_END = "\x1e"


class Line(NamedTuple):
    number: int
    text: str


def filled_lines(file: Iterable[str]) -> Iterator[Line]:
    """Spreadsheets write an empty row as a run of separators."""
    for number, text in enumerate(file, 1):
        if "\0" in text:
            raise InputError("It is not encoded as UTF-8, or is not text. Save it as UTF-8.")
        if text.strip(' \t\n,;|"'):
            yield Line(number, text.rstrip("\n"))


def split(text: str, separator: str, **options: Any) -> np.ndarray:
    """All fields as one column, since pandas takes long over each column of a wide table."""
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


def table_of(lines: Sequence[Line], separator: str) -> tuple[np.ndarray, np.ndarray]:
    """The lines' fields as text, filled up with empty ones; and each line's number of fields."""
    text = separator.join(f"{line.text}{separator}{LINE_END}" for line in lines)
    fields = np.array([], object)
    with suppress(pd.errors.ParserError):
        fields = split(text, separator, dtype=object)
    is_end = fields == LINE_END
    if is_end.sum() != len(lines):
        unclosed = next((line for line in lines if line.text.count('"') % 2), lines[0])
        raise InputError(f"A quote is not closed in line {unclosed.number}.")
    widths = np.diff(np.flatnonzero(is_end), prepend=-1) - 1
    table = np.full((len(lines), widths.max()), "", object)
    table[np.arange(widths.max()) < widths[:, None]] = [field.strip() for field in fields[~is_end]]
    return table, widths


def fields_of(lines: Sequence[Line], separator: str) -> list[list[str]]:
    """Without the empty fields at each line's end."""
    table, _ = table_of(lines, separator)
    return [list(row[: 1 + max(np.flatnonzero(row != ""), default=0)]) for row in table]


# Works out from the first lines of a table its separator, its header and its label columns.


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


# What the headings and names in a table of counts say about it.


def _heading(pattern: str) -> re.Pattern[str]:
    """In any case. A space in the pattern stands for any mark between words, or for none."""
    return re.compile(rf"[#\s]*({pattern.replace(' ', '[-_. ]?')})", re.IGNORECASE)


_ID = "( (ids?|names?|symbols?|index|idx|num(ber)?|label))*"
#: The headings of a column that names the genes, names the cells, or could do either.
GENE = _heading(
    rf"((ensembl|external|entrez|ncbi|hgnc|hugo|mgi) )?(genes?|features?|symbols?){_ID}"
    rf"|(ensembl|entrez|hgnc|transcript|target|tracking|probe|var){_ID}|bioproduct"
    r"|genes?[/\\]cells?"
)
CELL = _heading(
    rf"(cells?|(cell )?(barcodes?|bc)|spots?|(bc )?wells?|nucleus|beads?|obs|entity|cb){_ID}"
    r"|cells?[/\\]genes?"
)
EITHER = _heading(rf"(row|samples?|x|v1|no\.|id_ref|unnamed: 0(\.\d)?)?{_ID}")
#: The headings of numbers that describe a gene or a cell.
GENE_FACT = _heading(
    r"([a-z]* ([a-z]+ )?length|pos|stop|(gene|exon) size|base mean|n cells|gene (id )?version"
    r"|([a-z]+[-_.\s]|tx|cds|chrom)?(len|width|start|end|position|tss|strand)( pos(ition)?)?"
    r"|(chr|chrom|chromosome|seqnames?)(.scaffold)?( name)?|tpm|[fr]pkm"
    r"|([a-z]+[-_.%\s]+)*gc( (content|percent(age)?|pct|fraction|%))?)( (bp|kb)| \(.*\)|\.\.bp\.)?"
)
CELL_FACT = _heading(
    rf"(fov|field of view|slide|tile|section|region|batch|plate|sample|donor|patient){_ID}"
    rf"|((seurat )?clusters?|leiden|louvain|cell type|replicate|time point|day|age){_ID}"
    r"|(cell |nucleus )?(area|volume|width|height)|size factors?|lib(rary)? size|(umap|t sne) \d"
    r"|(center|centroid|global|local|min|max) [xyz]( .*)?|[xyz] (centroid|coord|global|local).*"
    r"|[xyz][-_.\s](um|px|pos)|(array|image) (row|col)|pxl_.*|in tissue"
    r"|n (counts?|features?|genes?|umis?)([-_.\s].*)?|total (counts|umis?|mrna.*)"
    r"|(percent|pct)[-_.\s]\D.*"  # but pct-1 is a worm's gene
)
#: The headings of the counts in a table with a line for each gene of each cell.
COUNT = _heading(r"(umi |mid |read )?counts?|(n )?umis?|n|freq|values?|(rsec adjusted )?molecules")
TOTAL = _heading(r"(grand |row |col )?(totals?|sums?|mean|average)")

BARCODE = re.compile(r"[ACGT]{12}")
GENE_ID = re.compile(r"ENS[A-Z]*[GT]\d{6}|FBgn\d|WBGene\d|^ERCC[-._]\d{5}")
COMMON_GENE = re.compile(r"actb|gapdh|malat1|b2m|mt-\w+|rp[ls]\d+|blank-\d+", re.IGNORECASE)


def heads_names(heading: str) -> bool:
    return any(kind.fullmatch(heading) for kind in (GENE, CELL, EITHER))


def axis_of_heading(heading: str) -> str | None:
    """Whether the column with this heading names or describes "genes" or "cells"."""
    if EITHER.fullmatch(heading):
        return None
    if GENE.fullmatch(heading) or GENE_FACT.fullmatch(heading):
        return "genes"
    return "cells" if CELL.fullmatch(heading) or CELL_FACT.fullmatch(heading) else None


def _axis_of_names(names: Sequence[str]) -> str | None:
    for axis, pattern in ("genes", GENE_ID), ("cells", BARCODE):
        if 2 * sum(bool(pattern.search(name)) for name in names) > len(names):
            return axis
    return "genes" if any(map(COMMON_GENE.fullmatch, names)) else None


def has_cells_in_rows(heading: str, rows: Sequence[str], columns: Sequence[str]) -> bool | None:
    """By the heading of the rows' names, and by the names. None if nothing shows it."""
    findings = [(axis, f"the heading {heading!r}")] if (axis := axis_of_heading(heading)) else []
    if axis := _axis_of_names(rows):
        findings.append((axis, f"the names of the rows, such as {rows[0]!r},"))
    if axis := _axis_of_names(columns):
        other = "cells" if axis == "genes" else "genes"
        findings.append((other, f"the names of the columns, such as {columns[0]!r},"))
    evidence = dict(findings)
    if len(evidence) > 1:
        raise InputError(
            f"By {evidence['cells']} its rows are cells, but by {evidence['genes']} they are "
            "genes. Choose with cells_in_rows=True or False (--cells-in-rows or --genes-in-rows)."
        )
    return "cells" in evidence if evidence else None


def are_numbers(column: pd.Series) -> bool:
    return bool(column.str.fullmatch(r"-?[\d.]+").all())


def are_names(column: pd.Series) -> bool:
    """Names seldom repeat, unlike types, samples and chromosomes."""
    given = column[~column.isin(["", "NA"])]
    return 2 * given.nunique() > len(given)


def is_numbering(values: Sequence[str]) -> bool:
    """As pandas and R number the rows."""
    first = int(values[0] == "1")
    return all(value == str(number) for number, value in enumerate(values, first))
