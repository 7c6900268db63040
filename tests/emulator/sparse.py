"""Stands for the little of `cupyx.scipy.sparse` that takes a matrix in or hands one back."""

from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from tests.emulator.array import DeviceArray, unwrap
from tests.emulator.memory import Memory

CLASS_NAMES = ("coo_array", "coo_matrix", "csc_array", "csc_matrix", "csr_array", "csr_matrix")
DATA_DTYPES = {"bool", "float32", "float64", "complex64", "complex128"}


def sparse_module(memory: Memory) -> SimpleNamespace:
    module = SimpleNamespace(issparse=lambda matrix: isinstance(matrix, DeviceSparse))
    module.sparray = type("sparray", (DeviceSparse,), {})
    for name in CLASS_NAMES:
        format, flavour = name.split("_")
        members = {"format": format, "_flavour": flavour, "_memory": memory, "_module": module}
        base = module.sparray if flavour == "array" else DeviceSparse
        setattr(module, name, type(name, (base,), members))
    return module


class DeviceSparse:
    """Has `data`, and either `indices` and `indptr` or `row` and `col`."""

    format: ClassVar[str]
    _flavour: ClassVar[str]
    _memory: ClassVar[Memory]
    _module: ClassVar[SimpleNamespace]
    ndim = 2

    def __init__(self, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False) -> None:
        if scipy.sparse.issparse(arg1):
            self._adopt(arg1.asformat(self.format, copy=True))
            self._memory.count_upload(self._nbytes())
        elif isinstance(arg1, DeviceSparse):
            vars(self).update(vars(arg1.asformat(self.format, copy)))
        elif isinstance(arg1, tuple) and len(arg1) == 3 and self.format != "coo":
            self._assemble(*arg1, shape, copy)
        else:
            raise ValueError("Unsupported initializer format")
        self.data = self.data.astype(dtype or self.dtype, copy=False)
        if self.dtype.name not in DATA_DTYPES:
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def nnz(self) -> int:
        return self.data.size

    def asformat(self, format: str, copy: bool = False) -> "DeviceSparse":
        if format == self.format and not copy:
            return self
        matrix = object.__new__(getattr(self._module, f"{format}_{self._flavour}"))
        matrix._adopt(self._as_scipy().asformat(format))
        return matrix

    def tocoo(self, copy: bool = False) -> "DeviceSparse":
        return self.asformat("coo", copy)

    def tocsc(self, copy: bool = False) -> "DeviceSparse":
        return self.asformat("csc", copy)

    def tocsr(self, copy: bool = False) -> "DeviceSparse":
        return self.asformat("csr", copy)

    def copy(self) -> "DeviceSparse":
        return self.asformat(self.format, copy=True)

    def astype(self, dtype: Any) -> "DeviceSparse":
        return type(self)(self, dtype=dtype, copy=True)

    def __getitem__(self, index: Any) -> "DeviceSparse":
        matrix = object.__new__(type(self))
        matrix._adopt(self._as_scipy()[unwrap(index)])
        return matrix

    def sum(self, axis: int) -> DeviceArray:
        return DeviceArray(np.asarray(self._as_scipy().sum(axis)), self._memory)

    def toarray(self) -> DeviceArray:
        return DeviceArray(self._as_scipy().toarray(), self._memory)

    @property
    def has_canonical_format(self) -> bool:
        return self._as_scipy().has_canonical_format

    def sum_duplicates(self) -> None:
        matrix = self._as_scipy()
        if not matrix.has_canonical_format:
            matrix.sum_duplicates()
            self._adopt(matrix)

    def get(self) -> Any:
        self._memory.count_download(self._nbytes())
        return self._as_scipy()

    def _parts(self) -> tuple[str, ...]:
        return ("data", "row", "col") if self.format == "coo" else ("data", "indices", "indptr")

    def _nbytes(self) -> int:
        return sum(getattr(self, part).nbytes for part in self._parts())

    def _adopt(self, matrix: Any) -> None:
        """Take over the arrays of a SciPy matrix that nothing else refers to."""
        self.shape = matrix.shape
        for part in self._parts():
            setattr(self, part, DeviceArray(getattr(matrix, part), self._memory))

    def _as_scipy(self) -> Any:
        """A copy."""
        data, *indices = (getattr(self, part)._storage.copy() for part in self._parts())
        arrays = (data, tuple(indices)) if self.format == "coo" else (data, *indices)
        return getattr(scipy.sparse, type(self).__name__)(arrays, shape=self.shape)

    def _assemble(self, data: Any, indices: Any, indptr: Any, shape: Any, copy: bool) -> None:
        for part in (data, indices, indptr):
            if not isinstance(part, DeviceArray) or part.ndim != 1:
                raise ValueError("data, indices, and indptr must be 1-D cupy arrays")
        self.shape = (int(shape[0]), int(shape[1]))
        major = self.shape[0 if self.format == "csr" else 1]
        if len(indptr) != major + 1:
            raise ValueError(f"index pointer size ({len(indptr)}) should be ({major + 1})")
        if len(data) != len(indices):
            raise ValueError("indices and data should have the same size")
        first, nnz = int(indptr[0]), int(indptr[-1])
        if first != 0 or nnz > len(data):
            raise ValueError("index pointer should start with 0 and end within the data")
        # The matrix classes narrow indices that fit; the array classes keep the wider type given.
        stays_wide = self._flavour == "array" and np.int64 in (indices.dtype, indptr.dtype)
        index_dtype = np.int64 if stays_wide or max(*self.shape, nnz) >= 2**31 else np.int32
        self.data = data[:nnz].astype(data.dtype, copy=copy)
        self.indices = indices[:nnz].astype(index_dtype, copy=copy)
        self.indptr = indptr.astype(index_dtype, copy=copy)
