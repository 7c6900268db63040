"""The features on which cells are clustered, in Numba."""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.elementary import log1p
from gpunorm.device.jit import kernel
from gpunorm.matrix import Rows
from gpunorm.matrix._cpu_gather import gather_chosen


def log_features(rows: Rows, multipliers: Array, columns: Array, width: int) -> Array:
    """Rows x width: log(1 + count * multiplier) of the genes whose column is not -1."""
    features = np.zeros((len(rows), width))
    _log_features(*rows.numba_arrays, multipliers, columns, features)
    return features


@kernel
def _log_features(
    values: Array,
    genes: Array,
    starts: Array,
    ends: Array,
    multipliers: Array,
    columns: Array,
    features: Array,
) -> None:
    width = features.shape[1]
    found, places = np.empty(width + 1), np.empty(width + 1, np.uint32)
    for row in range(len(starts)):
        n_found = gather_chosen(values, genes, starts[row], ends[row], columns, found, places)
        multiplier = multipliers[row]
        for index in range(n_found):
            found[index] = log1p(found[index] * multiplier)
        for index in range(n_found):
            features[row, places[index]] = found[index]
