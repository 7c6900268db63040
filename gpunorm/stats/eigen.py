"""The leading eigenpairs of a positive semi-definite matrix, on the host and descending."""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from gpunorm.base.errors import ConvergenceError
from gpunorm.device import Array, Device
from gpunorm.device.blas import single_threaded_blas
from gpunorm.stats import _cpu, _cuda

# A vector has converged when its residual is this share of its eigenvalue...
TOLERANCE = 1e-5
# ...or of the largest one, where products in float32 can do no better.
ROUNDING = 2e-7
EXTRA_VECTORS = 14
# The basis restarts from the best vectors when it has this many times the wanted number.
BASIS_FACTOR, SMALLEST_BASIS = 12, 400
MOST_STEPS = 500


def leading_of_matrix(
    device: Device, matrix: Array, n_wanted: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = device.kernels(_cpu, _cuda).leading_eigenpairs(device, matrix, n_wanted, rng)
    return values[::-1], vectors[:, ::-1]


def leading_by_passes(
    device: Device,
    multiply: Callable[[Array], Array],
    size: int,
    n_wanted: int,
    rng: np.random.Generator,
    n_steps: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Block Lanczos, for a product that costs a pass over the counts. `n_steps` stops it early."""
    xp, block_size = device.xp, min(n_wanted + EXTRA_VECTORS, size)
    basis, images = xp.empty((size, 0)), xp.empty((size, 0))
    projected, block = np.empty((0, 0)), device.asarray(rng.standard_normal((size, block_size)))
    for step in range(1, MOST_STEPS):
        block = _orthonormal(device, block[:, : size - basis.shape[1]], basis)
        image = multiply(block)
        basis, images = (
            xp.concatenate([basis, block], axis=1),
            xp.concatenate([images, image], axis=1),
        )
        new_rows = device.to_host(image.T @ basis)
        projected = np.vstack([np.pad(projected, [(0, 0), (0, len(new_rows))]), new_rows])

        values, rotation = _leading(projected, block_size)
        best, best_images = basis @ device.asarray(rotation), images @ device.asarray(rotation)
        block = best_images - best * device.asarray(values)
        errors = np.sqrt(device.to_host((block * block).sum(axis=0)))
        converged = (errors <= TOLERANCE * values + ROUNDING * values[0])[:n_wanted].all()
        if converged or step == n_steps or basis.shape[1] == size:
            return values[:n_wanted], device.to_host(best[:, :n_wanted])
        if basis.shape[1] >= max(BASIS_FACTOR * n_wanted, SMALLEST_BASIS):
            values, rotation = _leading(projected, 3 * block_size)
            basis, images = basis @ device.asarray(rotation), images @ device.asarray(rotation)
            projected = np.diag(values)
    raise ConvergenceError("The principal components did not converge. Choose fewer genes.")


def _leading(lower_triangle: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    size = len(lower_triangle)
    with single_threaded_blas():  # so that its rounding does not depend on the number of threads
        values, vectors = scipy.linalg.eigh(
            lower_triangle, subset_by_index=(max(size - count, 0), size - 1)
        )
    return values[::-1], vectors[:, ::-1]


def _orthonormal(device: Device, block: Array, basis: Array) -> Array:
    """Orthonormal columns that extend the basis toward the block."""
    for _ in range(2):  # the second round removes what rounding left
        block = device.xp.linalg.qr(block - basis @ (basis.T @ block))[0]
    return block
