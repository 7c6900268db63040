"""The one form in which kernels see counts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device, slices_within

#: Kernels are compiled for these; other types are converted a chunk at a time.
VALUE_DTYPES = (np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.float64))
#: About this many arrays of a tile's size are alive at once in work on its entries.
N_TEMPORARIES = 16
#: What a row holds, as bits. kernels/counts.cu has the same values.
NEGATIVE, FRACTIONAL, GENE_OUT_OF_RANGE, MAYBE_DUPLICATE, HAS_ONE = 1, 2, 4, 8, 16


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

    @classmethod
    def of(
        cls, device: Device, n_genes: int, values: Array, genes: Array, offsets: Array
    ) -> "Rows":
        """The rows of CSR's three arrays."""
        return cls(device, n_genes, values, genes, offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | Array) -> "Rows":
        bounds = self.starts[rows], self.ends[rows]
        return Rows(self.device, self.n_genes, self.values, self.genes, *bounds)

    @property
    def n_rows(self) -> int:
        return len(self)

    @property
    def arrays(self) -> RowArrays:
        return RowArrays(self.values, self.genes, self.starts, self.ends)

    def csr_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """CSR's three arrays on the host, of rows that follow each other from the first entry."""
        values, genes, ends = map(self.device.to_host, (self.values, self.genes, self.ends))
        return values, genes, np.append(0, ends)

    @property
    def numba_arrays(self) -> RowArrays:
        """The arrays for a Numba kernel, as read-only views with unsigned indices.

        Those spare Numba the test for negative ones, which stops vectorization.
        Read-only views protect the input, and give every input the same compiled signature.
        """
        bounds = self.starts.view(np.uint64), self.ends.view(np.uint64)
        views = RowArrays(self.values.view(), self.genes.view(np.uint32), *bounds)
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
    return Rows.of(device, n_genes, values, genes, offsets), positions


def columns_of(chosen: np.ndarray, n_genes: int) -> np.ndarray:
    """For each gene, its place among the chosen ones, or -1."""
    columns = np.full(n_genes, -1, np.int32)
    columns[chosen] = np.arange(len(chosen))
    return columns


def narrowed(array: Array) -> Array:
    """The array in 16 bits if it fits them, as nearly all counts and gene numbers do."""
    with np.errstate(invalid="ignore"):
        narrow = array.astype(np.uint16)
    return narrow if (narrow == array).all() else array


@dataclass(frozen=True)
class Entries:
    """Rows as flat lists, for methods that are written in array operations. Values may be zero."""

    rows: Array
    genes: Array
    values: Array  # float64
    #: Their places in `Rows.values`.
    places: Array


def entries_of(rows: Rows) -> Entries:
    xp = rows.device.xp
    ends = xp.cumsum(rows.ends - rows.starts)
    owners = owners_of(rows.device, ends)
    places = xp.arange(len(owners)) + (rows.ends - ends)[owners]
    return Entries(owners, rows.genes[places], rows.values[places].astype(np.float64), places)


def owners_of(device: Device, ends: Array) -> Array:
    """For each item of consecutive runs that end at `ends`, its run."""
    # Not `bincount`: on a GPU, each of its blocks would hold a bin for every item.
    marks = device.xp.zeros(int(ends[-1]) + 1, np.int32)  # synchronizes
    device.xp.add.at(marks, ends, 1)
    return device.xp.cumsum(marks[:-1])


def tiles_of(rows: Rows, numbers_per_row: int = 0, n_arrays: int = 1) -> list[slice]:
    """Slices of rows whose entries, and further numbers, make arrays of a handy size."""
    lengths = rows.device.to_host(rows.ends - rows.starts)
    return slices_within(8 * n_arrays * (lengths + numbers_per_row), rows.device.tile_bytes())
