"""`gn.release_gpu_memory`."""

import sys

from gpunorm.device.cuda import CudaDevice
from gpunorm.device.selection import resolve_device


def release_gpu_memory() -> None:
    """Hand back the unused GPU memory of CuPy's pool, so that other programs can use it.

    CuPy keeps the memory that a call has freed, for later calls. Matrices that are on the GPU,
    such as those from `gpunorm.pp.to_gpu`, stay there. Without a GPU this does nothing.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.embed(adata)
    >>> gn.release_gpu_memory()
    """
    if "cupy" in sys.modules and isinstance(device := resolve_device("auto"), CudaDevice):
        device.release()
