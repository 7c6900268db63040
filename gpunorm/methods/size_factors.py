"""`gn.size_factors`: the factors of any method that has them, from a matrix."""

from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Matrix, as_counts
from gpunorm.methods.registry import size_factor_method


@on_gpu_of_data
def size_factors(
    X: Matrix, *, method: str = "auto", device: DeviceLike = "auto", **options: Any
) -> np.ndarray:
    """Estimate the number by which to divide each cell's counts, to make cells comparable.

    These size factors average 1, leaving out cells without counts, which get 0.

    Parameters
    ----------
    method
        `"auto"` is `"pooled"` (scran's) where the counts support that, and otherwise `"refined"`
        (the same with less noise) or, for few cells, `"library"` (the totals). The others are
        `"deseq"` (DESeq2's), `"tmm"` (edgeR's) and `"spike_in"` (the spike-ins' totals).
    **options
        For `"auto"`, `"pooled"` and `"refined"`, those of `pooled_size_factors`. For `"library"`,
        `genes`. For `"deseq"` and `"tmm"`, `genes` and `variant`. For `"spike_in"`, `spike_ins`: a
        mask or column numbers.

    Examples
    --------
    >>> print(gn.size_factors(counts).mean().round(3))
    1.0
    """
    chosen = size_factor_method(method)
    options = chosen.with_defaults(options)
    if options.get("standard_errors"):
        raise InputError(
            "This function returns the factors alone. For standard errors, use "
            "gpunorm.pp.size_factors, gpunorm.pooled_size_factors or gpunorm.refined_size_factors."
        )
    return chosen.function(as_counts(X, device), **options).size_factors
