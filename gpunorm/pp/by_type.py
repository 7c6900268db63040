"""Gives each type of feature in a matrix its own method, and finds the background for dsb.

The main type is the genes or, without any, the next that the matrix has of `NORMALIZED`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError, NotCountsError, listed, warn
from gpunorm.base.options import as_gene_mask, on_host
from gpunorm.base.settings import settings
from gpunorm.device import DeviceLike
from gpunorm.io.gene_names import places_among
from gpunorm.io.inputs import as_path
from gpunorm.io.read import format_of
from gpunorm.io.samples import study_in
from gpunorm.io.slots import own_factors
from gpunorm.matrix import Counts, as_counts, selected
from gpunorm.matrix.checks.counts import (
    LARGEST_LOG,
    MOST_SAMPLED,
    REMEDY,
    Survey,
    check_counts,
    check_signs,
)
from gpunorm.matrix.counts import sample_of_genes
from gpunorm.matrix.opening import survey_on_host
from gpunorm.matrix.rows import FRACTIONAL, NEGATIVE
from gpunorm.methods.dsb import Background
from gpunorm.methods.registry import MADE_FOR, Method, method_named
from gpunorm.pp._read import read
from gpunorm.pp.feature_types import type_spelt, type_to_embed
from gpunorm.pp.options import (
    cell_option,
    known_spike_ins,
    loaded,
    named_like,
    names_of,
    spike_in_option,
)
from gpunorm.pp.reading import Layer, counts_of, unshared_genes
from gpunorm.pp.writing import for_all_genes, record
from gpunorm.quality.cells import call_cells
from gpunorm.stats.moments import as_batches

#: Spike-ins are normalized with the main type.
NORMALIZED = "genes", "peaks", "antibodies", "hashtags", "guides", "others"
#: Stands for the main type, which is not known before the matrix is.
MAIN = ""
READ = "To read all of a Cell Ranger file, give feature_types='all' (--feature-types)."
ISOTYPE_NAME = r"(?i).*(isotype|control|ctrl)"
MOMENTS = "background_mean", "background_deviation"
#: Barcodes with under this share of a typical empty droplet's antibodies are errors of sequencing.
LEAST_SHARE = 0.1
NEEDS = (
    "dsb needs the antibodies of empty droplets. Run gpunorm.pp.call_cells on the raw matrix, and "
    "then keep its cells. Or give `background`: the raw matrix or its path (--option "
    "background=PATH on the command line), a matrix of empty droplets, or their mask in this one."
)


@dataclass(frozen=True)
class Choice:
    """The methods that the user has named, by type, and the options for all of them."""

    methods: dict[str, Method]
    options: dict[str, Any]
    is_one_name: bool = False

    @classmethod
    def of(cls, method: Any, options: dict[str, Any]) -> "Choice":
        if isinstance(method, Mapping):
            methods = {str(type_spelt(str(k))): method_named(n) for k, n in method.items()}
            if not methods.keys() <= set(NORMALIZED):
                raise InputError(
                    f"`method` names the types {listed(method)}, but each must be one of "
                    f"{listed(NORMALIZED)}."
                )
        else:
            methods = {MADE_FOR.get(str(method), MAIN): method_named(method)}
        if not methods.keys() & {MAIN, "genes"}:
            methods[MAIN] = method_named("auto")
        choice = cls(methods, options, not isinstance(method, Mapping))
        unknown = {name: value for name, value in options.items() if not choice.takes(name)}
        for each in methods.values():  # which refuse what is unknown or unfit
            each.with_defaults(unknown | choice.options_of(each))
        return choice

    @property
    def of_genes(self) -> Method:
        return self.methods.get("genes") or self.methods[MAIN]

    def takes(self, option: str) -> bool:
        return any(option in each.with_defaults({}) for each in self.methods.values())

    def options_of(self, method: Method) -> dict[str, Any]:
        known = method.with_defaults({})
        return method.with_defaults({n: v for n, v in self.options.items() if n in known})

    def for_types(self, adata: AnnData, present: list[str]) -> dict[str, Method]:
        """The method of the main type, which is the first, and those named for the others."""
        methods = {present[0]: self.methods.get(MAIN) or method_named("auto")}
        for kind, method in self.methods.items():
            kinds = [kind] if kind in present else []
            if self.is_one_name and kind == "antibodies" and "hashtags" in present:
                kinds += ["hashtags"] * (method.name != "dsb" or not kinds)
            if self.is_one_name and kind != MAIN and not kinds and len(present) == 1:
                kinds = present  # which may well be of that type, without a mark of it
                if present == ["genes"] and "feature_types" in adata.var:
                    warn(f"The method {method.name!r} is for {kind}, but is used on genes. {READ}")
            if kind != MAIN and not kinds:
                raise InputError(
                    f"There are no {kind} for the method {method.name!r}, only {listed(present)}. "
                    f'Types are known from var["feature_types"]. {READ}'
                )
            methods |= dict.fromkeys(kinds, method)
        return methods


def features_by_type(
    adata: AnnData, counts: Counts, spike_ins: Any = None
) -> dict[str, np.ndarray]:
    """The mask of each type that the matrix has, the main one first."""
    if (is_gene := counts.column_types == "genes").all():
        return {"genes": is_gene}
    is_spike_in = known_spike_ins(adata)
    if spike_ins is not None:
        is_spike_in |= as_gene_mask(spike_in_option(adata, spike_ins), adata.n_vars, "spike_ins")
    masks = {kind: (counts.column_types == kind) & ~is_spike_in for kind in NORMALIZED}
    return {kind: mask for kind, mask in masks.items() if mask.any()} or {"genes": is_gene}


def counts_to_embed(
    adata: AnnData, layer: Layer, device: DeviceLike, given: Any, preferred: str | None = None
) -> Counts:
    """The counts of the `type_to_embed`. Preferred genes are taken as by `counts_of`."""
    whole = counts_of(adata, layer, device)
    if preferred == "genes" or (kind := type_to_embed(adata, given, preferred)) == "genes":
        return whole
    counts = counts_of_type(adata, whole, kind, whole.column_types == kind)
    return counts.restricted_to(_usable(adata, whole, counts.genes))


def counts_of_type(adata: AnnData, counts: Counts, kind: str, features: np.ndarray) -> Counts:
    """The same matrix, in which these features count. Raises an error if they hold no counts."""
    if kind == "genes":
        return counts
    if kind == "peaks":  # the methods for antibodies find each sample's panel themselves
        features = used if (used := _usable(adata, counts, features)).any() else features
        if np.array_equal(features, counts.genes):
            return replace(counts, feature_type=kind)
    numbers = np.where(features, np.arange(counts.n_genes, dtype=np.int32), -1)
    columns = counts.device.asarray(numbers)
    parts = counts.map(lambda rows: survey_on_host(selected(rows, columns, rows.n_genes)))
    survey = Survey(*map(np.concatenate, zip(*parts, strict=True)))
    own = replace(counts, genes=features, totals=survey.totals, feature_type=kind, verdicts={})
    if not survey.found & (NEGATIVE | FRACTIONAL):
        return own
    try:
        check_counts(own, survey)
        # A panel is too small for most signs of a transformation, but its counts run high.
        is_judged = kind in ("antibodies", "hashtags") and not settings.assume_counts
        cells = np.flatnonzero(own.totals)
        if is_judged and sample_of_genes(own, cells, MOST_SAMPLED).max() < LARGEST_LOG:
            raise NotCountsError(f"They are small and fractional, as logarithms are. {REMEDY}.")
    except NotCountsError as error:
        raise NotCountsError(f"The {kind} are not counts. {error}") from None
    return own


def _usable(adata: AnnData, counts: Counts, features: np.ndarray) -> np.ndarray:
    """Those that every sample measured and, if they stand in for genes, that still count."""
    return features & (counts.genes if (features & counts.genes).any() else ~unshared_genes(adata))


def stored_factors(adata: AnnData, counts: Counts) -> str | None:
    """The column of the main type's size factors. A part of a joint matrix inherits all columns."""
    kind = next(iter(features_by_type(adata, counts)))
    made = adata.uns.get("gpunorm", {}).get("size_factors", {"feature_type": kind})
    if made.get("feature_type", "genes") == kind:
        return own_factors(adata)
    return column if (column := f"size_factors_{kind}") in adata.obs else None


