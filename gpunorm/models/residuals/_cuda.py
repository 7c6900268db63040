"""Launches kernels/residuals.cu."""

from typing import Any

from gpunorm.device import Array
from gpunorm.matrix import Rows


def residual_rows(
    rows: Rows, of_cells: tuple[Array, ...], of_genes: tuple[Any, ...], precision: type, out: Array
) -> None:
    """The arithmetic is float64, whatever `precision` allows: only the non-zeros need much."""
    width = out.shape[1]
    rows.device.launch(
        "residuals.cu",
        "residual_rows",
        *(*rows.arrays, *of_cells, *of_genes, width, out),
        blocks=len(rows),
        threads=min(32 * -(-width // 256), 256),
    )
