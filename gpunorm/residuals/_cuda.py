"""Launches kernels/residuals.cu, and leaves the products to cuBLAS."""

from typing import Any

import numpy as np

from gpunorm.counts import Rows
from gpunorm.device import Array, Device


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


class Gram:
    n_slots = 1

    def __init__(self, device: Device, width: int) -> None:
        self._total = device.xp.zeros((width, width), np.float32)
        self.tile_height = device.tile_bytes() // (4 * width)

    def put(self, slot: int, tile: Array) -> None:
        self._product = tile.T @ tile

    def add(self, n_slots: int) -> None:
        self._total += self._product

    def write(self, out: Array) -> None:
        out[...] = self._total
