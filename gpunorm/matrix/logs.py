"""Recognizes logs by what undoing them gives."""

import numpy as np
import scipy.sparse

from gpunorm.matrix.lengths import near_whole_numbers, per_length
from gpunorm.matrix.normalized import (
    FEW_REPEATS,
    FEWEST_CELLS,
    LARGEST_LOG,
    NEARLY_EQUAL_TOTALS,
)

BASES = (np.e, 2.0, 10.0)
# Beyond the smallest values, logs of whole numbers lie too close together to prove anything.
N_SMALLEST = 100
# Relative errors: of logs that were computed in float32, and of those stored as float16.
EXACT, HALF_PRECISION = 1e-5, 2.0**-10


def logs_of_counts(sample: scipy.sparse.csr_matrix) -> str | None:
    values, repeats = np.unique(sample.data, return_counts=True)
    if len(values) < FEW_REPEATS or values[-1] >= LARGEST_LOG:
        return None
    values, rounding = values[:N_SMALLEST], _rounding(values)
    for base in BASES:
        whole = (base**values).round()
        misses = np.abs(np.log(whole) / np.log(base) - values)
        exact = whole[1] < 1000 and (misses <= EXACT * values).all()
        # Rounded values fit more easily, so they must also begin as counts do: with 1, and mostly.
        rounded = (misses <= rounding + HALF_PRECISION * values).all()
        if exact or (rounded and list(whole[:2]) == [2, 3] and repeats[0] > repeats[1]):
            return "log-transformed: its values are the logs of whole numbers"
    return None


def _rounding(values: np.ndarray) -> float:
    """The most by which the values were moved, if they have only a few decimals."""
    for decimals in range(1, 5):
        if any(
            (values.round(decimals).astype(kind) == values).all() for kind in ("f2", "f4", "f8")
        ):
            return 0.5 * 10.0**-decimals
    return 0.0


def logs_of_normalized(sample: scipy.sparse.csr_matrix) -> str | None:
    if sample.max() >= LARGEST_LOG or sample.shape[0] < FEWEST_CELLS:
        return None
    for base in BASES:
        undone = (sample * np.log(base)).expm1()
        if _spread(undone) <= NEARLY_EQUAL_TOTALS < _spread(sample):
            total = np.median(undone.sum(axis=1).A1)
            return f"normalized and log-transformed: without the log, cells add up to {total:,.3g}"
        if not near_whole_numbers(sample) and (found := per_length(undone)):
            return f"log-transformed, and before that {found}"
    return None


def _spread(sample: scipy.sparse.csr_matrix) -> float:
    low, middle, high = np.quantile(sample.sum(axis=1).A1, [0.1, 0.5, 0.9])
    return float((high - low) / middle)
