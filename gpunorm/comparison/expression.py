"""Differential expression between two labels, and how far the methods agree on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, ttest_ind_from_stats
from sklearn.utils.sparsefuncs import mean_variance_axis

from gpunorm.base.errors import InputError, listed

FALSE_DISCOVERY_RATE = 0.05
FEWEST_CELLS = 2


@dataclass(frozen=True)
class Contrast:
    groups: tuple[str, str]
    #: A mask for each group.
    cells: list[np.ndarray]
    #: The mask of the cells' own genes that either group has counts of.
    genes: np.ndarray

    def calls(self, values: Any) -> np.ndarray:
        """For each tested gene: 1 if it is higher in the first group, -1 if lower, or else 0."""
        first, second = (_summary(values[cells][:, self.genes]) for cells in self.cells)
        with np.errstate(divide="ignore", invalid="ignore"):
            test = ttest_ind_from_stats(*first, *second, equal_var=False)
        # For a constant gene, the test would find the rounding of its means.
        p_values = np.where(np.isclose(first[0], second[0], atol=0), 1, test.pvalue)
        found = false_discovery_control(p_values) <= FALSE_DISCOVERY_RATE
        return (found * np.sign(first[0] - second[0])).astype(np.int8)


def _summary(values: Any) -> tuple[np.ndarray, np.ndarray, int]:
    n_cells = values.shape[0]
    mean, variance = mean_variance_axis(values.astype(float), axis=0)
    return mean, np.sqrt(np.maximum(variance, 0) * n_cells / (n_cells - 1)), n_cells


def choose_contrast(X: Any, own: np.ndarray, labels: pd.Series, groups: Any) -> Contrast | None:
    """By default the two largest groups, if they are large enough."""
    sizes = labels.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    testable = list(sizes.index[sizes >= FEWEST_CELLS])
    if groups is None and len(testable) < 2:
        return None
    names = testable[:2] if groups is None else [str(name) for name in np.ravel(groups)]
    if len(names) != 2 or names[0] == names[1] or not set(names) <= set(testable):
        raise InputError(
            f"`groups` must be two different labels that each have {FEWEST_CELLS} or more of the "
            f"{len(labels):,} compared cells, not {groups!r}. Such labels are: {listed(testable)}."
        )
    cells = [(labels == name).to_numpy() for name in names]
    return Contrast((names[0], names[1]), cells, own & (X[cells[0] | cells[1]].getnnz(axis=0) > 0))


def overlaps(calls: pd.DataFrame) -> pd.DataFrame:
    """For each pair of methods, Jaccard's index of their calls; NaN if neither has any."""
    first, second = calls.to_numpy()[:, :, None], calls.to_numpy()[:, None, :]
    shared, either = ((first == second) & (first != 0)), ((first != 0) | (second != 0))
    return pd.DataFrame(shared.sum(axis=0), calls.columns, calls.columns) / either.sum(axis=0)