def with_background(adata: AnnData, counts: Counts, options: dict[str, Any]) -> dict[str, Any]:
    """The options of dsb, with a `Background`, its batches, and the default isotypes."""
    given, batch, isotypes = (options[name] for name in ("background", "batch", "isotypes"))
    if isotypes is None:
        marks = loaded(adata.var).get("isotype", np.empty(0))
        isotypes = np.asarray(marks) if marks.dtype == bool else named_like(adata, ISOTYPE_NAME)
        isotypes = np.flatnonzero(isotypes & counts.genes)
    stored = adata.uns.get("gpunorm", {}).get("background")
    if isinstance(given, str) and given in adata.obs:
        given = cell_option(adata, given, "background")
    empties = _no_cells(adata)
    is_stored = counts.feature_type == "antibodies" and all(n in adata.varm for n in MOMENTS)
    if given is None and stored and is_stored:
        means, deviations = (np.asarray(adata.varm[name]).T for name in MOMENTS)
        found = Background(np.asarray(stored["samples"], str), means, deviations)
        batch = stored["params"].get("batch", batch if len(means) > 1 else None)
    elif given is None and empties is not None:
        found = _of_droplets(counts, empties, cell_option(adata, batch, "batch"))
    elif isinstance(given, str | PathLike | AnnData) or np.ndim(given) == 2:
        found, batch = _of_second_matrix(adata, counts, given, batch)
    else:
        empties = on_host(cell_option(adata, given, "background"))
        if empties.dtype != bool or empties.shape != (adata.n_obs,):
            raise InputError(NEEDS)
        found = Background.of(counts, empties, cell_option(adata, batch, "batch"))
    found = replace(found, empties=empties)
    return options | {"background": found, "batch": batch, "isotypes": isotypes}


