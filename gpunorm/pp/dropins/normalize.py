"""scanpy's `normalize_total` and `log1p`, and its Pearson residuals with their PCA."""

import math
from collections.abc import Mapping
from types import EllipsisType, MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import Seed, as_count, as_gene_mask, as_number
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.embeddings.residuals import fit_null_model, principal_components
from gpunorm.matrix import Counts, Matrix, View, as_counts, scaling
from gpunorm.matrix.checks.counts import Survey, check_signs
from gpunorm.matrix.rows import FRACTIONAL
from gpunorm.pp.dropins.pca import chosen_mask
from gpunorm.pp.options import gene_option
from gpunorm.pp.reading import Slot, to_change
from gpunorm.pp.writing import check_key, write_pca
from gpunorm.stats.pca.components import N_COMPS

DEFAULT_CHUNK_SIZE = 6000
KEY = "pearson_residuals_normalization"


@on_gpu_of_data
def normalize_total(
    adata: AnnData,
    *,
    target_sum: float | None = None,
    exclude_highly_expressed: bool = False,
    max_fraction: float = 0.05,
    key_added: str | None = None,
    layer: str | None = None,
    obsm: str | None = None,
    inplace: bool = True,
    copy: bool = False,
    device: DeviceLike = "auto",
) -> AnnData | dict[str, Any] | None:
    """Scale every cell to the same total, as `scanpy.pp.normalize_total` does.

    Parameters
    ----------
    adata
        Its matrix is overwritten.
    target_sum
        By default, the median of the totals that are above zero.
    exclude_highly_expressed, max_fraction
        Leave out of the totals every gene that has more than this share of some cell.
    key_added
        A column of `obs` for the factors by which the cells were divided.
    layer, obsm
        What to normalize instead of `X`.
    inplace
        If false, return a dictionary of `"X"` and `"norm_factor"`, and change nothing.
    copy
        Change and return a copy.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.normalize_total(adata, target_sum=1e4)
    >>> round(float(adata.X[0].sum()))
    10000
    """
    if target_sum is not None:
        target_sum = as_number(target_sum, "target_sum", zero=False)
    if as_number(max_fraction, "max_fraction") > 1:
        raise InputError(f"`max_fraction` must be from 0 to 1, not {max_fraction}.")
    if key_added is not None:
        check_key(key_added)
    slot, adata = Slot(layer, obsm), to_change(adata, inplace=inplace, copy=copy)
    X = slot.get(adata)
    must_copy = not inplace or slot.is_shared(adata)
    values = scaling.as_values(X, device, copy=must_copy, integers_as=np.float32)
    if exclude_highly_expressed:
        totals = scaling.totals_without_dominant_genes(X, values, max_fraction, device)
    else:
        totals = scaling.row_sums(values)
    if target_sum is None:
        target_sum = float(np.median(totals[totals > 0])) if (totals > 0).any() else 1.0
    factors = totals / target_sum
    if n_empty := np.count_nonzero(totals == 0):
        warn(f"Some cells have zero counts: {n_empty:,} of {len(totals):,}. They are not scaled.")
    normalized = scaling.rescaled(values, 1 / np.where(factors == 0, 1, factors))
    factors = factors.astype(normalized.dtype)
    if not inplace:
        return {"X": normalized, "norm_factor": factors}
    slot.set(adata, normalized)
    if key_added is not None:
        adata.obs[key_added] = factors
    return adata if copy else None


@on_gpu_of_data
def log1p(
    data: AnnData | Matrix,
    *,
    base: float | None = None,
    copy: bool = False,
    chunked: bool | None = None,
    chunk_size: int | None = None,
    layer: str | None = None,
    obsm: str | None = None,
    device: DeviceLike = "auto",
) -> AnnData | Matrix | None:
    """Replace every value x by log(1 + x), as `scanpy.pp.log1p` does. Writes `uns["log1p"]`.

    Parameters
    ----------
    data
        An AnnData, or a matrix, for which the result is returned. Floats are overwritten.
    base
        By default, e.
    copy
        Change and return a copy.
    chunked, chunk_size
        Work on at most `chunk_size` cells at a time (genes, for a matrix in memory that is stored
        by gene). `chunked=True` alone means 6,000. A Dask array's chunks are its blocks.
    layer, obsm
        What to transform instead of `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.normalize_total(adata)
    >>> gn.pp.log1p(adata)
    """
    if base is not None and as_number(base, "base", zero=False) == 1:
        raise InputError("`base` must not be 1.")
    if chunk_size is not None:
        chunk_size = as_count(chunk_size, "chunk_size")
    elif chunked:
        chunk_size = DEFAULT_CHUNK_SIZE

    def log_of(X: Matrix, copy: bool) -> Matrix:
        values = scaling.as_values(X, device, copy=copy, integers_as=np.float64, by_row=False)
        values.source.most_cells = chunk_size
        return scaling.logged(values, 1.0 if base is None else 1 / math.log(base))

    if not isinstance(data, AnnData):
        if chunk_size is not None or layer is not None or obsm is not None:
            raise InputError("`chunked`, `chunk_size`, `layer` and `obsm` need an AnnData.")
        return log_of(data, copy)
    slot, adata = Slot(layer, obsm), to_change(data, copy=copy)
    X = slot.get(adata)
    if "log1p" in adata.uns and slot == Slot():
        warn('adata.X seems to be already log-transformed: uns["log1p"] exists.')
    slot.set(adata, log_of(X, slot.is_shared(adata)))
    adata.uns["log1p"] = {"base": base}
    return adata if copy else None


