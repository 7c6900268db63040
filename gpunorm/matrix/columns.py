"""Chosen genes as a dense matrix."""

from typing import Any

import numpy as np

from gpunorm.device import Array
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.entries import N_TEMPORARIES, entries_of, tiles_of
from gpunorm.matrix.rows import Rows, columns_of


def dense_columns(counts: Counts, chosen: np.ndarray, dtype: Any) -> np.ndarray:
    """Cells x the chosen genes, on the host."""
    columns, width = columns_of(chosen, counts.n_genes), len(chosen)

    def gather(rows: Rows) -> np.ndarray:
        device, xp = rows.device, rows.device.xp
        column_of = device.asarray(columns)

        def block_of(tile: slice) -> Array:
            entries = entries_of(rows[tile])
            # The other genes, numbered -1, land in a spare column.
            block = xp.zeros((tile.stop - tile.start, width + 1), dtype)
            block[entries.rows, column_of[entries.genes] % (width + 1)] = entries.values
            return device.to_host(block)[:, :width]

        return np.concatenate(device.map(block_of, tiles_of(rows, width, N_TEMPORARIES)))

    return np.concatenate(counts.map(gather, description="Reading"))
