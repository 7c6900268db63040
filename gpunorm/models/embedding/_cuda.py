"""Launches kernels/embedding.cu."""

from gpunorm.device import Array
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import for_dense_rows
from gpunorm.models.embedding._cpu import GeneTerms


def saturated_rows(rows: Rows, per_cell: tuple[Array, ...], terms: GeneTerms, out: Array) -> None:
    for_dense_rows("embedding.cu", "saturated_rows", rows, *per_cell, terms, out=out)
