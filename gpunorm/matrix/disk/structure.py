"""The checks of `counts/structure.py`, for sparse matrices in an HDF5 file or a zarr store."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.elements import is_zarr, reading
from gpunorm.matrix.structure import check_indices, check_lengths, check_offsets, refuse

PARTS = ("data", "indices", "indptr")


def check_all_stored(root: Any, read_later: Collection[str] = ()) -> None:
    """Every sparse element of an AnnData. Whoever reads those named later checks their indices."""
    with reading():
        for group in _sparse_groups(root):
            checked_offsets(group, indices=group.name.strip("/") not in read_later)


def checked_offsets(group: Any, *, indices: bool) -> np.ndarray:
    """Without `indices`, the caller checks their range as it reads them."""
    name = f"The sparse matrix {group.name.strip('/')}"
    with reading():
        if lacking := [part for part in PARTS if part not in group]:
            refuse(f"it lacks its {lacking[0]}", name)
        values, minors, majors = (group[part] for part in PARTS)
        axes = list(zip(("row", "column"), map(int, _shape_of(group)), strict=True))
        (major, n_major), (minor, n_minor) = axes[::-1] if "csc" in _format_of(group) else axes
        check_lengths(values, minors, name=name)
        # zarr reads a missing file as zeros, which would pass for data.
        if _lacks_files(values):
            hint = "unless it has long runs of zeros, which `eliminate_zeros()` would remove"
            refuse(f"files of {values.path} are missing, {hint}", name)
        if values.size and _lacks_files(majors):
            refuse(f"files of {majors.path} are missing", name)
        check_offsets(offsets := majors[...], n_major, values.shape[0], major, name)
        suspect, offsets = _lacks_files(minors), offsets.astype(np.int64)
        for part in slices_of(minors.size * (indices or suspect), _entries_per_read(minors)):
            check_indices(found := minors[part], n_minor, minor, name)
            # zarr also writes no file for zeros, which are right as the first index of a run.
            if suspect and not np.isin(part.start + np.flatnonzero(found == 0), offsets).all():
                refuse(f"files of {minors.path} are missing", name)
    return offsets


def _entries_per_read(array: Any) -> int:
    return Budget.current().chunk // array.dtype.itemsize


def _lacks_files(array: Any) -> bool:
    return bool(is_zarr(array) and array.size and array.nchunks_initialized < array.nchunks)


def _format_of(group: Any) -> str:
    """The second name is that of anndata before 0.7."""
    return str(group.attrs.get("encoding-type", group.attrs.get("h5sparse_format", "")))


def _shape_of(group: Any) -> Any:
    return group.attrs["shape" if "shape" in group.attrs else "h5sparse_shape"]


def _sparse_groups(group: Any) -> Iterator[Any]:
    if "csr" in _format_of(group) or "csc" in _format_of(group):
        yield group
    elif _format_of(group) != "dataframe":
        for name in group:
            if hasattr(member := group.get(name), "keys"):
                yield from _sparse_groups(member)
