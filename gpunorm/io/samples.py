"""Finds the samples of a study and their names: in a list, a folder or a sample sheet."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from anndata.io import read_elem

from gpunorm.base.errors import InputError, listed
from gpunorm.io import headings
from gpunorm.io.cellranger import matrix_groups
from gpunorm.io.h5ad import is_zarr_store, opened_root
from gpunorm.io.inputs import as_path, find_matrices, only_matrix, open_text, plain_name, visible
from gpunorm.io.mtx import companions, genome_folders
from gpunorm.io.read import explaining_failure, format_of, is_mtx
from gpunorm.io.text_layout import GROUPED, Lines, fields_of, filled_lines, is_numbering, read_lines

BINARY = (".h5ad", ".h5", ".hdf5", ".loom")
TEXT = (".csv", ".tsv", ".txt", ".tab", ".counts", ".gem")
#: The column of `obs` with each cell's sample.
SAMPLE = "sample"
#: The names of files and folders that a pipeline gives alike to every sample.
STOCK_FOLDERS = re.compile(
    r"outs|per_sample_outs|multi|count|raw|filtered|(.*[-_.])?solo\.out|gene(full\w*)?|velocyto|sj"
    r"|alevin|af_quant|(dge|counts)_(un)?filtered|all-sample",
    re.IGNORECASE,
)
STOCK_ENDING = re.compile(
    r"(^|[-_.])((sample_|filtered_|raw_)+(feature|gene)_(bc|cell)_matri(x|ces(_h5)?)|quants_mat"
    r"|(count_|cell_feature_)?matrix|cells_x_genes(\.\w+)?|rsec_molspercell|dge|counts"
    r"|(un)?spliced([-_.]matrix)?|readspergene\.out)$",
    re.IGNORECASE,
)
SUFFIXES = r"\.(h5ad|zarr|h5|hdf5|loom|mtx|csv|tsv|txt|tab|gem)"

#: A sample sheet's heading for its column of paths.
PLAIN_PATH = re.compile(r"(file[-_. ]?(name|path)?|path|folder|dir(ectory)?)s?", re.IGNORECASE)
PATH = re.compile(rf"(\w+[-_. ])?{PLAIN_PATH.pattern}", re.IGNORECASE)
#: The headings of the samples' names, best first.
NAMES = [r"samples?", r"sample[-_. ]?(name|id)", r"name", r"library([-_. ]?id)?", r"id"]
FILE_NAME = re.compile(rf"(?i).+{SUFFIXES}(\.gz|\.bz2|\.xz)?/?")
NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+)([eE][-+]\d+)?", re.ASCII)
ANY_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
FRACTION = re.compile(r"-?\d*(\.\d*[1-9]\d*|[\d.]+[eE]-\d+)")
AS_SPACES = str.maketrans(',;|"', "    ")
MISSING = ("", "na", "n/a", "nan")
#: What a spreadsheet writes for a formula that failed, such as #N/A, #DIV/0! or #WERT!.
FAILED = re.compile(r"#(N/?[ABDV]|[^\sa-z,;]+[!?])")
#: A sheet must show itself within this many characters and lines.
HEAD, HEAD_LINES = 100_000, 40
#: With more numbers in a line, a table holds counts. The key is whether the files it names exist.
MOST_NUMBERS = {True: 50, False: 10}
#: A wider table holds counts, unless its rows are cells. The key is whether it has many fractions.
MOST_SIDE_COLUMNS = {True: 300, False: 30}


class Sample(NamedTuple):
    name: str
    path: Path
    #: The other columns of its row in the sample sheet.
    facts: Mapping[str, Any] = {}
    #: Whether it was found in a folder. One that the user has named is never passed over.
    is_from_folder: bool = False


class Found(NamedTuple):
    samples: list[Sample]
    #: These tell the user which files were passed over.
    notes: Sequence[str] = ()
    #: This is put before an error, where the user may not have meant a study.
    context: str = ""

    def without(self, paths: Collection[Path], what: str) -> "Found":
        kept = [sample for sample in self.samples if sample.path not in paths]
        notes = [*self.notes, f"passed over, as {what}: {listed(map(str, paths))}"]
        return Found(kept, notes, self.context) if paths else self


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


def study_of(paths: Sequence[Path]) -> Found | None:
    """The samples at a command's inputs, or None for a single input."""
    return _samples_of(paths) if len(paths) > 1 else _expanded(paths[0])


