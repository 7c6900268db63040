"""What all readers share: their arguments, finding and opening files, and their result."""

import bz2
import gzip
import lzma
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from anndata.utils import make_index_unique

from gpunorm.base.errors import InputError, listed
from gpunorm.io import headings

#: This many values of a dense table are held in memory at a time.
BLOCK_ENTRIES = 1 << 22
#: The matrix, the tables of its cells and genes, and the notes, as `assemble` takes them.
Parts: TypeAlias = tuple[Any, pd.DataFrame, pd.DataFrame, list[str]]
OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

#: A pipeline's matrix may lie as deep as sample/outs/per_sample_outs/sample/count/.
MOST_LEVELS = 5
#: The files of Cell Ranger, Space Ranger and Xenium, and the table of BD Rhapsody.
OTHER_MATRICES = re.compile(r".*((bc|cell_feature)_matri(x|ces_h5)\.h5|rsec_molspercell\.csv)")
#: What STARsolo, velocyto and kb-python put beside the main matrix.
VARIANT = re.compile(r"uniqueandmult|umidedup|spliced|ambiguous|cells_x_genes(?!\.total)")
#: The parts of a path that mark a pipeline's matrix of cells, and its matrix of all barcodes.
FILTERED = re.compile(
    r"(per_sample_outs/.*)?(filtered|sample)_(feature|gene)_bc_|(dge|counts)_filtered"
)
UNFILTERED = re.compile(
    r"(multi/count/|per_sample_outs/.*)?raw_(feature|gene|probe)_bc_|(dge|counts)_unfiltered"
)


class Reading(NamedTuple):
    adata: AnnData
    #: For the user: how the file was understood, and what was left out or renamed.
    notes: list[str]
    #: Where the names can be read alone, `adata.X` is left empty, and this reads it.
    read_matrix: Callable[[], sp.csr_matrix] | None = None


def assemble(X: Any, obs: pd.DataFrame, var: pd.DataFrame, notes: list[str]) -> Reading:
    """Make a reader's result. Repeated names get a suffix, and are kept in `original_name`."""
    notes = list(notes)
    for table, noun in (obs, "cell"), (var, "gene"):
        if len(table) == 0:
            raise InputError(f"The file holds no {noun}s.")
        table.index = table.index.astype(str).rename(None)
        if n_repeated := table.index.duplicated().sum():
            table["original_name"] = table.index
            table.index = make_index_unique(table.index)
            notes.append(f"{n_repeated:,} repeated {noun} names got a suffix")
    return Reading(AnnData(canonical(X), obs=obs, var=var), notes)


def canonical(X: Any) -> sp.csr_matrix:
    """The matrix as compact CSR, with each row's genes in order and once."""
    X = sp.csr_matrix(X)
    X.data = compact(X.data)
    X.sum_duplicates()
    return X


def annotations(table: pd.DataFrame, names: pd.Series) -> pd.DataFrame:
    """A table of text as `obs` or `var`. Measures, such as lengths, become numbers; ids do not."""
    result = pd.DataFrame(index=pd.Index(names.to_numpy()))
    # In an h5ad file, a slash would start a group.
    columns = pd.Index([heading.replace("/", "_") or "id" for heading in table], dtype=object)
    for heading, (_, column) in zip(make_index_unique(columns), table.items(), strict=True):
        is_measure = headings.describes_genes(heading) or headings.describes_cells(heading)
        numbers = pd.to_numeric(column, errors="coerce") if is_measure else column
        result[heading] = (column if numbers.isna().any() else numbers).to_numpy()
    return result


def compact(values: np.ndarray) -> np.ndarray:
    """The values as float32, which scanpy's readers give and GPUs take, unless that rounds one."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32, copy=False)
    # Comparing integers with floats would take longer than finding that they are small.
    are_small = values.dtype.kind in "iu" and 0 <= np.bitwise_or.reduce(values, None) < 2**24
    is_exact = are_small or values.dtype == np.float32 or (single == values).all()
    return single if is_exact else values.astype(np.float64, copy=False)


def sparse_rows(blocks: Iterable[np.ndarray]) -> sp.csr_matrix:
    """Stack dense blocks of rows as a sparse matrix, holding only one of them at a time."""
    parts = []
    for block in blocks:
        parts.append(sp.csr_matrix(block, dtype=np.float64))
        parts[-1].data = compact(parts[-1].data)
    return sp.vstack(parts, format="csr")


def hdf5_values(dataset: Any) -> np.ndarray:
    """A dataset's values, with text as strings."""
    if dataset.dtype.kind == "S" and dataset.ndim == 1:  # twice as quick as by h5py
        return np.array(list(map(bytes.decode, dataset[()].tolist())), object)
    return dataset.asstr("utf-8")[()] if dataset.dtype.kind in "SO" else dataset[()]


def as_path(path: Any) -> Path:
    """Check the argument `path`, whose faults would otherwise be blamed on the file."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str):
        raise InputError(f"`path` must name one file or folder, not be a {type(name).__name__}.")
    if not name or "\0" in name:  # an empty one would stand for the current folder
        raise InputError(f"`path` must name a file or folder, but is {name!r}.")
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's raises for an unknown user)


def as_names(names: Any, option: str) -> list[str] | None:
    """An option's names as a list. An empty name stands for none, as on the command line."""
    if names is None:
        return None
    each = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in each):
        raise InputError(f"`{option}` must be a name or a list of names, not {names!r}.")
    return [str(name) for name in each if name]


def plain_name(path: Path) -> str:
    """The file's name without the suffix of its compression."""
    return path.stem if path.suffix.lower() in OPENERS else path.name


def open_bytes(path: Path) -> IO[bytes]:
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def open_text(path: Path) -> IO[str]:
    return OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig")


def find_matrices(folder: Path) -> list[Path]:
    """The matrices nearest to a pipeline's folder, except raw ones that have a filtered form."""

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


def files_in(folder: Path, start: str = "") -> dict[str, Path]:
    """The files that match `start`, by plain name in lower case. A plain one hides its copy."""
    names = filter(re.compile(rf"(?i)(?!\.)({start})").match, os.listdir(folder))  # noqa: PTH208
    paths = filter(Path.is_file, map(folder.joinpath, sorted(names, reverse=True)))
    return dict(sorted({plain_name(path).lower(): path for path in paths}.items()))


def _matrices_in(folder: Path) -> list[Path]:
    files = files_in(folder)
    names = [name for name in files if name.endswith(".mtx") or OTHER_MATRICES.fullmatch(name)]
    main = [name for name in names if not VARIANT.search(name)]
    has_main = any(re.search(r"matrix.*\.mtx|\.total\.mtx", name) for name in main)
    return [files[name] for name in (main if has_main else names)]


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def watched(path: Path) -> Callable[[], None]:
    """Returns a check that a file, or a folder's matrices, have not changed since this call."""

    def state() -> list[tuple[int, int, int]]:
        pattern = "*" if path.suffix.lower() == ".zarr" else "*.mtx*"
        found = map(os.stat, filter(Path.is_file, [path, *sorted(path.rglob(pattern))]))
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]

    def check() -> None:
        if state() != before:
            raise InputError(f"{path} was changed while it was being read. Run this again.")

    before = state()
    return check
