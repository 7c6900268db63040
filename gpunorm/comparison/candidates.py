"""What can be compared, and how each turns counts into components."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import scipy.sparse
from anndata import AnnData

from gpunorm import pp
from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_cell_values, require_choice
from gpunorm.device import Device
from gpunorm.matrix import Counts, View
from gpunorm.matrix.scaling.normalize import divided
from gpunorm.matrix.validation import check_signs
from gpunorm.methods.registry import BASELINE, COMPARED, EMBEDDINGS, axes_of, method_named
from gpunorm.models.embedding import embed
from gpunorm.models.glmpca import glm_pca
from gpunorm.models.residuals.pca import residual_pca
from gpunorm.pp.columns import cell_option
from gpunorm.pp.reading import OpenedLayer, counts_of
from gpunorm.pp.scaling import check_target_sum, normalized
from gpunorm.stats.fit import Fit
from gpunorm.stats.pca import components_of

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
