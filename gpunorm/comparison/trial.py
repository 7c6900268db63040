"""Puts one method after another to the same tests, on a sample of the cells."""

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from anndata import AnnData

from gpunorm import pp
from gpunorm.base.errors import ConvergenceError, GpunormWarning, InputError, listed
from gpunorm.base.options import (
    as_cell_values,
    as_gene_indices,
    as_gene_mask,
    on_host,
    require_choice,
)
from gpunorm.comparison import scores
from gpunorm.comparison.scores import Contrast, OneType, largest_type
from gpunorm.device import Device
from gpunorm.embeddings.default import embed
from gpunorm.embeddings.glmpca.fit import glm_pca
from gpunorm.embeddings.residuals import residual_pca
from gpunorm.matrix import Counts, View
from gpunorm.matrix.checks.counts import check_signs
from gpunorm.matrix.counts import rows_on_host, split_counts
from gpunorm.matrix.scaling import divided
from gpunorm.methods.registry import BASELINE, COMPARED, EMBEDDINGS, axes_of, method_named
from gpunorm.pp._normalize import check_target_sum, normalized
from gpunorm.pp.options import (
    aligned,
    cell_option,
    concentration_option,
    gene_option,
    in_memory,
    spike_in_option,
)
from gpunorm.pp.reading import OpenedLayer, counts_of
from gpunorm.stats.fit import Fit
from gpunorm.stats.pca.components import components_of

FAILURES = (InputError, ConvergenceError, MemoryError)


# What can be compared, and how each turns counts into components.


#: Each method is run six times, for which a chain would take many minutes.
QUICK_OPTIONS: dict[str, dict[str, Any]] = {"basics": {"estimate": "mode"}}
ARRAY_FUNCTIONS: dict[str, Any] = {"embed": embed, "residual_pca": residual_pca, "glm_pca": glm_pca}
#: The comparison sets these itself.
FIXED_OPTIONS = {"adata", "n_comps", "layer", "device", "key_added", "log"}


@dataclass(frozen=True)
class Counted:
    """Counts in memory, and the mask of the genes to embed."""

    adata: AnnData
    embedded: np.ndarray
    #: The share of each cell's counts that thinning has left.
    shares: np.ndarray | None = None


@dataclass(frozen=True)
class Outcome:
    components: np.ndarray
    seconds: float
    #: Cells x all genes, on the log scale. The embeddings of counts have none.
    values: Any = None
    size_factors: np.ndarray | None = None
    #: What `method="auto"` chose, and why.
    choice: str | None = None


@dataclass(frozen=True)
class Candidate:
    method: str
    options: Mapping[str, Any]

    def run(self, counted: Counted, n_comps: int, device: Device) -> Outcome:
        embedded = counted.embedded
        n_comps = min(n_comps, counted.adata.n_obs - 1, max(int(embedded.sum()) - 1, 1))
        adata, layer = _opened(counted.adata, device)
        started = time.perf_counter()
        if self.method in EMBEDDINGS:
            components = self._embed(adata, layer, counted, n_comps)
            return Outcome(components, time.perf_counter() - started)
        fit, view = self._normalize(adata, layer.counts)
        values = scipy.sparse.csr_matrix(view.compute())
        seconds = time.perf_counter() - started
        if not np.isfinite(values.data).all():
            raise InputError(f"The method {self.method!r} gave values that are not finite.")
        genes, rng, notes = np.flatnonzero(embedded), np.random.default_rng(0), fit.notes()
        components = components_of(view.taking(genes), n_comps, rng).scores
        choice = f"{fit.chosen_options()['method']}: {notes['reason']}" if notes else None
        return Outcome(
            components, seconds, values, fit.factor_columns().get("size_factors"), choice
        )

    def as_in(self, outcome: Outcome) -> "Candidate":
        """With the method that "auto" chose there, since on less data it might choose another."""
        if outcome.choice is None:
            return self
        method = outcome.choice.partition(":")[0]
        known = method_named(method).with_defaults({})
        return Candidate(method, {name: v for name, v in self.options.items() if name in known})

    def size_factors(self, adata: AnnData, device: Device) -> Any:
        adata, layer = _opened(adata, device)
        return self._normalize(adata, layer.counts)[0].factor_columns()["size_factors"]

    def _embed(self, adata: AnnData, layer: OpenedLayer, counted: Counted, n_comps: int) -> Any:
        options = dict(self.options)
        if counted.shares is not None and (given := options.get("size_factors")) is not None:
            given = cell_option(adata, given, "size_factors")
            options["size_factors"] = counted.shares * as_cell_values(
                given, adata.n_obs, "size_factors"
            )
        options |= {"genes": counted.embedded, "layer": layer, "device": layer.counts.device}
        getattr(pp, self.method)(adata, n_comps, **options)
        return adata.obsm[EMBEDDINGS[self.method]]

    def _normalize(self, adata: AnnData, counts: Counts) -> tuple[Fit, View]:
        if self.method == BASELINE:
            return Fit(), divided(counts, np.ones(counts.n_cells), log=True)
        options, method = dict(self.options), method_named(self.method)
        check_target_sum(target_sum := options.pop("target_sum", None), method)
        return normalized(adata, counts, method, options, target_sum=target_sum)

    @property
    def axes(self) -> dict[str, str]:
        """Of its options."""
        if self.method in EMBEDDINGS:
            return axes_of(ARRAY_FUNCTIONS[self.method])
        return {} if self.method == BASELINE else axes_of(method_named(self.method).function)


