"""Launches kernels/embedding.cu."""

from gpunorm.device import Array
from gpunorm.matrix import Rows


def saturated_rows(
    rows: Rows, sizes: Array, multipliers: Array, of_genes: tuple[Array, ...], out: Array
) -> None:
    width = out.shape[1]
    rows.device.launch(
        "embedding.cu",
        "saturated_rows",
        *(*rows.arrays, sizes, multipliers, *of_genes, width, out),
        blocks=len(rows),
        threads=min(32 * -(-width // 256), 256),
    )
