"""Lines of delimited text, which pandas splits into fields and numbers."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpunorm.base.errors import InputError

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
