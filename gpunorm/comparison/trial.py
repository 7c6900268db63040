"""Puts one method after another to the same tests, on a sample of the cells."""

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from anndata import AnnData

from gpunorm import pp
from gpunorm.base.errors import ConvergenceError, GpunormWarning, InputError, listed
from gpunorm.base.options import as_cell_values, require_choice
from gpunorm.comparison import scores
from gpunorm.device import Device
from gpunorm.embeddings.default import embed
from gpunorm.embeddings.glmpca.fit import glm_pca
from gpunorm.embeddings.residuals import residual_pca
from gpunorm.matrix import Counts, View, divided
from gpunorm.matrix.checks.counts import check_signs
from gpunorm.matrix.counts import rows_on_host, split_counts
from gpunorm.methods.registry import (
    BASELINE,
    COMPARED,
    COMPARED_BY_DEFAULT,
    EMBEDDINGS,
    axes_of,
    method_named,
)
from gpunorm.pp._normalize import check_target_sum, normalized
from gpunorm.pp.options import cell_option, in_memory
from gpunorm.pp.reading import OpenedLayer, counts_of
from gpunorm.stats.fit import Fit
from gpunorm.stats.pca.components import components_of

#: These errors of a method become its row's `reason`, and do not end the comparison.
FAILURES = (InputError, ConvergenceError, MemoryError)
#: Each method is run six times, for which a chain would take many minutes.
QUICK_OPTIONS: dict[str, dict[str, Any]] = {"basics": {"estimate": "mode"}}
ARRAY_FUNCTIONS: dict[str, Any] = {"embed": embed, "residual_pca": residual_pca, "glm_pca": glm_pca}
#: The comparison sets these options itself.
FIXED_OPTIONS = {"adata", "n_comps", "layer", "device", "key_added", "log"}
#: For the overlap of neighbours, this share of the cells is too shallow to be thinned.
SHALLOW_SHARE = 0.25
#: For the mixing, the thinned cells keep this share of their counts.
THINNED_SHARE = 0.25
#: A comparison needs at least this many cells.
FEWEST_CELLS = 10


@dataclass(frozen=True)
class Counted:
    """Counts in memory, and the mask of the genes to embed."""

    adata: AnnData
    embedded: np.ndarray
    #: The share of each cell's counts that thinning has left.
    shares: np.ndarray | None = None

    def thinned(self, shares: np.ndarray, rng: np.random.Generator) -> "Counted":
        """A copy that keeps each molecule with its cell's chance, as less sequencing would."""
        adata = self.adata.copy()
        X = adata.X
        chances, molecules = np.repeat(shares, np.diff(X.indptr)), X.data.astype(np.int64)
        fractions = (X.data - molecules) * (rng.random(X.nnz) < chances)
        X.data[:] = rng.binomial(molecules, chances) + fractions
        X.eliminate_zeros()
        return Counted(adata, self.embedded, shares)


@dataclass(frozen=True)
class Outcome:
    components: np.ndarray
    seconds: float
    #: The normalized log values, cells x all genes. The embeddings of counts have none.
    values: Any = None
    size_factors: np.ndarray | None = None
    #: What `method="auto"` chose, and why.
    choice: str | None = None


@dataclass(frozen=True)
class Candidate:
    """A method with its options: one row of the comparison."""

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
        factors = fit.factor_columns().get("size_factors")
        return Outcome(components, seconds, values, factors, choice)

    def as_in(self, outcome: Outcome) -> "Candidate":
        """The method that "auto" chose for an outcome. On less data it might choose another."""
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
            factors = cell_option(adata, given, "size_factors")
            factors = as_cell_values(factors, adata.n_obs, "size_factors")
            options["size_factors"] = counted.shares * factors
        if self.method == "embed":  # its choice of genes is part of the method
            options.setdefault("n_top_genes", int(counted.embedded.sum()))
        else:
            options["genes"] = counted.embedded
        options |= {"layer": layer, "device": layer.counts.device}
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
        """For each option with a value a cell or a gene: "cells" or "genes"."""
        if self.method in EMBEDDINGS:
            return axes_of(ARRAY_FUNCTIONS[self.method])
        return {} if self.method == BASELINE else axes_of(method_named(self.method).function)


def as_candidates(methods: Any) -> dict[str, Candidate]:
    """The candidates for a list of names, or for a mapping of rows' names to their options."""
    if methods is None:
        methods = COMPARED_BY_DEFAULT
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    rows: Any = methods.items() if isinstance(methods, Mapping) else [(m, {}) for m in methods]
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
        own = {key: value for key, value in options.items() if key != "target_sum"}
        method_named(method).with_defaults(own)  # which refuses unknown ones
    return Candidate(method, QUICK_OPTIONS.get(method, {}) | options)


