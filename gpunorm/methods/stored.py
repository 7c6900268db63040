"""`gn.load_fit`: opens the results that gpunorm 0.2.0 pickled."""

import pickle
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from gpunorm.base.errors import InputError

#: By the module and name in a pickle: where each class is today.
CLASSES = {
    ("gpunorm.pooling.fitting", "PooledFactors"): "gpunorm.factors.pooling.fitting",
    ("gpunorm.residuals.pca", "ResidualPCA"): "gpunorm.models.residuals.pca",
    ("gpunorm.glmpca.result", "GLMPCA"): "gpunorm.models.glmpca.result",
    ("gpunorm.glmpca.result", "Fitted"): "gpunorm.models.glmpca.result",
    ("gpunorm.glmpca.likelihood", "Genes"): "gpunorm.models.glmpca.likelihood",
    ("gpunorm.glmpca.design", "Design"): "gpunorm.models.glmpca.design",
    ("numpy", "ndarray"): "numpy",
    ("numpy", "dtype"): "numpy",
    ("numpy._core.multiarray", "_reconstruct"): "numpy._core.multiarray",
    ("numpy._core.multiarray", "scalar"): "numpy._core.multiarray",
    ("numpy._core.numeric", "_frombuffer"): "numpy._core.numeric",
}


def load_fit(path: str | PathLike[str]) -> Any:
    """Open a result of `pooled_size_factors`, `residual_pca` or `glm_pca` that 0.2.0 pickled.

    Only those results and NumPy's arrays are admitted, so the file cannot run other code.

    Parameters
    ----------
    path
        The pickle.
    """
    try:
        with Path(path).open("rb") as file:
            fit = _Unpickler(file).load()
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"Could not read {path} as a stored fit: {error}.") from error
    if type(fit).__name__ not in ("PooledFactors", "ResidualPCA", "GLMPCA"):
        raise InputError(f"{path} does not hold a stored fit.")
    return fit


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in CLASSES:
            raise InputError(f"The file holds {module}.{name}, which is no part of a stored fit.")
        return resolve_name(f"{CLASSES[module, name]}:{name}")