def _samples_of(paths: Sequence[Path]) -> Found:
    """The samples at paths of which each is a sample, a folder of them or a sheet."""
    studies = [_expanded(path) for path in paths]
    plain = [path for path, study in zip(paths, studies, strict=True) if study is None]
    samples = list(map(Sample, _names_for(plain), plain)) if plain else []
    samples += [sample for study in filter(None, studies) for sample in study.samples]
    notes = [note for study in filter(None, studies) for note in study.notes]
    return Found(_in_order(samples), notes)


def _expanded(path: Path) -> Found | None:
    """The samples of a folder or a sheet, or None if the path is itself one sample."""
    kind = format_of(path)
    if kind == "text" and (layout := _sheet_layout(path)):
        try:
            return Found(_in_order(_read_sheet(path, *layout)))
        except InputError as error:
            raise InputError(f"Could not read the sample sheet {path}. {error}") from None
    return _in_folder(path) if path.is_dir() and kind != "zarr" else None


def _in_folder(folder: Path) -> Found | None:
    matrices: list[Path] = []
    with suppress(InputError):
        matrices = find_matrices(folder)
    owners: dict[tuple[str, ...], list[Path]] = {}
    taken: dict[Path, tuple[str, ...]] = {}
    for matrix in matrices:
        files = [matrix]
        with suppress(InputError):  # which the reader reports
            files[:0] = companions(matrix)[1:] if is_mtx(matrix) else ()
        # Matrices with one file of barcodes, such as exons and introns, are of one sample.
        own = taken.get(files[0], tuple(_own_parts(matrix.relative_to(folder))))
        owners.setdefault(own, []).append(matrix)
        taken |= dict.fromkeys(files, own)
    # A matrix without a name of its own makes this one sample's folder.
    if () in owners or (len(matrices) > 1 and genome_folders(matrices)):
        return None
    paths = []
    for forms in owners.values():
        # Several are forms of one sample, such as STARsolo's raw and filtered, or its genomes.
        is_split = len(forms) > 1 and genome_folders(forms)
        paths.append(forms[0].parents[1] if is_split else only_matrix(forms))
    known = {path.resolve() for path in taken}
    entries = [path for path in _other_entries(folder, matrices) if path.resolve() not in known]
    paths += filter(_may_hold_counts, entries)
    # An earlier output for these samples would bring every cell a second time.
    joined = {path: parts for path in paths if (parts := _joined_from(path))}
    present = {name for path in paths if path not in joined for name in _own_parts(path)[-1:]}
    paths = [path for path in paths if not (path in joined and joined[path] <= present)]
    passed_over = sorted(set(entries) - set(paths))
    lies_deeper = any(any(path.rglob("*.h5*")) for path in passed_over)  # which must be listed
    if not paths or (len(paths) == len(matrices) == 1 and not lies_deeper):
        return None
    names = listed(str(path.relative_to(folder)) for path in passed_over)
    notes = [f"passed over in {folder}, as no sample's counts: {names}"] * bool(passed_over)
    context = f"The folder {folder.resolve().name} holds several matrices, taken as samples. "
    samples = [Sample(*each, {}, True) for each in zip(_names_for(paths), paths, strict=True)]
    return Found(_in_order(samples), notes, context)


def _other_entries(folder: Path, matrices: list[Path]) -> Iterator[Path]:
    """A folder's entries, and those of its subfolders that are not one pipeline's output."""
    above = {parent for matrix in matrices for parent in matrix.parents}
    outputs = {
        up for each in matrices for up in each.parents if not _own_parts(each.relative_to(up))
    }
    for entry in visible(folder):
        if not entry.is_dir() or is_zarr_store(entry):
            yield entry
        elif entry not in outputs:
            yield from (path for path in visible(entry) if path not in above)


def _may_hold_counts(path: Path) -> bool:
    """False for a file that surely holds none. A damaged one is reported as a sample."""
    suffix = Path(plain_name(path)).suffix.lower()
    if is_zarr_store(path) or suffix in BINARY:
        with suppress(Exception), opened_root(path) as root:
            if "obs" in root:  # without a matrix, it has only a run's results
                return "X" in root or "raw/X" in root or len(root.get("layers", ())) > 0
            return suffix not in (".h5", ".hdf5") or "matrix" in root or bool(matrix_groups(root))
        return True
    if not (suffix in TEXT and path.is_file()) or _sheet_layout(path):
        return False
    # Unlike counts, labels and notes are mostly words, coordinates are often negative, and the few
    # columns of a test's results are fractions.
    header, last, _ = _head(path)
    if header[1:] and all(map(headings.describes_genes, header[1:])):
        return False
    numbers = [field for row in last[-3:] for field in row if ANY_NUMBER.fullmatch(field)]
    is_numeric = 2 * len(numbers) >= sum(map(len, last[-3:])) or any(map(headings.is_count, header))
    are_results = len(header) <= MOST_SIDE_COLUMNS[False] and _share_of_fractions(last) > 0.6
    n_negative = sum(number.startswith("-") for number in numbers)
    return is_numeric and not are_results and 10 * n_negative < len(numbers)


