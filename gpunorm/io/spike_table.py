"""`gn.read_spike_table`: reads the maker's table of the ERCC spike-ins' concentrations."""

import re
from collections.abc import Collection
from numbers import Integral
from os import PathLike

import pandas as pd

from gpunorm.base.errors import InputError
from gpunorm.io.inputs import as_path
from gpunorm.io.text_layout import Lines, fields_of, read_lines

NAME_HEADING = re.compile(r"ercc[\W_]*id", re.IGNORECASE)
# A point or comma that is not followed by three digits cannot group thousands.
DECIMAL_MARK = re.compile(r"([.,])(\d{1,2}|\d{4,})\b")
LONGEST_LINE = 100_000


def read_spike_table(path: str | PathLike[str], *, mix: int = 1) -> dict[str, float]:
    r"""Read the maker's table of ERCC spike-ins, and return each one's concentration by name.

    Parameters
    ----------
    path
        Delimited UTF-8 text, with the columns "ERCC ID" and "concentration in Mix 1".
    mix
        The mix whose column is read: 1 or 2.

    Examples
    --------
    >>> import gpunorm as gn
    >>> from pathlib import Path
    >>> _ = Path("ercc.csv").write_text("ERCC ID,concentration in Mix 1\nERCC-00130,30000")
    >>> gn.read_spike_table("ercc.csv")
    {'ERCC-00130': 30000.0}
    """
    if not isinstance(mix, Integral) or isinstance(mix, bool) or mix not in (1, 2):
        raise InputError(f"`mix` must be 1 or 2, not {mix!r}.")
    try:
        return _concentrations(read_lines(as_path(path)), mix)
    except (InputError, OSError) as error:
        raise InputError(f"Could not read the spike-in table {path}. {error}") from None


def _concentrations(lines: Lines, mix: int) -> dict[str, float]:
    if any(len(text) > LONGEST_LINE for text in lines.values()):
        raise InputError("Its lines are far too long.")
    start, separator, places = _find_header(lines, mix)
    lines = {number: text for number, text in lines.items() if number > start and text[0] != "#"}
    names, texts = {}, {}
    for number, row in zip(lines, fields_of(lines, separator), strict=True):
        name, text = ("".join(row[place : place + 1]) for place in places)
        if name.strip("-") and not (NAME_HEADING.fullmatch(name) or row[0].startswith("#")):
            names[number], texts[number] = name, text
    if not names:
        raise InputError("It has no rows with an ERCC ID.")
    table: dict[str, float] = {}
    for number, text in zip(names, _with_decimal_points(texts.values()), strict=True):
        if not 0 < (amount := float(pd.to_numeric(text, errors="coerce"))) < float("inf"):
            raise InputError(
                f"Line {number} has the concentration {text!r}. It must be a positive number, with "
                "a decimal point and no thousands separator."
            )
        if table.setdefault(name := names[number], amount) != amount:
            raise InputError(f"Line {number} gives {name} a second concentration. Keep only one.")
    return table


def _find_header(lines: Lines, mix: int) -> tuple[int, str, list[int]]:
    """The header's line number, its separator, and the columns of the names and the amounts."""
    headings = NAME_HEADING, re.compile(rf"conc.*mix[\W_]*{mix}(\D.*)?", re.IGNORECASE)
    for number, line in lines.items():
        for separator in "\t,;|" if NAME_HEADING.search(line) else "":
            fields = fields_of({number: line}, separator)[0]
            found = [next(filter(heading.fullmatch, fields), "") for heading in headings]
            if all(found):
                return number, separator, [fields.index(field) for field in found]
    raise InputError(
        f'It has no header with the columns "ERCC ID" and "concentration in Mix {mix}", separated '
        "by tabs, commas or semicolons."
    )


def _with_decimal_points(texts: Collection[str]) -> Collection[str]:
    """The comma of "30,000" is read only if another number shows what the table means by it."""
    marks = {found[1] for text in texts if (found := DECIMAL_MARK.search(text))}
    if marks == {","} and not any("." in text for text in texts):
        return [text.replace(",", ".") for text in texts]
    return [text.replace(",", "") for text in texts] if marks == {"."} else texts
