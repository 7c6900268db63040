"""The functions of `tile_products.py` for a sparse transform, in Numba."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.device.jit import kernel
from gpunorm.device.summing import sum_over
from gpunorm.device.vectors import repeated, vector_at
from gpunorm.matrix._cpu import for_rows
from gpunorm.matrix._cpu_gather import gather_chosen
from gpunorm.matrix.rows import RowArrays, Rows
from gpunorm.matrix.transform import SparseTransform
from gpunorm.matrix.view import Chunk
from gpunorm.stats._cpu_gram import aligned_zeros

# So many vectors are taken at a time, in registers.
LANES = 64
ROWS_PER_SUM = 4096


def projected(vectors: Array, origin: Array, chunk: Chunk) -> Array:
    rows, columns = _entries(chunk)
    out = np.empty((len(rows), vectors.shape[1]), np.float32)
    for first in range(0, vectors.shape[1], LANES):
        panel, scores = _panel(vectors, first), np.empty((len(rows), LANES), np.float32)
        for_rows(_project, rows, (scores,), columns, panel)
        out[:, first : first + LANES] = scores[:, : out.shape[1] - first]
    out -= origin
    return out


def scatter_times(vectors: Array, origin: Array, chunk: Chunk, weights: Array) -> Array:
    (rows, columns), out = _entries(chunk), np.empty(vectors.shape)

    def of_panel(panel: Array, shift: Array) -> Array:
        def term(part: slice) -> Array:
            sums = aligned_zeros(panel.shape)
            _scatter_times(rows[part].numba_arrays, weights[part], columns, panel, shift, sums)
            return sums.astype(np.float64)

        return sum_over(rows.device, term, slices_of(len(rows), ROWS_PER_SUM))

    for first in range(0, vectors.shape[1], LANES):
        found = of_panel(_panel(vectors, first), _panel(origin[None], first)[0])
        out[:, first : first + LANES] = found[:, : out.shape[1] - first]
    return out


def _entries(chunk: Chunk) -> tuple[Rows, Array]:
    assert isinstance(chunk.transform, SparseTransform)
    return chunk.transform.rewritten(
        chunk.rows, chunk.per_cell, np.float32
    ), chunk.transform.columns


def _panel(vectors: Array, first: int) -> Array:
    part, panel = vectors[:, first : first + LANES], aligned_zeros((len(vectors), LANES))
    panel[:, : part.shape[1]] = part
    return panel


@kernel
def _project(rows: RowArrays, scores: Array, columns: Array, panel: Array) -> None:
    found, places = np.empty(len(panel) + 1, np.float32), np.empty(len(panel) + 1, np.uint32)
    for row in range(len(rows.starts)):
        n_found = gather_chosen(rows, row, columns, found, places)
        _combine(scores[row], panel, places, found, n_found, False)


@kernel
def _scatter_times(
    rows: RowArrays, weights: Array, columns: Array, panel: Array, origin: Array, sums: Array
) -> None:
    found, places = np.empty(len(panel) + 1, np.float32), np.empty(len(panel) + 1, np.uint32)
    scores = np.empty(LANES, np.float32)
    for row in range(len(rows.starts)):
        n_found = gather_chosen(rows, row, columns, found, places)
        _combine(scores, panel, places, found, n_found, False)
        for lane in range(LANES):
            scores[lane] = (scores[lane] - origin[lane]) * weights[row]
        _combine(scores, sums, places, found, n_found, True)


@intrinsic(prefer_literal=True)
def _combine(
    typing_context: Any, line: Any, table: Any, places: Any, values: Any, count: Any, back: Any
) -> Any:
    """line = sum(values[k] * table[places[k]]); or with `back`, those rows += values[k] * line."""
    vector, number = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def pointer(argument: int, position: Any, kind: Any) -> Any:
            array = signature.args[argument], arguments[argument]
            return vector_at(context, builder, *array, position, kind)

        own = pointer(0, number(0), vector)
        given, total = builder.load(own, align=4), cgutils.alloca_once(builder, vector)
        builder.store(ir.Constant(vector, None), total)
        with cgutils.for_range(builder, arguments[4]) as loop:
            place = builder.zext(builder.load(pointer(2, loop.index, ir.IntType(32))), number)
            value = repeated(builder, builder.load(pointer(3, loop.index, ir.FloatType())), vector)
            row = pointer(1, builder.mul(place, number(LANES)), vector)
            factor, target = (
                (given, row) if back.literal_value else (builder.load(row, align=4), total)
            )
            product = builder.fmul(factor, value, flags=["contract"])
            added = builder.fadd(builder.load(target, align=4), product, flags=["contract"])
            builder.store(added, target, align=4)
        if not back.literal_value:
            builder.store(builder.load(total), own, align=4)

    return types.void(line, table, places, values, types.int64, back), generate
