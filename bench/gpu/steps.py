"""What is timed: each step, in gpunorm and in plain CuPy, and its aim on an H100."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import gpunorm as gn
from bench.gpu.plain import count_models, embedding, glmpca, pooling, scaling, sctransform
from gpunorm.base.options import on_host
from gpunorm.embeddings.sctransform.fit import N_CELLS, N_GENES, fit_pca, fit_samples, random_draws
from gpunorm.embeddings.sctransform.residuals import variable_genes
from gpunorm.matrix import as_counts
from gpunorm.stats.moments import as_batches
from gpunorm.stats.variance import gene_variance

#: Counts on the GPU; counts in host memory; plain CuPy, with the counts on the GPU; the CPU path.
ON_DEVICE, FROM_HOST, PLAIN, CPU = WAYS = "on device", "from host", "plain CuPy", "CPU"


@dataclass(frozen=True)
class Given:
    """What the steps take besides the counts."""

    labels: np.ndarray
    factors: np.ndarray
    genes: np.ndarray

    def n_comps(self, usual):
        return min(usual, len(self.genes) // 10)


@dataclass(frozen=True)
class Step:
    name: str
    #: Both take the counts, `Given` and a device, and return an array by which answers compare.
    ours: Callable
    plain: Callable
    #: On the norm of the difference from the answer on the device, relative to that answer's.
    tolerance: float
    plain_tolerance: float
    #: Seconds, for a million cells on an H100.
    bars: dict[str, float] = field(default_factory=dict)
    #: Its claim on the time.
    weight: int = 1


def _some_values(matrix):
    return matrix.data[:: len(matrix.data) // 100_000 + 1].copy()


def _glm_pca(X, given, device):
    fit = gn.glm_pca(X, given.n_comps(30), genes=given.genes, device=device)
    assert fit.converged
    return fit.deviance[-1:]


def _sctransform(X, given, device):
    """As `gn.pp.sctransform`, since the GPU's machine may lack anndata."""
    counts, samples = as_counts(X, device), as_batches(None, X.shape[0])
    models = fit_samples(counts, samples, random_draws(N_CELLS, N_GENES, 0))
    genes = variable_genes(models.residual_variance, len(given.genes), np.arange(X.shape[1]))
    n_comps, rng = given.n_comps(50), np.random.default_rng(0)
    return fit_pca(counts, samples, models, genes, n_comps, None, rng).variance


def _pipeline(X, given, device):
    """As `gn.pp.normalize`, `highly_deviant_genes` and `embed`, each of which opens the counts."""
    counts = as_counts(X, device)
    gn.log_normalize(counts, gn.size_factors(counts, device=device), device=device)
    genes = np.argsort(-gn.gene_deviance(X, device=device))[: len(given.genes)]
    return gn.embed(X, given.n_comps(30), genes=genes, device=device).variance


def _plain_pipeline(X, given, device):
    xp = device.xp
    scaling.log_normalize(xp, X, pooling.size_factors(xp, X, pooling.clusters(device, X)))
    genes = np.argsort(-on_host(count_models.gene_deviance(xp, X)))[: len(given.genes)]
    return embedding.variances(xp, X, genes, given.n_comps(30))


STEPS = [
    Step(
        "default pipeline",
        _pipeline,
        _plain_pipeline,
        tolerance=1e-4,
        plain_tolerance=1e-4,
        bars={ON_DEVICE: 2},
        weight=2,
    ),
    Step(
        "pooling, given clusters",
        lambda X, given, device: gn.size_factors(
            X, method="pooled", clusters=given.labels, device=device
        ),
        lambda X, given, device: pooling.size_factors(device.xp, X, given.labels),
        tolerance=1e-6,
        plain_tolerance=1e-4,
        bars={ON_DEVICE: 1},
    ),
    Step(
        "pooling, automatic clusters",
        lambda X, given, device: gn.size_factors(X, method="pooled", device=device),
        lambda X, given, device: pooling.size_factors(device.xp, X, pooling.clusters(device, X)),
        # One cell in another cluster deals that cluster's groups anew.
        tolerance=0.05,
        plain_tolerance=0.15,
        bars={FROM_HOST: 3},
    ),
    Step(
        "library sizes",
        lambda X, given, device: gn.size_factors(X, method="library", device=device),
        lambda X, given, device: scaling.library_factors(device.xp, X),
        tolerance=1e-12,
        plain_tolerance=1e-6,
    ),
    Step(
        "log-normalize",
        lambda X, given, device: _some_values(gn.log_normalize(X, given.factors, device=device)),
        lambda X, given, device: _some_values(scaling.log_normalize(device.xp, X, given.factors)),
        tolerance=1e-6,
        plain_tolerance=1e-6,
    ),
    Step(
        "deviance",
        lambda X, given, device: gn.gene_deviance(X, device=device),
        lambda X, given, device: count_models.gene_deviance(device.xp, X),
        tolerance=1e-8,
        plain_tolerance=1e-8,
        bars={ON_DEVICE: 0.05},
    ),
    Step(
        "gene variance",
        lambda X, given, device: (
            gene_variance(as_counts(X, device), size_factors=given.factors).total
        ),
        # Without the trend and the distance to the median, so it has less to do.
        lambda X, given, device: scaling.log_variances(device.xp, X, given.factors),
        tolerance=1e-8,
        plain_tolerance=1e-6,
    ),
    Step(
        "embedding",
        lambda X, given, device: (
            gn.embed(X, given.n_comps(30), genes=given.genes, device=device).variance
        ),
        lambda X, given, device: embedding.variances(device.xp, X, given.genes, given.n_comps(30)),
        tolerance=1e-4,
        plain_tolerance=1e-4,
        bars={ON_DEVICE: 1},
    ),
    Step(
        "residual PCA",
        lambda X, given, device: (
            gn.residual_pca(X, given.n_comps(50), genes=given.genes, device=device).variance
        ),
        lambda X, given, device: count_models.residual_pca(
            device.xp, X, given.genes, given.n_comps(50)
        )[1],
        tolerance=1e-4,
        plain_tolerance=1e-4,
        bars={ON_DEVICE: 1},
    ),
    Step(
        "sctransform",
        _sctransform,
        lambda X, given, device: sctransform.variances(
            device, X, len(given.genes), given.n_comps(50)
        ),
        tolerance=1e-4,
        # The plain fit bisects, and may find another maximum of a flat likelihood.
        plain_tolerance=1e-2,
    ),
    Step(
        "GLM-PCA",
        _glm_pca,
        lambda X, given, device: glmpca.fit(device.xp, X, given.genes, given.n_comps(30))[2],
        # Fits stop at different places, and may find different optima.
        tolerance=1e-3,
        plain_tolerance=1e-2,
        bars={ON_DEVICE: 10},
        weight=4,
    ),
]
