"""Finds the source for a matrix, and checks that it holds counts."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.progress import step
from gpunorm.device import Device, DeviceLike, device_holding, resolve_device
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.checks.counts import (
    Check,
    Survey,
    check_counts,
    check_finite,
    check_structure,
    survey_of_genes,
)
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.disk.files import is_on_disk
from gpunorm.matrix.disk.source import DiskSource, PackedMatrix
from gpunorm.matrix.memory import DenseSource, FullSource, SparseSource
from gpunorm.matrix.rows import NEGATIVE, Rows, value_dtype
from gpunorm.matrix.source import Matrix, RowMatrix, Source


@step("Checking the counts")
def as_counts(
    X: Matrix | Counts,
    device: DeviceLike = "auto",
    check: Check = check_counts,
    genes: np.ndarray | None = None,
) -> Counts:
    """Check that X holds counts, in the masked `genes` if given, and wrap it for the device."""
    if isinstance(X, Counts):
        return X if genes is None else X.restricted_to(genes)
    source = as_source(X, resolve_device(device))
    source.prepare_for_passes()
    known, kind = X.surveys if isinstance(X, PackedMatrix) else {}, source.device.kind
    survey = known[kind] = known.get(kind) or _survey(source)
    check_structure(survey)
    if survey.may_have_duplicates:
        source.add_up_duplicates()
        survey = _survey(source)
    counts = Counts(source, np.ones(source.shape[1], bool), survey.totals)
    if genes is not None and not genes.all():
        check_finite(survey)  # even a weight of 0 would not keep NaN out of the sums
        counts = replace(counts.restricted_to(genes), has_negatives=bool(survey.found & NEGATIVE))
        survey = survey_of_genes(counts, survey)
    check(counts, survey)
    return counts


def may_have_duplicates(source: Source) -> bool:
    """Whether a row may hold a gene twice. Indices out of range are an error."""
    index_flags = source.device.kernels(_cpu, _cuda).index_flags
    flags = RowMatrix(source).stack(index_flags)
    check_structure(survey := Survey(np.zeros(len(flags)), flags))
    return survey.may_have_duplicates


def as_source(X: Matrix, device: Device, keep_zeros: bool = False) -> Source:
    """The source for a matrix in any storage. With `keep_zeros`, dense rows hold every entry."""
    if isinstance(X, getattr(sys.modules.get("dask.array"), "Array", ())):
        from gpunorm.matrix.dask.blocks import checked_with_known_shape
        from gpunorm.matrix.dask.source import DaskSource

        X = checked_with_known_shape(X)
        _check_shape_and_type(X)
        return DaskSource(X, device, partial(as_source, keep_zeros=keep_zeros))
    home = device_holding(X, device)
    is_sparse, on_disk = home.sparse.issparse(X), is_on_disk(X)
    if not (is_sparse or on_disk) and home.kind == "cpu":
        X = _as_host_array(X)
    _check_shape_and_type(X)
    if on_disk:
        return DiskSource(X, home, device, keep_zeros)
    kind = SparseSource if is_sparse else FullSource if keep_zeros else DenseSource
    return kind(X, home, device)


def _check_shape_and_type(X: Matrix) -> None:
    if len(X.shape) != 2 or 0 in X.shape:
        raise InputError(
            f"The counts must be a cells x genes matrix with at least one of each, not of shape "
            f"{X.shape}."
        )
    if X.dtype.kind not in "biuf":
        raise InputError(f"The counts must be integers or floats, not {X.dtype}.")


def _as_host_array(X: Any) -> np.ndarray:
    if hasattr(X, "obs"):
        raise InputError("This function takes a matrix. For an AnnData, use gpunorm.pp.")
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        raise InputError("The counts have masked entries. Fill them, or drop their cells or genes.")
    # Anything else might be lazy or on disk, and converting it would densify it whole.
    if not (isinstance(X, np.ndarray | list | tuple) or hasattr(X, "to_numpy")):
        raise InputError(
            "The counts must be a NumPy, SciPy, CuPy or Dask matrix, or one in an h5ad file or a "
            f"zarr store; not {type(X).__name__}."
        )
    nullable = hasattr(X, "columns") and all(dtype.kind in "biuf" for dtype in X.dtypes)
    array = np.asarray(X)
    return X.to_numpy(np.float64, na_value=np.nan) if nullable and array.dtype == object else array


def _survey(source: Source) -> Survey:
    parts = source.map(survey_on_host, ())
    return Survey(*map(np.concatenate, zip(*parts, strict=True)))


def survey_on_host(rows: Rows) -> list[np.ndarray]:
    return list(map(rows.device.to_host, rows.device.kernels(_cpu, _cuda).survey_rows(rows)))


def as_matrix(X: Matrix, device: DeviceLike, integers_as: Any = np.float32) -> RowMatrix:
    """Opens a matrix of any values, and checks only its structure. Dense rows keep their zeros."""
    source = as_source(X, resolve_device(device), keep_zeros=True)
    is_sparse = hasattr(X, "format")
    # Each block of a Dask array is looked at when it is computed.
    if hasattr(X, "dask") or (is_sparse and may_have_duplicates(source)):
        source.add_up_duplicates()
    if getattr(X, "dtype", np.dtype(float)).kind != "f":
        source.float_dtype = np.dtype(integers_as)
    return RowMatrix(source)


class _WholeRows(FullSource):
    """Dense rows without `genes`, since listing those takes longer than adding up the values."""

    def row_bytes(self) -> np.ndarray:
        return np.full(self.shape[0], value_dtype(self._matrix.dtype).itemsize * self.shape[1])

    def read(self, cells: slice | np.ndarray) -> Rows:
        as_is = _is_read_as_it_is(self._matrix.dtype, self)
        block = self.device.asarray(self._matrix[cells]) if as_is else self._block(cells)
        n_genes = self.shape[1]
        offsets = self.device.xp.arange(len(block) + 1, dtype=np.int64) * n_genes
        return Rows.of(self.device, n_genes, block.ravel(), self._genes, offsets)


class _SparseRows(SparseSource):
    def _use(self, csr: Any, offsets: np.ndarray | None = None) -> None:
        super()._use(csr, offsets)
        if _is_read_as_it_is(csr.dtype, self):
            self._dtype = csr.dtype

    def add_up_duplicates(self) -> None:
        self._dtype = value_dtype(self._dtype)  # or the sums could overflow
        super().add_up_duplicates()


def _is_read_as_it_is(dtype: np.dtype, source: Source) -> bool:
    """Numba compiles for any integer, and converting one takes longer than the pass."""
    return dtype.kind in "iu" and dtype.isnative and source.home.kind == source.device.kind == "cpu"


def for_one_pass(X: Matrix, device: Device) -> Source:
    """Opens a matrix for work that reads it once, and that checks the indices as it goes.

    Rows may hold a gene twice, or one out of range. Those without `genes` hold all, in order. On
    the CPU, their values may be integers of any type.
    """
    home, on_disk = device_holding(X, device), is_on_disk(X)
    # What is not usable is refused further down.
    has_form = on_disk or home.sparse.issparse(X)
    if has_form and len(X.shape) == 2 and 0 not in X.shape and X.dtype.kind in "biuf":
        if on_disk:
            return DiskSource(X, home, device, keep_zeros=True, once=True)
        return _SparseRows(X, home, device)
    source = as_source(X, device, keep_zeros=True)
    if isinstance(source, FullSource):
        return _WholeRows(source._matrix, source.home, device)
    return source