def _share_of_fractions(rows: list[list[str]]) -> float:
    fields = [field for row in rows for field in row[:100]]
    return len([*filter(FRACTION.fullmatch, fields)]) / max(len(fields), 1)


def _joined_from(path: Path) -> set[str]:
    """The names of the files from which an earlier run has joined this one."""
    with suppress(Exception), opened_root(path) as root:
        paths = read_elem(root["uns/gpunorm/study/paths"])
        return {name for each in paths for name in _own_parts(Path(each))[-1:]}
    return set()


def _head(path: Path) -> tuple[list[str], list[list[str]], set[str]]:
    """Of a table's first lines, whatever separates them: the header, the last rows, all words."""
    with explaining_failure(path, "text"), open_text(path) as file:
        text = "".join([*islice(file, 3), file.read(HEAD), file.readline()]).translate(AS_SPACES)
    header, _, rest = text.strip().partition("\n")
    last = [row for line in rest.rsplit("\n", 20)[-20:] if (row := line.split())]
    return header.split(), last, set(text.lower().split())


def without_side_tables(found: Found, genes_of: Callable[[Path], Iterable[str]]) -> Found:
    """Passes over a folder's tables that name no gene, such as positions and the cells' metadata.

    The genes are those of the sample with the most columns, or those that most tables share.
    """
    widths, shared = {}, Counter[str]()
    for path in (sample.path for sample in found.samples if sample.is_from_folder):
        if format_of(path) == "text":
            header, last, words = _head(path)
            of_cells = headings.may_describe_cells(header, [row[0] for row in last])
            if of_cells or len(last[-1]) <= MOST_SIDE_COLUMNS[_share_of_fractions(last) > 0.1]:
                widths[path] = len(last[-1])
                shared.update(set(map(str.lower, header)) if of_cells else words)
    words = {word for word in shared if not ANY_NUMBER.fullmatch(word)}
    genes = {word for word in words if 2 * shared[word] > len(widths)}
    widest = max((each.path for each in found.samples), key=lambda path: widths.get(path, inf))
    if widths and widths.get(widest, inf) > max(len(genes), MOST_SIDE_COLUMNS[False]):
        genes = {name.lower() for name in genes_of(widest) if not ANY_NUMBER.fullmatch(name)}
    genes |= {word for word in words if headings.GENE_ID.search(word.upper())}
    genes |= set(filter(headings.COMMON_GENE.fullmatch, words))
    side = [path for path in widths if genes and genes.isdisjoint(_head(path)[2])]
    return found.without(side, "tables of no genes")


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


def _sheet_layout(path: Path) -> tuple[str, int, int] | None:
    """A sheet's separator, its header's line (0 for none) and its column of paths; or else None."""
    try:
        with open_text(path) as file:
            texts = (head := file.read(HEAD)).split("\n")[: -1 if len(head) == HEAD else None]
        lines = dict(islice(filled_lines(texts), HEAD_LINES))
    except Exception:  # the reader of counts says what is wrong with the file
        return None
    found = []
    for separator in (each for each in "\t;,|" if each == "\t" or each in head):
        rows = []
        with suppress(InputError):
            rows = fields_of(lines, separator)
        n_numbers = max((len([*filter(NUMBER.fullmatch, row)]) for row in rows[-2:]), default=0)
        for place, column in enumerate(islice(zip_longest(*rows, fillvalue=""), 100)):
            header, n_there, n_alike = _evidence(column, path.parent)
            heading, corner = (column[header], rows[header][0]) if header >= 0 else ("", "")
            is_headed, is_plain = (bool(each.fullmatch(heading)) for each in (PATH, PLAIN_PATH))
            is_likely = n_there or ((n_alike or is_headed) and not headings.names_an_axis(corner))
            if is_likely and n_numbers <= MOST_NUMBERS[n_there > 0]:
                rank = heading.lower() == "path", n_there > 0, is_plain, is_headed, n_there, n_alike
                found.append(((*rank, len(rows[-1])), separator, [0, *lines][header + 1], place))
    return max(found, key=lambda each: each[0])[1:] if found else None


def _evidence(column: Sequence[str], folder: Path) -> tuple[int, int, int]:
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


