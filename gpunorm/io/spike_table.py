"""`gn.read_spike_table`: reads the maker's table of the ERCC spike-ins' concentrations."""

import csv
import math
import re
from numbers import Integral
from os import PathLike

from gpunorm.base.errors import InputError
from gpunorm.io.inputs import as_path

NAME_HEADING = re.compile(r"ercc[\W_]*id", re.IGNORECASE)
# A point or comma that is not followed by three digits cannot group thousands.
DECIMAL_MARK = re.compile(r"([.,])(\d{1,2}|\d{4,})\b")
SEPARATORS = "\t,;|"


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
        lines = as_path(path).read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"The spike-in table {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The spike-in table {path} is not UTF-8 text. Save it as such.") from None
    if any(len(line) > csv.field_size_limit() for line in lines):
        raise InputError(f"{path} is no spike-in table: its lines are far too long.")
    start, separator, columns = _find_header(lines, mix, path)
    entries = []
    rows = csv.reader(lines[start:], delimiter=separator, skipinitialspace=separator != "\t")
    for fields in rows:
        name, text = ("".join(fields[column : column + 1]).strip() for column in columns)
        is_note = not name.strip("-") or NAME_HEADING.fullmatch(name) or fields[0].startswith("#")
        if not is_note:
            entries.append((f"Line {start + rows.line_num} of {path}", name, text))
    table: dict[str, float] = {}
    texts = _with_decimal_points([text for _, _, text in entries])
    for (where, name, _), text in zip(entries, texts, strict=True):
        amount = _as_amount(text, where)
        if table.setdefault(name, amount) != amount:
            raise InputError(f"{where} gives {name} a second concentration. Keep one of them.")
    if not table:
        raise InputError(f"The spike-in table {path} has no rows with an ERCC ID.")
    return table


def _find_header(lines: list[str], mix: int, path: object) -> tuple[int, str, list[int]]:
    """The header's line number, its separator, and the columns of the names and the amounts."""
    headings = NAME_HEADING, re.compile(rf"conc.*mix[\W_]*{mix}(\D.*)?", re.IGNORECASE)
    for number, line in enumerate(lines, 1):
        for separator in SEPARATORS if NAME_HEADING.search(line) else "":
            quoted = next(csv.reader([line], delimiter=separator))
            fields = [field.strip().strip('"') for field in quoted]
            found = [next(filter(heading.fullmatch, fields), "") for heading in headings]
            if all(found):
                return number, separator, [fields.index(field) for field in found]
    raise InputError(
        f'The spike-in table {path} has no header with the columns "ERCC ID" and "concentration '
        f'in Mix {mix}", separated by tabs, commas or semicolons.'
    )


def _with_decimal_points(texts: list[str]) -> list[str]:
    """The comma of "30,000" is read only if another number shows what the table means by it."""
    marks = {found[1] for text in texts if (found := DECIMAL_MARK.search(text))}
    if marks == {","} and not any("." in text for text in texts):
        return [text.replace(",", ".") for text in texts]
    return [text.replace(",", "") for text in texts] if marks == {"."} else texts


def _as_amount(text: str, where: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 < amount < math.inf:
        raise InputError(
            f"{where} has the concentration {text!r}. It must be a positive number, with a decimal "
            "point and no thousands separator."
        )
    return amount
