"""Single-cell RNA-seq normalization on the GPU, with a tuned CPU path."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpunorm.errors import ConvergenceError, DeviceError, GpunormWarning, InputError
from gpunorm.settings import settings
from gpunorm.version import __version__

if TYPE_CHECKING:
    from gpunorm import pl, pp
    from gpunorm.comparison import compare
    from gpunorm.deviance.genes import gene_deviance
    from gpunorm.embedding import Embedding, embed
    from gpunorm.factors import size_factors
    from gpunorm.glmpca import GLMPCA, glm_pca
    from gpunorm.pooling import PooledFactors, pooled_size_factors
    from gpunorm.reading import read
    from gpunorm.reading.spike_table import read_spike_table
    from gpunorm.refined import refined_size_factors
    from gpunorm.residuals.dense import null_residuals
    from gpunorm.residuals.pca import ResidualPCA, residual_pca
    from gpunorm.scaling.normalize import log_normalize
    from gpunorm.simulation import simulate

# Loaded on first use, since Numba, SciPy and anndata take a second to import.
_MODULE_OF = {
    "PooledFactors": "pooling",
    "ResidualPCA": "residuals.pca",
    "compare": "comparison",
    "Embedding": "embedding",
    "embed": "embedding",
    "gene_deviance": "deviance.genes",
    "null_residuals": "residuals.dense",
    "residual_pca": "residuals.pca",
    "GLMPCA": "glmpca",
    "glm_pca": "glmpca",
    "log_normalize": "scaling.normalize",
    "pooled_size_factors": "pooling",
    "read": "reading",
    "read_spike_table": "reading.spike_table",
    "refined_size_factors": "refined",
    "simulate": "simulation",
    "size_factors": "factors",
}

__all__ = [
    "GLMPCA",
    "ConvergenceError",
    "DeviceError",
    "Embedding",
    "GpunormWarning",
    "InputError",
    "PooledFactors",
    "ResidualPCA",
    "__version__",
    "compare",
    "embed",
    "gene_deviance",
    "glm_pca",
    "log_normalize",
    "null_residuals",
    "pl",
    "pooled_size_factors",
    "pp",
    "read",
    "read_spike_table",
    "refined_size_factors",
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
