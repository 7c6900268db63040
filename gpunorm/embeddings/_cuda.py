"""Launches kernels/embedding.cu and kernels/residuals.cu."""

from typing import Any

import numpy as np

from gpunorm.device import Array
from gpunorm.embeddings._cpu import GeneModel, GeneTerms
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import for_dense_rows, for_rows, for_segments


def saturated_rows(rows: Rows, per_cell: tuple[Array, ...], terms: GeneTerms, out: Array) -> None:
    for_dense_rows("embedding.cu", "saturated_rows", rows, *per_cell, terms, out=out)


def saturated_entries(
    rows: Rows, per_cell: tuple[Array, ...], terms: GeneTerms, out: Array
) -> None:
    arguments = per_cell[0], per_cell[2], terms, len(terms.offsets), out
    for_rows("embedding.cu", "saturated_entries", rows, *arguments)


def saturated_powers(
    rows: Rows, sizes: Array, offsets: np.ndarray, ceilings: Array, largest: Any, sums: Array
) -> None:
    for_segments("embedding.cu", "saturated_powers", rows, sizes, offsets, ceilings, largest, sums)


def residual_rows(
    rows: Rows, of_cells: tuple[Array, ...], model: GeneModel, precision: type, out: Array
) -> None:
    floats = *of_cells[:2], model.shares, model.zero_factors
    sizes, thetas, shares, zero_factors = (each.astype(precision, copy=False) for each in floats)
    arguments = sizes, thetas, of_cells[2], model._replace(shares=shares, zero_factors=zero_factors)
    for_dense_rows("residuals.cu", "residual_rows", rows, *arguments, out=out)
