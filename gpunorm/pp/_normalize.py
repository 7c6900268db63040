"""Size factors and the normalized layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError, NotCountsError, listed, warn
from gpunorm.base.options import as_gene_mask, as_number
from gpunorm.base.settings import settings
from gpunorm.device import DeviceLike
from gpunorm.factors.simple import given_size_factors
from gpunorm.matrix import Counts, View, divided, stored
from gpunorm.matrix.checks.counts import REMEDY
from gpunorm.matrix.scaling import overlaid
from gpunorm.methods.registry import Method, dividing_methods, method_named, size_factor_method
from gpunorm.pp.by_type import MAIN, Choice, counts_of_type, features_by_type, with_background
from gpunorm.pp.modalities import by_modality
from gpunorm.pp.options import batch_or_samples, looked_up
from gpunorm.pp.raw import takes_counts
from gpunorm.pp.reading import Layer, OpenedLayer, counts_of
from gpunorm.pp.writing import check_key, record, store_fit, store_types
from gpunorm.stats.fit import Fit, in_genes, require_any_counts


@takes_counts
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
    method
        `"pooled"` (Lun, Bach and Marioni 2016), `"refined"`, `"library"`, `"deseq"`, `"tmm"` or
        `"spike_in"`. `"auto"` is `"pooled"` where the counts support that, and otherwise
        `"refined"` or, for few cells or genes, `"library"`. The one that ran is recorded as
        the parameter `method`, and why under `reason`.
    **options
        As for `gpunorm.size_factors`. `clusters`, `batch` and `scaling` may name a column of `obs`,
        and `genes` may name a boolean column of `var` or be a list of gene names. So may
        `spike_ins`, or be a prefix of names; by default `var["spike_in"]`, or else `"ERCC-"`.
        For methods that pool, `standard_errors=True` writes `obs["size_factor_se"]`.
        By default `batch` is the samples of a study that `gpunorm.read` joined; `False` for none.

    Examples
    --------
    >>> gn.pp.size_factors(adata, method="pooled", clusters="label")
    """
    chosen = size_factor_method(method)
    choice = Choice.of(method, {})
    options = chosen.with_defaults(options)
    counts = counts_of(adata, layer, device)
    options = with_samples(adata, options)
    masks = features_by_type(adata, counts)
    if choice.for_types(adata, list(masks))[main := next(iter(masks))] != chosen:
        raise InputError(f"The method {method!r} is not for {main}. Use gpunorm.pp.normalize.")
    counts = counts_of_type(adata, counts, main, masks[main])
    fit = chosen.function(counts, **looked_up(adata, chosen.function, options))
    store_fit(adata, counts, fit, {"method": method, "layer": layer, **options})