def _read_sheet(path: Path, separator: str, header: int, place: int) -> list[Sample]:
    lines, folder = read_lines(path), path.parent
    body = _without_remarks({n: lines[n] for n in lines if n > header}, separator, place, folder)
    rows = fields_of(lines := {header: lines.get(header, "")} | body, separator)
    table = pd.DataFrame(rows, list(lines), dtype=object).fillna("")
    titles, table = [each.lstrip("# ").replace("/", "_") for each in table.iloc[0]], table.iloc[1:]
    if not header:
        if (table != "").any().sum() > 2:
            raise InputError("It needs a header line, such as sample,path,donor.")
        titles = ["path" if column == place else SAMPLE for column in table]
    elif set(map(len, rows[1:])) == {len(rows[0]) + 1} and any(table.iloc[:, -1]):
        raise InputError("Its header is one field short. In R, write it with row.names=FALSE.")
    for number, text in table[place].items():
        if not _exists(text, folder):
            fault = f"names {text!r}, which does not exist" if text else "has no path"
            raise InputError(f"Line {number} {fault}. Paths start from the sheet's folder.")
    paths = [folder / as_path(text) for text in table[place]]
    facts = _facts(table.drop(columns=place), titles)
    if titles[place].lower() != "path":
        _refuse_rivals(titles[place], facts, folder)
    named = next((name for each in NAMES for name in facts if re.fullmatch(each, name, re.I)), None)
    if named and (lacking := facts[named] == "").any():
        raise InputError(f"Line {lacking.idxmax()} has no name under {named!r}.")
    names = list(facts[named]) if named else _names_for(paths)
    typed = {name: _typed(column, separator) for name, column in facts.items() if name != SAMPLE}
    return [
        Sample(name, path, {heading: values[row] for heading, values in typed.items()})
        for row, (name, path) in enumerate(zip(names, paths, strict=True))
    ]


def _without_remarks(lines: Lines, separator: str, place: int, folder: Path) -> Lines:
    """A line that starts with # is a remark, unless the # may be part of its first value."""
    rows = {}
    for number, text in lines.items():
        if text.startswith("#") and not FAILED.fullmatch(text.split(separator)[0]):
            path = "".join(text.split(separator)[place : place + 1]).strip(' "')
            if text.lstrip("#")[:1].isspace() or not _exists(path, folder):
                continue
            if not all(each.startswith("#") for each in lines.values()):
                raise InputError(
                    f"Line {number} starts with # and names a sample. To skip it, put a space "
                    "after the #. To read it, put its first value in quotes."
                )
        rows[number] = text
    return rows


def _refuse_rivals(heading: str, facts: dict[str, pd.Series], folder: Path) -> None:
    """Refuses a sheet in which another column holds paths too, under as good a heading."""
    for name, column in facts.items():
        text = column.iloc[0]
        # A plain word may be a folder's name by chance, as a sample's often is.
        is_path = PATH.fullmatch(name) or FILE_NAME.fullmatch(text) or "/" in text
        is_rival = PLAIN_PATH.fullmatch(name) or not PLAIN_PATH.fullmatch(heading)
        if is_path and is_rival and _exists(text, folder):
            raise InputError(
                f"Both {heading!r} and {name!r} hold paths. Head the column to be read 'path'."
            )


def _facts(table: pd.DataFrame, titles: list[str]) -> dict[str, pd.Series]:
    facts = {}
    for place, column in table.items():
        heading = SAMPLE if titles[place].lower() == SAMPLE else titles[place]
        if not column.any() or (not heading and is_numbering(list(column))):
            continue
        if not heading and place > 0:
            number = column.index[column != ""][0]
            raise InputError(f"Line {number} has {column[number]!r} under no heading.")
        # R and pandas write the names of the rows without a heading.
        heading = heading or ("row_name" if SAMPLE in map(str.lower, titles) else SAMPLE)
        if heading in facts:
            raise InputError(f"Two columns are headed {heading!r}.")
        facts[heading] = column
    return facts


def _typed(column: pd.Series, separator: str) -> list[object]:
    """A column as numbers if all clearly are, so that 007 stays text. Missing values are None."""
    column = column.map(lambda text: "" if FAILED.fullmatch(text) else text)
    given = {text: text for text in column if text.lower() not in MISSING}
    if separator == ";":  # which goes with decimal commas, and with points for thousands
        given = {text: "" if GROUPED.fullmatch(text) else text.replace(",", ".") for text in given}
    if given and all(map(NUMBER.fullmatch, given.values())):
        kind = float if re.search("[.eE]", "".join(given.values())) else int
        numbers = {text: kind(plain) for text, plain in given.items()}
        if len(set(numbers.values())) == len(numbers):  # 1.1 and 1.10 are labels
            return [numbers.get(text) for text in column]
    return [text or None for text in column]
