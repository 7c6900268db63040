"""The variance of Pearson residuals (Lause, Berens and Kobak 2021)."""

import numpy as np
import pandas as pd

from gpunorm.base.options import Labels
from gpunorm.matrix import Counts
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.pp.dropins.flavors.ranks import first_by, ranks_among_top
from gpunorm.pp.dropins.pearson import fit_pearson
from gpunorm.stats.group_sums import gene_moments


def by_residuals(
    counts: Counts, batches: Labels, n_top: int, theta: float, clip: float | None, chunksize: int
) -> pd.DataFrame:
    n_in_first = int(np.count_nonzero(batches.codes == 0))
    residuals = fit_pearson(counts, theta, clip, n_in_first, batches.codes)
    moments = gene_moments(stored(counts))
    variances = gene_moments(residuals, batches, chunksize * counts.n_cells).variances
    n_batches, ranks = ranks_among_top(variances, n_top)
    return pd.DataFrame(
        {
            "means": moments.means[0],
            "variances": moments.sample_variances[0],
            "residual_variances": variances.mean(axis=0),
            "highly_variable_rank": ranks,
            "highly_variable_nbatches": n_batches,
            "highly_variable_intersection": n_batches == len(variances),
            "highly_variable": first_by(n_top, -n_batches, ranks),
        }
    )
