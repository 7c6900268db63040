"""Finds the matrix in a folder that a pipeline has written."""

import re
from pathlib import Path

from gpunorm.base.errors import InputError, listed
from gpunorm.io.readers.compression import plain_name

# As deep as sample/outs/per_sample_outs/sample/count/.
MOST_LEVELS = 5
#: The files of Cell Ranger, Space Ranger and Xenium, and the table of BD Rhapsody.
OTHER_MATRICES = re.compile(r".*((bc|cell_feature)_matri(x|ces_h5)\.h5|rsec_molspercell\.csv)")
#: Where a pipeline's paths to the cells, and to all barcodes, part.
FILTERED = re.compile(r"(per_sample_outs/.*)?filtered_(feature|gene)_bc_|(dge|counts)_filtered")
UNFILTERED = re.compile(
    r"(multi/count/|per_sample_outs/.*)?raw_(feature|gene|probe)_bc_|(dge|counts)_unfiltered"
)


def find_matrices(folder: Path) -> list[Path]:
    """The nearest below the folder, without those that also have a filtered form."""
    levels, folders = [], [folder]
    for _ in range(MOST_LEVELS):
        levels.append([matrix for each in folders for matrix in _matrices_in(each)])
        if not all(_run_of(matrix, UNFILTERED) for matrix in levels[-1]):
            break
        folders = [child for each in folders for child in _visible(each) if child.is_dir()]
    filtered = {_run_of(matrix, FILTERED) for level in levels for matrix in level} - {None}
    for level in levels:
        if found := [matrix for matrix in level if _run_of(matrix, UNFILTERED) not in filtered]:
            return found
    raise InputError(
        f"The folder {folder} is no zarr store, and holds no .mtx file or Cell Ranger matrix. Give "
        "the file of counts."
    )


def only_matrix(matrices: list[Path]) -> Path:
    if len(matrices) > 1:
        raise InputError(f"There are several matrices. Give one of: {listed(map(str, matrices))}.")
    return matrices[0]


def files_in(folder: Path) -> dict[str, Path]:
    """By plain name in lower case. A file stands in for its compressed copy."""
    files: dict[str, Path] = {}
    for path in _visible(folder):
        if path.is_file():
            files.setdefault(plain_name(path).lower(), path)
    return files


def _run_of(matrix: Path, kind: re.Pattern[str]) -> str | None:
    """The start of the path, which the filtered and the unfiltered matrix of a run share."""
    path = matrix.absolute().as_posix().lower()
    return path[: found.start()] if (found := kind.search(path)) else None


def _matrices_in(folder: Path) -> list[Path]:
    files = files_in(folder)
    matrices = {name: path for name, path in files.items() if name.endswith(".mtx")}
    # Beside the main matrix, STARsolo puts its variants and kb-python the parts of its total.
    main = [path for name, path in matrices.items() if re.search(r"matrix|\.total\.mtx", name)]
    others = [path for name, path in files.items() if OTHER_MATRICES.fullmatch(name)]
    return main or list(matrices.values()) or others


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
