"""Launches kernels/residuals.cu."""

from gpunorm.device import Array
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import for_dense_rows
from gpunorm.models.residuals._cpu import GeneModel


def residual_rows(
    rows: Rows, of_cells: tuple[Array, ...], model: GeneModel, precision: type, out: Array
) -> None:
    """The arithmetic is float64, whatever `precision` allows: only the non-zeros need much."""
    for_dense_rows("residuals.cu", "residual_rows", rows, *of_cells, model, out=out)
