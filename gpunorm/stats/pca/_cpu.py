"""The products and the leading eigenpairs of PCA in host memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
import scipy.linalg
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from scipy.sparse.linalg import LinearOperator, eigsh

from gpunorm.device import Array, Device, single_threaded_blas, slices_of
from gpunorm.device.jit import inlined_kernel, inner_kernel, kernel
from gpunorm.device.simd import CACHE_LINE, Emitter, written_by
from gpunorm.matrix import Chunk, SparseTransform
from gpunorm.matrix.rows import RowArrays
from gpunorm.stats.moments import by_batch

# Lanczos beats a full reduction when the matrix is this many times larger than the wanted part.
LANCZOS_FROM = 12
TOLERANCE = 1e-6
# Products in float32 resolve eigenvalues down to this share of the largest.
SMALLEST_IN_FLOAT32 = 1e-4
# A panel's row is summed in registers, and a whole panel stays in the nearest caches.
LANES, PANEL_HEIGHT = 64, 192
MOST_SLOTS, WORD = 32, 32
# A sparse transform is cut into blocks of rows and strips of columns. A strip's part of the vectors
# stays in the L2 cache, however many peaks there are. Short sums keep float32's rounding small.
BLOCK_HEIGHT, STRIP_WIDTH, BLOCKS_PER_SUM, WIDEST_WITHOUT_STRIPS = 512, 1024, 16, 5000


def leading_eigenpairs(
    device: Device, matrix: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A positive semi-definite matrix's largest eigenvalues, descending, and their vectors."""
    if len(matrix) >= max(LANCZOS_FROM * count, 500):
        values, vectors = _lanczos(matrix, count, rng, np.float32)  # it is bound by memory
        if values[0] < SMALLEST_IN_FLOAT32 * values[-1]:
            values, vectors = _lanczos(matrix, count, rng, np.float64)
        # From one starting vector, Lanczos can miss copies of a repeated eigenvalue.
        if (np.diff(values) > TOLERANCE * values[1:]).all():
            return values[::-1], vectors[:, ::-1]
    return leading_by_reduction(matrix, count)


