"""Parses the rows of a table a block at a time, and says where one is wrong."""

import re
from contextlib import suppress
from typing import NoReturn

import numpy as np
import pandas as pd

from gpunorm.base.errors import InputError
from gpunorm.io.readers.delimited import Line, fields_of, split, table_of
from gpunorm.io.readers.text_layout import MISSING, Layout


class RowParser:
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
            counts = split(separator.join(rows), separator, decimal=self._mark)
            counts = counts.reshape(len(lines), len(layout.counts))
        if counts is None or counts.ndim < 2 or counts.dtype.kind not in "iuf":
            self._explain(lines)
        if not np.isfinite(counts).all():
            self._explain(lines)
        self.labels.append(pd.DataFrame(table[:, layout.labels], [line.number for line in lines]))
        return counts

    def check_marks(self) -> None:
        """After the last row: refuse 1.234 and 1,234 unless other numbers show what they mean."""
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
        layout, places = self._layout, self._layout.counts
        for (number, _), fields in zip(lines, fields_of(lines, layout.separator), strict=True):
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