def as_candidates(methods: Any) -> dict[str, Candidate]:
    """From names, or from a mapping of rows' names to options, among which may be `method`."""
    if methods is None:
        methods = COMPARED
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    rows: Any = (
        methods.items() if isinstance(methods, Mapping) else [(name, {}) for name in methods]
    )
    if not rows:
        raise InputError(f"`methods` is empty. Choose from {listed(COMPARED)}.")
    return {str(name): _candidate(name, options) for name, options in rows}


def _candidate(name: str, options: Any) -> Candidate:
    if not isinstance(options, Mapping):
        raise InputError(f"`methods` must map {name!r} to a dictionary of options.")
    options = dict(options)
    require_choice(method := options.pop("method", name), COMPARED, "methods")
    refused = options.keys() & FIXED_OPTIONS
    if method == BASELINE:
        refused = set(options)
    elif method in EMBEDDINGS:
        refused |= options.keys() - (signature(getattr(pp, method)).parameters.keys() - {"genes"})
    if refused:
        raise InputError(f"In a comparison, {method!r} has no option `{min(refused)}`.")
    if method != BASELINE and method not in EMBEDDINGS:
        method_named(method).with_defaults(
            {key: options[key] for key in options.keys() - {"target_sum"}}
        )
    return Candidate(method, QUICK_OPTIONS.get(method, {}) | options)


def _opened(adata: AnnData, device: Device) -> tuple[AnnData, OpenedLayer]:
    """A copy without results. The whole was checked, and its parts can look less like counts."""
    copy = AnnData(adata.X, obs=adata.obs.copy(), var=adata.var.copy())
    return copy, OpenedLayer(None, counts_of(copy, None, device, check=check_signs))


# Two halves of the genes, which share the cells' makeup but neither their noise nor depth.


#: The share of the cells that are too shallow to be thinned.
SHALLOW_SHARE = 0.25


@dataclass(frozen=True)
class GeneHalves:
    as_measured: Counted
    thinned: Counted
    #: The mask of the cells whose depths in the two are independent.
    scored: np.ndarray


def gene_halves(whole: Counted, own: np.ndarray, rng: np.random.Generator) -> GeneHalves:
    """Each has half of the embedded genes, half of the others, and all spike-ins.

    Depth that a method leaves would make the halves agree, so one is thinned to random depths.
    Those vary twofold, since some methods need cells that differ in depth.
    """
    in_first = np.zeros(len(own), bool)
    for genes in whole.embedded, ~whole.embedded:
        in_first[rng.permutation(np.flatnonzero(genes))[::2]] = True
    first, second = in_first | ~own, ~in_first | ~own
    half = whole.adata[:, second]
    totals = half.X @ own[second].astype(np.float64)
    least = np.quantile(totals[totals > 0], SHALLOW_SHARE, method="lower")
    targets = least * rng.uniform(0.5, 1, len(totals))
    shares = targets / np.maximum(totals, targets)
    return GeneHalves(
        Counted(whole.adata[:, first].copy(), whole.embedded[first]),
        Counted(thinned(half, shares, rng), whole.embedded[second], shares),
        scored=totals >= least,
    )