@by_modality
@takes_counts
def normalize(
    adata: AnnData,
    *,
    method: str | Mapping[str, str] = "auto",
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

    Each type of feature is normalized by itself. Antibodies and hashtags get centred log ratios,
    peaks are divided by their total, and guides and control probes by nothing.

    Parameters
    ----------
    adata
        Holds raw counts. Of a MuData, each modality is normalized.
    method
        One of `gpunorm.pp.size_factors`, by whose factors the counts are divided; or one that
        computes the values itself: `"samstrt"`, `"grm"`, `"linnorm"`, `"scnorm"`, `"basics"` or
        `"sctransform"`. Those are for genes; `"clr"`, `"clrm1"` and `"dsb"` are for antibodies, and
        `"tfidf"` is for peaks. The other types keep their default. To choose for several, give a
        dictionary, such as `{"genes": "pooled", "antibodies": "dsb"}`.
    size_factors
        Your own in place of a method's: a column of `obs`, or one number a cell, such as its area.
        They are scaled to average 1, so their unit does not matter.
    log
        Store log(1 + normalized value), with the natural logarithm. For `"linnorm"` this also
        chooses its transformation, rather than its normalization.
    target_sum
        For methods that divide by size factors: scale the values so that the cells' totals average
        this. With `"library"` every cell has this total, and 1e4 gives Seurat's LogNormalize.
    key_added
        The layer to write.
    **options
        The method's own, as for `gpunorm.pp.size_factors`. `conditions` may name a column of `obs`.
        `spike_concentration` is an array, a column of `var` (by default the one of that name), a
        mapping from names, or the path of a table in the maker's format.

    Examples
    --------
    >>> gn.pp.normalize(adata)
    >>> adata.layers["normalized"].shape
    (200, 500)
    """
    check_key(key_added)
    if key_added == (name := layer.name if isinstance(layer, OpenedLayer) else layer):
        raise InputError(
            f"Writing to the layer {name!r} would overwrite the counts. Change `key_added`."
        )
    if size_factors is None:
        choice = Choice.of(method, options)
    else:
        given, options = method_or_factors(method, size_factors, options)
        choice = Choice({MAIN: given}, options)
    check_target_sum(target_sum, choice.of_genes)
    whole = counts_of(adata, layer, device)
    masks = features_by_type(adata, whole, options.get("spike_ins"))
    main, named = next(iter(masks)), choice.for_types(adata, list(masks))
    check_target_sum(target_sum, chosen := named.pop(main))
    counts = counts_of_type(adata, whole, main, masks[main])
    others = {
        kind: _other_type(adata, whole, kind, mask, named.get(kind), choice, log)
        for kind, mask in list(masks.items())[1:]
    }
    empties = getattr(others.get("antibodies", [None])[0], "empties", None)
    counts = _without(counts, empties) if empties is not None and chosen.divides else counts
    options = with_samples(adata, choice.options_of(chosen))
    fit, values = normalized(adata, counts, chosen, options, log=log, target_sum=target_sum)
    views = [(masks[kind], view) for kind, (_, view, _) in others.items()]
    if whole.has_negatives and (rest := ~(counts.genes | np.any([*masks.values()], axis=0))).any():
        views.append((rest, stored(whole)))  # spike-ins, which may have been scaled too
    values = overlaid(values, views)
    is_deferred = isinstance(layer, OpenedLayer) and layer.defers_results
    adata.layers[key_added] = values if is_deferred else values.compute()
    parameters = {"method": chosen.name, "layer": layer, **options}
    parameters, places = store_fit(adata, counts, fit, parameters, key_added)
    if list(masks) != ["genes"]:
        fits = {kind: (its_fit, name) for kind, (its_fit, _, name) in others.items()}
        places["types"] = {main: {"method": parameters["method"]}}
        places["types"] |= store_types(adata, fits, key_added)
        for kind, entry in places["types"].items():
            entry["n_features"] = int(masks[kind].sum())
    output = {"log": log, "target_sum": target_sum, "key_added": key_added}
    record(adata, "normalize", parameters | output, **places)
    notes = adata.uns["gpunorm"]
    notes["layers"] = {**notes.get("layers", {}), key_added: notes["normalize"]}


def _other_type(
    adata: AnnData,
    whole: Counts,
    kind: str,
    features: np.ndarray,
    named: Method | None,
    choice: Choice,
    log: bool,
) -> tuple[Fit, View, str]:
    """The fit, the values and the method's name, for another type than the main one."""
    try:
        counts = counts_of_type(adata, whole, kind, features)
    except NotCountsError as error:
        if named is not None:
            raise
        warn(f"{str(error).partition(f'. {REMEDY}')[0]}. They are copied to the layer as they are.")
        return Fit(), stored(whole), "copied"
    method = named or method_named("auto")
    options = choice.options_of(named) if named else {"batch": choice.options.get("batch")}
    with settings.override(assume_cells=True):  # the main type tells cells from empty droplets
        fit, values = normalized(adata, counts, method, with_samples(adata, options), log=log)
    return fit, values, method.name


def _without(counts: Counts, empties: np.ndarray) -> Counts:
    """The counts, with none in the empty droplets that the matrix holds for the sake of dsb."""

    def emptied(rows: Any, is_empty: Any) -> Any:
        return replace(rows, ends=rows.device.xp.where(is_empty > 0, rows.starts, rows.ends))

    totals = counts.totals * ~empties
    return replace(counts, totals=totals, resample=emptied, resample_keys=empties, verdicts={})


def method_or_factors(
    method: Any, size_factors: Any, options: dict[str, Any]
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
    options = with_background(adata, counts, options) if method.name == "dsb" else options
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
