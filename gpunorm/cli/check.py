"""`gpunorm check`: runs every GPU routine against the CPU, on counts that are made on the spot."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import gpunorm as gn
from gpunorm.base.settings import settings
from gpunorm.device import CpuDevice, Device, resolve_device
from gpunorm.device.selection import INSTALL_HINT, find_gpu
from gpunorm.embeddings.default import Plan, without_offsets
from gpunorm.embeddings.sctransform.fit import sctransform
from gpunorm.matrix import as_counts, scaling
from gpunorm.matrix.ambient.model import Ambient
from gpunorm.matrix.counts import split_counts
from gpunorm.matrix.opening import as_matrix
from gpunorm.matrix.row_ops import columns_of_mask, selected
from gpunorm.methods.basics.model import Likelihood, Point
from gpunorm.methods.registry import method_named
from gpunorm.simulation import draw
from gpunorm.stats._cpu_tallies import Request
from gpunorm.stats.moments import as_batches, power_sums
from gpunorm.stats.pca.components import principal_axes
from gpunorm.stats.regression import regressed, standardized
from gpunorm.stats.tallies import tally
from gpunorm.stats.variance import gene_variance

#: The tolerances for results in float64, those rounded to float32, and many float32 steps.
FLOAT64, FLOAT32, ITERATED = 1e-7, 1e-6, 1e-4


@dataclass(frozen=True)
class Routine:
    name: str
    #: This computes the result on a device, and returns it as a host array.
    run: Callable[[Device], np.ndarray]
    #: The bound on the largest difference from the CPU, relative to the largest value.
    tolerance: float = FLOAT64


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    print(f"Device: {device.describe()}")
    if device.kind == "cpu":
        if arguments.device == "auto":
            print(f"No working GPU: {find_gpu()}. {INSTALL_HINT}.")
        print("There is no GPU to compare with, so the routines are only run on the CPU.")
    n_failed = 0
    for routine in routines():
        with settings.override(assume_counts=True):  # some of the inputs are extreme on purpose
            passed, outcome = _compare(routine, device)
        n_failed += not passed
        status = "ok" if passed else "FAILED"
        print(f"  {status:<7}{routine.name:<50}{outcome}".rstrip(), flush=True)
    if n_failed:
        print(f"{n_failed} routines failed. Do not trust results from this device.")
    return int(n_failed > 0)


def _compare(routine: Routine, device: Device) -> tuple[bool, str]:
    try:
        result = routine.run(device)
        expected = result if device.kind == "cpu" else routine.run(CpuDevice())
    except Exception as error:  # one broken routine should not hide the state of the others
        return False, f"{type(error).__name__}: {' '.join(str(error).split())}"
    if result.shape != expected.shape or not np.isfinite(result).all():
        return False, "wrong shape, or values that are not finite"
    difference = np.abs(result - expected).max() / np.abs(expected).max()
    outcome = "" if device.kind == "cpu" else f"difference {difference:.1e}"
    return bool(difference <= routine.tolerance), outcome


def routines() -> Iterator[Routine]:
    """All routines. Some that launch every kernel come first, for a caller with little time."""
    counts = draw("moderate", n_cells=390, n_genes=1500, depth=0.5).counts
    yield from _for_each_type(counts.astype(np.float32))
    yield from _embeddings(X := counts[:, :300])
    by_ranks = _call(gn.pooled_size_factors, X, clusters="ranks", part="clusters")
    yield Routine("clustering by ranks", by_ranks)
    yield Routine("simulating empty droplets", _call(_ambient_p_values, X[:100, :100]))
    yield from _other_methods(draw("moderate", n_cells=200, n_genes=1000, depth=20).counts)
    yield from _pooling(counts.astype(np.float32))
    for dtype in "int32", "float64":
        yield from _for_each_type(counts.astype(dtype))


def _for_each_type(X: Any) -> Iterator[Routine]:
    batch, sizes = np.arange(X.shape[0]) % 2, np.linspace(0.5, 2, X.shape[0])
    for name, call, tolerance in [
        ("row totals", _call(gn.size_factors, X, method="library", genes=range(700)), FLOAT64),
        ("clustering and pooling", _call(gn.size_factors, X, method="pooled"), FLOAT64),
        ("splitting counts", _call(_totals_of_a_half, X * 30), FLOAT64),
        ("log-normalization", _call(gn.log_normalize, X, sizes, part="data"), FLOAT32),
        ("gene deviance", _call(gn.gene_deviance, X, batch=batch), FLOAT64),
        ("gene variance", _call(_gene_variances, X, batch), FLOAT64),
        ("residuals", _call(gn.null_residuals, X, batch=batch), FLOAT32),
        ("default embedding", _call(gn.embed, X[:, :300], 2, part="scores"), ITERATED),
        ("embedding of peaks", _call(_saturated_entries, X), FLOAT32),
        ("regression and scaling", _call(_standardized, X[:, :300]), ITERATED),
        ("sctransform", _call(_sctransform, X[:120, :100]), FLOAT32),
        ("scanpy drop-ins", _call(_scaled_and_logged, X), FLOAT32),
        ("quality control", _call(_tallies, X), FLOAT64),
        ("selecting genes", _call(_selected_entries, X), FLOAT64),
    ]:
        yield Routine(f"{name}, {X.dtype}", call, tolerance)


def _pooling(X: Any) -> Iterator[Routine]:
    panel = draw("moderate", n_cells=300, n_genes=33, depth=2).counts.toarray()
    panel[::9, 0] += 5000  # cells that one gene dominates end on the solver's bound
    deep = draw("no_de", n_cells=30, n_genes=30_000, depth=3).counts
    of_panel = _call(gn.size_factors, panel, method="pooled", clusters=None)
    yield Routine("pooling 33 genes, with cells on the bound", of_panel)
    yield Routine("pooling 30,000 genes", _call(gn.size_factors, deep, method="pooled"))
    yield Routine("automatic size factors", _call(gn.size_factors, X))
    yield Routine("refined size factors", _call(gn.size_factors, X, method="refined"))
    batch = np.arange(X.shape[0]) % 3
    yield Routine("rescaling batches", _call(gn.rescale_batches, X, None, batch))
    yield Routine("sparse counts in device memory", _call(_from_device_memory, X, False), FLOAT32)
    yield Routine("dense counts in device memory", _call(_from_device_memory, X, True), FLOAT32)


def _embeddings(X: Any) -> Iterator[Routine]:
    options: dict[str, Any] = {"n_comps": 2, "batch": np.arange(X.shape[0]) % 2}
    pca = _call(gn.residual_pca, X, family="negative_binomial", part="variance", **options)
    yield Routine("residual PCA", pca, ITERATED)
    for family in "poisson", "negative_binomial":
        two_sweeps = _call(gn.glm_pca, X, family=family, tol=1.0, part="deviance", **options)
        yield Routine(f"GLM-PCA, {family}", two_sweeps, ITERATED)


def _other_methods(X: Any) -> Iterator[Routine]:
    for method, variant in ("deseq", "poscounts"), ("tmm", "tmm"), ("tmm", "tmmwsp"):
        factors = _call(gn.size_factors, X, method=method, variant=variant)
        yield Routine(f"{method}, variant {variant}", factors)
    deep = draw("no_de", n_cells=24, n_genes=600, depth=30).counts
    spikes = {"spike_ins": range(40)}
    amounts = {"spike_concentration": 1 + deep.toarray().mean(axis=0)}
    for method, counts, options in [
        ("samstrt", deep, spikes),
        ("grm", deep, spikes | amounts),
        ("linnorm", deep, {}),
        ("scnorm", deep[:12, :200], {"k": 1}),
    ]:
        yield Routine(method, _call(_normalized, method, counts, options), FLOAT32)
    yield Routine("basics, its likelihood", _call(_basics_likelihood, deep.toarray()))


def _call(
    function: Callable[..., Any], *arguments: Any, part: str | None = None, **options: Any
) -> Callable[[Device], np.ndarray]:
    """A call that still lacks its device. It returns the result, or its attribute `part`."""

    def on(device: Device) -> np.ndarray:
        result = function(*arguments, device=device, **options)
        return result if part is None else getattr(result, part)

    return on


def _from_device_memory(X: Any, dense: bool, device: Device) -> np.ndarray:
    X = device.asarray(X.toarray()) if dense else device.sparse.csr_matrix(X)
    factors = gn.size_factors(X, method="pooled", clusters=None, device=device)
    result = gn.log_normalize(X, factors, device=device)
    return device.to_host(result if dense else result.data)


def _gene_variances(X: Any, batch: np.ndarray, device: Device) -> np.ndarray:
    """The means and variances, from which the trend is then fitted on the host."""
    found = gene_variance(as_counts(X, device), batch=batch)
    return np.concatenate([found.mean, found.total])


def _totals_of_a_half(X: Any, device: Device) -> np.ndarray:
    return split_counts(as_counts(X, device), 0, np.linspace(0, 1, X.shape[1]))[1].totals


def _scaled_and_logged(X: Any, device: Device) -> np.ndarray:
    values = scaling.as_values(X, device, copy=True, integers_as=np.float32)
    totals = scaling.totals_without_dominant_genes(X, values, 0.01, device)
    scaled = scaling.rescaled(values, 1e3 / (scaling.row_sums(values) + totals))
    values = scaling.as_values(scaled, device, copy=False, integers_as=np.float32)
    return scaling.logged(values, 1.0).data


def _tallies(X: Any, device: Device) -> np.ndarray:
    sets = np.arange(X.shape[1])[None] % 7 == 0
    found = tally(X, Request.everything(np.array([500, 50, 3]), sets), device)
    return np.concatenate([part.ravel() for part in vars(found).values()])


def _selected_entries(X: Any, device: Device) -> np.ndarray:
    genes = np.arange(X.shape[1]) % 3 > 0
    columns, width = columns_of_mask(device, genes), int(genes.sum())
    parts = as_counts(X, device).map(lambda rows: selected(rows, columns, width))
    return np.concatenate([device.to_host(part.values * (part.genes + 1)) for part in parts])


def _saturated_entries(X: Any, device: Device) -> np.ndarray:
    counts = as_counts(X, device)
    plan = Plan.of(counts, range(500), None, as_batches(None, counts.n_cells), None)
    values = plan.saturation.view(counts, plan.saturation.columns, plan.sizes, None)
    by_gene = np.argsort(plan.order)  # ties in that order may fall either way
    return power_sums(without_offsets(values))[0, by_gene]


def _standardized(X: Any, device: Device) -> np.ndarray:
    values, n_cells = scaling.stored(as_matrix(X, device)), X.shape[0]
    groups = as_batches(np.arange(n_cells) % 2, n_cells)
    depths = np.linspace(0, 1, n_cells)[:, None]
    residuals = standardized(regressed(values, depths, groups), 3).values
    axes = principal_axes(residuals, 2, np.random.default_rng(0))
    return np.append(standardized(values, 3, centre=False).values.compute().data, axes.variance)


def _normalized(method: str, X: Any, options: Any, device: Device) -> np.ndarray:
    return method_named(method).function(as_counts(X, device), **options).normalized.compute().data


def _sctransform(X: Any, device: Device) -> np.ndarray:
    fit = sctransform(as_counts(X, device), batch=np.arange(X.shape[0]) % 2)
    return np.vstack([fit.normalized.compute(), np.nan_to_num(fit.residual_variance)])


def _ambient_p_values(X: Any, device: Device) -> np.ndarray:
    return Ambient.of(X, np.ones(X.shape[1], bool)).p_values(X, device, 200, seed=0)


def _basics_likelihood(counts: np.ndarray, device: Device) -> np.ndarray:
    """The terms of one step, since rounding would send a whole chain its own way."""
    likelihood = Likelihood(device, counts.T.astype(np.float32))
    genes, cells = np.linspace(-1, 3, counts.shape[1]), np.linspace(-1, 1, len(counts))
    point = Point(genes, -genes / 2, cells, log_nu=cells, log_theta=np.zeros(1))
    return np.concatenate([likelihood.mean_terms(point), likelihood.cell_changes(point, -cells)])
