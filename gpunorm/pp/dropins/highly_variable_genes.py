"""scanpy's `highly_variable_genes`, with the flavor of `scanpy.experimental.pp` too.

Its flavors have three measures: `by_dispersion`, `by_standardized_variance` and `by_residuals`.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import ndtri

from gpunorm.base.errors import InputError, NotCountsError, NotFiniteError, warn
from gpunorm.base.options import Labels, as_count, as_number, require_choice
from gpunorm.device import Array, DeviceLike, slices_of
from gpunorm.embeddings.sctransform.residuals import ranks_among_top
from gpunorm.matrix import CellArrays, Counts, RowMatrix, Rows, View, as_counts, stored
from gpunorm.matrix.checks.counts import check_counts
from gpunorm.matrix.counts import spread_sample
from gpunorm.matrix.opening import as_matrix
from gpunorm.matrix.view import SparseTransform
from gpunorm.pp._embed import log_values
from gpunorm.pp.dropins.arguments import OF_GENES, as_flag, column_of, dropin
from gpunorm.pp.dropins.normalize import fit_pearson, pearson_counts
from gpunorm.pp.dropins.qc_metrics import keep
from gpunorm.pp.options import cell_option
from gpunorm.pp.reading import counts_of, to_change
from gpunorm.stats.moments import as_batches, gene_moments, group_detections
from gpunorm.stats.regression import capped

PEARSON, OF_LOGS = "pearson_residuals", ("seurat", "cell_ranger")
FLAVORS = (*OF_LOGS, "seurat_v3", "seurat_v3_paper", PEARSON)
BATCH_COLUMNS = ["highly_variable_nbatches", "highly_variable_intersection"]
N_TOP_GENES = 2000
# This stands for a mean of 0.
TINY_MEAN = 1e-12
# With fewer genes in its span, the library's loess can end the process.
FEWEST_GENES_IN_SPAN = 4


@dropin("layer", "inplace", "batch_key", reads=OF_GENES)
def highly_variable_genes(
    adata: AnnData,
    *,
    use: Any = None,
    n_top_genes: int | None = None,
    min_disp: float = 0.5,
    max_disp: float = np.inf,
    min_mean: float = 0.0125,
    max_mean: float = 3,
    span: float = 0.3,
    n_bins: int = 20,
    flavor: str | None = None,
    subset: bool = False,
    out: bool = False,
    batch: Any = None,
    filter_unexpressed_genes: bool | None = None,
    check_values: bool = True,
    theta: float = 100,
    clip: float | None = None,
    chunksize: int = 1000,
    method: str | None = None,
    device: DeviceLike = "auto",
) -> pd.DataFrame | None:
    """Mark the genes that vary most for their mean, as `scanpy.pp.highly_variable_genes` does.

    Writes `uns["hvg"]`, and to `var` the mask `highly_variable`, `means`, and the flavor's
    measures: `dispersions` and `dispersions_norm`; or `variances`, `highly_variable_rank`, and
    `variances_norm` or `residual_variances`. Batches add `highly_variable_nbatches`, and for all
    flavors but Seurat 3's `highly_variable_intersection`.

    Parameters
    ----------
    adata
        Holds log values for `"seurat"` and `"cell_ranger"`, and raw counts for the other flavors.
    n_top_genes
        The number of genes to mark. It is 2,000 by default for Seurat 3's flavors, and required for
        `"pearson_residuals"`.
    min_disp, max_disp, min_mean, max_mean
        Without `n_top_genes`, the limits of the normalized dispersion and of the mean.
    span
        For Seurat 3's flavors: the share of the genes that each point of the trend is fitted to.
    n_bins
        For `"seurat"`: the number of bins of the mean, within which dispersions are compared.
    flavor
        `"seurat"` (Satija et al. 2015), `"cell_ranger"` (Zheng et al. 2017), `"seurat_v3"` or
        `"seurat_v3_paper"` (Stuart et al. 2019), or `"pearson_residuals"` (Lause, Berens and Kobak
        2021). By default `"seurat"`, as in `scanpy.pp`; but for raw counts, which that cannot use,
        `"pearson_residuals"`, as in `scanpy.experimental.pp`.
    subset
        Keep only the chosen genes.
    out
        If true, return the columns as a table, and change nothing.
    batch
        A column of `obs`. Genes are chosen within each batch, and the choices are then joined.
    filter_unexpressed_genes
        For dispersions: leave out the genes that no cell has. With batches, that is always done.
    check_values
        For the flavors that take counts: warn of values that are not whole numbers.
    theta, clip
        As for `normalize_pearson_residuals`. With batches, the default `clip` is the root of the
        size of the batch whose label sorts first, as in scanpy.
    chunksize
        Limits memory: about this many genes' residuals are held at a time.
    method
        For dispersions from raw counts: the method of `gpunorm.pp.normalize` whose log values are
        used, without being stored.

    Examples
    --------
    >>> gn.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=50)
    >>> print(adata.var["highly_variable"].sum())
    50
    """
    adata = to_change(adata, inplace=not as_flag(out))
    X, layer, batch = use.get(adata), use.key, column_of(adata, batch, "obs", "batch")
    # As an array, so that the batches are in the order of their sorted labels.
    labels = None if batch is None else np.asarray(cell_option(adata, batch, "batch"))
    batches = as_batches(labels, adata.n_obs, "batch")
    n_top = None if n_top_genes is None else as_count(n_top_genes, "n_top_genes")
    if flavor is not None:
        require_choice(flavor, FLAVORS, "flavor")
    matrix = None
    if flavor is None and method is None:
        matrix = as_matrix(X, device)
        flavor = PEARSON if _holds_counts(matrix, layer is None and "log1p" in adata.uns) else None
    flavor = flavor or "seurat"
    if method is not None and flavor not in OF_LOGS:
        raise InputError(f"{flavor!r} takes plain counts. Leave out `method`, or change `flavor`.")

    if flavor == PEARSON:
        if n_top is None:
            raise InputError(
                f"The flavor {PEARSON!r}, the default for raw counts, needs `n_top_genes`. For "
                "scanpy's default flavor, call normalize_total and log1p first."
            )
        counts = pearson_counts(X, check_values, device)
        table = by_residuals(counts, batches, n_top, theta, clip, as_count(chunksize, "chunksize"))
    elif flavor in OF_LOGS:
        base = adata.uns.get("log1p", {}).get("base") if method is None else None
        if method is None:
            values = stored(matrix or as_matrix(X, device))
        else:
            values = log_values(adata, counts_of(adata, layer, device), method, None, None, {})[1]
        choice = _choice(n_top, Cutoffs(min_disp, max_disp, min_mean, max_mean))
        bins = as_count(n_bins, "n_bins") if flavor == "seurat" else None
        values = without_log(values, base) if flavor == "seurat" else values
        seen_only = batch is not None or bool(filter_unexpressed_genes)
        table = by_dispersion(values, None if labels is None else batches, choice, bins, seen_only)
    else:
        matrix, span = as_matrix(X, device), as_number(span, "span", zero=False)
        if check_values and ((some := spread_sample(matrix).data) != np.abs(some.round())).any():
            warn(f"`flavor={flavor!r}` expects raw count data, but non-integers were found.")
        n_top, as_paper = n_top or N_TOP_GENES, flavor == "seurat_v3_paper"
        table = by_standardized_variance(stored(matrix), batches, n_top, span, as_paper)

    table.index = adata.var_names
    if batch is None:
        table = table.drop(columns=BATCH_COLUMNS, errors="ignore")
    chosen = table["highly_variable"].to_numpy()
    if out:
        if flavor.startswith("seurat_v3"):
            table["gene_name"] = table.index
        return table[chosen] if subset else table
    for name in table.columns.drop("mean_bin", errors="ignore"):
        adata.var[name] = table[name].to_numpy(np.float32 if name == "dispersions_norm" else None)
    adata.uns["hvg"] = {"flavor": flavor}
    if flavor == PEARSON:
        adata.uns["hvg"]["computed_on"] = use.name
    if subset:
        keep(adata, "genes", chosen, device)
    return None


def _holds_counts(matrix: RowMatrix, marked_as_logs: bool) -> bool:
    check = partial(check_counts, marked_as_logs=marked_as_logs)
    try:
        as_counts(spread_sample(matrix), "cpu", check)
    except NotCountsError:
        return False
    return True


@dataclass(frozen=True)
class Cutoffs:
    min_disp: float = 0.5
    max_disp: float = np.inf
    min_mean: float = 0.0125
    max_mean: float = 3

    def admit(self, means: np.ndarray, scores: np.ndarray) -> np.ndarray:
        scores, in_range = np.nan_to_num(scores), (means > self.min_mean) & (means < self.max_mean)
        return in_range & (scores > self.min_disp) & (scores < self.max_disp)


def _choice(n_top: int | None, cutoffs: Cutoffs) -> Cutoffs | int:
    for name, value in vars(cutoffs).items():
        if not isinstance(value, Real):
            raise InputError(f"`{name}` must be a number, not {value!r}.")
    if n_top is not None and cutoffs != Cutoffs():
        warn("If you pass `n_top_genes`, all cutoffs are ignored.")
    return cutoffs if n_top is None else n_top


def by_dispersion(
    values: View, batches: Labels | None, choice: Cutoffs | int, n_bins: int | None, seen_only: bool
) -> pd.DataFrame:
    """Dispersions beside those of genes with like means (Satija et al. 2015; Zheng et al. 2017).

    With `n_bins` it is Seurat's measure, for values without their log, and otherwise Cell Ranger's.
    `choice` is the limits, or the number of genes. `seen_only` gives genes without values no part.
    """
    try:
        moments = gene_moments(values, batches)
    except NotFiniteError:
        raise NotFiniteError(
            "The matrix has values that are NaN, or too large for log values. This flavor takes "
            'those of normalize_total and log1p. For raw counts, use flavor="seurat_v3".'
        ) from None
    used = (moments.means > 0) | (not seen_only)
    if (~used & (moments.variances > 0)).any():  # scaled values above 0 may have a mean below it
        used = group_detections(values, batches) > 0
    by_batch = zip(moments.means, moments.sample_variances, used, strict=True)
    tables = [_of_batch(*each, choice, n_bins) for each in by_batch]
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
    """One batch's table of dispersions. The genes that are not `used` get zeros."""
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
    numbers = table.drop(columns="mean_bin").astype(float).reindex(range(len(used)), fill_value=0)
    return numbers.astype({"highly_variable": bool}).join(table["mean_bin"])[table.columns]


