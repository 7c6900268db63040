"""Fisher scoring for many rows at once, each with its own small system and its own step length."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.embeddings.glmpca import _cpu, _cuda

# What a step is shortened by, each time that its row's objective rose.
SHRINKAGE = (0.5, 0.5, 0.5, 0.25, 0.25, 0.1, 0.1, 0.01, 0.01, 0.01)
# A gain below this share of a row's objective is lost in float32's rounding.
ROUNDING = 1e-7
# A gain below this many times that is blurred by it.
BLURRED = 10
# Over a step that moves no parameter further, the objective is as good as quadratic.
SHORT = 0.03
# Far beyond any useful step, and far enough below float32's range for a trial's products.
FARTHEST = 1e4
# Damping, which moves no optimum but keeps systems without information or penalty solvable.
DAMPING, RELATIVE_DAMPING = 1e-4, 1e-5
_lower_triangle = cache(np.tril_indices)


def descend(
    device: Device,
    objective: Callable[[Array, Array], Array],
    start: Array,
    values: Array,
    steps: Array,
    slopes: Array,
    length: float,
) -> tuple[Array, Array, bool]:
    """Move each row of `start` by `length` times its step, or by as much as lowers its objective.

    `objective(rows, trial)` evaluates some rows. `values` are those at the start, and `slopes` how
    fast they fall along the steps. Returns the new rows, their values, and whether the first trial
    was good for all.
    """
    xp, result, values = device.xp, start.copy(), values.copy()
    rounding = ROUNDING * (1 + abs(values))
    # A short step is safe, and the test must not refuse it where rounding hides its gain.
    hidden = (slopes < BLURRED * rounding) & (abs(steps).max(axis=1) < SHORT)
    ceilings = values + xp.where(hidden, BLURRED * rounding, 0)
    rows = xp.arange(len(start))
    for shrinkage in (1.0, *SHRINKAGE):
        if shrinkage < 1:
            length *= shrinkage
            rows = rows[(length * slopes > rounding)[rows]]
        if len(rows) == 0:  # selecting the rows has synchronized
            break
        trial = (start[rows] + length * steps[rows]).astype(np.float32)
        trial_values = objective(rows, trial)
        lower = trial_values <= ceilings[rows]
        if shrinkage == 1 and bool(lower.all()):
            return trial, trial_values, True
        result[rows[lower]], values[rows[lower]] = trial[lower], trial_values[lower]
        rows = rows[~lower]
    return result, values, False


def newton_steps(
    device: Device, information: Array, gradients: Array, penalties: np.ndarray
) -> Array:
    """Size x n steps, from packed information matrices (which are overwritten) and gradients."""
    xp, size = device.xp, len(gradients)
    diagonal = device.asarray(np.cumsum(np.arange(1, size + 1)) - 1)
    information = device.asarray(information)
    ridge = device.asarray(penalties + DAMPING, information.dtype)[:, None]
    information[diagonal] = information[diagonal] * (1 + RELATIVE_DAMPING) + ridge
    steps = device.asarray(gradients.astype(information.dtype))
    device.kernels(_cpu, _cuda).solve_systems(device, information, steps, RELATIVE_DAMPING)
    # A system that one huge count dominates is singular in float32, and its solution explodes.
    steps = xp.where(xp.isfinite(steps), steps, 0)
    steps *= FARTHEST / xp.maximum(abs(steps).max(axis=0), FARTHEST)
    return steps


def pair_products(device: Device, columns: Array) -> Array:
    """For size x n, the products of rows i and j <= i: the packed outer product of each column."""
    later, earlier = map(device.asarray, _lower_triangle(len(columns)))
    products = columns.take(later, axis=0)
    products *= columns.take(earlier, axis=0)
    return products


def half_squares(rows: Array) -> Array:
    return (rows * rows).sum(axis=1, dtype=np.float64) / 2
