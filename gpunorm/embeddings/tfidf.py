"""TF-IDF of peaks, and its truncated SVD: latent semantic indexing (Cusanovich et al. 2015)."""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.base.options import require_choice
from gpunorm.device import Array
from gpunorm.embeddings.fit import Placeable
from gpunorm.matrix import Counts, Rows, View
from gpunorm.matrix.scaling import Scaled, divided
from gpunorm.matrix.source import CellArrays
from gpunorm.stats.fit import ValueFit, cells_with_counts

SCALE = 10_000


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
    shares = divided(counts, counts.totals / SCALE, log=log)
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
        return replace(divided(counts, sizes / SCALE, log=True), transform=transform)
