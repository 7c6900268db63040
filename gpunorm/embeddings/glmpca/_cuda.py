"""Launches kernels/glmpca.cu."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix import sums_by_group

if TYPE_CHECKING:
    from gpunorm.embeddings.glmpca.model import Tile

FILE = "glmpca.cu"
# That file has the same values.
SLAB, TERMS_AT_ONCE = 16, 32
# Whole counts below this get their constant terms from a table made for the gene.
TABLE_LENGTH = 64


def likelihood_terms(
    tile: "Tile", log_means: Array, derivatives: bool, residuals: Array
) -> tuple[Array, Array]:
    xp, (n_rows, width), grid = tile.device.xp, tile.counts.shape, _slabs(tile.counts)
    by_row, by_slab = xp.empty(n_rows), xp.empty((grid["blocks"], width), np.float32)
    arguments = log_means, tile.intercepts, tile.codes, derivatives, residuals, by_row, by_slab
    tile.device.launch(FILE, "likelihood_terms", _struct(tile), *arguments, **grid)
    return by_row, by_slab.sum(axis=0, dtype=np.float64)


def root_excess(device: Device, counts: Array, sizes: Array, shares: Array, codes: Array) -> None:
    arguments = counts, sizes, shares, codes, *counts.shape
    device.launch(FILE, "root_excess", *arguments, **_slabs(counts))


def batch_sums(
    device: Device, residuals: Array, weights: Array, design: Array, offsets: np.ndarray
) -> tuple[Array, Array]:
    n_terms, width = len(design), weights.shape[1]
    n_parts, grid = -(-n_terms // TERMS_AT_ONCE), _columns(width)
    by_cell = device.xp.zeros((len(weights), n_parts * TERMS_AT_ONCE), np.float32)
    by_cell[:, :n_terms] = design.T

    def add_up(segments: np.ndarray, sums: Array) -> None:
        arguments = residuals, weights, by_cell, device.asarray(segments), n_terms, width, sums
        blocks = len(segments) - 1, grid["blocks"], n_parts
        device.launch(FILE, "batch_sums", *arguments, blocks=blocks, threads=grid["threads"])

    sums = sums_by_group(device, offsets, (n_terms + 1, width), add_up)
    return sums[:, 0].copy(), sums[:, 1:].astype(np.float32, order="C")


def eliminate(
    device: Device,
    of_batch: Array,
    own_gradients: Array,
    inverses: Array,
    information: Array,
    gradients: Array,
) -> None:
    (size, width), grid = gradients.shape, _columns(gradients.shape[1])
    arguments = own_gradients, inverses, len(of_batch), size, width, information, gradients
    blocks = grid["blocks"], size, size + 1
    device.launch(FILE, "eliminate", of_batch, *arguments, blocks=blocks, threads=grid["threads"])


def substitute(device: Device, of_batch: Array, steps: Array) -> Array:
    sums, grid = device.xp.empty((len(of_batch), steps.shape[1])), _columns(steps.shape[1])
    arguments, blocks = (of_batch, steps, *steps.shape, sums), (len(of_batch), grid["blocks"])
    device.launch(FILE, "substitute", *arguments, blocks=blocks, threads=grid["threads"])
    return sums


def constant_terms(tile: "Tile") -> Array:
    device, (n_rows, width), grid = tile.device, tile.counts.shape, _slabs(tile.counts)
    struct, table = _struct(tile), device.xp.empty((min(TABLE_LENGTH, n_rows), 2, width))
    device.launch(FILE, "constant_table", struct, table, blocks=len(table), threads=grid["threads"])
    sums = device.xp.empty((grid["blocks"], 2, width))
    device.launch(FILE, "constant_terms", struct, table, len(table), sums, **grid)
    return sums.sum(axis=0)


def solve_systems(device: Device, matrices: Array, vectors: Array, smallest_pivot: float) -> None:
    arguments = (matrices, vectors, *vectors.shape, smallest_pivot)
    device.launch(FILE, "solve_systems", *arguments, blocks=-(-vectors.shape[1] // 64), threads=64)


def _struct(tile: "Tile") -> SimpleNamespace:
    shape = {"n_rows": len(tile.counts), "width": tile.counts.shape[1]}
    return SimpleNamespace(**vars(tile), **shape, poisson=tile.thetas.size == 0)


def _columns(width: int) -> dict[str, int]:
    """A grid with a thread for each column."""
    threads = min(32 * -(-width // 32), 128)
    return {"blocks": -(-width // threads), "threads": threads}


def _slabs(tile: Array) -> dict[str, Any]:
    n_rows, width = tile.shape
    return {"blocks": -(-n_rows // SLAB), "threads": min(32 * -(-width // 256), 256)}
