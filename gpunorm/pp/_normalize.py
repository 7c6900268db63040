"""Size factors and the normalized layer."""

from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_gene_mask, as_number
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.factors.simple import given_size_factors
from gpunorm.matrix import Counts, View
from gpunorm.matrix.scaling import divided, sparing
from gpunorm.methods.registry import Method, dividing_methods, method_named, size_factor_method
from gpunorm.pp.options import batch_or_samples, looked_up
from gpunorm.pp.raw import accepts_raw
from gpunorm.pp.reading import Layer, OpenedLayer, counts_of
from gpunorm.pp.writing import check_key, record, store_fit
from gpunorm.stats.fit import Fit, in_genes, require_any_counts


@on_gpu_of_data
@accepts_raw
def size_factors(
    adata: AnnData,
    *,
    method: str = "auto",
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
    **options: Any,
) -> None:
    """Estimate the number by which to divide each cell's counts, without dividing them.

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
    use_raw
        The counts are in `raw.X`, which may have more genes than `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    **options
        As for `gpunorm.size_factors`. `clusters`, `batch` and `scaling` may name a column of `obs`,
        and `genes` may name a boolean column of `var` or be a list of gene names. So may
        `spike_ins`, or be a prefix of names; by default `var["spike_in"]`, or else `"ERCC-"`.
        For methods that pool, `standard_errors=True` writes `obs["size_factor_se"]`.
        By default `batch` is the samples of a study that `gpunorm.read` joined; `False` for none.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.size_factors(adata, method="pooled", clusters="label")
    """
    chosen = size_factor_method(method)
    options = chosen.with_defaults(options)
    counts = counts_of(adata, layer, device)
    options = with_samples(adata, options)
    fit = chosen.function(counts, **looked_up(adata, chosen.function, options))
    store_fit(adata, counts, fit, {"method": method, "layer": layer, **options})


@on_gpu_of_data
@accepts_raw
def normalize(
    adata: AnnData,
    *,
    method: str = "auto",
    size_factors: Any = None,
    log: bool = True,
    target_sum: float | None = None,
    layer: Layer = None,
    key_added: str = "normalized",
    use_raw: bool = False,
    device: DeviceLike = "auto",
    **options: Any,
) -> None:
    """Make the cells' values comparable, for markers and plots. The counts stay where they are.

    Writes `layers[key_added]`, the parameters to `uns["gpunorm"]["normalize"]`, and the method's
    fit as `gpunorm.pp.size_factors` does. A fit whose layer and size factors are gone is removed.
    If the size factors are those of a layer under another key they stay, and the new ones go to
    `obs["<key_added>_size_factors"]`.

    Parameters
    ----------
    adata
        Holds raw counts.
    method
        One of `gpunorm.pp.size_factors`, by whose factors the counts are divided; or one that
        computes the values itself: `"samstrt"`, `"grm"`, `"linnorm"`, `"scnorm"`, `"basics"` or
        `"sctransform"`.
    size_factors
        Your own in place of a method's: a column of `obs`, or one number a cell, such as its area.
        They are scaled to average 1, so their unit does not matter.
    log
        Store log(1 + normalized value), with the natural logarithm. For `"linnorm"` this also
        chooses its transformation, rather than its normalization.
    target_sum
        For methods that divide by size factors: scale the values so that the cells' totals average
        this. With `"library"` every cell has this total, and 1e4 gives Seurat's LogNormalize.
    layer
        The layer with the counts. By default they are in `X`.
    use_raw
        The counts are in `raw.X`, which may have more genes than `X`.
    key_added
        The layer to write.
    device
        `"auto"`, `"cpu"` or `"cuda"`.
    **options
        The method's own, as for `gpunorm.pp.size_factors`. `conditions` may name a column of `obs`.
        `spike_concentration` is an array, a column of `var` (by default the one of that name), a
        mapping from names, or the path of a table in the maker's format.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.normalize(adata)
    >>> adata.layers["normalized"].shape
    (200, 500)
    """
    check_key(key_added)
    if key_added == (name := layer.name if isinstance(layer, OpenedLayer) else layer):
        raise InputError(
            f"Writing to the layer {name!r} would overwrite the counts. Change `key_added`."
        )
    chosen, options = method_or_factors(method, size_factors, options)
    check_target_sum(target_sum, chosen)
    counts = counts_of(adata, layer, device)
    options = with_samples(adata, options)
    fit, values = normalized(adata, counts, chosen, options, log=log, target_sum=target_sum)
    if counts.has_negatives:
        values = sparing(values, ~counts.genes)
    is_deferred = isinstance(layer, OpenedLayer) and layer.defers_results
    adata.layers[key_added] = values if is_deferred else values.compute()
    parameters = {"method": chosen.name, "layer": layer, **options}
    parameters, places = store_fit(adata, counts, fit, parameters, key_added)
    output = {"log": log, "target_sum": target_sum, "key_added": key_added}
    record(adata, "normalize", parameters | output, **places)
    notes = adata.uns["gpunorm"]
    notes["layers"] = {**notes.get("layers", {}), key_added: notes["normalize"]}


def method_or_factors(
    method: str, size_factors: Any, options: dict[str, Any]
) -> tuple[Method, dict[str, Any]]:
    """The named method, or the one that takes the user's own factors; and all of its options."""
    if size_factors is None:
        return (chosen := method_named(method)), chosen.with_defaults(options)
    if method != "auto" or options:
        other = next(iter(options), "method")
        raise InputError(f"With your own `size_factors`, no method runs. Leave out `{other}`.")
    return Method("given", given_size_factors), {"size_factors": size_factors}


def with_samples(adata: AnnData, options: dict[str, Any]) -> dict[str, Any]:
    """For a method that takes `batch`, a study's samples are the default."""
    return {n: batch_or_samples(adata, v) if n == "batch" else v for n, v in options.items()}


def normalized(
    adata: AnnData,
    counts: Counts,
    method: Method,
    options: dict[str, Any],
    *,
    log: bool = True,
    target_sum: float | None = None,
) -> tuple[Fit, View]:
    options = looked_up(adata, method.function, options)
    if not method.divides:
        return (fit := method.function(counts, log=bool(log), **options)), fit.normalized
    fit = method.function(counts, **options)
    return fit, divided(counts, _divisors(counts, fit.size_factors, target_sum, options), log=log)


def check_target_sum(target_sum: float | None, method: Method) -> None:
    if target_sum is None:
        return
    as_number(target_sum, "target_sum", zero=False)
    if not method.divides:
        raise InputError(
            f"The method {method.name!r} sets its own scale. `target_sum` is for "
            f"{listed(dividing_methods())}."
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
