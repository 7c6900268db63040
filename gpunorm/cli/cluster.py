"""`--scheduler`: joins a Dask cluster, and hands the counts to its workers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anndata
import scipy.sparse

from gpunorm.base.errors import DeviceError, InputError
from gpunorm.io.opening import Input
from gpunorm.matrix.disk.elements import is_on_disk, is_sparse_on_disk

ENTRIES_PER_BLOCK = 10_000_000
LEAST_BLOCKS = 16


@contextmanager
def joined(address: str, paths: list[Path]) -> Iterator[None]:
    """Makes the cluster Dask's current scheduler. `paths` are the inputs."""
    if find_spec("distributed") is None:
        raise InputError('--scheduler needs Dask. Install gpunorm with `pip install ".[dask]"`.')
    from distributed import Client

    if not address.strip():  # for which Dask would start a cluster of its own
        raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786.")
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not join a Dask scheduler at {address} ({error}). Give the address that "
            "`dask scheduler` prints."
        ) from error
    with client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {address}", flush=True)
            client.wait_for_workers(1)
        _require_of_workers(client, "has no gpunorm. Install it there", find_spec, "gpunorm")
        path = paths[0]
        if len(paths) == 1 and path.exists() and path.suffix.lower() in (".h5ad", ".zarr"):
            lack = f"cannot see {path.absolute()}. Put the input on a disk that all workers share"
            _require_of_workers(client, lack, os.path.exists, str(path.absolute()))
        if len(paths) > 1 or path.suffix.lower() != ".zarr":  # for the filters of compressed HDF5
            client.run(lambda: bool(import_module("hdf5plugin")))
        print(f"Joined {address}, with {len(client.nthreads())} workers")
        yield


def _require_of_workers(client: Any, lack: str, test: Any, subject: str) -> None:
    for worker, passed in client.run(lambda: bool(test(subject))).items():
        if not passed:
            raise InputError(f"The worker {worker} {lack}.")


@contextmanager
def counts_as_dask(source: Input, layer: str | None) -> Iterator[None]:
    """While the counts are opened. Afterwards the input is as it was, to be copied as it is."""
    adata = source.adata
    matrix = adata.X if layer is None else adata.layers.get(layer)
    if matrix is None or 0 in adata.shape:  # which opening reports
        yield
        return
    if is_on_disk(matrix) and not source.is_partial:
        raise InputError(
            "Dask cannot read this old layout of h5ad. Save the file anew with anndata, or leave "
            "out --scheduler."
        )
    if source.n_samples:
        from distributed import get_client

        file = str(
            source.root.store.root if hasattr(source.root, "store") else source.root.filename
        )
        lack = "cannot see the joined samples. Give --scratch a folder that all workers share"
        _require_of_workers(get_client(), lack, os.path.exists, file)
    _place(adata, layer, _as_dask(matrix))
    try:
        yield
    except (InputError, DeviceError, MemoryError):
        raise
    except Exception as error:  # each codec has exceptions of its own
        raise InputError(
            f"The workers could not read the counts ({error}). Check that the file is not damaged."
        ) from error
    _place(adata, layer, matrix)


def _place(adata: anndata.AnnData, layer: str | None, matrix: Any) -> None:
    if layer is None:
        adata.X = matrix
    else:
        adata.layers[layer] = matrix


def _as_dask(matrix: Any) -> Any:
    import dask.array as da

    if is_sparse_on_disk(matrix):
        chunks = _chunks(matrix.shape, matrix.group["data"].size, matrix.format == "csc")
        return anndata.experimental.read_elem_lazy(matrix.group, chunks)
    if is_on_disk(matrix):
        return anndata.experimental.read_elem_lazy(matrix, _chunks(matrix.shape, matrix.size))
    matrix = matrix.tocsr() if scipy.sparse.issparse(matrix) else matrix
    return da.from_array(matrix, _chunks(matrix.shape, matrix.size), name=False).persist()


def _chunks(shape: tuple[int, int], n_entries: int, by_gene: bool = False) -> tuple[int, int]:
    n_blocks = max(int(n_entries) // ENTRIES_PER_BLOCK, LEAST_BLOCKS)
    length = -(-int(shape[by_gene]) // n_blocks)
    return (-1, length) if by_gene else (length, -1)
