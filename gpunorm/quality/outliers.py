"""Cells with low totals, few genes or a high mitochondrial share.

Cell types differ in all three, so limits for a whole sample remove whole types. A cell is
therefore compared with its neighbours in the embedding. But dying cells form a cluster too. They
have lost their cytoplasm and kept their mitochondria, so they are both small and high in that
share, whereas a sound type is one or the other.
"""

import numpy as np

from gpunorm.device import Device
from gpunorm.stats.neighbours import nearest
from gpunorm.stats.variance import MAD_TO_SD

#: In the order in which they are given for a cell that has several.
REASONS = "high_mito", "low_counts", "few_genes"
N_NEIGHBOURS, N_MADS = 15, 3
# However alike the cells are, one is not low or high unless it differs by this factor.
LEAST_FOLD = 2.5
# Nuclei have next to no mitochondrial counts, and a few more are no damage.
HARMLESS_SHARE = 0.05


def among_neighbours(metrics: np.ndarray, usual: np.ndarray) -> tuple[np.ndarray, list]:
    """A sample's cells x `REASONS`, and the limits: the least ratios of a cell's other counts and
    of its genes to its neighbours', and the share up to which no cell has too many mitochondria."""
    own, fold = levels(metrics), np.log(LEAST_FOLD)
    typical = np.median(own[metrics[:, 0] > 0] if metrics.any() else own, axis=0)
    excess = own - np.where(np.isnan(usual), typical, usual)
    # The spread is that of the cells beyond suspicion, or many poor ones would hide each other.
    least = [min(-fold, _limit(each[each > -fold], -N_MADS)) for each in excess[:, :2].T]
    shares = mito_shares(metrics)
    most = max(_limit(shares, N_MADS), HARMLESS_SHARE)
    # Halfway to its neighbours' size, lest a sound type lose its smaller cells.
    is_small = own[:, 0] - excess[:, 0] / 2 < typical[0] - np.log(2)
    is_dying = is_small & (own[:, 2] > typical[2] + fold)
    is_high = (shares > most) & (is_dying | (excess[:, 2] > fold))
    return np.column_stack([is_high, excess[:, :2] < least]), [*np.exp(least), most]


def by_mad(metrics: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, list]:
    """The same by scuttle's rule, whose limits are a total, a number of genes and a share."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs, shares = np.log(metrics[:, :2]), mito_shares(metrics)
        least, most = [_limit(column, -N_MADS) for column in logs.T], _limit(shares, N_MADS)
    return np.column_stack([shares > most, logs < least]), [*np.exp(least), most]


def levels_of_neighbours(scores: np.ndarray, metrics: np.ndarray, device: Device) -> np.ndarray:
    neighbours = nearest(scores, None, min(N_NEIGHBOURS, len(scores) // 4), device=device).indices
    return np.median(levels(metrics)[neighbours], axis=1)


def levels(metrics: np.ndarray) -> np.ndarray:
    """The logs of the counts that are not mitochondrial, of the genes, and of the odds that a
    count is mitochondrial. Half a count keeps them finite."""
    totals, n_genes, mito = metrics.T
    others = totals - mito + 0.5
    return np.log(np.column_stack([others, n_genes + 0.5, (mito + 0.5) / others]))


def mito_shares(metrics: np.ndarray) -> np.ndarray:
    """NaN for a barcode without counts."""
    return metrics[:, 2] / np.where(metrics[:, 0] > 0, metrics[:, 0], np.nan)


def _limit(values: np.ndarray, n_mads: float) -> float:
    if not len(values := values[~np.isnan(values)]):
        return np.nan
    median = np.median(values)
    return float(median + n_mads * MAD_TO_SD * np.median(np.abs(values - median)))
