"""Dispersions, beside those of genes with like means (Satija et al. 2015; Zheng et al. 2017)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from gpunorm.base.errors import InputError, NotFiniteError, warn
from gpunorm.base.options import Labels
from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.matrix import Rows, View
from gpunorm.matrix.any_values import as_matrix
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.transform import SparseTransform
from gpunorm.pp.dropins.flavors.ranks import first_by
from gpunorm.stats.group_sums import gene_moments

# What stands for a mean of 0.
TINY_MEAN = 1e-12


@dataclass(frozen=True)
class Cutoffs:
    min_disp: float
    max_disp: float
    min_mean: float
    max_mean: float

    def admit(self, means: np.ndarray, scores: np.ndarray) -> np.ndarray:
        scores, in_range = np.nan_to_num(scores), (means > self.min_mean) & (means < self.max_mean)
        return in_range & (scores > self.min_disp) & (scores < self.max_disp)


def by_dispersion(
    values: View, batches: Labels | None, choice: Cutoffs | int, n_bins: int | None, seen_only: bool
) -> pd.DataFrame:
    """With `n_bins`, Seurat's measure, for values without their log; otherwise Cell Ranger's.

    `choice` is the limits, or the number of genes. `seen_only` gives genes without values no part.
    """
    try:
        moments = gene_moments(values, batches)
    except NotFiniteError:
        raise NotFiniteError(
            "The matrix has values that are NaN, or too large for log values. This flavor takes "
            'those of normalize_total and log1p. For raw counts, use flavor="seurat_v3".'
        ) from None
    tables = [
        _of_batch(means, variances, (means > 0) | (not seen_only), choice, n_bins)
        for means, variances in zip(moments.means, moments.sample_variances, strict=True)
    ]
    if batches is None:
        return tables[0]
    by_gene = pd.concat(tables).drop(columns="mean_bin").groupby(level=0)
    table, n_batches = by_gene.mean(), by_gene["highly_variable"].sum().to_numpy(np.int64)
    means, scores = table["means"].to_numpy(), table["dispersions_norm"].to_numpy()
    if isinstance(choice, Cutoffs):
        table["dispersions_norm"] = np.where(np.isnan(scores), 0, scores)
        table["highly_variable"] = choice.admit(means, scores)
    else:
        table["highly_variable"] = first_by(choice, -n_batches, -scores)
    table["highly_variable_nbatches"] = n_batches
    table["highly_variable_intersection"] = n_batches == len(tables)
    return table


def _of_batch(
    means: np.ndarray,
    variances: np.ndarray,
    used: np.ndarray,
    choice: Cutoffs | int,
    n_bins: int | None,
) -> pd.DataFrame:
    """The genes that are not `used` get zeros."""
    if not used.any():
        raise InputError("A batch has no values above 0. Drop its cells.")
    means = np.where(means == 0, TINY_MEAN, means)[used]
    dispersions = variances[used] / means
    bins: Any
    if n_bins is None:
        bins = np.unique([-np.inf, *np.percentile(means, np.arange(10, 101, 5)), np.inf])
    else:
        dispersions = np.log(np.where(dispersions > 0, dispersions, np.nan))
        means, bins = np.log1p(means), n_bins
    table = pd.DataFrame({"means": means, "dispersions": dispersions}, np.flatnonzero(used))
    table["mean_bin"] = pd.cut(table["means"], bins).cat.rename_categories(str)
    table["dispersions_norm"] = scores = _beside_like_genes(table, robust=n_bins is None)
    if isinstance(choice, Cutoffs):
        table["highly_variable"] = choice.admit(means, scores)
    else:
        table["highly_variable"] = _highest(scores, min(choice, len(scores)))
    numbers = table.drop(columns="mean_bin").reindex(range(len(used)), fill_value=0)
    return numbers.astype({"highly_variable": bool}).join(table["mean_bin"])[table.columns]


def _beside_like_genes(table: pd.DataFrame, *, robust: bool) -> np.ndarray:
    dispersions, bins = table["dispersions"], table["mean_bin"].cat.codes
    if robust:
        offsets = dispersions - dispersions.groupby(bins).transform("median")
        return (offsets / offsets.abs().groupby(bins).transform("median")).to_numpy() * ndtri(0.75)
    centres, spreads = (dispersions.groupby(bins).transform(name) for name in ("mean", "std"))
    # A gene that is alone in its bin gets 1.
    return (
        ((dispersions - centres) / spreads).where(spreads.notna(), dispersions / centres).to_numpy()
    )


def _highest(scores: np.ndarray, n_top: int) -> np.ndarray:
    """With all that tie for the last place."""
    known = np.sort(scores[~np.isnan(scores)])
    if n_top > len(known):
        warn(f"`n_top_genes` is {n_top:,}, but only {len(known):,} genes have a dispersion.")
    return (
        scores >= known[max(len(known) - n_top, 0)] if len(known) else np.zeros(len(scores), bool)
    )


def without_log(view: View, base: float | None) -> View:
    if not isinstance(view.transform, SparseTransform):
        view = stored(as_matrix(view.compute(), view.device))
    multiplier = 1.0 if base is None else float(np.log(base))
    return View.sparse(view.matrix, _WithoutLog, view.transform, multiplier, per_cell=view.per_cell)


@dataclass(frozen=True)
class _WithoutLog(SparseTransform):
    logs: SparseTransform
    multiplier: float

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        device, logs = rows.device, self.logs.rewritten(rows, per_cell, out.dtype).values
        most = device.tile_bytes() // 16
        device.map(
            lambda part: self._undo(device.xp, logs[part], out[part]), slices_of(len(out), most)
        )

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        replace(self.logs, genes=self.genes, columns=self.columns).fill(rows, per_cell, out)
        self._undo(rows.device.xp, out, out)

    def _undo(self, xp: Any, logs: Array, out: Array) -> None:
        with np.errstate(over="ignore"):  # the caller says what that means
            xp.expm1(logs if self.multiplier == 1 else logs * self.multiplier, out=out)
