"""Single-cell RNA-seq normalization on the GPU, with a tuned CPU path."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpunorm.base import __version__
from gpunorm.base.errors import ConvergenceError, DeviceError, GpunormWarning, InputError
from gpunorm.base.settings import settings

if TYPE_CHECKING:
    from gpunorm import pl, pp
    from gpunorm.comparison import compare
    from gpunorm.device.selection import release_gpu_memory
    from gpunorm.embeddings.default import Embedding, embed
    from gpunorm.embeddings.glmpca.fit import glm_pca
    from gpunorm.embeddings.glmpca.result import GLMPCA
    from gpunorm.embeddings.log_pca import LogPCA
    from gpunorm.embeddings.residuals import ResidualPCA, null_residuals, residual_pca
    from gpunorm.embeddings.sctransform.fit import SctransformPCA
    from gpunorm.embeddings.store import load_fit
    from gpunorm.factors.pooling.pooled import PooledFactors, pooled_size_factors
    from gpunorm.factors.pooling.refined import refined_size_factors
    from gpunorm.factors.pooling.rescaling import rescale_batches
    from gpunorm.io.spike_table import read_spike_table
    from gpunorm.matrix.scaling import log_normalize
    from gpunorm.methods.size_factors import size_factors
    from gpunorm.pp._read import read
    from gpunorm.simulation import simulate
    from gpunorm.stats.deviance import gene_deviance

# Loaded on first use, since Numba, SciPy and anndata take a second to import.
_MODULE_OF = {
    "LogPCA": "embeddings.log_pca",
    "PooledFactors": "factors.pooling.pooled",
    "ResidualPCA": "embeddings.residuals",
    "SctransformPCA": "embeddings.sctransform.fit",
    "compare": "comparison",
    "Embedding": "embeddings.default",
    "embed": "embeddings.default",
    "gene_deviance": "stats.deviance",
    "null_residuals": "embeddings.residuals",
    "residual_pca": "embeddings.residuals",
    "GLMPCA": "embeddings.glmpca.result",
    "glm_pca": "embeddings.glmpca.fit",
    "load_fit": "embeddings.store",
    "log_normalize": "matrix.scaling",
    "pooled_size_factors": "factors.pooling.pooled",
    "read": "pp._read",
    "read_spike_table": "io.spike_table",
    "refined_size_factors": "factors.pooling.refined",
    "release_gpu_memory": "device.selection",
    "rescale_batches": "factors.pooling.rescaling",
    "simulate": "simulation",
    "size_factors": "methods.size_factors",
}

__all__ = [
    "GLMPCA",
    "ConvergenceError",
    "DeviceError",
    "Embedding",
    "GpunormWarning",
    "InputError",
    "LogPCA",
    "PooledFactors",
    "ResidualPCA",
    "SctransformPCA",
    "__version__",
    "compare",
    "embed",
    "gene_deviance",
    "glm_pca",
    "load_fit",
    "log_normalize",
    "null_residuals",
    "pl",
    "pooled_size_factors",
    "pp",
    "read",
    "read_spike_table",
    "refined_size_factors",
    "release_gpu_memory",
    "rescale_batches",
    "residual_pca",
    "settings",
    "simulate",
    "size_factors",
]


def __getattr__(name: str) -> Any:
    if name in ("pl", "pp"):
        return import_module(f"gpunorm.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gpunorm' has no attribute {name!r}")
    return getattr(import_module(f"gpunorm.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
