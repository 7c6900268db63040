"""Moves an AnnData's matrices to the GPU and back."""

import numpy as np
from anndata import AnnData

from gpunorm.base.anndata_internals import viewed
from gpunorm.base.errors import InputError, TooLargeError
from gpunorm.base.settings import in_words
from gpunorm.device import CpuDevice, Device, device_holding, resolve_device
from gpunorm.matrix import Matrix
from gpunorm.matrix.checks.structure import check_sparse
from gpunorm.matrix.memory import as_csr
from gpunorm.pp.dropins.arguments import Slot
from gpunorm.pp.reading import require_anndata, to_change

LARGEST_EXACT_IN_FLOAT32 = 2**24


def to_gpu(adata: AnnData, *, layer: str | None = None) -> None:
    """Move the counts to the GPU, where every later step then finds them.

    Matrices that are computed from them, such as `layers["normalized"]`, stay on the GPU too, as
    rapids-singlecell wants them. Call `gpunorm.pp.to_host` before you use scanpy or save the data.
    A sparse matrix becomes CuPy's CSR, which holds no integers: they become float32, or float64
    if a count is above 16,777,216. Without a working GPU, this raises `gpunorm.DeviceError`.

    Parameters
    ----------
    adata
        Holds a sparse or dense matrix in memory.
    layer
        The layer to move. By default `X` is moved.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> try:
    ...     gn.pp.to_gpu(adata)
    ... except gn.DeviceError:
    ...     pass  # no GPU, so the next step runs on the CPU
    >>> gn.pp.normalize(adata)
    """
    slot, host = Slot() if layer is None else Slot("layers", layer, layer), CpuDevice()
    matrix, gpu = slot.get(adata), resolve_device("cuda")
    if device_holding(matrix, gpu).kind == "cuda":
        return
    if adata.isbacked or not (host.sparse.issparse(matrix) or isinstance(matrix, np.ndarray)):
        raise InputError(
            f"Only data in memory can be moved to the GPU, and {slot.name} is on disk or lazy. "
            "Load it with `adata.to_memory()`, or leave it there: every step reads it in parts."
        )
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"{slot.name} must hold integers or floats, not {matrix.dtype}.")
    with gpu.in_use(None):
        moved = _on_gpu(matrix, host, gpu)
    slot.set(to_change(adata), moved)


def to_host(adata: AnnData) -> None:
    """Bring every matrix that is on the GPU back to host memory, for scanpy or for saving.

    That covers `X`, the layers, `obsm` and `obsp`. What is not on the GPU is left alone, so
    this is safe to call on any machine.

    Parameters
    ----------
    adata
        Any AnnData.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.to_host(adata)
    >>> adata.write_h5ad("simulated.h5ad")
    """
    require_anndata(adata)
    whole = viewed(adata)
    held = [*whole.layers.values(), *whole.obsm.values(), *whole.obsp.values()]
    held += [] if whole.isbacked else [whole.X]
    if not any(map(_is_on_gpu, held)):
        return
    adata = to_change(adata)
    if not adata.isbacked and _is_on_gpu(adata.X):
        adata.X = _on_host(adata.X)
    for mapping in adata.layers, adata.obsm, adata.obsp:
        for name in [name for name, each in mapping.items() if _is_on_gpu(each)]:
            mapping[name] = _on_host(mapping[name])


def _is_on_gpu(matrix: Matrix) -> bool:
    return device_holding(matrix, CpuDevice()).kind == "cuda"


def _on_host(matrix: Matrix) -> Matrix:
    gpu = device_holding(matrix, CpuDevice())
    with gpu.in_use(gpu.number_of(matrix)):  # type: ignore[attr-defined]
        return matrix.get()


def _on_gpu(matrix: Matrix, host: Device, gpu: Device) -> Matrix:
    if not host.sparse.issparse(matrix):
        _require_room(gpu, matrix.nbytes)
        return gpu.upload(np.asarray(matrix), matrix.dtype.newbyteorder("="))
    check_sparse(matrix, host)
    csr = as_csr(matrix, host)
    value = _float_for(csr.data)
    index = np.dtype(np.int32 if max(csr.nnz, *csr.shape) < 2**31 else np.int64)
    parts = (csr.data, value), (csr.indices, index), (csr.indptr, index)
    _require_room(gpu, sum(array.size * dtype.itemsize for array, dtype in parts))
    return gpu.sparse.csr_matrix(tuple(gpu.upload(*part) for part in parts), shape=csr.shape)


def _float_for(values: np.ndarray) -> np.dtype:
    if values.dtype.kind == "f":
        return np.dtype(np.float64 if values.itemsize >= 8 else np.float32)
    largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
    return np.dtype(np.float32 if largest <= LARGEST_EXACT_IN_FLOAT32 else np.float64)


def _require_room(gpu: Device, needed: int) -> None:
    if needed > (free := gpu.free_bytes()):
        raise TooLargeError(
            f"The matrix needs {in_words(needed)}, but only {in_words(free)} of the GPU's memory "
            "is free. Leave it in host memory: every step then sends it to the GPU in parts."
        )
