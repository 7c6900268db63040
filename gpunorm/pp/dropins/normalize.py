"""scanpy's `normalize_total` and `log1p`, and its Pearson residuals with their PCA."""

import math
from collections import namedtuple
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import Seed, as_count, as_number
from gpunorm.device import DeviceLike
from gpunorm.embeddings.residuals import fit_null_model, principal_components
from gpunorm.io.slots import FACTORS, stamp_factors
from gpunorm.matrix import Counts, Matrix, View, as_counts, scaling
from gpunorm.matrix.checks.counts import Survey, check_signs
from gpunorm.matrix.rows import FRACTIONAL
from gpunorm.pp.dropins.arguments import OF_GENES, Places, Slot, as_flag, dropin, preset
from gpunorm.pp.dropins.scale_and_pca import chosen_genes
from gpunorm.pp.reading import to_change
from gpunorm.pp.writing import write_pca
from gpunorm.stats.pca.components import N_COMPS

DEFAULT_CHUNK_SIZE = 6000
KEY = "pearson_residuals_normalization"
NormalizeTotalResult = namedtuple("NormalizeTotalResult", ["normalized", "norm_factor"])


@dropin("layer", "obsm", "inplace", "copy")
def normalize_total(
    adata: AnnData,
    *,
    target_sum: float | None = None,
    exclude_highly_expressed: bool = False,
    max_fraction: float = 0.05,
    use: Any = None,
    out: Any = False,
    key_added: str | None = None,
    inplace: bool = True,
    device: DeviceLike = "auto",
) -> Any:
    """Scale every cell to the same total, as `scanpy.pp.normalize_total` does.

    Parameters
    ----------
    adata
        Its matrix is overwritten.
    target_sum
        By default, the median of the totals that are above zero.
    exclude_highly_expressed, max_fraction
        Leave out of the totals every gene that has more than this share of some cell.
    out
        Where the results go: `normalized`, by default to `use`, and the divisors `norm_factor`.
    key_added
        A column of `obs` for the divisors.

    Examples
    --------
    >>> gn.pp.normalize_total(adata, target_sum=1e4)
    >>> round(float(adata.X[0].sum()))
    10000
    """
    if target_sum is not None:
        target_sum = as_number(target_sum, "target_sum", zero=False)
    if as_number(max_fraction, "max_fraction") > 1:
        raise InputError(f"`max_fraction` must be from 0 to 1, not {max_fraction}.")
    places = Places(adata, use, out, normalized=use, norm_factor=Slot("obs", key_added))
    X = places.matrix
    values = scaling.as_values(X, device, copy=not places.may_overwrite, integers_as=np.float32)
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
    result = places.deliver(NormalizeTotalResult(normalized, factors))
    if key_added == FACTORS and FACTORS in adata.obs:  # which later steps take unasked
        stamp_factors(adata, totals)
    return result


@dropin("layer", "obsm", "copy")
def log1p(
    data: AnnData | Matrix,
    *,
    base: float | None = None,
    chunked: bool | None = None,
    chunk_size: int | None = None,
    use: Any = None,
    out: Any = False,
    device: DeviceLike = "auto",
) -> Matrix | None:
    """Replace every value x by log(1 + x), as `scanpy.pp.log1p` does, and note it in `uns`.

    Parameters
    ----------
    data
        An AnnData, or a matrix, for which the result is returned. Floats are overwritten.
    base
        By default, e.
    chunked, chunk_size
        Work on at most `chunk_size` cells at a time (genes, for a matrix in memory that is stored
        by gene). `chunked=True` alone means 6,000. A Dask array's chunks are its blocks.

    Examples
    --------
    >>> gn.pp.normalize_total(adata)
    >>> gn.pp.log1p(adata)
    """
    if base is not None and as_number(base, "base", zero=False) == 1:
        raise InputError("`base` must not be 1.")
    if chunk_size is not None:
        chunk_size = as_count(chunk_size, "chunk_size")
    elif chunked:
        chunk_size = DEFAULT_CHUNK_SIZE
    places = Places(data, use, out, values=use)
    if chunk_size is not None and not places.is_annotated:
        raise InputError("`chunked` and `chunk_size` need an AnnData.")
    X, copy = places.matrix, not places.may_overwrite
    if places.is_annotated and "log1p" in data.uns and use == Slot():
        warn('adata.X seems to be already log-transformed: uns["log1p"] exists.')
    values = scaling.as_values(X, device, copy=copy, integers_as=np.float64, by_row=False)
    values.source.most_cells = chunk_size
    result = places.deliver(scaling.logged(values, 1.0 if base is None else 1 / math.log(base)))
    # scanpy 1.13 notes only the logs in X. Before, it also noted those of `layer` and `obsm`.
    if result is None and (Slot() in places.slots.values() or use.name == use.key):
        data.uns["log1p"] = {"base": base}
    return result


