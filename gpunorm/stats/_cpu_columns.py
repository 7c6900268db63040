"""Each gene's moments, and transforms with parameters for each gene, in Numba."""

from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.device.jit import inner_kernel, kernel
from gpunorm.matrix._cpu import for_rows, for_segments
from gpunorm.matrix.rows import RowArrays, Rows


class AffineTerms(NamedTuple):
    coefficients: Array
    scales: Array
    limits: Array
    n_whole: int


def power_sums(rows: Rows, weights: Array, offsets: np.ndarray, sums: Array) -> None:
    for_segments(_power_sums, rows, weights, offsets, sums)


def capped_entries(rows: Rows, groups: Array, scales: Array, limits: Array, out: Array) -> None:
    for_rows(_capped_entries, rows, (groups,), scales, limits, out)


def affine_rows(
    device: Device, terms: Array, groups: Array, model: AffineTerms, tile: Array
) -> None:
    _affine_rows(terms, groups, model, tile)


@kernel
def _power_sums(rows: RowArrays, weights: Array, sums: Array) -> None:
    flat = sums.reshape(-1)
    for row in range(len(rows.starts)):
        weight = weights[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            at, value = np.uint64(2) * rows.genes[entry], np.float64(rows.values[entry])
            term, after = weight * value, at + np.uint64(1)
            flat[at], flat[after] = flat[at] + term, flat[after] + term * value


@kernel
def _capped_entries(
    rows: RowArrays, groups: Array, scales: Array, limits: Array, out: Array
) -> None:
    for row in range(len(rows.starts)):
        own_scales, own_limits = scales[groups[row]], limits[groups[row]]
        for entry in range(rows.starts[row], rows.ends[row]):
            gene = rows.genes[entry]
            scaled, limit = rows.values[entry] * own_scales[gene], own_limits[gene]
            out[entry] = limit if scaled > limit else scaled


@kernel
def _affine_rows(terms: Array, groups: Array, model: AffineTerms, tile: Array) -> None:
    coefficients, scales, limits, n_whole = model
    shifts = np.empty(tile.shape[1], tile.dtype)
    for row in range(len(tile)):
        group = groups[row]
        shifts[:] = 0
        for term in range(terms.shape[1]):
            _add_multiple(shifts, terms[row, term], coefficients[group, term])
        _shift_and_clip(tile[row], shifts, scales[group], limits[group], n_whole)


@inner_kernel
def _add_multiple(line: Array, multiplier: float, other: Array) -> None:
    for column in range(len(line)):
        line[column] += multiplier * other[column]


@inner_kernel
def _shift_and_clip(line: Array, shifts: Array, scales: Array, limit: float, n_whole: int) -> None:
    for column in range(len(line)):
        value, shift, scale = line[column], shifts[column], scales[column]
        whole = (value + shift) * scale
        clipped = limit if whole > limit else -limit if whole < -limit else whole
        sparse = value * scale if clipped == whole else clipped - shift * scale
        line[column] = clipped if column < n_whole else sparse
