"""Scaling and log(1 + x), in Numba."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpunorm.base.slices import slices_of, slices_within
from gpunorm.device import Array, Device
from gpunorm.device.elementary import log1p
from gpunorm.device.jit import kernel, reordering_kernel
from gpunorm.matrix._cpu import for_rows
from gpunorm.matrix._cpu_gather import gather_chosen
from gpunorm.matrix.rows import RowArrays, Rows

VALUES_PER_TASK = 1 << 20


def scale_rows(rows: Rows, multipliers: Array, take_log: bool, out: Array) -> None:
    for_rows(_scale_rows, rows, (multipliers,), take_log, out)


def spread_rows(rows: Rows, multipliers: Array, take_log: bool, columns: Array, out: Array) -> None:
    for_rows(_spread_rows, rows, (multipliers, out), take_log, columns)


def sum_runs(device: Device, values: Array, starts: Array, ends: Array) -> Array:
    totals = np.empty(len(starts))
    _for_runs(device, _sum_runs, values, starts, ends, totals)
    return totals


def scale_runs(
    device: Device, values: Array, starts: Array, ends: Array, multipliers: Array
) -> None:
    _for_runs(device, _scale_runs, values, starts, ends, multipliers)


def log_values(device: Device, values: Array, multiplier: float) -> None:
    parts = slices_of(len(values), VALUES_PER_TASK)
    device.map(lambda part: _log_values(values[part], multiplier), parts)


def mark_large(rows: Rows, limits: Array) -> Array:
    marks = np.zeros(rows.n_genes, np.int32)
    for_rows(_mark_large, rows, (limits,), marks)  # threads only ever write ones
    return marks


def _for_runs(device: Device, compiled: Callable[..., None], values: Array, *per_run: Any) -> None:
    parts = slices_within(per_run[1] - per_run[0], VALUES_PER_TASK)
    device.map(lambda part: compiled(values, *(array[part] for array in per_run)), parts)


@kernel
def _scale_rows(rows: RowArrays, multipliers: Array, take_log: bool, out: Array) -> None:
    for row in range(len(rows.starts)):
        multiplier = multipliers[row]
        if take_log:
            for entry in range(rows.starts[row], rows.ends[row]):
                out[entry] = log1p(rows.values[entry] * multiplier)
        else:
            for entry in range(rows.starts[row], rows.ends[row]):
                out[entry] = rows.values[entry] * multiplier


@kernel
def _spread_rows(
    rows: RowArrays, multipliers: Array, out: Array, take_log: bool, columns: Array
) -> None:
    found, places = np.empty(out.shape[1] + 1), np.empty(out.shape[1] + 1, np.uint32)
    for row in range(len(rows.starts)):
        n_found = gather_chosen(rows, row, columns, found, places)
        multiplier, line = multipliers[row], out[row]
        if take_log:
            for index in range(n_found):
                found[index] = log1p(found[index] * multiplier)
        line[:] = 0
        for index in range(n_found):
            line[places[index]] = found[index] if take_log else found[index] * multiplier


@reordering_kernel
def _sum_runs(values: Array, starts: Array, ends: Array, totals: Array) -> None:
    for row in range(len(starts)):
        run, total = values[starts[row] : ends[row]], 0.0
        for entry in range(len(run)):
            total += run[entry]
        totals[row] = total


@kernel
def _scale_runs(values: Array, starts: Array, ends: Array, multipliers: Array) -> None:
    for row in range(len(starts)):
        run, multiplier = values[starts[row] : ends[row]], multipliers[row]
        for entry in range(len(run)):
            run[entry] *= multiplier


@kernel
def _log_values(values: Array, multiplier: float) -> None:
    factor = values.dtype.type(multiplier)
    for first in range(0, len(values), 256):
        run, ordinary, nonzero = values[first : first + 256], True, False
        for entry in range(len(run)):
            ordinary &= (run[entry] > -1) & (run[entry] < np.inf)
            nonzero |= run[entry] != 0
        if not ordinary:
            for entry in range(len(run)):
                run[entry] = np.log1p(np.float64(run[entry])) * multiplier
        elif nonzero:
            for entry in range(len(run)):
                run[entry] = log1p(run[entry]) * factor


@kernel
def _mark_large(rows: RowArrays, limits: Array, marks: Array) -> None:
    for row in range(len(rows.starts)):
        limit = limits[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            if rows.values[entry] > limit:
                marks[rows.genes[entry]] = 1