def leading_by_reduction(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The same by LAPACK, which reduces the whole matrix. It reads only the lower triangle."""
    wanted = max(len(matrix) - count, 0), len(matrix) - 1
    with single_threaded_blas():  # so that rounding does not depend on the number of threads
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=wanted)
    return values[::-1], vectors[:, ::-1]


@single_threaded_blas()
def _lanczos(
    matrix: np.ndarray, count: int, rng: np.random.Generator, precision: type
) -> tuple[np.ndarray, np.ndarray]:
    # ARPACK's test is relative, and could never pass for an eigenvalue of 0.
    shift, start = matrix.trace() / len(matrix) or 1.0, rng.standard_normal(len(matrix))
    symv = scipy.linalg.get_blas_funcs("symv", dtype=precision)
    times = partial(symv, 1.0, np.asarray(matrix, precision).T)
    shifted = LinearOperator(matrix.shape, lambda x: times(x) + shift * x, dtype=float)
    values, vectors = eigsh(shifted, count, which="LA", v0=start, tol=TOLERANCE / 10)
    return values - shift, vectors


class Gram:
    """Adds up tile.T @ tile. Tiles are put in the slots side by side, and then added together.

    This is the hot spot of PCA on the CPU. Each non-zero is multiplied only with the columns to its
    left. With the densest columns first, droplet data takes about a fifth of the multiplications of
    BLAS's `syrk`. The threads share out strips of the result, so their number changes no rounding.
    """

    tile_height = PANEL_HEIGHT

    def __init__(self, device: Device, width: int) -> None:
        self._device = device
        self.n_slots = min(4 * numba.get_num_threads(), MOST_SLOTS)
        self._strips = aligned_zeros((-(-width // LANES), width, LANES))
        self._panels = aligned_zeros((len(self._strips), PANEL_HEIGHT, LANES))
        self._tiles: dict[int, Array] = {}
        # Each tile's non-zeros, by column.
        self._lists = (
            np.empty((self.n_slots, width + 1), np.int64),
            np.empty((self.n_slots, PANEL_HEIGHT * width), np.uint16),
            np.empty((self.n_slots, PANEL_HEIGHT * width), np.float32),
        )

    def put(self, slot: int, tile: Array) -> None:
        self._tiles[slot] = tile
        _list_non_zeros(tile, *(part[slot] for part in self._lists))

    def add(self, n_slots: int) -> None:
        slots = [(self._tiles[n], *(part[n] for part in self._lists)) for n in range(n_slots)]

        def add_strip(index: int) -> None:
            """A strip stays in the L2 cache from one tile to the next."""
            for arrays in slots:
                _add_tile(*arrays, self._panels[index], self._strips[index], index * LANES)

        self._device.map(add_strip, range(len(self._strips)))

    def write(self, out: Array) -> None:
        """Writes the sum on and below the diagonal. What lies above is not meaningful."""

        def write_strip(first: int) -> None:
            strip = self._strips[first // LANES]
            out[first:, first : first + LANES] = strip[first:, : len(out) - first]

        self._device.map(write_strip, range(0, len(out), LANES))


def batch_products(
    device: Device, terms: np.ndarray, tile: np.ndarray, batches: np.ndarray, n_batches: int
) -> list[tuple[slice, np.ndarray, np.ndarray]]:
    """For each batch of sorted rows: its slice of batches x terms, terms' tile and terms' terms."""
    n_terms, narrow = terms.shape[1], terms.astype(np.float32)
    runs = by_batch(device, batches)[1] if n_batches > 1 else [(0, slice(None))]
    return [
        (slice(b * n_terms, (b + 1) * n_terms), narrow[r].T @ tile[r], terms[r].T @ terms[r])
        for b, r in runs
    ]


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Zeros in float32 that start on a cache line, so that no vector straddles two."""
    n_bytes = 4 * math.prod(shape)
    room = np.zeros(n_bytes + CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % CACHE_LINE :][:n_bytes].view(np.float32).reshape(shape)


@kernel
def _list_non_zeros(tile: Array, bounds: Array, places: Array, weights: Array) -> None:
    """Lists the non-zeros column by column, and their rows."""
    n_rows, width = tile.shape
    masks = np.zeros((PANEL_HEIGHT // WORD, width), np.uint32)
    for row in range(n_rows):
        values, words, bit = tile[row], masks[row // WORD], np.uint32(1 << (row % WORD))
        for column in range(width):
            words[column] |= bit if values[column] != np.float32(0) else np.uint32(0)
    n_listed = np.uint64(0)
    for column in range(width):
        bounds[column] = n_listed
        for word in range(len(masks)):
            mask = np.uint64(masks[word, column])
            while mask:
                row = np.uint64(word * WORD) + trailing_zeros(mask)
                value = tile[row, column]
                places[n_listed], weights[n_listed] = row, value
                n_listed += np.uint64(1)
                mask &= mask - np.uint64(1)
    bounds[width] = n_listed


@inlined_kernel
def _copy_lanes(source: Array, target: Array) -> None:
    for lane in range(min(len(source), LANES)):
        target[lane] = source[lane]


@inner_kernel
def _add_tile(
    tile: Array,
    bounds: Array,
    places: Array,
    weights: Array,
    panel: Array,
    strip: Array,
    first: int,
) -> None:
    for row in range(len(tile)):
        _copy_lanes(tile[row, first:], panel[row])
    for column in range(first, tile.shape[1]):
        _combine(strip[column], panel, places, weights, bounds[column], bounds[column + 1], False)


class _Block(NamedTuple):
    """The entries of some rows, by strip and then by row."""

    values: Array
    #: Their columns within the strip.
    places: Array
    #: Strips x (rows + 1): where each row's entries start. A first strip has the unused genes.
    bounds: Array


def projected(vectors: Array, origin: Array, chunk: Chunk) -> Array:
    """values @ vectors - origin, in float32."""
    assert isinstance(chunk.transform, SparseTransform)
    if len(vectors) > WIDEST_WITHOUT_STRIPS or not chunk.transform.is_local:
        return np.concatenate(_map_blocks(lambda block, _: _times(block, vectors), chunk)) - origin
    columns, width = chunk.transform.columns, vectors.shape[1]
    panels = aligned_zeros((-(-width // LANES), len(vectors), LANES))
    for panel, first in zip(panels, range(0, width, LANES), strict=True):
        panel[:, : width - first] = vectors[:, first : first + LANES]

    def of_block(cells: slice) -> Array:
        rows = chunk[cells].entries()
        scores = np.zeros((len(rows), len(panels), LANES), np.float32)
        _add_rows_times(rows.numba_arrays, columns, panels, scores)
        return scores.reshape(len(rows), -1)[:, :width] - origin

    return np.concatenate(chunk.rows.device.map(of_block, slices_of(len(chunk.rows), BLOCK_HEIGHT)))


@kernel
def _add_rows_times(rows: RowArrays, columns: Array, panels: Array, scores: Array) -> None:
    places = np.empty(panels.shape[1], np.uint16)
    for row in range(len(scores)):
        entries = slice(rows.starts[row], rows.ends[row])
        genes, values = rows.genes[entries], rows.values[entries]
        for index in range(len(genes)):
            places[index] = columns[genes[index]]
        for index in range(len(panels)):
            _combine(scores[row, index], panels[index], places, values, 0, len(genes), False)


def scatter_times(vectors: Array, origin: Array, chunk: Chunk, weights: Array, out: Array) -> None:
    """Adds values' @ (weights * projected) to `out`. The threads share out its strips."""

    def with_scores(block: _Block, cells: slice) -> tuple[_Block, Array]:
        return block, (_times(block, vectors) - origin) * weights[cells, None]

    def add_strip(strip: int) -> None:
        target, line = out[strip * STRIP_WIDTH :][:STRIP_WIDTH], np.zeros(LANES, np.float32)
        for lanes in slices_of(out.shape[1], LANES):
            for some in slices_of(len(blocks), BLOCKS_PER_SUM):
                sums = aligned_zeros((len(target), LANES))
                for block, scores in blocks[some]:
                    _add_transposed(block, strip, scores, lanes.start, line, sums)
                target[:, lanes] += sums[:, : lanes.stop - lanes.start]

    blocks = _map_blocks(with_scores, chunk)
    chunk.rows.device.map(add_strip, range(-(-len(out) // STRIP_WIDTH)))


def _map_blocks(function: Callable[[_Block, slice], Any], chunk: Chunk) -> list[Any]:
    transform = chunk.transform
    assert isinstance(transform, SparseTransform)
    rows = transform.rewritten(chunk.rows, chunk.per_cell, np.float32)

    def of_block(cells: slice) -> Any:
        own = rows[cells]
        n_entries, n_strips = (own.ends - own.starts).sum(), -(-transform.width // STRIP_WIDTH)
        bounds = np.empty((n_strips + 1, len(own) + 1), np.int64)
        block = _Block(np.empty(n_entries, np.float32), np.empty(n_entries, np.uint16), bounds)
        _sort_into_strips(own.numba_arrays, transform.columns, block)
        return function(block, cells)

    return rows.device.map(of_block, slices_of(len(rows), BLOCK_HEIGHT))


@kernel
def _sort_into_strips(rows: RowArrays, columns: Array, block: _Block) -> None:
    (values, places, bounds), width = block, np.uint32(STRIP_WIDTH)
    cursors, n_before = np.zeros((bounds.shape[1], len(bounds)), np.uint32), 0
    for row in range(len(rows.starts)):
        own = cursors[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            own[np.uint32(columns[rows.genes[entry]] + width) // width] += np.uint32(1)
    for strip in range(len(bounds)):
        for row in range(len(cursors)):
            bounds[strip, row], n_before = n_before, n_before + cursors[row, strip]
            cursors[row, strip] = bounds[strip, row]
    for row in range(len(rows.starts)):
        own = cursors[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            column = np.uint32(columns[rows.genes[entry]] + width)
            at = own[column // width]
            own[column // width] = at + np.uint32(1)
            values[at], places[at] = rows.values[entry], column % width


def _times(block: _Block, vectors: Array) -> Array:
    n_rows, panel = block.bounds.shape[1] - 1, aligned_zeros((STRIP_WIDTH, LANES))
    parts = [aligned_zeros((n_rows, LANES)) for _ in range(0, vectors.shape[1], LANES)]
    for index, scores in enumerate(parts):
        _add_times(block, vectors, index * LANES, panel, scores)
    return np.hstack(parts)[:, : vectors.shape[1]]


@inner_kernel
def _add_times(block: _Block, vectors: Array, first: int, panel: Array, scores: Array) -> None:
    for strip in range(len(block.bounds) - 1):
        own, bounds = vectors[strip * STRIP_WIDTH :][:STRIP_WIDTH], block.bounds[strip + 1]
        for column in range(len(own)):
            _copy_lanes(own[column, first:], panel[column])
        for row in range(len(scores)):
            start, end = bounds[row], bounds[row + 1]
            _combine(scores[row], panel, block.places, block.values, start, end, False)


@inner_kernel
def _add_transposed(
    block: _Block, strip: int, scores: Array, first: int, line: Array, sums: Array
) -> None:
    bounds = block.bounds[strip + 1]
    for row in range(len(scores)):
        _copy_lanes(scores[row, first:], line)
        _combine(line, sums, block.places, block.values, bounds[row], bounds[row + 1], True)


@intrinsic(prefer_literal=True)
def _combine(
    _: Any, line: Any, table: Any, places: Any, values: Any, start: Any, end: Any, back: Any
) -> Any:
    """line += sum(values[k] * table[places[k]]); or with `back`, those rows += values[k] * line."""
    vector, index = ir.VectorType(ir.FloatType(), LANES), types.int64

    def write(emit: Emitter, builder: Any, *arguments: Any) -> None:
        start, end = arguments[4:6]
        total = cgutils.alloca_once_value(builder, given := emit.load(0, end.type(0), vector))
        with cgutils.for_range(builder, end, start=start) as loop:
            place = builder.zext(emit.load(2, loop.index, ir.IntType(16)), end.type)
            value = emit.load(3, loop.index, vector.element)
            row = builder.mul(place, end.type(LANES))
            if back.literal_value:
                emit.add_product(emit.pointer(1, row, vector), value, given)
            else:
                emit.add_product(total, value, emit.load(1, row, vector))
        if not back.literal_value:
            emit.store(builder.load(total), 0, end.type(0))

    return types.void(line, table, places, values, index, index, back), written_by(write)
