"""The products and the leading eigenpairs of PCA in GPU memory."""

import numpy as np

from gpunorm.device import Array, Device, sum_over
from gpunorm.device.cuda import add_gram
from gpunorm.matrix import Chunk
from gpunorm.stats.pca import _cpu

# As in kernels/covariance.cu.
WARP, WARPS = 32, 8
#: CuPy's `eigh` copies the matrix, and cuSOLVER works in about three more. One is to spare.
COPIES_FOR_EIGH = 5


def leading_eigenpairs(
    device: Device, matrix: Array, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """As on the CPU, which takes over if the GPU has no room for cuSOLVER's work."""
    if COPIES_FOR_EIGH * matrix.nbytes > device.free_bytes():
        return _cpu.leading_eigenpairs(device, device.to_host(matrix), count, rng)
    values, vectors = device.xp.linalg.eigh(matrix)
    return device.to_host(values[-count:])[::-1], device.to_host(vectors[:, -count:])[:, ::-1]


def batch_products(
    device: Device, terms: Array, tile: Array, batches: Array, n_batches: int
) -> list[tuple[slice, Array, Array]]:
    """As on the CPU, with one part for all batches."""
    xp, n_terms, narrow = device.xp, terms.shape[1], terms.astype(np.float32)
    if n_batches == 1:
        return [(slice(0, n_terms), narrow.T @ tile, terms.T @ terms)]
    offsets = xp.searchsorted(batches, xp.arange(n_batches + 1, dtype=batches.dtype))

    def by_batch(left: Array, right: Array) -> Array:
        out = xp.empty((n_batches * n_terms, width := right.shape[1]), right.dtype)
        arguments = device.asarray(left), device.asarray(right), offsets, n_terms, width, out
        grid, threads = (len(out), -(-width // WARP)), WARPS * WARP
        device.launch("covariance.cu", "batch_products", *arguments, blocks=grid, threads=threads)
        return out

    return [(slice(0, n_batches * n_terms), by_batch(narrow, tile), by_batch(terms, terms))]


class Gram:
    """Adds each tile's product with itself to a lower triangle."""

    n_slots = 1

    def __init__(self, device: Device, width: int) -> None:
        self._device, self._total = device, device.xp.zeros((width, width), np.float32)
        self.tile_height = device.tile_bytes() // (4 * width)

    def put(self, slot: int, tile: Array) -> None:
        add_gram(self._device, tile, self._total)

    def add(self, n_slots: int) -> None:
        """Nothing is left to add after `put`."""

    def write(self, out: Array) -> None:
        out[...] = self._total


def projected(vectors: Array, origin: Array, chunk: Chunk) -> Array:
    """values @ vectors - origin in float32, by dense tiles, which on a GPU beat sparse products."""
    device = chunk.rows.device
    parts = device.map(lambda part: chunk[part].tile() @ vectors - origin, chunk.parts())
    return device.xp.concatenate(parts)


def scatter_times(vectors: Array, origin: Array, chunk: Chunk, weights: Array, out: Array) -> None:
    """Adds values' @ (weights * projected) to `out`."""

    def term(part: slice) -> Array:
        tile = chunk[part].tile()
        return (tile.T @ (weights[part, None] * (tile @ vectors - origin))).astype(np.float64)

    out += sum_over(chunk.rows.device, term, chunk.parts())