def _beside_like_genes(table: pd.DataFrame, *, robust: bool) -> np.ndarray:
    dispersions, bins = table["dispersions"], table["mean_bin"].cat.codes
    if robust:
        offsets = dispersions - dispersions.groupby(bins).transform("median")
        return (offsets / offsets.abs().groupby(bins).transform("median")).to_numpy() * ndtri(0.75)
    centres, spreads = (dispersions.groupby(bins).transform(name) for name in ("mean", "std"))
    alone = dispersions / centres  # a gene that is alone in its bin gets 1
    return ((dispersions - centres) / spreads).where(spreads.notna(), alone).to_numpy()


def _highest(scores: np.ndarray, n_top: int) -> np.ndarray:
    """The mask of the `n_top` highest scores, with all that tie for the last place."""
    known = np.sort(scores[~np.isnan(scores)])
    if n_top > len(known):
        warn(f"`n_top_genes` is {n_top:,}, but only {len(known):,} genes have a dispersion.")
    return scores >= known[-n_top:].min(initial=np.inf)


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
        parts = slices_of(len(out), device.tile_bytes() // 16)
        device.map(lambda part: self._undo(device.xp, logs[part], out[part]), parts)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        replace(self.logs, genes=self.genes, columns=self.columns).fill(rows, per_cell, out)
        self._undo(rows.device.xp, out, out)

    def _undo(self, xp: Any, logs: Array, out: Array) -> None:
        with np.errstate(over="ignore"):  # the caller says what that means
            xp.expm1(logs if self.multiplier == 1 else logs * self.multiplier, out=out)


def by_standardized_variance(
    counts: View, batches: Labels, n_top: int, span: float, batches_first: bool
) -> pd.DataFrame:
    """The variances of counts that are standardized by a trend and clipped (Stuart et al. 2019).

    `batches_first` ranks by the number of batches that choose a gene, as the paper does.
    """
    found = gene_moments(counts, batches)
    n_cells, means, variances = found.n_cells, found.means, found.sample_variances
    names = batches.names.tolist() if len(batches.names) > 1 else [None]
    expected = np.array([_trend(*each, span) for each in zip(means, variances, names, strict=True)])
    limits, squares = means + np.sqrt(expected * n_cells), n_cells * found.variances
    above = np.flatnonzero((variances > expected).any(axis=0))  # no other gene reaches its limit
    clipped = gene_moments(capped(counts, np.ones(1), limits, batches.codes).taking(above), batches)
    # The deviations are those from the mean before clipping.
    squares[:, above] = n_cells * (clipped.variances + (clipped.means - means[:, above]) ** 2)
    standardized = squares / ((n_cells - 1) * expected)

    n_batches, ranks = ranks_among_top(standardized, n_top)
    keys = (-n_batches, ranks) if batches_first else (ranks, -n_batches)
    mean = (n_cells * means).sum(axis=0) / n_cells.sum()
    spread = (n_cells * (found.variances + (means - mean) ** 2)).sum(axis=0)
    columns = {
        "highly_variable": first_by(n_top, *keys),
        "highly_variable_rank": ranks,
        "means": mean,
        "variances": spread / (n_cells.sum() - 1),
        "variances_norm": standardized.mean(axis=0),
        "highly_variable_nbatches": n_batches,
    }
    return pd.DataFrame(columns)


def _trend(means: np.ndarray, variances: np.ndarray, batch: object, span: float) -> np.ndarray:
    """The variance that is usual at each gene's mean; 1 for a constant gene."""
    expected, varies = np.ones(len(means)), (variances > 0) & (means > 0)
    place = "" if batch is None else f" in the batch {batch!r}"
    remedy = "Raise `span`, or drop the genes with hardly any counts or the smallest batches."
    if (n_genes := int(varies.sum())) * span < FEWEST_GENES_IN_SPAN:
        raise InputError(f"Only {n_genes} genes vary{place}, too few for a trend. {remedy}")
    try:
        expected[varies] = 10 ** _loess(np.log10(means[varies]), np.log10(variances[varies]), span)
    except ValueError as error:
        raise InputError(
            f"No trend of the variance could be fitted{place} ({error}). {remedy}"
        ) from None
    return expected


def _loess(x: np.ndarray, y: np.ndarray, span: float) -> np.ndarray:
    """The fitted values. Among few cells, so many genes tie that a local parabola is undetermined.

    They are then moved a little apart, along Poisson's slope of 1, which gives nearly R's trend.
    """
    from skmisc.loess import loess

    with suppress(ValueError):
        (model := loess(x, y, span=span, degree=2)).fit()
        return np.array(model.outputs.fitted_values)
    shifts, ties = np.empty(len(x)), np.unique(x, return_inverse=True)[1]
    shifts[np.lexsort((y, x))] = np.random.default_rng(0).uniform(-1e-3, 1e-3, len(x))
    (model := loess(x + shifts, y + shifts, span=span, degree=2)).fit()
    return (np.bincount(ties, model.outputs.fitted_values - shifts) / np.bincount(ties))[ties]


def by_residuals(
    counts: Counts, batches: Labels, n_top: int, theta: float, clip: float | None, chunksize: int
) -> pd.DataFrame:
    """The variances of Pearson residuals (Lause, Berens and Kobak 2021)."""
    n_in_first = int(np.count_nonzero(batches.codes == 0))
    residuals = fit_pearson(counts, theta, clip, n_in_first, batches.codes)
    moments = gene_moments(stored(counts))
    variances = gene_moments(residuals, batches, chunksize * counts.n_cells).variances
    n_batches, ranks = ranks_among_top(variances, n_top)
    columns = {
        "means": moments.means[0],
        "variances": moments.sample_variances[0],
        "residual_variances": variances.mean(axis=0),
        "highly_variable_rank": ranks,
        "highly_variable_nbatches": n_batches,
        "highly_variable_intersection": n_batches == len(variances),
        "highly_variable": first_by(n_top, -n_batches, ranks),
    }
    return pd.DataFrame(columns)


def first_by(n_top: int, *keys: np.ndarray) -> np.ndarray:
    """The mask of the genes with the lowest keys, of which the first counts most. NaN is last."""
    chosen = np.zeros(len(keys[0]), bool)
    chosen[np.lexsort(keys[::-1])[:n_top]] = True
    return chosen
