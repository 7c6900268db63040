"""The one form in which kernels see counts."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device

#: Kernels are compiled for these; other types are converted a chunk at a time.
VALUE_DTYPES = (np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.float64))


def value_dtype(dtype: np.dtype) -> np.dtype:
    """The first of the kernels' types that holds every count of the given type."""
    if dtype.kind == "b":  # cupyx has sparse booleans, but no sparse integers
        return np.dtype(np.float32)
    return next((kind for kind in VALUE_DTYPES if np.can_cast(dtype, kind)), VALUE_DTYPES[-1])


class RowArrays(NamedTuple):
    """`Rows` as a Numba kernel takes them."""

    values: Array
    genes: Array
    starts: Array
    ends: Array


@dataclass(frozen=True)
class Rows:
    """Sparse rows on a device. Row r is `values` and `genes` from `starts[r]` up to `ends[r]`.

    Unlike CSR's single `indptr`, this selects and reorders rows without copying their entries.
    No row holds a gene twice. Genes may be in any order, and values may be zero.
    A CUDA kernel takes it as the `Rows` of kernels/common.cuh.
    """

    device: Device
    n_genes: int
    values: Array  # one of VALUE_DTYPES
    genes: Array  # int32
    starts: Array  # int64
    ends: Array  # int64

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | Array) -> "Rows":
        return replace(self, starts=self.starts[rows], ends=self.ends[rows])

    @property
    def n_rows(self) -> int:
        return len(self)

    @property
    def arrays(self) -> RowArrays:
        return RowArrays(self.values, self.genes, self.starts, self.ends)

    @property
    def numba_arrays(self) -> RowArrays:
        """Unsigned indices spare Numba the test for negative ones, which stops vectorization.

        Read-only views protect the input, and give every input the same compiled signature.
        """
        views = RowArrays(
            self.values.view(),
            self.genes.view(np.uint32),
            self.starts.view(np.uint64),
            self.ends.view(np.uint64),
        )
        for view in views:
            view.flags.writeable = False
        return views


def rows_from_dense(device: Device, block: Array) -> tuple[Rows, Array]:
    """The non-zeros of a C-contiguous block on the device, and their flat positions in it."""
    xp = device.xp
    n_rows, n_genes = block.shape
    positions = xp.flatnonzero(block != 0)
    offsets = xp.searchsorted(positions, xp.arange(n_rows + 1, dtype=np.int64) * n_genes)
    offsets = offsets.astype(np.int64, copy=False)
    values = block.ravel()[positions].astype(value_dtype(block.dtype), copy=False)
    genes = (positions % n_genes).astype(np.int32)
    return Rows(device, n_genes, values, genes, offsets[:-1], offsets[1:]), positions


def columns_of(chosen: np.ndarray, n_genes: int) -> np.ndarray:
    """For each gene, its place among the chosen ones, or -1."""
    columns = np.full(n_genes, -1, np.int32)
    columns[chosen] = np.arange(len(chosen))
    return columns


def narrowed(array: Array) -> Array:
    """Nearly all counts and gene numbers fit 16 bits, which halves what is held and sent."""
    with np.errstate(invalid="ignore"):
        narrow = array.astype(np.uint16)
    return narrow if (narrow == array).all() else array
