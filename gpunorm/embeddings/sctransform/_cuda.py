"""Launches kernels/sctransform.cu and kernels/sctransform_fits.cu."""

from functools import partial
from typing import Any

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.embeddings.sctransform._cpu import Layout, Parameters, Summaries
from gpunorm.matrix import Rows
from gpunorm.matrix._cuda import for_dense_rows, for_segments

FILE, THREADS = "sctransform.cu", 64
WARPS_PER_BLOCK = 4


def survey_sums(rows: Rows, weights: Array, offsets: np.ndarray, sums: Array) -> None:
    for_segments(FILE, "survey_sums", rows, weights, offsets, sums)


def residual_sums(
    rows: Rows, cells: Array, model: Parameters, tight: float, offsets: np.ndarray, sums: Array
) -> None:
    narrow = _in(np.float64 if rows.values.dtype == np.float64 else np.float32, model)
    for_segments(FILE, "residual_sums", rows, cells, offsets, model, narrow, tight, sums)


def zero_sums(
    device: Device, sizes: Array, weights: Array, model: Parameters, tight: float, out: Array
) -> None:
    arguments = sizes, weights, len(sizes), model, tight, len(out), out
    device.launch(FILE, "zero_sums", *arguments, blocks=-(-len(out) // THREADS), threads=THREADS)


def pearson_rows(
    rows: Rows, of_cells: tuple[Array, ...], model: Parameters, layout: Layout, out: Array
) -> None:
    layout = layout._replace(centres=layout.centres.astype(out.dtype, copy=False))
    arguments = *of_cells, model, _in(out.dtype, model), layout
    for_dense_rows(FILE, "pearson_rows", rows, *arguments, out=out)


def _in(precision: Any, model: Parameters) -> Parameters:
    return Parameters(*(each.astype(precision, copy=False) for each in model))


def _for_genes(kernel: str, device: Device, genes: Summaries, *arrays: Array) -> None:
    blocks, threads = -(-genes.n_genes // WARPS_PER_BLOCK), 32 * WARPS_PER_BLOCK
    device.launch("sctransform_fits.cu", kernel, genes, *arrays, blocks=blocks, threads=threads)


fit_intercepts = partial(_for_genes, "fit_intercepts")
fit_dispersions = partial(_for_genes, "fit_dispersions")
