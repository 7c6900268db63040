"""Distances between cells by Spearman's correlation, which no size factor changes."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.factors.clustering.ranks import _cpu, _cuda
from gpunorm.matrix import Counts, Rows, View
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.sampling import map_sample
from gpunorm.matrix.scaling.normalize import fill_as_stored, stored
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.transform import Transform
from gpunorm.matrix.view import Chunk
from gpunorm.stats.group_sums import group_sums

MOST_CELLS_PER_BLOCK = 512


@dataclass(frozen=True)
class Ranks(Transform):
    """Twice a gene's rank within its cell, centred. Ties share their mean rank.

    These are whole numbers, so their products add up exactly, and both devices get one tree.
    """

    #: On the device, each gene's column or -1.
    columns: Array
    n_columns: int

    @property
    def width(self) -> int:
        return self.n_columns

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        device = rows.device
        fill_as_stored(rows, self.columns, counts := device.xp.empty(out.shape))
        device.kernels(_cpu, _cuda).rank_rows(device, counts, out)


def ranked(counts: Counts, min_mean: float) -> View:
    """Of the genes whose average, after division by library size, reaches `min_mean`. Its tiles
    must be asked for in float64."""
    has_counts = counts.totals > 0
    weights = np.divide(1, counts.totals, out=np.zeros(counts.n_cells), where=has_counts)
    scale = counts.totals[has_counts].mean() / has_counts.sum()
    means = group_sums(stored(counts), None, weights)[0] * scale
    genes = np.flatnonzero(counts.genes & (means >= min_mean))
    if len(genes) < 2:
        raise InputError(
            f'clusters="ranks" needs at least 2 genes with an average count of {min_mean:g} or '
            f'more, and there are {len(genes)}. Lower `min_mean`, or use clusters="auto".'
        )
    return View(counts, Ranks(counts.device.asarray(columns_of(genes, counts.n_genes)), len(genes)))


def ranks_on_host(ranks: View, cells: np.ndarray) -> np.ndarray:
    """In float32, which holds them exactly."""

    def rank_sample(chunk: Chunk) -> list[np.ndarray]:
        device = chunk.rows.device
        return device.map(
            lambda part: device.to_host(chunk[part].tile(np.float64).astype(np.float32)),
            chunk.parts(np.float64),
        )

    parts = map_sample(ranks.matrix, cells, ranks.on_rows(rank_sample))
    return np.concatenate([tile for part in parts for tile in part])


def rank_distances(device: Device, ranks: np.ndarray) -> np.ndarray:
    """sqrt((1 - correlation) / 2) for all pairs of cells, none of whose ranks are all tied."""
    n_cells, width = ranks.shape
    blocks = slices_of(n_cells, min(MOST_CELLS_PER_BLOCK, device.chunk_bytes() // (16 * width)))
    products = np.empty((n_cells, n_cells))
    for i, rows in enumerate(blocks):
        block = device.asarray(ranks[rows]).astype(np.float64)
        for columns in blocks[: i + 1]:
            found = device.to_host(block @ device.asarray(ranks[columns]).astype(np.float64).T)
            products[rows, columns], products[columns, rows] = found, found.T
    squares = products.diagonal().copy()
    for rows in blocks:  # in place, since this table is the largest thing that is held
        correlations = products[rows] / np.sqrt(np.outer(squares[rows], squares))
        products[rows] = np.sqrt(np.maximum(1 - correlations, 0) / 2)
    return products