@on_gpu_of_data
def normalize_pearson_residuals(
    adata: AnnData,
    *,
    theta: float = 100,
    clip: float | None = None,
    check_values: bool = True,
    layer: str | None = None,
    obsm: str | None = None,
    inplace: bool = True,
    copy: bool = False,
    device: DeviceLike = "auto",
) -> AnnData | dict[str, Any] | None:
    """Replace each count by its distance from what depth predicts, in standard deviations.

    These dense Pearson residuals are those of scanpy's function of this name (Lause, Berens and
    Kobak 2021, Genome Biology 22:258). Writes `theta`, `clip` and `computed_on` to
    `uns["pearson_residuals_normalization"]`.

    Parameters
    ----------
    adata
        Holds raw counts.
    theta
        The variance is mean + mean² / theta. `numpy.inf` gives the Poisson model.
    clip
        The largest size of a residual. By default, the root of the number of cells.
    check_values
        Warn of values that are not whole numbers.
    layer, obsm
        What to normalize instead of `X`.
    inplace
        If false, return a dictionary of `"X"` and the three settings, and change nothing.
    copy
        Change and return a copy.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.normalize_pearson_residuals(adata)
    """
    slot, adata = Slot(layer, obsm), to_change(adata, inplace=inplace, copy=copy)
    counts = pearson_counts(slot.get(adata), check_values, device)
    residuals = fit_pearson(counts, theta, clip, counts.n_cells).compute()
    settings = {"theta": theta, "clip": clip, "computed_on": slot.name}
    if not inplace:
        return {"X": residuals, **settings}
    slot.set(adata, residuals)
    adata.uns[KEY] = settings
    return adata if copy else None


@on_gpu_of_data
def normalize_pearson_residuals_pca(
    adata: AnnData,
    *,
    theta: float = 100,
    clip: float | None = None,
    n_comps: int | None = N_COMPS,
    random_state: Seed = 0,
    kwargs_pca: Mapping[str, Any] = MappingProxyType({}),
    mask_var: np.ndarray | str | EllipsisType | None = ...,
    use_highly_variable: bool | None = None,
    check_values: bool = True,
    inplace: bool = True,
    device: DeviceLike = "auto",
) -> AnnData | None:
    """PCA of the chosen genes' Pearson residuals, as scanpy's function of this name does it.

    As there, the cells' totals come from the chosen genes alone. Writes `obsm["X_pca"]`,
    `varm["PCs"]`, `uns["pca"]` and `uns["pearson_residuals_normalization"]`, which for counts in
    memory holds the residuals as `pearson_residuals_df`.

    Parameters
    ----------
    adata
        Holds raw counts in `X`.
    theta, clip, check_values
        As for `normalize_pearson_residuals`.
    n_comps
        None means 50, or as many as the data allow.
    random_state
        A seed, which changes only the last digits of the result.
    kwargs_pca
        Only `zero_center=True` is supported.
    mask_var
        A mask, a column of `var`, or None for all genes. By default, `var["highly_variable"]` if
        that exists.
    use_highly_variable
        scanpy's deprecated form of `mask_var`.
    inplace
        If false, return an AnnData of the chosen genes' residuals, with the results.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.normalize_pearson_residuals_pca(adata, n_comps=10)
    """
    if not isinstance(kwargs_pca, Mapping):
        raise InputError(f"`kwargs_pca` must be a dictionary, not {kwargs_pca!r}.")
    if unsupported := [item[0] for item in kwargs_pca.items() if item != ("zero_center", True)]:
        raise InputError(
            f"`kwargs_pca` has {listed(unsupported)}, which gpunorm does not support. Leave that "
            "out, or call scanpy.pp.pca on the result of normalize_pearson_residuals."
        )
    adata = to_change(adata, inplace=inplace)
    X = Slot().get(adata)
    mask_var, mask = chosen_mask(adata, mask_var, use_highly_variable), np.ones(adata.n_vars, bool)
    if mask_var is not None:
        mask = as_gene_mask(gene_option(adata, mask_var, "mask_var"), adata.n_vars, "mask_var")
    counts = pearson_counts(X, check_values, device).restricted_to(mask)
    fit = fit_pearson(counts, theta, clip, counts.n_cells)
    pca = principal_components(counts, fit, n_comps, random_state)

    cells, genes = adata.obs_names.copy(), adata.var_names[mask]
    settings = {"theta": theta, "clip": clip, "computed_on": Slot().name}
    home = counts.source.home
    if inplace:
        target, columns = adata, np.flatnonzero(mask)
        if scaling.is_in_memory(X, home):
            residuals = home.to_host(fit.compute())
            settings["pearson_residuals_df"] = pd.DataFrame(residuals, cells, genes, copy=False)
    else:
        obs, var = pd.DataFrame(index=cells), pd.DataFrame(index=genes)
        target, columns = AnnData(fit.compute(), obs=obs, var=var), np.arange(len(genes))
    write_pca(target, pca, columns)  # without a mask, as scanpy's has its genes chosen already
    target.uns[KEY] = settings
    return None if inplace else target


def pearson_counts(X: Matrix, check_values: bool, device: DeviceLike) -> Counts:
    """Opens counts as scanpy does, where fractional values of any kind get a warning at most."""

    def check(counts: Counts, survey: Survey) -> None:
        check_signs(counts, survey)
        if check_values and survey.found & FRACTIONAL:
            warn("Pearson residuals expect raw count data, but non-integers were found.")

    return as_counts(X, device, check=check)


def fit_pearson(
    counts: Counts, theta: float, clip: float | None, n_cells: int, batch: Any = None
) -> View:
    """scanpy's Pearson residuals, which without `clip` are clipped at the root of `n_cells`."""
    clip = math.sqrt(n_cells) if clip is None else clip
    options: dict[str, Any] = {"theta": theta, "clip": clip, "batch": batch}
    return fit_null_model(counts, family="negative_binomial", kind="pearson", **options)
