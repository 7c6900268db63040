"""Opens a matrix of any values, counts or not."""

from typing import Any

import numpy as np

from gpunorm.device import DeviceLike, resolve_device
from gpunorm.matrix.opening import as_source, may_have_duplicates
from gpunorm.matrix.row_matrix import Matrix, RowMatrix


def as_matrix(X: Matrix, device: DeviceLike, integers_as: Any = np.float32) -> RowMatrix:
    """Only its structure is checked. The rows of a dense matrix keep their zeros."""
    source = as_source(X, resolve_device(device), keep_zeros=True)
    is_sparse = hasattr(X, "format")
    # Each block of a Dask array is looked at when it is computed.
    if hasattr(X, "dask") or (is_sparse and may_have_duplicates(source)):
        source.add_up_duplicates()
    if getattr(X, "dtype", np.dtype(float)).kind != "f":
        source.float_dtype = np.dtype(integers_as)
    return RowMatrix(source)