# Makes cells shallower, as less sequencing would.


THINNED_SHARE = 0.25


def thinned(adata: AnnData, shares: np.ndarray, rng: np.random.Generator) -> AnnData:
    """A copy in which each molecule of a cell is kept with that cell's chance."""
    adata = adata.copy()
    X = adata.X
    chances, molecules = np.repeat(shares, np.diff(X.indptr)), X.data.astype(np.int64)
    fractions = (X.data - molecules) * (rng.random(X.nnz) < chances)
    X.data[:] = rng.binomial(molecules, chances) + fractions
    X.eliminate_zeros()
    return adata


@dataclass(frozen=True)
class TwoDepths:
    counted: Counted
    #: The masks of the thinned cells, and of those that still have counts.
    shallow: np.ndarray
    scored: np.ndarray


def two_depths(whole: Counted, own: np.ndarray, rng: np.random.Generator) -> TwoDepths:
    """A random half of the cells keep a quarter of their counts."""
    shallow = rng.permutation(whole.adata.n_obs) % 2 == 0
    shares = np.where(shallow, THINNED_SHARE, 1)
    adata = thinned(whole.adata, shares, rng)
    return TwoDepths(
        Counted(adata, whole.embedded, shares), shallow, adata.X @ own.astype(float) > 0
    )


# Puts one method after another to the same tests.


@dataclass
class Findings:
    row: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    components: np.ndarray | None = None
    size_factors: np.ndarray | None = None
    de_calls: np.ndarray | None = None
    choice: str | None = None


@dataclass(frozen=True)
class Trial:
    whole: Counted
    #: The mask of the genes that are not spike-ins.
    own: np.ndarray
    #: As in `Details`.
    cells: pd.DataFrame
    contrast: Contrast | None
    n_comps: int
    seed: int
    device: Device

    def of(self, candidate: Candidate) -> Findings:
        found = Findings()
        # First, so that the timed run finds its kernels compiled.
        with _optional(found, "neighbour overlap"):
            halves = self.gene_halves
            first, second = (
                candidate.run(half, self.n_comps, self.device).components[halves.scored]
                for half in (halves.as_measured, halves.thinned)
            )
            found.row["neighbour_overlap"] = scores.neighbour_overlap(first, second)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", GpunormWarning)
                outcome = candidate.run(self.whole, self.n_comps, self.device)
        except FAILURES as error:
            return Findings({"reason": _in_words(error)})
        found.notes[:0] = dict.fromkeys(str(each.message) for each in caught)
        found.choice = outcome.choice
        self._score_components(outcome, found)
        with _optional(found, "mixing", "thinned cells"):
            depths = self.two_depths
            components = candidate.run(depths.counted, self.n_comps, self.device).components
            found.row["mixing"] = scores.mixing(
                components[depths.scored], depths.shallow[depths.scored]
            )
        if outcome.size_factors is not None:
            self._score_factors(candidate.as_in(outcome), outcome.size_factors, found)
        if self.contrast is not None and outcome.values is not None:
            found.de_calls = calls = self.contrast.calls(outcome.values)
            found.row |= {"de_up": (calls > 0).sum(), "de_down": (calls < 0).sum()}
        return found

    def _score_components(self, outcome: Outcome, found: Findings) -> None:
        found.components = components = outcome.components
        depths, zeros = np.log(self.cells["library_size"]), self.cells["zero_share"]
        found.row |= {
            "depth_correlation": scores.leading_correlation(components, depths.to_numpy()),
            "zeros_correlation": scores.leading_correlation(components, zeros.to_numpy()),
            "seconds": outcome.seconds,
        }
        if "label" in self.cells:
            labels = self.cells["label"].cat.codes.to_numpy()
            found.row |= scores.label_scores(components, labels, self.seed)

    def _score_factors(self, candidate: Candidate, factors: np.ndarray, found: Findings) -> None:
        found.size_factors = factors
        if "true_factor" in self.cells:
            truth = self.cells["true_factor"].to_numpy()
            found.row["factor_error"] = scores.log_ratio_spread(factors, truth)
        if "label" in self.cells:
            found.row |= self.one_type.scores(factors)
        with _optional(found, "factor noise"):
            halves = (candidate.size_factors(half, self.device) for half in self.count_halves)
            found.row["factor_noise"] = scores.log_ratio_spread(*halves)

    @cached_property
    def gene_halves(self) -> GeneHalves:
        return gene_halves(self.whole, self.own, np.random.default_rng(self.seed))

    @cached_property
    def two_depths(self) -> TwoDepths:
        return two_depths(self.whole, self.own, np.random.default_rng(self.seed))

    @cached_property
    def one_type(self) -> OneType:
        return largest_type(self.whole.adata.X, self.own, self.cells, self.seed)

    @cached_property
    def count_halves(self) -> list[AnnData]:
        adata = self.whole.adata
        halves = split_counts(counts_of(adata, None, self.device, check=check_signs), self.seed)
        return [copy_of_cells(adata, half, np.arange(adata.n_obs)) for half in halves]


