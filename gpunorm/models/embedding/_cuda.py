"""Launches kernels/embedding.cu."""

from gpunorm.device import Array
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import for_dense_rows
from gpunorm.models.embedding._cpu import GeneTerms


def saturated_rows(
    rows: Rows, sizes: Array, multipliers: Array, of_genes: tuple[Array, ...], out: Array
) -> None:
    terms = GeneTerms(*of_genes)
    for_dense_rows("embedding.cu", "saturated_rows", rows, sizes, multipliers, terms, out=out)
