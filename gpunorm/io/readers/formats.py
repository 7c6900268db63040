"""Tells the formats apart, and calls the right reader."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.io.readers.arguments import as_names, as_path
from gpunorm.io.readers.assembly import Reading
from gpunorm.io.readers.cellranger import is_cellranger, read_cellranger
from gpunorm.io.readers.compression import plain_name
from gpunorm.io.readers.folders import find_matrices, only_matrix
from gpunorm.io.readers.loom import read_loom
from gpunorm.io.readers.mtx import read_mtx
from gpunorm.io.readers.native import is_zarr_store, read_h5ad, read_zarr
from gpunorm.io.readers.text import read_text

READERS: dict[str, Callable[..., Reading]] = {
    "h5ad": read_h5ad,
    "zarr": read_zarr,
    "Cell Ranger h5": read_cellranger,
    "mtx": read_mtx,
    "loom": read_loom,
    "text": read_text,
}

_EXPORT = "Export the counts as h5ad, mtx or CSV"
REMEDIES = {
    **dict.fromkeys([".xlsx", ".xls", ".ods"], 'a spreadsheet. Save the sheet as "CSV UTF-8"'),
    **dict.fromkeys([".rds", ".rda", ".rdata", ".h5seurat"], f"an R object. {_EXPORT}"),
    **dict.fromkeys([".zip", ".tar", ".tgz"], "an archive. Unpack it"),
    **dict.fromkeys(
        [".h5ad", ".h5", ".hdf5", ".loom"],
        "not an HDF5 file, as its name says. If it is compressed, unpack it; or else copy it again",
    ),
}


def read(
    path: str | os.PathLike[str],
    *,
    genome: str | None = None,
    feature_types: str | Sequence[str] | None = None,
    cells_in_rows: bool | None = None,
    annotation: str | Sequence[str] | None = None,
) -> AnnData:
    """Read counts into memory, as cells x genes.

    Parameters
    ----------
    path
        An h5ad file or zarr store, a Cell Ranger h5 file, an mtx file, a pipeline's output folder,
        a loom file, or a table of delimited text. Mtx and text files may be compressed.
    genome
        For Cell Ranger h5 and mtx with several genomes: the one to read, or `"all"`.
    feature_types
        For Cell Ranger h5 and mtx: the types to keep, or `"all"`. By default, Gene Expression.
    cells_in_rows
        For text and mtx: whether the file is cells x genes, or else genes x cells. By default its
        names, headings or shape tell; if nothing does, the rows are genes.
    annotation
        For text: the headings of the columns that hold numbers but no counts. By default they are
        known by their headings, and a doubtful one is an error. `[]` says that there are none.

    Returns
    -------
    For h5ad and zarr, what was saved. For the others, `X` is CSR and names are unique.
    """
    if not isinstance(genome, str | None):
        raise InputError(f"`genome` must be one name or 'all', not {genome!r}.")
    if not isinstance(cells_in_rows, bool | np.bool_ | None):
        raise InputError(f"`cells_in_rows` must be True, False or None, not {cells_in_rows!r}.")
    return read_with_notes(
        as_path(path),
        genome=genome,
        feature_types=as_names(feature_types, "feature_types"),
        cells_in_rows=None if cells_in_rows is None else bool(cells_in_rows),
        annotation=as_names(annotation, "annotation"),
    ).adata


def read_with_notes(path: Path, **options: Any) -> Reading:
    """Options that are None count as not given."""
    name = format_of(path)
    if path.is_dir() and name == "mtx" and not all(map(is_mtx, found := find_matrices(path))):
        name = format_of(path := only_matrix(found))
    given = {key: value for key, value in options.items() if value is not None}
    for option in given.keys() - signature(READERS[name]).parameters.keys():
        if given.pop(option) is not False:
            flag = f"--{option.replace('_', '-')}"
            raise InputError(f"`{option}` ({flag}) does not apply to {path}, which is {name}.")
    with _explaining_failure(path, name):
        return READERS[name](path, **given)


def format_of(path: Path) -> str:
    """A key of `READERS`."""
    try:
        path.stat()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except PermissionError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}.") from None
    if path.is_dir():
        return "zarr" if is_zarr_store(path) else "mtx"
    path.open("rb").close()  # so that a lack of permission is reported as such
    if h5py.is_hdf5(path):
        with _explaining_failure(path, "HDF5"), h5py.File(path, "r") as file:
            return _hdf5_format(file)
    suffix = Path(plain_name(path)).suffix.lower()
    if suffix in REMEDIES:
        raise InputError(f"{path} is {REMEDIES[suffix]}.")
    return "mtx" if is_mtx(path) else "text"


def is_mtx(path: Path) -> bool:
    return plain_name(path).lower().endswith(".mtx")


def _hdf5_format(file: h5py.File) -> str:
    if "obs" in file and "var" in file and "mod" not in file:
        return "h5ad"
    if isinstance(file.get("matrix"), h5py.Dataset):
        return "loom"
    if is_cellranger(file):
        return "Cell Ranger h5"
    raise InputError(
        f"{file.filename} is another kind of HDF5 file than h5ad, loom or a Cell Ranger matrix. "
        f"{_EXPORT}."
    )


@contextmanager
def _explaining_failure(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, PermissionError, MemoryError, ImportError):
        raise
    except BlockingIOError:
        raise InputError(f"Another program has {path} open for writing. Close it there.") from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not encoded as UTF-8, or is not text ({error}). Save it as UTF-8; in "
            'Excel, as "CSV UTF-8".'
        ) from error
    except Exception as error:  # the libraries' failures share no base class
        raise InputError(
            f"Could not read {path} as {name}: it is truncated or damaged ({error})."
        ) from error
