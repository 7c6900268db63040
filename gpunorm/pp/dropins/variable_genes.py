"""scanpy's `highly_variable_genes(flavor="pearson_residuals")`."""

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, NotCountsError
from gpunorm.base.options import as_count, as_labels
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts, Matrix, as_counts
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.matrix.validation import Survey, check_counts
from gpunorm.pp.columns import cell_option
from gpunorm.pp.dropins.pearson import fit_pearson, pearson_counts, warn_of_fractions
from gpunorm.pp.dropins.slots import Slot, to_change
from gpunorm.stats.batches import as_batches
from gpunorm.stats.group_sums import gene_moments

FLAVOR = "pearson_residuals"
BATCH_COLUMNS = ["highly_variable_nbatches", "highly_variable_intersection"]


@on_gpu_of_data
def highly_variable_genes(
    adata: AnnData,
    *,
    theta: float = 100,
    clip: float | None = None,
    n_top_genes: int | None = None,
    batch_key: str | None = None,
    chunksize: int = 1000,
    flavor: str | None = None,
    check_values: bool = True,
    layer: str | None = None,
    subset: bool = False,
    inplace: bool = True,
    device: DeviceLike = "auto",
) -> pd.DataFrame | None:
    """Choose the genes whose Pearson residuals vary most, as `scanpy.experimental.pp` does.

    Lause, Berens and Kobak (2021), Genome Biology 22:258. Writes `uns["hvg"]`, and to `var`:
    `highly_variable`, `highly_variable_rank`, `means`, `variances`, `residual_variances`, and with
    batches `highly_variable_nbatches` and `highly_variable_intersection`.

    Parameters
    ----------
    adata
        Holds raw counts.
    theta, clip, check_values
        As for `normalize_pearson_residuals`. With batches, the default `clip` is the root of the
        size of the batch whose label sorts first, as in scanpy.
    n_top_genes
        Required.
    batch_key
        A column of `obs`. Genes are ranked within each batch, and then by the number of batches
        that choose them and their median rank in those.
    chunksize
        A thread holds no more residuals at a time than this many genes have, or one cell has.
    flavor
        Only `"pearson_residuals"`. Without it, normalized or log values are an error, since
        `scanpy.pp.highly_variable_genes` would run another method on them.
    layer
        The layer with the counts. By default they are in `X`.
    subset
        Keep only the chosen genes.
    inplace
        If false, return the columns as a table, and change nothing.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    """
    if flavor not in (None, FLAVOR):
        raise InputError(f"`flavor` must be {FLAVOR!r}, not {flavor!r}. scanpy has the others.")
    n_top = as_count(n_top_genes, "n_top_genes")
    chunksize = as_count(chunksize, "chunksize")
    slot, adata = Slot(layer), to_change(adata, inplace=inplace)
    X, codes = slot.get(adata), np.zeros(adata.n_obs, int)
    if subset and inplace and adata.isbacked:
        raise InputError("`subset` would change a backed file. Leave it out, and subset a copy.")
    if batch_key is not None:
        labels = np.asarray(cell_option(adata, batch_key, "batch_key"))
        codes = as_labels(labels, adata.n_obs, "batch_key").codes
    if flavor is None:
        counts = _required_counts(X, layer is None and "log1p" in adata.uns, check_values, device)
    else:
        counts = pearson_counts(X, check_values, device)
    fit = fit_pearson(counts, theta, clip, int(np.count_nonzero(codes == 0)), codes)

    moments = gene_moments(stored(counts))
    columns = {"means": moments.means[0], "variances": moments.sample_variances[0]}
    in_batches = gene_moments(fit, as_batches(codes, counts.n_cells), chunksize * counts.n_cells)
    columns |= _ranking(in_batches.variances, n_top)
    table = pd.DataFrame(columns, adata.var_names)
    if batch_key is None:
        table = table.drop(columns=BATCH_COLUMNS)
    chosen = table["highly_variable"].to_numpy()
    if not inplace:
        return table[chosen] if subset else table
    for name in table:
        adata.var[name] = table[name].to_numpy()
    adata.uns["hvg"] = {"flavor": FLAVOR, "computed_on": slot.name}
    if subset:
        adata._inplace_subset_var(chosen)  # anndata has no public way
    return None


def _required_counts(X: Matrix, logged: bool, check_values: bool, device: DeviceLike) -> Counts:
    def check(counts: Counts, survey: Survey) -> None:
        check_counts(counts, survey, marked_as_logs=logged)
        warn_of_fractions(survey, check_values)

    try:
        return as_counts(X, device, check)
    except NotCountsError as error:
        raise NotCountsError(
            f"gpunorm has only the flavor {FLAVOR!r}, which takes raw counts. For scanpy's default "
            f"on log values, call scanpy.pp.highly_variable_genes. {error}"
        ) from None


def _ranking(variances: np.ndarray, n_top: int) -> dict[str, np.ndarray]:
    """From the residual variances, batches x genes."""
    ranks = np.argsort(np.argsort(-variances, kind="stable"))
    n_batches = (ranks < n_top).sum(axis=0)
    median_ranks = np.full(ranks.shape[1], np.nan, np.float32)
    among_top = np.where(ranks < n_top, ranks, np.nan)
    median_ranks[n_batches > 0] = np.nanmedian(among_top[:, n_batches > 0], axis=0)
    chosen = np.zeros(ranks.shape[1], bool)
    chosen[np.lexsort((median_ranks, -n_batches))[:n_top]] = True
    return {
        "residual_variances": variances.mean(axis=0),
        "highly_variable_rank": median_ranks,
        "highly_variable_nbatches": n_batches,
        "highly_variable_intersection": n_batches == len(variances),
        "highly_variable": chosen,
    }
