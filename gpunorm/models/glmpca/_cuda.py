"""Launches kernels/glmpca.cu."""

from types import SimpleNamespace
from typing import Any

from gpunorm.device import Array, Device

FILE = "glmpca.cu"
SLAB = 16


def likelihood_terms(
    device: Device,
    log_means: Array,
    counts: Array,
    thetas: Array,
    derivatives: bool,
    residuals: Array,
) -> tuple[Array, Array]:
    xp, (n_rows, width), grid = device.xp, counts.shape, _slabs(counts)
    by_row, by_slab = xp.empty(n_rows), xp.empty((grid["blocks"], width))
    arguments = _tile(counts, thetas), log_means, derivatives, residuals, by_row, by_slab
    device.launch(FILE, "likelihood_terms", *arguments, **grid)
    return by_row, by_slab.sum(axis=0)


def root_excess(device: Device, counts: Array, of_rows: Array, of_columns: Array) -> None:
    device.launch(FILE, "root_excess", counts, of_rows, of_columns, *counts.shape, **_slabs(counts))


def constant_terms(device: Device, counts: Array, thetas: Array) -> Array:
    grid = _slabs(counts)
    sums = device.xp.empty((grid["blocks"], 2, counts.shape[1]))
    device.launch(FILE, "constant_terms", _tile(counts, thetas), sums, **grid)
    return sums.sum(axis=0)


def solve_systems(device: Device, matrices: Array, vectors: Array, smallest_pivot: float) -> None:
    arguments = (matrices, vectors, *vectors.shape, smallest_pivot)
    device.launch(FILE, "solve_systems", *arguments, blocks=-(-vectors.shape[1] // 64), threads=64)


def _tile(counts: Array, thetas: Array) -> SimpleNamespace:
    (n_rows, width), poisson = counts.shape, thetas.size == 0
    return SimpleNamespace(
        counts=counts, thetas=thetas, n_rows=n_rows, width=width, poisson=poisson
    )


def _slabs(tile: Array) -> dict[str, Any]:
    n_rows, width = tile.shape
    return {"blocks": -(-n_rows // SLAB), "threads": min(32 * -(-width // 256), 256)}
