"""Chosen genes as a dense matrix."""

from typing import Any

import numpy as np

from gpunorm.matrix.counts import Counts
from gpunorm.matrix.scaling.normalize import stored


def dense_columns(counts: Counts, chosen: np.ndarray, dtype: Any) -> np.ndarray:
    """Cells x the chosen genes, on the host."""
    return stored(counts).taking(chosen).stack_tiles(lambda tile: tile, dtype)
