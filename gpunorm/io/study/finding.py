"""Tells a study from a single input, and lists its samples."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import h5py

from gpunorm.base.errors import InputError, listed
from gpunorm.io.readers.arguments import as_path
from gpunorm.io.readers.compression import open_text, plain_name
from gpunorm.io.readers.folders import find_matrices, only_matrix, visible
from gpunorm.io.readers.formats import explaining_failure, format_of, is_mtx
from gpunorm.io.readers.genomes import genome_folders
from gpunorm.io.readers.mtx_files import companions
from gpunorm.io.readers.native import is_zarr_store
from gpunorm.io.study.samples import Found, Sample, in_order, names_for, own_parts
from gpunorm.io.study.sheet import is_sheet, read_sheet

BINARY, TEXT = (".h5ad", ".h5", ".hdf5", ".loom"), (".csv", ".tsv", ".txt")


def study_in(given: Any) -> Found | None:
    """For the argument of `read`: a path, several, or a mapping from names to paths."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return study_of([as_path(given)])
    if not (each := list(given)):
        raise InputError("`path` holds no samples. Give at least one path.")
    if not isinstance(given, Mapping):
        return samples_of([as_path(path) for path in each])
    if "" in each:
        raise InputError(f"The sample {given['']} has an empty name.")
    return Found(in_order([Sample(str(name), as_path(given[name])) for name in each]))


def study_of(paths: Sequence[Path], output: Path | None = None) -> Found | None:
    """None for one path that is neither a folder of samples nor a sheet."""
    if len(paths) > 1:
        return samples_of(paths, output)
    return _expanded(paths[0], output)


def samples_of(paths: Sequence[Path], output: Path | None = None) -> Found:
    """Each path is a sample, a folder of them or a sheet. `output` is the command's."""
    studies = [_expanded(path, output) for path in paths]
    plain = [path for path, study in zip(paths, studies, strict=True) if study is None]
    samples = list(map(Sample, names_for(plain), plain)) if plain else []
    samples += [sample for study in filter(None, studies) for sample in study.samples]
    notes = [note for study in filter(None, studies) for note in study.notes]
    return Found(in_order(samples), notes)


def _expanded(path: Path, output: Path | None) -> Found | None:
    kind = format_of(path)
    if kind == "text" and is_sheet(path):
        return Found(in_order(read_sheet(path)))
    return _in_folder(path, output) if path.is_dir() and kind != "zarr" else None


def _in_folder(folder: Path, output: Path | None) -> Found | None:
    matrices: list[Path] = []
    with suppress(InputError):
        matrices = find_matrices(folder)
    owners = {matrix: tuple(own_parts(matrix.relative_to(folder))) for matrix in matrices}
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
    return Found(in_order(list(map(Sample, names_for(paths), paths))), notes, context)


def _companions(matrices: list[Path]) -> Iterator[Path]:
    for matrix in filter(is_mtx, matrices):
        with suppress(InputError):  # which the reader reports
            yield from companions(matrix)[1:]


def _other_entries(folder: Path, matrices: list[Path]) -> Iterator[Path]:
    """Also those one level down, in folders that no pipeline has written."""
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
    return suffix in TEXT and path.is_file() and not is_sheet(path) and _is_mostly_numbers(path)


def _has(path: Path, element: str) -> bool:
    if path.is_dir():
        return (path / element).exists()
    with suppress(OSError), h5py.File(path) as file:  # a damaged one is reported as a sample
        return element in file
    return False


def _is_mostly_numbers(path: Path) -> bool:
    """Unlike a table of the cells' labels, or a page of notes."""
    with explaining_failure(path, "text"), open_text(path) as file:
        lines = [line for line in islice(file, 20) if line.strip()][-1:]
    fields = re.findall(r'[^\s,;|"]+', "".join(lines))
    n_numbers = sum(bool(re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", field)) for field in fields)
    return n_numbers > 0 and 3 * n_numbers >= 2 * len(fields)
