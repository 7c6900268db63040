"""Checks the sparse matrices in files from which anndata's lazy arrays read.

Their blocks show no damage: anndata reads a lost file as zeros, and drops stray indices.
"""

from collections.abc import Iterator
from functools import partial
from os import PathLike
from typing import Any

import dask.array.core as da

from gpunorm.matrix.disk.elements import is_sparse_on_disk, reading
from gpunorm.matrix.disk.structure import checked_offsets

READER = "make_dask_chunk"


def check_files_of(array: da.Array) -> None:
    for place, name, *_ in _readers_in(array):
        if is_sparse_on_disk(place):
            checked_offsets(place.group, indices=True)
        elif isinstance(place, PathLike | str):
            import h5py

            with reading(), h5py.File(place) as file:
                if isinstance(file[name], h5py.Group):
                    checked_offsets(file[name], indices=True)


def _readers_in(array: da.Array) -> Iterator[tuple[Any, ...]]:
    """The arguments of anndata's function for a block: a file or a matrix, and its name."""
    for layer in getattr(array.__dask_graph__(), "layers", {}).values():
        for argument, _ in getattr(layer, "indices", ()):
            if isinstance(argument, partial) and getattr(argument.func, "__name__", "") == READER:
                yield argument.args
