"""Finds the samples of a study and their names: in a list, a folder or a sample sheet."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import pandas as pd

from gpunorm.base.errors import InputError, listed
from gpunorm.io.h5ad import is_zarr_store
from gpunorm.io.headings import names_an_axis
from gpunorm.io.inputs import as_path, find_matrices, only_matrix, open_text, plain_name, visible
from gpunorm.io.mtx import companions, genome_folders
from gpunorm.io.read import explaining_failure, format_of, is_mtx
from gpunorm.io.text_layout import Line, filled_lines, is_numbering, table_of

BINARY, TEXT = (".h5ad", ".h5", ".hdf5", ".loom"), (".csv", ".tsv", ".txt")
#: The column of `obs` with each cell's sample.
SAMPLE = "sample"
#: The names of files and folders that a pipeline gives alike to every sample.
STOCK_FOLDERS = re.compile(
    r"outs|per_sample_outs|multi|count|raw|filtered|(.*[-_.])?solo\.out|gene(full\w*)?|velocyto|sj"
    r"|alevin|af_quant|(dge|counts)_(un)?filtered|all-sample",
    re.IGNORECASE,
)
STOCK_ENDING = re.compile(
    r"(^|[-_.])((sample_)?(filtered|raw)_(feature|gene)_bc_matri(x|ces(_h5)?)|cell_feature_matrix"
    r"|(count_)?matrix|quants_mat|cells_x_genes(\.\w+)?|rsec_molspercell|dge|counts)$",
    re.IGNORECASE,
)
SUFFIXES = r"\.(h5ad|zarr|h5|hdf5|loom|mtx|csv|tsv|txt)"

#: A sample sheet's heading for its column of paths.
PATH = re.compile(r"(?i)(\w+[-_. ])?(file[-_. ]?(name|path)?|path|folder|dir(ectory)?)s?")
#: The headings of the samples' names, best first.
NAMES = [r"samples?", r"sample[-_. ]?(name|id)", r"name", r"library([-_. ]?id)?", r"id"]
FILE_NAME = re.compile(rf"(?i).+{SUFFIXES}(\.gz|\.bz2|\.xz)?/?")
NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+)([eE][-+]\d+)?", re.ASCII)
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
MISSING = ("", "na", "n/a", "#n/a", "nan")
#: A sheet must show itself within this many characters and lines.
HEAD, HEAD_LINES = 100_000, 40
#: With more numbers in a line, a table holds counts. The key is whether the files it names exist.
MOST_NUMBERS = {True: 50, False: 10}


@dataclass(frozen=True)
class Sample:
    name: str
    path: Path
    #: The other columns of its row in the sample sheet.
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    samples: list[Sample]
    #: These tell the user which files were passed over.
    notes: Sequence[str] = ()
    #: This is put before an error, where the user may not have meant a study.
    context: str = ""


def study_in(given: Any) -> Found | None:
    """The samples that the argument of `gn.read` names, or None if it is a single input."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return study_of([as_path(given)])
    if not (each := list(given)):
        raise InputError("`path` holds no samples. Give at least one path.")
    if not isinstance(given, Mapping):
        return _samples_of([as_path(path) for path in each])
    if "" in each:
        raise InputError(f"The sample {given['']} has an empty name.")
    return Found(_in_order([Sample(str(name), as_path(given[name])) for name in each]))


def study_of(paths: Sequence[Path], output: Path | None = None) -> Found | None:
    """The samples at a command's inputs, without its `output`; or None for a single input."""
    return _samples_of(paths, output) if len(paths) > 1 else _expanded(paths[0], output)


def _samples_of(paths: Sequence[Path], output: Path | None = None) -> Found:
    """The samples at paths of which each is a sample, a folder of them or a sheet."""
    studies = [_expanded(path, output) for path in paths]
    plain = [path for path, study in zip(paths, studies, strict=True) if study is None]
    samples = list(map(Sample, _names_for(plain), plain)) if plain else []
    samples += [sample for study in filter(None, studies) for sample in study.samples]
    notes = [note for study in filter(None, studies) for note in study.notes]
    return Found(_in_order(samples), notes)


def _expanded(path: Path, output: Path | None) -> Found | None:
    """The samples of a folder or a sheet, or None if the path is itself one sample."""
    kind = format_of(path)
    if kind == "text" and _is_sheet(path):
        return Found(_in_order(_read_sheet(path)))
    return _in_folder(path, output) if path.is_dir() and kind != "zarr" else None


def _in_folder(folder: Path, output: Path | None) -> Found | None:
    matrices: list[Path] = []
    with suppress(InputError):
        matrices = find_matrices(folder)
    owners = {matrix: tuple(_own_parts(matrix.relative_to(folder))) for matrix in matrices}
    # A matrix without a name of its own makes this one sample's folder.
    if not all(owners.values()) or (len(matrices) > 1 and genome_folders(matrices)):
        return None
    paths = []
    for owner in dict.fromkeys(owners.values()):
        # Several are forms of one sample, such as STARsolo's raw and filtered, or its genomes.
        forms = [matrix for matrix in matrices if owners[matrix] == owner]
        is_split = len(forms) > 1 and genome_folders(forms)
        paths.append(forms[0].parents[1] if is_split else only_matrix(forms))
    passed_over: list[Path] = []
    taken = {path.resolve() for path in (*matrices, *_companions(matrices))}
    for path in _other_entries(folder, matrices):
        # Any other file at the output's place is a sample, which --force must not replace.
        is_output = output is not None and path.resolve() == output.resolve()
        if path.resolve() not in taken and not (is_output and _has(path, "uns/gpunorm")):
            (paths if _is_sample(path) else passed_over).append(path)
    if not paths or len(paths) == len(matrices) == 1:
        return None
    names = listed(str(path.relative_to(folder)) for path in passed_over)
    notes = [f"passed over in {folder}, as no sample's counts: {names}"] * bool(passed_over)
    context = f"The folder {folder} holds several matrices, which were taken as samples. "
    return Found(_in_order(list(map(Sample, _names_for(paths), paths))), notes, context)


