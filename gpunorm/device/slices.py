"""Splits a run of items into consecutive slices."""

from bisect import bisect_right
from collections.abc import Callable

import numpy as np


def slices_of(n_items: int, most: int) -> list[slice]:
    """The fewest slices of at most `most` items, of nearly equal length."""
    n_slices = -(-n_items // max(most, 1))
    return [slice(i * n_items // n_slices, (i + 1) * n_items // n_slices) for i in range(n_slices)]


def slices_within(costs: np.ndarray, budget: float, most: int | None = None) -> list[slice]:
    """Slices of at most `most` items, whose costs add up to at most the budget.

    An item over the budget stands alone.
    """
    return slices_by_spending(offsets_of(costs).item, len(costs), budget, most)


def slices_by_spending(
    spent: Callable[[int], int], n_items: int, budget: float, most: int | None = None
) -> list[slice]:
    """As `slices_within`, where the first n items cost `spent(n)` together."""
    slices, start = [], 0
    while start < n_items:
        stops = range(start + 2, min(n_items, start + (most or n_items)) + 1)
        stop = start + 1 + bisect_right(stops, spent(start) + budget, key=spent)
        slices.append(slice(start, stop))
        start = stop
    return slices


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of the consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets
