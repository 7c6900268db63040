"""The PCA of log values, which may be regressed, scaled and clipped; and new cells' place in it.

For peaks, those are of TF-IDF, which gives latent semantic indexing (Cusanovich et al. 2015).
"""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import require_choice
from gpunorm.device import Array
from gpunorm.embeddings.fit import PCAFit, Placeable, Projection, Sizes
from gpunorm.matrix import CellArrays, Counts, Rows, View, columns_of
from gpunorm.matrix.scaling import Scaled, divided
from gpunorm.matrix.subset import restricted_view
from gpunorm.stats.fit import ValueFit, cells_with_counts
from gpunorm.stats.pca.components import components_of
from gpunorm.stats.regression import Regressors, regressed, standardized

TF_SCALE = 10_000


class LogPCA(PCAFit):
    """The fit of `gpunorm.pp.log_pca`, as `load_fit` returns it."""

    kind = "log_pca"
    without_model = (
        "The fitted method does more than divide by size factors, and cannot be applied to new "
        "cells. Embed the reference with size factors, or with gpunorm.pp.embed."
    )


def fit_log_pca(
    counts: Counts,
    logs: View,
    genes: np.ndarray,
    n_comps: int | None,
    size_factors: np.ndarray | None,
    regressors: Regressors | None,
    limit: float | None,
    rng: np.random.Generator,
) -> LogPCA:
    """The PCA of `genes` in `logs`, which are scaled given any `limit`, even an infinite one."""
    values = logs.taking(genes)
    if isinstance(logs.transform, Scaled):  # other methods may read a cell's other genes
        values = restricted_view(values, genes)
    if isinstance(values.transform, TfIdf):
        if regressors is not None or limit is not None:
            raise InputError(
                "LSI neither scales nor regresses. Leave out `scale` and `regress_out`."
            )
        return _lsi(counts, values, genes, n_comps, rng)
    if regressors is not None:
        values = regressed(values, regressors.values, regressors.groups)
    if limit is not None:
        values = standardized(values, limit).values
    found = components_of(values, n_comps, rng)
    if not isinstance(logs.transform, Scaled):
        return LogPCA.of(found, genes, None)

    sizes = counts.totals if size_factors is None else size_factors
    divisor_per_size = 1 / (logs.per_cell[0][largest := np.argmax(sizes)] * sizes[largest])
    transform = LogValues(genes, columns_of(genes, counts.n_genes), log=True)
    model = Projection.of(counts, Sizes.of(counts, size_factors), found, transform=transform)
    model = model.regressed_as(values, regressors or Regressors.none(counts.n_cells))
    return LogPCA.of(found, genes, replace(model, size_scales=np.array([divisor_per_size])))


def _lsi(
    counts: Counts, values: View, genes: np.ndarray, n_comps: int | None, rng: np.random.Generator
) -> LogPCA:
    """The truncated SVD of the uncentred values, with standardized scores."""
    found = components_of(values, n_comps, rng, centre=False)
    centre, spread = found.scores.mean(axis=0, dtype=float), found.scores.std(axis=0, dtype=float)
    # Cells that are all alike have components of nothing but rounding.
    shrinkage = np.divide(1, spread, out=0 * spread, where=spread > 1e-5 * np.abs(centre).max())
    scores = ((found.scores - centre) * shrinkage).astype(np.float32)
    fields = {"transform": values.transform, "shrinkage": shrinkage}
    model = Projection.of(counts, Sizes.of(counts, None), found, **fields)
    return LogPCA.of(replace(found, scores=scores), genes, model)


class LogValues(Scaled, Placeable):
    """log(1 + count / size)"""

    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        transform = replace(self, genes=self.genes_of(columns), columns=columns)
        return replace(divided(counts, sizes, log=True), transform=transform)


def tfidf(counts: Counts, *, variant: str = "signac", log: bool = True) -> ValueFit:
    """Multiplies a peak's share of the cell (tf) by the cells for each count of the peak (idf).

    Parameters
    ----------
    variant
        `"signac"` is log(1 + 10,000 tf idf), as in Stuart et al. (2021). `"muon"` is the default of
        that package, log(1 + 10,000 tf) log(1 + idf).
    log
        Without it, both are 10,000 tf idf.
    """
    require_choice(variant, ("signac", "muon"), "variant")
    cells_with_counts(counts, get_factors=False)
    totals, ones = counts.gene_totals, np.ones(counts.n_genes)
    idf = np.divide(counts.n_cells, totals, out=0 * ones, where=totals > 0)
    inside, outside = (ones, np.log1p(idf)) if variant == "muon" and log else (idf, ones)
    weights = np.array([inside, outside], counts.source.float_dtype)
    shares = divided(counts, counts.totals / TF_SCALE, log=log)
    return ValueFit(View.sparse(counts, TfIdf, log, weights, per_cell=shares.per_cell))


@dataclass(frozen=True)
class TfIdf(Scaled, Placeable):
    #: Two rows with an entry for each gene: its multipliers before the log, and after it.
    weights: Array

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        out[...] = 0  # the rows may leave gaps
        weighted = replace(rows, values=rows.values.astype(out.dtype) * self.weights[0][rows.genes])
        super().rewrite(weighted, per_cell, out)
        out *= self.weights[1][rows.genes]

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        before, after = self.weights[:, rows.device.asarray(self.genes)]
        Scaled(self.genes, self.columns, log=False).fill(rows, per_cell, out)
        out *= before
        out[...] = (rows.device.xp.log1p(out) if self.log else out) * after

    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        weights = self.weights[:, self.genes[columns]]  # an unused gene may have any
        transform = TfIdf(self.genes_of(columns), columns, self.log, weights)
        return replace(divided(counts, sizes / TF_SCALE, log=True), transform=transform)
