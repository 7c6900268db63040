"""Launches kernels/columns.cu."""

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix._cuda import for_rows, for_segments
from gpunorm.matrix.rows import Rows
from gpunorm.stats._cpu_columns import AffineTerms

FILE = "columns.cu"


def power_sums(rows: Rows, weights: Array, offsets: np.ndarray, sums: Array) -> None:
    for_segments(FILE, "power_sums", rows, weights, offsets, sums)


def capped_entries(rows: Rows, groups: Array, scales: Array, limits: Array, out: Array) -> None:
    for_rows(FILE, "capped_entries", rows, groups, scales, limits, out)


def affine_rows(
    device: Device, terms: Array, groups: Array, model: AffineTerms, tile: Array
) -> None:
    (n_rows, width), arguments = tile.shape, (terms, groups, model, terms.shape[1])
    threads = min(32 * -(-width // 256), 256)
    device.launch(FILE, "affine_rows", *arguments, width, tile, blocks=n_rows, threads=threads)
