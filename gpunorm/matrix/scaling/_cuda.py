"""Launches kernels/scaling.cu."""

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import WARPS_PER_BLOCK, for_rows


def scale_rows(rows: Rows, multipliers: Array, take_log: bool, out: Array) -> None:
    for_rows("scaling.cu", "scale_rows", rows, multipliers, take_log, out)


def spread_rows(rows: Rows, multipliers: Array, take_log: bool, columns: Array, out: Array) -> None:
    out.fill(0)
    for_rows("scaling.cu", "spread_rows", rows, multipliers, take_log, columns, out.shape[1], out)


def sum_runs(device: Device, values: Array, starts: Array, ends: Array) -> Array:
    totals = device.xp.empty(len(starts))
    _for_runs(device, "sum_runs", values, starts, ends, totals)
    return totals


def scale_runs(
    device: Device, values: Array, starts: Array, ends: Array, multipliers: Array
) -> None:
    _for_runs(device, "scale_runs", values, starts, ends, multipliers)


def log_values(device: Device, values: Array, multiplier: float) -> None:
    device.xp.log1p(values, out=values)
    if multiplier != 1:
        values *= multiplier


def mark_large(rows: Rows, limits: Array) -> Array:
    marks = rows.device.xp.zeros(rows.n_genes, np.int32)
    for_rows("scaling.cu", "mark_large", rows, limits, marks)
    return marks


def _for_runs(
    device: Device, kernel: str, values: Array, starts: Array, ends: Array, per_run: Array
) -> None:
    device.launch(
        "scaling.cu",
        kernel,
        *(values, starts, ends, len(starts), per_run),
        blocks=-(-len(starts) // WARPS_PER_BLOCK),
        threads=32 * WARPS_PER_BLOCK,
    )
