"""Launches kernels/clustering.cu."""

from gpunorm.device import Array
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import for_rows


def log_features(rows: Rows, multipliers: Array, columns: Array, width: int) -> Array:
    features = rows.device.xp.zeros((len(rows), width))
    for_rows("clustering.cu", "log_features", rows, multipliers, columns, width, features)
    return features
