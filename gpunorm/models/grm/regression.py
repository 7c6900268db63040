"""Gamma regressions on a polynomial, one for each cell, by Newton's method on all at once."""

from typing import Any, Protocol

import numpy as np

from gpunorm.device import Array

MOST_STEPS, MOST_HALVINGS = 200, 50
#: A fit ends with a step that moves no fitted value by more than this.
SMALL_STEP = 1e-7
# The largest move of a fitted log amount in one step, and the rounding noise of a loss.
LONGEST_STEP, NOISE = 5.0, 1e-13


class Family(Protocol):
    """How log amounts depend on the polynomial's value, which is a fitted log amount."""

    def loss(self, xp: Any, log_amounts: Array, fitted: Array) -> Array: ...

    def slope_and_weight(self, xp: Any, log_amounts: Array, fitted: Array) -> tuple[Array, Array]:
        """The loss's negated derivative, and its second one, kept away from 0."""


class LogLink:
    """The amount is gamma distributed, and the polynomial is the log of its mean."""

    def loss(self, xp: Any, log_amounts: Array, fitted: Array) -> Array:
        return xp.exp(log_amounts - fitted) + fitted

    def slope_and_weight(self, xp: Any, log_amounts: Array, fitted: Array) -> tuple[Array, Array]:
        ratios = xp.exp(log_amounts - fitted)
        return ratios - 1, xp.maximum(ratios, 1e-3)


class IdentityLink:
    """The log amount is gamma distributed, and the polynomial is its mean."""

    def loss(self, xp: Any, log_amounts: Array, fitted: Array) -> Array:
        means = xp.maximum(fitted, 1e-100)  # a mean that is not positive costs too much to be taken
        return log_amounts / means + xp.log(means)

    def slope_and_weight(self, xp: Any, log_amounts: Array, fitted: Array) -> tuple[Array, Array]:
        ratios = log_amounts / fitted
        return (ratios - 1) / fitted, xp.maximum(2 * ratios - 1, 0.05) / fitted**2


def fit_polynomials(
    xp: Any, family: Family, degree: int, places: Array, used: Array, log_amounts: Array
) -> tuple[Array, Array]:
    """Each cell's coefficients, from the constant up, and whether its fit converged.

    `places` and the mask `used` are cells x spike-ins. Unused spike-ins must have a used place.
    """
    powers = xp.stack([places**power for power in range(degree + 1)], axis=2)
    coefficients = xp.zeros((len(places), degree + 1))
    coefficients[:, 0] = (used * log_amounts).sum(axis=1) / used.sum(axis=1)
    converged, cells = xp.zeros(len(places), bool), xp.arange(len(places))
    for _ in range(MOST_STEPS):
        steps, moves = _step(
            xp, family, powers[cells], used[cells], log_amounts, coefficients[cells]
        )
        coefficients[cells] += steps
        converged[cells] = moves <= SMALL_STEP
        cells = cells[moves > SMALL_STEP]  # synchronizes
        if len(cells) == 0:
            break
    return coefficients, converged


def _step(
    xp: Any, family: Family, powers: Array, used: Array, log_amounts: Array, coefficients: Array
) -> tuple[Array, Array]:
    """Steps that lower the loss, and the largest move of a fitted value under the full step."""
    fitted = (powers @ coefficients[:, :, None])[:, :, 0]
    slopes, weights = family.slope_and_weight(xp, log_amounts, fitted)
    transposed = powers.transpose(0, 2, 1)
    normal = (transposed * (used * weights)[:, None, :]) @ powers
    # Places that nearly coincide must not make it singular. This moves no optimum.
    normal += 1e-14 * normal[:, :1, :1] * xp.eye(powers.shape[2])
    steps = xp.linalg.solve(normal, transposed @ (used * slopes)[:, :, None])
    moves = (powers @ steps)[:, :, 0]
    largest = xp.abs(moves).max(axis=1)

    before = family.loss(xp, log_amounts, fitted) * used
    limits = before.sum(axis=1) + NOISE * xp.abs(before).sum(axis=1)
    lengths = LONGEST_STEP / xp.maximum(largest, LONGEST_STEP)
    for _ in range(MOST_HALVINGS):
        after = family.loss(xp, log_amounts, fitted + lengths[:, None] * moves) * used
        too_long = after.sum(axis=1) > limits
        if not too_long.any():  # synchronizes
            break
        lengths = xp.where(too_long, lengths / 2, lengths)
    return lengths[:, None] * steps[:, :, 0], largest


def polynomial_values(coefficients: list[Array], places: Array) -> Array:
    """By Horner's rule, from coefficients that start with the constant."""
    values = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        values = values * places + coefficient
    return values


def in_powers_of_the_original(
    coefficients: np.ndarray, centres: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """From coefficients of (x - centre) / radius to those of x."""
    result = np.zeros(coefficients.shape)
    for coefficient in coefficients.T[::-1]:
        result = (np.roll(result, 1, axis=1) - centres[:, None] * result) / radii[:, None]
        result[:, 0] += coefficient
    return result