@dropin("layer", "obsm", "inplace", "copy")
def normalize_pearson_residuals(
    adata: AnnData,
    *,
    theta: float = 100,
    clip: float | None = None,
    check_values: bool = True,
    use: Any = None,
    out: Any = False,
    inplace: bool = True,
    device: DeviceLike = "auto",
) -> Any:
    """Replace each count by its distance from what depth predicts, in standard deviations.

    These dense Pearson residuals are those of scanpy's function of this name (Lause, Berens and
    Kobak 2021, Genome Biology 22:258). Writes `theta`, `clip` and `computed_on` to
    `uns["pearson_residuals_normalization"]`, or under the key that `out` names.

    Parameters
    ----------
    theta
        The variance is mean + mean² / theta. `numpy.inf` gives the Poisson model.
    clip
        The largest size of a residual. By default, the root of the number of cells.
    check_values
        Warn of values that are not whole numbers.

    Examples
    --------
    >>> gn.pp.normalize_pearson_residuals(adata)
    """
    places = Places(adata, use, out, values=use)
    counts = pearson_counts(places.matrix, check_values, device)
    residuals = fit_pearson(counts, theta, clip, counts.n_cells).compute()
    settings = {"theta": theta, "clip": clip, "computed_on": use.name}
    result = places.deliver(residuals)
    for slot in places.slots.values():
        adata.uns[KEY if out is False else slot.key or KEY] = settings
    return result if inplace else {"X": residuals, **settings}


@dropin("inplace", "mask_var", "use_highly_variable", "random_state", reads=OF_GENES)
def normalize_pearson_residuals_pca(
    adata: AnnData,
    *,
    theta: float = 100,
    clip: float | None = None,
    n_comps: int | None = N_COMPS,
    rng: Seed = 0,
    kwargs_pca: Mapping[str, Any] = MappingProxyType({}),
    mask: Any = ...,
    check_values: bool = True,
    use: Any = None,
    out: bool = False,
    device: DeviceLike = "auto",
) -> AnnData | None:
    """PCA of the chosen genes' Pearson residuals, as scanpy's function of this name does it.

    As there, the cells' totals come from the chosen genes alone. Writes `obsm["X_pca"]`,
    `varm["PCs"]`, `uns["pca"]` and `uns["pearson_residuals_normalization"]`, which for counts in
    memory holds the residuals as `pearson_residuals_df`.

    Parameters
    ----------
    theta, clip, check_values, use
        As for `normalize_pearson_residuals`.
    n_comps
        None means 50, or as many as the data allow.
    kwargs_pca
        Only `zero_center=True` is supported.
    mask
        A mask, a column of `var`, or None for all genes. By default, `var["highly_variable"]` if
        that exists.
    out
        If true, return an AnnData of the chosen genes' residuals, with the results.

    Examples
    --------
    >>> gn.pp.normalize_pearson_residuals_pca(adata, n_comps=10)
    """
    if not isinstance(kwargs_pca, Mapping):
        raise InputError(f"`kwargs_pca` must be a dictionary, not {kwargs_pca!r}.")
    if unsupported := [item[0] for item in kwargs_pca.items() if item != ("zero_center", True)]:
        raise InputError(
            f"`kwargs_pca` has {listed(unsupported)}, which gpunorm does not support. Leave that "
            "out, or call scanpy.pp.pca on the result of normalize_pearson_residuals."
        )
    adata = to_change(adata, inplace=not as_flag(out))
    X, mask = use.get(adata), chosen_genes(adata, mask, adata.n_vars)[1]
    counts = pearson_counts(X, check_values, device).restricted_to(mask)
    fit = fit_pearson(counts, theta, clip, counts.n_cells)
    pca = principal_components(counts, fit, n_comps, rng)

    cells, genes = adata.obs_names.copy(), adata.var_names[mask]
    settings = {"theta": theta, "clip": clip, "computed_on": use.name}
    home = counts.source.home
    if not out:
        target, columns = adata, np.flatnonzero(mask)
        if scaling.is_in_memory(X, home):
            residuals = home.to_host(fit.compute())
            settings["pearson_residuals_df"] = pd.DataFrame(residuals, cells, genes, copy=False)
    else:
        obs, var = pd.DataFrame(index=cells), pd.DataFrame(index=genes)
        target, columns = AnnData(fit.compute(), obs=obs, var=var), np.arange(len(genes))
    # Without a mask, as scanpy's has its genes chosen already.
    write_pca(target, pca, columns, None, preset("pca").get("key_added"))
    target.uns[KEY] = settings
    return target if out else None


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
