"""Each gene's residual mean and variance in each sample, from a pass over the non-zeros alone.

All counts are first taken as zeros, whose residuals depend on nothing but the cell's total.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpunorm.base.options import Labels
from gpunorm.device import Array
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.matrix.segments import sums_by_group
from gpunorm.models.sctransform import _cpu, _cuda
from gpunorm.models.sctransform._cpu import N_RESIDUAL_SUMS, Parameters
from gpunorm.stats.group_sums import sums_in_passes

#: Cells whose log totals are this close share their mean total. Sums err by a twelfth its square.
BIN_WIDTH = 0.004


@dataclass(frozen=True)
class ResidualMoments:
    """Samples x genes."""

    #: Under the model's own clips.
    means: np.ndarray
    variances: np.ndarray
    #: The means under the tight clip.
    centres: np.ndarray


def residual_moments(
    counts: Counts, samples: Labels, members: list[np.ndarray], model: Parameters, tight: float
) -> ResidualMoments:
    """`members` has each sample's cells with counts."""
    cells = np.column_stack([counts.totals, samples.codes])
    passes = sums_in_passes(stored(counts), samples, partial(_residuals, model, tight), cells)
    sums, device = np.concatenate(list(passes)), counts.device
    of_zeros = device.xp.empty(sums.shape[1:])
    for sample, own in enumerate(members):
        sizes, weights = map(device.asarray, _binned(counts.totals[own]))
        one = Parameters(*(table[sample : sample + 1] for table in model))
        device.kernels(_cpu, _cuda).zero_sums(device, sizes, weights, one, tight, of_zeros)
        sums[sample] += device.to_host(of_zeros)

    n_cells = np.array([len(own) for own in members])[:, None]
    means, squares, centres = np.moveaxis(sums, 2, 0) / n_cells
    variances = np.maximum(squares - means**2, 0) * n_cells / (n_cells - 1)
    return ResidualMoments(means, variances, centres)


def _residuals(
    model: Parameters, tight: float, rows: Rows, cells: Array, offsets: np.ndarray
) -> Array:
    add_up = partial(rows.device.kernels(_cpu, _cuda).residual_sums, rows, cells, model, tight)
    return sums_by_group(rows.device, offsets, (rows.n_genes, N_RESIDUAL_SUMS), add_up)


def _binned(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bins = (np.log(sizes / sizes.min()) / BIN_WIDTH).astype(np.intp)
    totals, weights = np.bincount(bins, sizes), np.bincount(bins).astype(np.float64)
    return totals[weights > 0] / weights[weights > 0], weights[weights > 0]
