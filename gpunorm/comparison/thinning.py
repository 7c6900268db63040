"""Makes cells shallower, as less sequencing would."""

from dataclasses import dataclass

import numpy as np
from anndata import AnnData

from gpunorm.comparison.candidates import Counted

THINNED_SHARE = 0.25


def thinned(adata: AnnData, shares: np.ndarray, rng: np.random.Generator) -> AnnData:
    """A copy in which each molecule of a cell is kept with that cell's chance."""
    adata = adata.copy()
    X = adata.X
    chances, molecules = np.repeat(shares, np.diff(X.indptr)), X.data.astype(np.int64)
    fractions = (X.data - molecules) * (rng.random(X.nnz) < chances)
    X.data[:] = rng.binomial(molecules, chances) + fractions
    X.eliminate_zeros()
    return adata


@dataclass(frozen=True)
class TwoDepths:
    counted: Counted
    #: The masks of the thinned cells, and of those that still have counts.
    shallow: np.ndarray
    scored: np.ndarray


def two_depths(whole: Counted, own: np.ndarray, rng: np.random.Generator) -> TwoDepths:
    """A random half of the cells keep a quarter of their counts."""
    shallow = rng.permutation(whole.adata.n_obs) % 2 == 0
    shares = np.where(shallow, THINNED_SHARE, 1)
    adata = thinned(whole.adata, shares, rng)
    return TwoDepths(
        Counted(adata, whole.embedded, shares), shallow, adata.X @ own.astype(float) > 0
    )