def store_background(adata: AnnData, counts: Counts, batch: Any) -> None:
    """Keeps the antibodies' moments in `varm`, where they outlast the empty droplets."""
    antibodies, empties = counts.column_types == "antibodies", _no_cells(adata)
    if empties is None or not np.any(antibodies) or counts.has_negatives:
        return
    labels = cell_option(adata, batch, "batch")
    found = _of_droplets(counts.summed_over(antibodies), empties, labels)
    if len(found.samples):
        adata.varm[MOMENTS[0]], adata.varm[MOMENTS[1]] = found.means.T, found.deviations.T
        column = batch if isinstance(batch, str) else None
        record(adata, "background", {"batch": column}, samples=found.samples.astype(object))


def called_cells(adata: AnnData) -> np.ndarray | None:
    """`obs["is_cell"]`, unless some barcodes have no call, as after joining uncalled samples."""
    if "is_cell" not in adata.obs:
        return None
    calls = cell_option(adata, "is_cell", "is_cell")
    return calls.to_numpy(bool) if set(calls.unique()) <= {False, True} else None


def _no_cells(adata: AnnData) -> np.ndarray | None:
    return None if (is_cell := called_cells(adata)) is None or is_cell.all() else ~is_cell


def _of_droplets(counts: Counts, empties: np.ndarray, batch: Any) -> Background:
    """The background of a raw matrix, most of whose barcodes never were droplets."""
    codes, totals = as_batches(batch, counts.n_cells).codes, counts.totals
    # The typical total is that of a molecule's droplet. A few clumps must not outweigh the rest.
    of_cells = totals[~empties & (totals > 0)]
    weights = empties * np.minimum(totals, np.median(of_cells) if len(of_cells) else np.inf)
    sizes = np.maximum(np.bincount(codes, weights), 1)
    logs = np.bincount(codes, weights * np.log1p(totals)) / sizes
    return Background.of(counts, empties & (totals > LEAST_SHARE * np.expm1(logs)[codes]), batch)


def _of_second_matrix(
    adata: AnnData, counts: Counts, given: Any, batch: Any
) -> tuple[Background, Any]:
    """Its background for the features of `adata`; and the batches, if it has them too."""
    if isinstance(given, str | PathLike):
        is_h5ad = study_in(given) is None and format_of(as_path(given)) in ("h5ad", "zarr")
        given = read(given, feature_types=None if is_h5ad else "all")
    own, var = np.flatnonzero(counts.genes), loaded(adata.var)
    if not isinstance(given, AnnData):
        if np.shape(given)[1] not in (len(own), len(var)):
            raise InputError(f"`background` needs a column for each of {len(own)} antibodies.")
        given = AnnData(given, var=var if np.shape(given)[1] == len(var) else var.iloc[own])
    places = places_among(var.iloc[own], loaded(given.var))
    if (places < 0).any():
        raise InputError(f"`background` lacks the antibodies {listed(var.index[own[places < 0]])}.")
    antibodies = np.isin(np.arange(given.n_vars), places)
    theirs = as_counts(given.X, counts.device, check_signs, antibodies)
    batch = batch if isinstance(batch, str) and batch in given.obs else None
    labels, empties = cell_option(given, batch, "batch"), _no_cells(given)
    barcodes = names_of(adata.obs)
    if empties is None and not barcodes[0].isdecimal() and barcodes.isin(given.obs_names).any():
        empties = ~call_cells(counts_of(given, None, counts.device), batch=labels).is_cell
    found = _of_droplets(theirs, np.ones(given.n_obs, bool) if empties is None else empties, labels)
    moments = (for_all_genes(m.T[places], own, len(var)).T for m in (found.means, found.deviations))
    return Background(found.samples, *moments), batch