@contextmanager
def _optional(found: Findings, score: str, part: str = "half of the data") -> Iterator[None]:
    """A method may suit the data but not half of it, and its warnings there would mislead."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except FAILURES as error:
        found.notes.append(f"No {score}, since it failed on {part}: {_in_words(error)}")


def _in_words(error: Exception) -> str:
    return f"Out of memory. {error}".strip() if isinstance(error, MemoryError) else str(error)


# Copies a random sample of the cells into memory, from wherever the counts lie.


FEWEST_CELLS = 10


def choose_cells(counts: Counts, max_cells: int, rng: np.random.Generator) -> np.ndarray:
    """Row numbers of cells with counts, in order."""
    cells = np.flatnonzero(counts.totals > 0)
    if len(cells) < FEWEST_CELLS:
        raise InputError(
            f"A comparison needs at least {FEWEST_CELLS} cells with counts, and there are "
            f"{len(cells)}. Matrices are cells x genes."
        )
    return np.sort(rng.choice(cells, min(max_cells, len(cells)), replace=False))


def copy_of_cells(adata: AnnData, counts: Counts, cells: np.ndarray) -> AnnData:
    """Their counts as CSR, with the tables, whose columns the methods' options may name."""
    X = rows_on_host(counts, cells).astype(counts.source.float_dtype)
    obs, var = in_memory(adata.obs).iloc[cells].copy(), in_memory(adata.var).copy()
    return AnnData(X, obs=obs, var=var)


# Makes a method's options hold for a sample of the cells, and for any half of the genes.


def options_for_sample(
    candidate: Candidate, adata: AnnData, chosen: np.ndarray, sample: AnnData
) -> dict[str, Any]:
    """Values for cells are cut to the `chosen` ones. Those for genes join the sample's `var`."""
    options = candidate.options
    arrays = {name: value for name, value in options.items() if _is_array(value)}
    changed = {}
    for name in arrays.keys() & {name for name, axis in candidate.axes.items() if axis == "cells"}:
        if len(values := aligned(arrays[name], adata.obs_names)) == adata.n_obs:
            is_table = isinstance(values, pd.Series | pd.DataFrame)
            changed[name] = values.iloc[chosen] if is_table else on_host(values)[chosen]

    def add_column(name: str, values: np.ndarray) -> None:
        changed[name] = column = f"{name} (column {sample.var.shape[1]} of the comparison)"
        sample.var[column] = values

    if "genes" in arrays:
        add_column("genes", as_gene_mask(gene_option(adata, arrays["genes"]), adata.n_vars))
    if not arrays.keys() & {"spike_ins", "spike_concentration"}:
        return {**options, **changed}
    if (spike_ins := spike_in_option(adata, options.get("spike_ins"))) is not None:
        columns = as_gene_indices(spike_ins, adata.n_vars, "spike_ins")
        add_column("spike_ins", as_gene_mask(columns, adata.n_vars))
        if "spike_concentration" in arrays:
            amounts = on_host(concentration_option(adata, arrays["spike_concentration"], columns))
            if amounts.shape == columns.shape:
                amounts = pd.Series(amounts, columns).reindex(range(adata.n_vars)).to_numpy()
            if amounts.shape == (adata.n_vars,):
                add_column("spike_concentration", amounts)
    return {**options, **changed}


def _is_array(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | Mapping)
