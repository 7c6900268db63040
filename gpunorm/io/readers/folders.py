"""Finds the matrix in a folder that a pipeline has written."""

import re
from pathlib import Path

from gpunorm.base.errors import InputError, listed
from gpunorm.io.readers.compression import plain_name

# As deep as sample/outs/per_sample_outs/sample/count/.
MOST_LEVELS = 5
#: The files of Cell Ranger, Space Ranger and Xenium, and the table of BD Rhapsody.
OTHER_MATRICES = re.compile(r".*((bc|cell_feature)_matri(x|ces_h5)\.h5|rsec_molspercell\.csv)")
#: What STARsolo, velocyto and kb-python put beside the main matrix.
VARIANT = re.compile(r"uniqueandmult|umidedup|spliced|ambiguous|cells_x_genes(?!\.total)")
#: Where a pipeline's paths to the cells, and to all barcodes, part.
FILTERED = re.compile(r"(per_sample_outs/.*)?filtered_(feature|gene)_bc_|(dge|counts)_filtered")
UNFILTERED = re.compile(
    r"(multi/count/|per_sample_outs/.*)?raw_(feature|gene|probe)_bc_|(dge|counts)_unfiltered"
)


def find_matrices(folder: Path) -> list[Path]:
    """The nearest on each path below the folder, without those that also have a filtered form."""

    def run_of(matrix: Path, kind: re.Pattern[str]) -> str | None:
        """The start of the path, which the filtered and the unfiltered matrix of a run share."""
        found = kind.search(matrix.relative_to(folder).as_posix().lower())
        return found.string[: found.start()] if found else None

    def nearest(parent: Path, levels: int) -> list[Path]:
        own = _matrices_in(parent)
        if levels == 1 or any(run_of(matrix, UNFILTERED) is None for matrix in own):
            return own
        children = filter(Path.is_dir, visible(parent))
        below = [matrix for child in children for matrix in nearest(child, levels - 1)]
        return own + [matrix for matrix in below if not own or run_of(matrix, FILTERED) is not None]

    if not (matrices := nearest(folder, MOST_LEVELS)):
        raise InputError(
            f"The folder {folder} is no zarr store, and holds no .mtx file or Cell Ranger matrix. "
            "Give the file of counts."
        )
    filtered = {run_of(matrix, FILTERED) for matrix in matrices} - {None}
    return [matrix for matrix in matrices if run_of(matrix, UNFILTERED) not in filtered]


def only_matrix(matrices: list[Path]) -> Path:
    if len(matrices) > 1:
        raise InputError(f"There are several matrices. Give one of: {listed(map(str, matrices))}.")
    return matrices[0]


def files_in(folder: Path) -> dict[str, Path]:
    """By plain name in lower case. A file stands in for its compressed copy."""
    files: dict[str, Path] = {}
    for path in visible(folder):
        if path.is_file():
            files.setdefault(plain_name(path).lower(), path)
    return files


def _matrices_in(folder: Path) -> list[Path]:
    files = files_in(folder)
    names = [name for name in files if name.endswith(".mtx") or OTHER_MATRICES.fullmatch(name)]
    has_main = any(re.search(r"matrix.*\.mtx|\.total\.mtx", name) for name in names)
    return [files[name] for name in names if not (has_main and VARIANT.search(name))]


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
