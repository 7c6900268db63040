"""Launches kernels/deviance.cu."""

import numpy as np

from gpunorm.device import Array
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import for_segments


def saturated_sums(
    rows: Rows, totals: Array, binomial: bool, offsets: np.ndarray, sums: Array
) -> None:
    for_segments("deviance.cu", "saturated_sums", rows, totals, offsets, binomial, sums)
