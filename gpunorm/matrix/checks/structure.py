"""Checks a sparse matrix's offsets and indices, which libraries and kernels follow blindly."""

from typing import Any, NoReturn

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import Array, Device

#: A message calls the damaged matrix this, unless the caller knows a better name.
MATRIX = "The sparse matrix"


def check_sparse(matrix: Any, home: Device, *, column_indices: bool = True) -> np.ndarray | None:
    """Check a matrix in any format. A CSR matrix's offsets are returned, on the host.

    Without `column_indices`, the int32 ones of a CSR matrix are left to a later pass.
    """
    (n_rows, n_columns), offsets = matrix.shape, None
    if matrix.format == "coo":
        check_lengths(matrix.data, matrix.row, matrix.col)
        check_indices(matrix.row, n_rows, "row")
        check_indices(matrix.col, n_columns, "column")
    elif matrix.format in ("csr", "csc", "bsr"):
        height, width = matrix.data.shape[1:] or (1, 1)
        axes = [("row", n_rows // height), ("column", n_columns // width)]
        (major, n_major), (minor, n_minor) = axes[::-1] if matrix.format == "csc" else axes
        check_lengths(matrix.data, matrix.indices)
        check_offsets(offsets := home.to_host(matrix.indptr), n_major, len(matrix.data), major)
        if column_indices or matrix.format != "csr" or matrix.indices.dtype != np.int32:
            check_indices(matrix.indices, n_minor, minor)
    return offsets if matrix.format == "csr" else None


def check_lengths(values: Array, *indices: Array, name: str = MATRIX) -> None:
    if any(each.shape != values.shape[:1] or each.dtype.kind not in "iu" for each in indices):
        refuse("it lacks a whole number as the index of each value", name)


def check_offsets(
    offsets: np.ndarray, n_runs: int, n_entries: int, axis: str, name: str = MATRIX
) -> None:
    if offsets.shape != (n_runs + 1,) or offsets.dtype.kind not in "iu":
        refuse(f"its {axis} offsets do not match its shape", name)
    if offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any() or offsets[-1] != n_entries:
        refuse(f"its {axis} offsets are out of order, or do not match its entries", name)


def check_indices(indices: Array, length: int, axis: str, name: str = MATRIX) -> None:
    if indices.size and (int(indices.min()) < 0 or int(indices.max()) >= length):
        refuse(f"{axis} indices are out of range", name)


def refuse(fault: str, name: str = MATRIX) -> NoReturn:
    raise InputError(f"{name} is damaged: {fault}. Load or copy it again from its source.")