def _opened(adata: AnnData, device: Device) -> tuple[AnnData, OpenedLayer]:
    """Open a copy without results. The whole was checked, and parts can look less like counts."""
    copy = AnnData(adata.X, obs=adata.obs.copy(), var=adata.var.copy())
    return copy, OpenedLayer(None, counts_of(copy, None, device, check=check_signs))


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
    #: The table of the compared cells, which becomes `Details.cells`.
    cells: pd.DataFrame
    contrast: scores.Contrast | None
    n_comps: int
    seed: int
    device: Device

    def of(self, candidate: Candidate) -> Findings:
        found, run = Findings(), partial(candidate.run, n_comps=self.n_comps, device=self.device)
        # First, so that the timed run finds its kernels compiled.
        with _optional(found, "neighbour overlap"):
            halves, scored = self.gene_halves
            first, second = (run(half).components[scored] for half in halves)
            found.row["neighbour_overlap"] = scores.neighbour_overlap(first, second)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", GpunormWarning)
                outcome = run(self.whole)
        except FAILURES as error:
            return Findings({"reason": _in_words(error)})
        found.notes[:0] = dict.fromkeys(str(each.message) for each in caught)
        found.components, found.choice = outcome.components, outcome.choice
        self._score_components(outcome, found)
        with _optional(found, "mixing", "thinned cells"):
            counted, shallow, scored = self.two_depths
            found.row["mixing"] = scores.mixing(run(counted).components[scored], shallow[scored])
        if outcome.size_factors is not None:
            self._score_factors(candidate.as_in(outcome), outcome.size_factors, found)
        if self.contrast is not None and outcome.values is not None:
            found.de_calls = calls = self.contrast.calls(outcome.values)
            found.row |= {"de_up": (calls > 0).sum(), "de_down": (calls < 0).sum()}
        return found

    def _score_components(self, outcome: Outcome, found: Findings) -> None:
        depths, zeros = np.log(self.cells["library_size"]), self.cells["zero_share"]
        for score, values in ("depth_correlation", depths), ("zeros_correlation", zeros):
            found.row[score] = scores.leading_correlation(outcome.components, values.to_numpy())
        found.row["seconds"] = outcome.seconds
        if "label" in self.cells:
            labels = self.cells["label"].cat.codes.to_numpy()
            found.row |= scores.label_scores(outcome.components, labels, self.seed)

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
    def gene_halves(self) -> tuple[list[Counted], np.ndarray]:
        """Two halves of the genes, and the mask of the cells whose depths in them are unrelated.

        Each has half of the embedded genes, half of the others, and all spike-ins. Depth that a
        method leaves would make the halves agree, so one is thinned to random depths. Those vary
        twofold, since some methods need cells that differ in depth.
        """
        whole, own, rng = self.whole, self.own, np.random.default_rng(self.seed)
        in_first = np.zeros(len(own), bool)
        for genes in whole.embedded, ~whole.embedded:
            in_first[rng.permutation(np.flatnonzero(genes))[::2]] = True
        first, second = in_first | ~own, ~in_first | ~own
        half = Counted(whole.adata[:, second], whole.embedded[second])
        totals = half.adata.X @ own[second].astype(np.float64)
        least = np.quantile(totals[totals > 0], SHALLOW_SHARE, method="lower")
        targets = least * rng.uniform(0.5, 1, len(totals))
        as_measured = Counted(whole.adata[:, first].copy(), whole.embedded[first])
        thinned = half.thinned(targets / np.maximum(totals, targets), rng)
        return [as_measured, thinned], totals >= least

    @cached_property
    def two_depths(self) -> tuple[Counted, np.ndarray, np.ndarray]:
        """The counts with half of the cells thinned, the mask of these, and of all with counts."""
        rng = np.random.default_rng(self.seed)
        shallow = rng.permutation(self.whole.adata.n_obs) % 2 == 0
        counted = self.whole.thinned(np.where(shallow, THINNED_SHARE, 1), rng)
        return counted, shallow, counted.adata.X @ self.own.astype(float) > 0

    @cached_property
    def one_type(self) -> scores.OneType:
        return scores.largest_type(self.whole.adata.X, self.own, self.cells, self.seed)

    @cached_property
    def count_halves(self) -> list[AnnData]:
        adata = self.whole.adata
        halves = split_counts(counts_of(adata, None, self.device, check=check_signs), self.seed)
        return [copy_of_cells(adata, half, np.arange(adata.n_obs)) for half in halves]


@contextmanager
def _optional(found: Findings, score: str, part: str = "half of the data") -> Iterator[None]:
    """Note a failure on part of the data, and hide its warnings, which would mislead."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except FAILURES as error:
        found.notes.append(f"No {score}, since it failed on {part}: {_in_words(error)}")


def _in_words(error: Exception) -> str:
    return f"Out of memory. {error}".strip() if isinstance(error, MemoryError) else str(error)


def copy_of_cells(adata: AnnData, counts: Counts, cells: np.ndarray) -> AnnData:
    """These cells' counts in memory, with the tables whose columns the options may name."""
    X = rows_on_host(counts, cells).astype(counts.source.float_dtype)
    obs, var = in_memory(adata.obs).iloc[cells].copy(), in_memory(adata.var).copy()
    return AnnData(X, obs=obs, var=var)
