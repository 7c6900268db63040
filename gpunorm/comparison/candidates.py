"""What can be compared, and how each turns counts into components."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import scipy.sparse
from anndata import AnnData
from sklearn.decomposition import PCA

from gpunorm import pp
from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_cell_values, require_choice
from gpunorm.device import Device
from gpunorm.device.blas import single_threaded_blas
from gpunorm.matrix.validation import check_signs
from gpunorm.methods.registry import BASELINE, COMPARED, EMBEDDINGS, with_defaults
from gpunorm.pp.columns import cell_option
from gpunorm.pp.reading import reusing_counts

#: Each method is run six times, for which a chain would take many minutes.
QUICK_OPTIONS: dict[str, dict[str, Any]] = {"basics": {"estimate": "mode"}}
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
        with _opened(counted.adata, device) as adata:
            started = time.perf_counter()
            if self.method in EMBEDDINGS:
                return Outcome(
                    self._embed(adata, counted, n_comps, device), time.perf_counter() - started
                )
            values, factors = self._normalize(adata, device)
            seconds = time.perf_counter() - started
        values = scipy.sparse.csr_matrix(values)
        if not np.isfinite(values.data).all():
            raise InputError(f"The method {self.method!r} gave values that are not finite.")
        with single_threaded_blas():  # many small products, which stall on a busy machine
            components = PCA(n_comps, random_state=0).fit_transform(values[:, embedded].toarray())
        record = adata.uns.get("gpunorm", {}).get("size_factors", {})
        choice = f"{record['params']['method']}: {record['reason']}" if "reason" in record else None
        return Outcome(components, seconds, values, factors, choice)

    def as_in(self, outcome: Outcome) -> "Candidate":
        """With the method that "auto" chose there, since on less data it might choose another."""
        if outcome.choice is None:
            return self
        method = outcome.choice.partition(":")[0]
        known = with_defaults(method, {})
        return Candidate(method, {name: v for name, v in self.options.items() if name in known})

    def size_factors(self, adata: AnnData, device: Device) -> Any:
        with _opened(adata, device) as copy:
            return self._normalize(copy, device)[1]

    def _embed(self, adata: AnnData, counted: Counted, n_comps: int, device: Device) -> np.ndarray:
        options = dict(self.options)
        if counted.shares is not None and (given := options.get("size_factors")) is not None:
            given = cell_option(adata, given, "size_factors")
            options["size_factors"] = counted.shares * as_cell_values(
                given, adata.n_obs, "size_factors"
            )
        getattr(pp, self.method)(adata, n_comps, genes=counted.embedded, device=device, **options)
        return adata.obsm[EMBEDDINGS[self.method]]

    def _normalize(self, adata: AnnData, device: Device) -> tuple[Any, np.ndarray | None]:
        if self.method == BASELINE:
            return adata.X.log1p(), None
        pp.normalize(adata, method=self.method, device=device, **self.options)
        has_factors = "size_factors" in adata.uns["gpunorm"]  # obs may hold the user's own
        factors = adata.obs["size_factors"].to_numpy() if has_factors else None
        return adata.layers["normalized"], factors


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
        with_defaults(method, {key: options[key] for key in options.keys() - {"target_sum"}})
    return Candidate(method, QUICK_OPTIONS.get(method, {}) | options)


@contextmanager
def _opened(adata: AnnData, device: Device) -> Iterator[AnnData]:
    """A copy without results. The whole was checked, and its parts can look less like counts."""
    copy = AnnData(adata.X, obs=adata.obs.copy(), var=adata.var.copy())
    with reusing_counts(copy, None, device, check=check_signs):
        yield copy
