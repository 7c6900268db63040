"""The variance of counts that are standardized by a trend, and clipped (Stuart et al. 2019)."""

import numpy as np
import pandas as pd

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels
from gpunorm.matrix import View
from gpunorm.pp.dropins.flavors.ranks import first_by, ranks_among_top
from gpunorm.stats.affine import capped
from gpunorm.stats.group_sums import gene_moments

# With fewer genes in its span, the library's loess can end the process.
FEWEST_GENES_IN_SPAN = 4


def by_standardized_variance(
    counts: View, batches: Labels, n_top: int, span: float, *, batches_first: bool
) -> pd.DataFrame:
    """`batches_first` ranks by the number of batches that choose a gene, as the paper does."""
    found = gene_moments(counts, batches)
    n_cells, means, variances = found.n_cells, found.means, found.sample_variances
    names = batches.names.tolist() if len(batches.names) > 1 else [None]
    expected = np.array([_trend(*each, span) for each in zip(means, variances, names, strict=True)])
    limits = means + np.sqrt(expected * n_cells)
    clipped = gene_moments(capped(counts, np.ones(1), limits, batches.codes), batches)
    # The deviations are those from the mean before clipping.
    squares = n_cells * (clipped.variances + (clipped.means - means) ** 2)
    standardized = squares / ((n_cells - 1) * expected)

    n_batches, ranks = ranks_among_top(standardized, n_top)
    keys = (-n_batches, ranks) if batches_first else (ranks, -n_batches)
    mean = (n_cells * means).sum(axis=0) / n_cells.sum()
    spread = (n_cells * (found.variances + (means - mean) ** 2)).sum(axis=0)
    return pd.DataFrame(
        {
            "highly_variable": first_by(n_top, *keys),
            "highly_variable_rank": ranks,
            "means": mean,
            "variances": spread / (n_cells.sum() - 1),
            "variances_norm": standardized.mean(axis=0),
            "highly_variable_nbatches": n_batches,
        }
    )


def _trend(means: np.ndarray, variances: np.ndarray, batch: object, span: float) -> np.ndarray:
    """The variance that is usual at each gene's mean; 1 for a constant gene."""
    from skmisc.loess import loess

    expected, varies = np.ones(len(means)), (variances > 0) & (means > 0)
    place = "" if batch is None else f" in the batch {batch!r}"
    remedy = "Raise `span`, or drop the genes with hardly any counts or the smallest batches."
    if (n_genes := int(varies.sum())) * span < FEWEST_GENES_IN_SPAN:
        raise InputError(f"Only {n_genes} genes vary{place}, too few for a trend. {remedy}")
    model = loess(np.log10(means[varies]), np.log10(variances[varies]), span=span, degree=2)
    try:
        model.fit()
    except ValueError as error:
        raise InputError(
            f"No trend of the variance could be fitted{place} ({error}). {remedy}"
        ) from None
    expected[varies] = 10**model.outputs.fitted_values
    return expected
