"""Products and leading eigenpairs in GPU memory, by cuBLAS and cuSOLVER."""

import numpy as np

from gpunorm.device import Array, Device


def leading_eigenpairs(
    device: Device, matrix: Array, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Ascending."""
    values, vectors = device.xp.linalg.eigh(matrix)
    return device.to_host(values[-count:]), device.to_host(vectors[:, -count:])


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
