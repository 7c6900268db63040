"""Tells the formats apart, and reads one file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any

import h5py

from gpunorm.base.errors import InputError
from gpunorm.io.cellranger import matrix_groups, read_cellranger
from gpunorm.io.h5ad import is_zarr_store, read_anndata, read_loom
from gpunorm.io.inputs import Reading, canonical, find_matrices, only_matrix, plain_name
from gpunorm.io.mtx import read_mtx
from gpunorm.io.text import read_text

#: The reader of each format, under the name that messages give it.
READERS: dict[str, Callable[..., Reading]] = {
    "h5ad": read_anndata,
    "zarr": read_anndata,
    "Cell Ranger h5": read_cellranger,
    "mtx": read_mtx,
    "loom": read_loom,
    "text": read_text,
}
_EXPORT = "Export the counts as h5ad, mtx or CSV"
#: What a file with this suffix is, if it is no HDF5 file, and what the user can do.
REMEDIES = {
    **dict.fromkeys([".xlsx", ".xls", ".ods"], 'a spreadsheet. Save the sheet as "CSV UTF-8"'),
    **dict.fromkeys([".rds", ".rda", ".rdata", ".h5seurat"], f"an R object. {_EXPORT}"),
    **dict.fromkeys([".zip", ".tar", ".tgz"], "an archive. Unpack it"),
    **dict.fromkeys(
        [".h5ad", ".h5", ".hdf5", ".loom"],
        "not an HDF5 file, as its name says. If it is compressed, unpack it; or else copy it again",
    ),
}


def read_with_notes(path: Path, names_only: bool = False, **options: Any) -> Reading:
    """Read one file with its format's reader. Options that are None count as not given."""
    path, name = reader_for(path)
    given = {key: value for key, value in options.items() if value is not None}
    for option in given.keys() - signature(READERS[name]).parameters.keys():
        if given.pop(option) is not False:
            flag = f"--{option.replace('_', '-')}"
            raise InputError(f"`{option}` ({flag}) does not apply to {path}, which is {name}.")
    with explaining_failure(path, name):
        reading = READERS[name](path, **given)
        if reading.read_matrix is not None and not names_only:
            reading.adata.X = canonical(reading.read_matrix())
    return reading


def reader_for(path: Path) -> tuple[Path, str]:
    """The file to read, and its format. A pipeline's folder may hold another format than mtx."""
    if (name := format_of(path)) == "h5mu":
        raise InputError(
            f"{path} is a MuData. It is taken alone and whole: by gn.read, and by `normalize` and "
            "`preprocess` with an output in .h5mu. For anything else, save one modality as h5ad."
        )
    if path.is_dir() and name == "mtx" and not all(map(is_mtx, found := find_matrices(path))):
        name = format_of(path := only_matrix(found))
    return path, name


def format_of(path: Path) -> str:
    """The format of a file or folder, as a key of `READERS`."""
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
        with explaining_failure(path, "HDF5"), h5py.File(path, "r") as file:
            return _hdf5_format(file)
    suffix = Path(plain_name(path)).suffix.lower()
    if suffix in REMEDIES:
        raise InputError(f"{path} is {REMEDIES[suffix]}.")
    return "mtx" if is_mtx(path) else "text"


def is_mtx(path: Path) -> bool:
    return plain_name(path).lower().endswith(".mtx")


def _hdf5_format(file: h5py.File) -> str:
    if "obs" in file and "var" in file:
        return "h5mu" if "mod" in file else "h5ad"
    if isinstance(file.get("matrix"), h5py.Dataset):
        return "loom"
    if matrix_groups(file):
        return "Cell Ranger h5"
    raise InputError(
        f"{file.filename} is another kind of HDF5 file than h5ad, loom or a Cell Ranger matrix. "
        f"{_EXPORT}."
    )


@contextmanager
def explaining_failure(path: Path, name: str) -> Iterator[None]:
    """Turn a library's failure to read a file into a message that names the file and a cause."""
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
