"""Products and leading eigenpairs in GPU memory."""

import numpy as np
import scipy.linalg

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.device.cpu import single_threaded_blas
from gpunorm.device.cuda import product

__all__ = ["Gram", "batch_products", "leading_eigenpairs"]
# As in kernels/covariance.cu.
WARP, WARPS = 32, 8
# Eight strips leave 56% of the whole square's work. Thinner ones would not fill a GPU.
N_STRIPS, THINNEST = 8, 256


def batch_products(
    device: Device, terms: Array, tile: Array, batches: Array, n_batches: int
) -> list[tuple[slice, Array, Array]]:
    """As on the CPU, with one part for all batches."""
    xp, n_terms, narrow = device.xp, terms.shape[1], terms.astype(np.float32)
    if n_batches == 1:
        return [(slice(0, n_terms), narrow.T @ tile, terms.T @ terms)]
    offsets = xp.searchsorted(batches, xp.arange(n_batches + 1, dtype=batches.dtype))

    def product(left: Array, right: Array) -> Array:
        out = xp.empty((n_batches * n_terms, width := right.shape[1]), right.dtype)
        arguments = device.asarray(left), device.asarray(right), offsets, n_terms, width, out
        blocks = len(out), -(-width // WARP)
        device.launch(
            "covariance.cu", "batch_products", *arguments, blocks=blocks, threads=WARPS * WARP
        )
        return out

    return [(slice(0, n_batches * n_terms), product(narrow, tile), product(terms, terms))]


class Gram:
    """Adds each tile's product with itself to a lower triangle, in strips of rows."""

    n_slots = 1

    def __init__(self, device: Device, width: int) -> None:
        self._device, self._strips = device, slices_of(width, max(width // N_STRIPS + 1, THINNEST))
        self._total = device.xp.zeros((width, width), np.float32)
        self.tile_height = device.tile_bytes() // (4 * width)

    def put(self, slot: int, tile: Array) -> None:
        by_gene = self._device.xp.ascontiguousarray(tile.T)  # so that its strips need no copies
        for strip in self._strips:
            left = by_gene[: strip.stop].T
            self._total[strip, : strip.stop] += product(self._device, by_gene[strip], left)

    def add(self, n_slots: int) -> None:
        """`put` has done it."""

    def write(self, out: Array) -> None:
        out[...] = self._total


# The leading eigenpairs of a matrix in GPU memory.
# cuSOLVER reduces the whole matrix, in float64 and a column at a time, which suits no GPU. Here a
# few more vectors than are wanted are corrected in rounds, by products in float32. Their residuals
# are taken in float64, so that float32 costs no accuracy.


# Rounds beat a full reduction when the matrix is this many times larger than the wanted part.
ROUNDS_FROM, SMALLEST_FOR_ROUNDS = 12, 500
# A vector has converged when its residual is this share of its eigenvalue, or of the largest one.
TOLERANCE, ROUNDING = 1e-7, 1e-13
EXTRA_VECTORS, PRODUCTS_PER_ROUND, MOST_ROUNDS = 34, 8, 16


def leading_eigenpairs(
    device: Device, matrix: Array, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Ascending."""
    is_large = len(matrix) >= max(ROUNDS_FROM * count, SMALLEST_FOR_ROUNDS)
    if is_large and (found := _in_rounds(device, matrix, count, rng)):
        return found
    values, vectors = device.xp.linalg.eigh(matrix)
    return device.to_host(values[-count:]), device.to_host(vectors[:, -count:])


def _in_rounds(
    device: Device, matrix: Array, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """None if they do not converge, as when many eigenvalues are all but equal."""
    xp, n_kept = device.xp, count + EXTRA_VECTORS
    basis = matrix @ device.asarray(rng.standard_normal((len(matrix), 2 * n_kept)))
    for _ in range(MOST_ROUNDS):
        basis = xp.linalg.qr(basis)[0]
        images = matrix @ basis
        if not np.isfinite(projected := device.to_host(basis.T @ images)).all():
            return None
        with single_threaded_blas():
            values, rotation = scipy.linalg.eigh(projected, driver="evd")
        values, rotation = values[n_kept:], device.asarray(rotation[:, n_kept:])
        vectors, images = basis @ rotation, images @ rotation
        residuals = images - vectors * device.asarray(values)
        errors = np.sqrt(device.to_host((residuals * residuals).sum(axis=0)))
        if (errors <= TOLERANCE * values + ROUNDING * values[-1])[-count:].all():
            return values[-count:], device.to_host(vectors[:, -count:])
        # The matrix without the vectors, whose eigenvalues soon all lie below theirs.
        rest = matrix - xp.concatenate([vectors, residuals], axis=1) @ (
            xp.concatenate([images, vectors], axis=1).T
        )
        values = np.maximum(values, ROUNDING * values[-1])
        basis = xp.concatenate([vectors, _corrections(device, rest, values, residuals)], axis=1)
    return None


def _corrections(device: Device, rest: Array, values: np.ndarray, residuals: Array) -> Array:
    """Each vector's solution of (value - rest) x = residual, roughly, by Chebyshev's iteration.

    That takes the eigenvalues of `rest`, which is overwritten, to lie from 0 to the least value.
    """
    xp, centre = device.xp, values[0] / 2
    # On this scale they lie from -1 to 1, and the values at `distances`.
    rest /= centre
    narrow, distances = rest.astype(np.float32), values / centre - 1
    narrow -= xp.eye(len(rest), dtype=np.float32)
    weights = [1 / (1 - 1 / (2 * distances**2))]
    while len(weights) < PRODUCTS_PER_ROUND:
        weights.append(1 / (1 - weights[-1] / (4 * distances**2)))
    per_distance, *steps = device.asarray(np.array([1 / distances, *weights]), np.float32)
    target = (residuals / centre).astype(np.float32)
    before, now = xp.zeros_like(target), target * per_distance
    for step in steps:
        before, now = now, before + step * ((narrow @ now + target) * per_distance - before)
    return now.astype(np.float64)
