"""Size factors and the normalized layer."""

from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_gene_mask, as_number
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts
from gpunorm.matrix.scaling.normalize import divide_by_factors
from gpunorm.methods.registry import (
    MATRIX_METHODS,
    SIZE_FACTOR_METHODS,
    method_named,
    require_size_factor_method,
    with_defaults,
)
from gpunorm.pp.columns import CELL_OPTIONS, cell_option, gene_option
from gpunorm.pp.fits import store_fit
from gpunorm.pp.reading import counts_of
from gpunorm.pp.recording import check_key, record
from gpunorm.pp.spike_ins import concentration_option, spike_in_option
from gpunorm.stats.sizes import in_genes, require_any_counts


@on_gpu_of_data
def size_factors(
    adata: AnnData,
    *,
    method: str = "auto",
    layer: str | None = None,
    device: DeviceLike = "auto",
    **options: Any,
) -> None:
    """Estimate a size factor for each cell.

    Writes `obs["size_factors"]`, for pooling `obs["size_factor_status"]`, and the parameters to
    `uns["gpunorm"]["size_factors"]`. What else the method fits goes to `obs["<method>_..."]`,
    `var["<method>_..."]` and `uns["gpunorm"]["fits"][method]`. Spike-ins and other features that
    are not genes take no part in the estimate.

    Parameters
    ----------
    adata
        Holds raw counts.
    method
        `"pooled"` (Lun, Bach and Marioni 2016), `"refined"`, `"library"`, `"deseq"`, `"tmm"` or
        `"spike_in"`. `"auto"` is `"pooled"` where the counts support that, and otherwise
        `"refined"` or, for few cells or genes, `"library"`. The one that ran is recorded as
        the parameter `method`, and why under `reason`.
    layer
        The layer with the counts. By default they are in `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    **options
        As for `gpunorm.size_factors`. `clusters`, `batch` and `scaling` may name a column of `obs`,
        and `genes` may name a boolean column of `var` or be a list of gene names. So may
        `spike_ins`, or be a prefix of names; by default `var["spike_in"]`, or else `"ERCC-"`.
        For methods that pool, `standard_errors=True` writes `obs["size_factor_se"]`.
    """
    require_size_factor_method(method)
    options = with_defaults(method, options)
    result = method_named(method)(counts_of(adata, layer, device), **_looked_up(adata, options))
    store_fit(adata, result, _parameters(method, result, layer, options))


@on_gpu_of_data
def normalize(
    adata: AnnData,
    *,
    method: str = "auto",
    log: bool = True,
    target_sum: float | None = None,
    layer: str | None = None,
    key_added: str = "normalized",
    device: DeviceLike = "auto",
    **options: Any,
) -> None:
    """Normalize the counts by any method. The counts stay where they are.

    Writes `layers[key_added]`, the parameters to `uns["gpunorm"]["normalize"]`, and the method's
    fit as `gpunorm.pp.size_factors` does. A fit whose layer and size factors are gone is removed.

    Parameters
    ----------
    adata
        Holds raw counts.
    method
        One of `gpunorm.pp.size_factors`, by whose factors the counts are divided; or one that
        computes the values itself: `"samstrt"`, `"grm"`, `"linnorm"`, `"scnorm"` or `"basics"`.
    log
        Store log(1 + normalized value), with the natural logarithm. For `"linnorm"` this also
        chooses its transformation, rather than its normalization.
    target_sum
        For methods that divide by size factors: scale the values so that the cells' totals average
        this. With `"library"` every cell has this total, and 1e4 gives Seurat's LogNormalize.
    layer
        The layer with the counts. By default they are in `X`.
    key_added
        The layer to write.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    **options
        The method's own, as for `gpunorm.pp.size_factors`. `conditions` may name a column of `obs`.
        `spike_concentration` is an array, a column of `var` (by default the one of that name), a
        mapping from names, or the path of a table in the maker's format.
    """
    check_key(key_added)
    if key_added == layer:
        raise InputError(
            f"Writing to the layer {layer!r} would overwrite the counts. Change `key_added`."
        )
    options = with_defaults(method, options)
    check_target_sum(target_sum, method)
    counts = counts_of(adata, layer, device)
    resolved = _looked_up(adata, options)
    if method in MATRIX_METHODS:
        result = method_named(method)(counts, log=bool(log), **resolved)
        normalized = result.normalized
    else:
        result = method_named(method)(counts, **resolved)
        divisors = _divisors(counts, result.size_factors, target_sum, resolved)
        normalized = divide_by_factors(counts, divisors, log=log)

    parameters = _parameters(method, result, layer, options)
    adata.layers[key_added] = normalized
    store_fit(adata, result, parameters, key_added)
    output = {"log": log, "target_sum": target_sum, "key_added": key_added}
    record(adata, "normalize", parameters | output)


def _parameters(
    method: str, result: Any, layer: str | None, options: dict[str, Any]
) -> dict[str, Any]:
    """With the method that ran in place of "auto"."""
    return {"method": getattr(result, "method", method), "layer": layer, **options}


def check_target_sum(target_sum: float | None, method: str) -> None:
    if target_sum is None:
        return
    as_number(target_sum, "target_sum", zero=False)
    if method in MATRIX_METHODS:
        raise InputError(
            f"The method {method!r} sets its own scale. `target_sum` is for "
            f"{listed(SIZE_FACTOR_METHODS)}."
        )


def _divisors(
    counts: Counts, factors: np.ndarray, target_sum: float | None, options: dict[str, Any]
) -> np.ndarray:
    if n_negative := np.count_nonzero(factors < 0):
        raise InputError(
            f"{n_negative:,} cells got a negative size factor, by which counts cannot be "
            "divided. Leave `positive=True`."
        )
    if target_sum is None:
        return factors
    counts = in_genes(counts, options.get("genes"))
    if options.get("spike_ins") is not None:
        counts = counts.restricted_to(~as_gene_mask(options["spike_ins"], counts.n_genes))
    require_any_counts(counts)
    scaled = factors > 0
    return factors * (np.mean(counts.totals[scaled] / factors[scaled]) / target_sum)


def _looked_up(adata: AnnData, options: dict[str, Any]) -> dict[str, Any]:
    """The options, with the columns and genes that they name."""
    options = dict(options)
    for name in options.keys() & CELL_OPTIONS:
        if not (name == "clusters" and isinstance(options[name], str) and options[name] == "auto"):
            options[name] = cell_option(adata, options[name], name)
    if "genes" in options:
        options["genes"] = gene_option(adata, options["genes"])
    if "spike_ins" in options:
        options["spike_ins"] = spike_in_option(adata, options["spike_ins"])
    if "spike_concentration" in options:
        options["spike_concentration"] = concentration_option(
            adata, options["spike_concentration"], options["spike_ins"]
        )
    return options
