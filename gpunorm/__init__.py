"""Single-cell RNA-seq normalization on the GPU, with a tuned CPU path."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpunorm.base import __version__
from gpunorm.base.errors import ConvergenceError, DeviceError, GpunormWarning, InputError
from gpunorm.base.settings import settings

if TYPE_CHECKING:  # `as` tells type checkers that a name is public
    from gpunorm import pl, pp
    from gpunorm.comparison import compare as compare
    from gpunorm.device.selection import release_gpu_memory as release_gpu_memory
    from gpunorm.embeddings.default import Embedding as Embedding
    from gpunorm.embeddings.default import embed as embed
    from gpunorm.embeddings.glmpca.fit import glm_pca as glm_pca
    from gpunorm.embeddings.glmpca.result import GLMPCA as GLMPCA
    from gpunorm.embeddings.log_pca import LogPCA as LogPCA
    from gpunorm.embeddings.residuals import ResidualPCA as ResidualPCA
    from gpunorm.embeddings.residuals import null_residuals as null_residuals
    from gpunorm.embeddings.residuals import residual_pca as residual_pca
    from gpunorm.embeddings.sctransform.fit import SctransformPCA as SctransformPCA
    from gpunorm.embeddings.store import load_fit as load_fit
    from gpunorm.factors.pooling.pooled import PooledFactors as PooledFactors
    from gpunorm.factors.pooling.pooled import pooled_size_factors as pooled_size_factors
    from gpunorm.factors.pooling.refined import refined_size_factors as refined_size_factors
    from gpunorm.factors.pooling.rescaling import rescale_batches as rescale_batches
    from gpunorm.io.spike_table import read_spike_table as read_spike_table
    from gpunorm.matrix.scaling import log_normalize as log_normalize
    from gpunorm.methods.size_factors import size_factors as size_factors
    from gpunorm.pp._read import read as read
    from gpunorm.simulation import simulate as simulate
    from gpunorm.stats.deviance import gene_deviance as gene_deviance

# Loaded on first use, since Numba, SciPy and anndata take a second to import.
_MODULE_OF = {
    "GLMPCA": "embeddings.glmpca.result",
    "Embedding": "embeddings.default",
    "LogPCA": "embeddings.log_pca",
    "PooledFactors": "factors.pooling.pooled",
    "ResidualPCA": "embeddings.residuals",
    "SctransformPCA": "embeddings.sctransform.fit",
    "compare": "comparison",
    "embed": "embeddings.default",
    "gene_deviance": "stats.deviance",
    "glm_pca": "embeddings.glmpca.fit",
    "load_fit": "embeddings.store",
    "log_normalize": "matrix.scaling",
    "null_residuals": "embeddings.residuals",
    "pooled_size_factors": "factors.pooling.pooled",
    "read": "pp._read",
    "read_spike_table": "io.spike_table",
    "refined_size_factors": "factors.pooling.refined",
    "release_gpu_memory": "device.selection",
    "rescale_batches": "factors.pooling.rescaling",
    "residual_pca": "embeddings.residuals",
    "simulate": "simulation",
    "size_factors": "methods.size_factors",
}

__all__ = ["ConvergenceError", "DeviceError", "GpunormWarning", "InputError", "__version__"]
__all__ += ["pl", "pp", "settings", *_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name in ("pl", "pp"):
        return import_module(f"gpunorm.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gpunorm' has no attribute {name!r}")
    return getattr(import_module(f"gpunorm.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