def _companions(matrices: list[Path]) -> Iterator[Path]:
    for matrix in filter(is_mtx, matrices):
        with suppress(InputError):  # which the reader reports
            yield from companions(matrix)[1:]


def _other_entries(folder: Path, matrices: list[Path]) -> Iterator[Path]:
    """A folder's entries, and those of its subfolders that no pipeline has written."""
    pipelines = {parent for matrix in matrices for parent in matrix.parents}
    for entry in visible(folder):
        if not entry.is_dir() or is_zarr_store(entry):
            yield entry
        elif entry not in pipelines:
            yield from visible(entry)


def _is_sample(path: Path) -> bool:
    suffix = Path(plain_name(path)).suffix.lower()
    if is_zarr_store(path) or suffix in BINARY:
        # An earlier output for these samples would bring every cell a second time.
        return not _has(path, "uns/gpunorm/study")
    return suffix in TEXT and path.is_file() and not _is_sheet(path) and _is_mostly_numbers(path)


def _has(path: Path, element: str) -> bool:
    if path.is_dir():
        return (path / element).exists()
    with suppress(OSError), h5py.File(path) as file:  # a damaged one is reported as a sample
        return element in file
    return False


def _is_mostly_numbers(path: Path) -> bool:
    """Whether a table can hold counts, unlike one of the cells' labels, or a page of notes."""
    with explaining_failure(path, "text"), open_text(path) as file:
        lines = [line for line in islice(file, 20) if line.strip()][-1:]
    fields = re.findall(r'[^\s,;|"]+', "".join(lines))
    n_numbers = sum(bool(re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", field)) for field in fields)
    return n_numbers > 0 and 3 * n_numbers >= 2 * len(fields)


def _own_parts(path: Path) -> list[str]:
    """The parts of a matrix's path that someone chose, rather than a pipeline."""
    parts = [*path.parts[:-1], re.sub(f"(?i){SUFFIXES}$", "", plain_name(path))]
    # Cell Ranger 1 and 2 put a folder for the genome into this one.
    ends = [n + 1 for n, part in enumerate(parts) if part.endswith("_gene_bc_matrices")]
    parts = parts[: min(ends, default=None)]
    kept = (STOCK_ENDING.sub("", part) for part in parts if not STOCK_FOLDERS.fullmatch(part))
    return [part for part in kept if part and part != path.anchor]


def _names_for(paths: Sequence[Path]) -> list[str]:
    """The last own part of each path, with as many before it as tell the paths apart."""
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  (keeps links' names)
    for choice in [_own_parts(path) for path in whole], [list(path.parts) for path in whole]:
        shared = len(os.path.commonprefix(choice))  # noqa: RUF071  (of lists, so by whole parts)
        is_named = all(len(parts) > shared for parts in choice) or len(paths) == 1
        for length in range(1, max(map(len, choice)) + 1) if is_named else ():
            names = ["_".join(parts[shared * (len(paths) > 1) :][-length:]) for parts in choice]
            if len(set(names)) == len(names):
                return names
    return list(map(str, paths))


def _in_order(samples: Sequence[Sample]) -> list[Sample]:
    """Refuse repeats, and sort by name, so that results do not depend on the files' order."""
    files: dict[Any, Sample] = {}
    names: dict[str, Sample] = {}
    for sample in samples:
        if (first := files.setdefault(os.path.realpath(sample.path), sample)) is not sample:
            again = "" if first.path == sample.path else f", also as {first.path}"
            raise InputError(f"{sample.path} is given twice{again}. Give each sample once.")
        if (first := names.setdefault(sample.name, sample)) is not sample:
            raise InputError(
                f"{first.path} and {sample.path} are both called {sample.name!r}. Give each sample "
                "a name of its own, in a sample sheet."
            )
    return [names[name] for name in sorted(names)]


# Sample sheets: tables with a line for each sample, and a column of paths.


def _is_sheet(path: Path) -> bool:
    try:
        with open_text(path) as file:
            head = file.read(HEAD)
        lines = head.split("\n")[: -1 if len(head) == HEAD else None]
        return _layout(list(filled_lines(lines))[:HEAD_LINES], path.parent) is not None
    except Exception:  # the reader of counts says what is wrong with the file
        return False


def _read_sheet(path: Path) -> list[Sample]:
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
            of_counts = header >= 0 and names_an_axis(table[header, 0])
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
    names = _names(facts) or _names_for(paths)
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
    """A column as numbers if all clearly are, so that 007 stays text. Missing values are None."""
    given = {text: text for text in column if text.lower() not in MISSING}
    if separator == ";":  # which goes with decimal commas, and with points for thousands
        given = {text: "" if GROUPED.fullmatch(text) else text.replace(",", ".") for text in given}
    if given and all(map(NUMBER.fullmatch, given.values())):
        kind = float if re.search("[.eE]", "".join(given.values())) else int
        numbers = {text: kind(plain) for text, plain in given.items()}
        if len(set(numbers.values())) == len(numbers):  # 1.1 and 1.10 are labels
            return [numbers.get(text) for text in column]
    return [text or None for text in column]
