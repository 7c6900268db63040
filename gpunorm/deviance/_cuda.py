"""Launches kernels/deviance.cu."""

import numpy as np

from gpunorm.counts import Rows
from gpunorm.counts._cuda import for_segments
from gpunorm.device import Array


def saturated_sums(
    rows: Rows, totals: Array, binomial: bool, offsets: np.ndarray, sums: Array
) -> None:
    for_segments("deviance.cu", "saturated_sums", rows, totals, offsets, binomial, sums)
