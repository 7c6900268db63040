"""Launches kernels/embedding.cu and kernels/residuals.cu."""

from gpunorm.device import Array
from gpunorm.embeddings._cpu import GeneModel, GeneTerms
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import for_dense_rows

# Launches kernels/embedding.cu.


def saturated_rows(rows: Rows, per_cell: tuple[Array, ...], terms: GeneTerms, out: Array) -> None:
    for_dense_rows("embedding.cu", "saturated_rows", rows, *per_cell, terms, out=out)


# Launches kernels/residuals.cu.


def residual_rows(
    rows: Rows, of_cells: tuple[Array, ...], model: GeneModel, precision: type, out: Array
) -> None:
    sizes, thetas, shares, zero_factors = (
        each.astype(precision, copy=False)
        for each in (*of_cells[:2], model.shares, model.zero_factors)
    )
    model = model._replace(shares=shares, zero_factors=zero_factors)
    for_dense_rows(
        "residuals.cu", "residual_rows", rows, sizes, thetas, of_cells[2], model, out=out
    )
