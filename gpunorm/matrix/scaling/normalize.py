"""Divides counts by size factors."""

from typing import Any

import numpy as np

from gpunorm.base.options import as_cell_values, require_positive
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts, Matrix, as_counts
from gpunorm.matrix.scaling import _cpu, _cuda


@on_gpu_of_data
def log_normalize(X: Matrix, size_factors: Any, *, device: DeviceLike = "auto") -> Matrix:
    """log(1 + count / size factor), with the natural logarithm.

    Parameters
    ----------
    X
        Raw counts, cells x genes.
    size_factors
        One positive factor a cell. A cell without counts may have 0.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Returns
    -------
    A new matrix in the format and the memory of X: float64 if X is, and otherwise float32.
    """
    counts = as_counts(X, device)
    factors = as_cell_values(size_factors, counts.n_cells, "size_factors")
    require_positive(factors, counts.totals > 0, "size_factors")
    return divide_by_factors(counts, factors, log=True)


def divide_by_factors(counts: Counts, factors: np.ndarray, *, log: bool) -> Matrix:
    """Rows with a factor of 0 become 0."""
    scale_rows = counts.device.kernels(_cpu, _cuda).scale_rows
    multipliers = np.divide(1, factors, out=np.zeros(len(factors)), where=factors > 0)
    return counts.transformed(
        lambda rows, multipliers, out: scale_rows(rows, multipliers, bool(log), out),
        multipliers,
        description="Normalizing",
    )
