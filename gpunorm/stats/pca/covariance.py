"""The covariance of a view's columns, from the sparse and the low-rank part of its values."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from operator import iadd
from typing import Any

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array
from gpunorm.device.cpu import single_threaded_blas
from gpunorm.matrix import View
from gpunorm.matrix.counts import spread_cells
from gpunorm.matrix.view import Chunk, Split
from gpunorm.stats.pca import _cpu, _cuda
from gpunorm.stats.regression import Affine, shifted

#: Short sums keep float32's rounding small.
ROWS_PER_SUM = 32_768
CELLS_PER_BASIS = 65_536


def scatter_matrix(
    view: View, split: Split, weights: np.ndarray, cells: np.ndarray | None = None
) -> tuple[Array, Array]:
    """The weighted mean, and the weighted sum of the products of the deviations from it.

    Both are in float64 on the device, and in the split's order. They are of all cells, or these.
    """
    xp, width, total = view.device.xp, view.shape[1], float(weights[cells].sum())
    coefficients = np.zeros((1, 1, width)) if split.coefficients is None else split.coefficients
    at_nodes = view.device.asarray(coefficients)
    cells = None if cells is None or len(cells) == len(weights) else np.sort(cells)
    (n_batches, n_terms), basis = at_nodes.shape[:2], split.basis
    is_weighted = bool((weights != 1).any())

    def add_up(chunk: Chunk, roots: Array) -> Array:
        device, n_rows = chunk.rows.device, len(roots)
        terms, batches = device.xp.ones((n_rows, 1)), device.xp.zeros(n_rows, np.int32)
        if basis is not None:
            terms, batches = basis(device.xp, *chunk.per_cell)
        terms = terms * roots[:, None]
        if n_batches > 1:
            order = device.xp.argsort(batches, kind="stable")
            chunk, terms, batches = chunk[order], terms[order], batches[order]
        parts = ((chunk[p], terms[p], batches[p]) for p in slices_of(n_rows, ROWS_PER_SUM))
        return reduce(iadd, (_gram_and_cross(*part, n_batches, is_weighted) for part in parts))

    sums = replace(view, transform=split.sparse).sum(add_up, np.sqrt(weights), cells=cells)
    cross = sums[width:].astype(np.float64).reshape(n_batches, n_terms, -1)
    with_s, with_basis = cross[:, :, :width], cross[:, :, width:]
    with_z = with_basis @ at_nodes
    mean = (with_s[:, -1] + with_z[:, -1]).sum(axis=0) / total
    # Half of the symmetric S'S + Z'S + S'Z + Z'Z - n mean mean'.
    half = xp.tril(sums[:width, :width]).astype(np.float64)
    half[xp.arange(width), xp.arange(width)] *= 0.5
    left = xp.concatenate([at_nodes.reshape(-1, width), mean[None]])
    right = xp.concatenate([(with_s + with_z / 2).reshape(-1, width), -total / 2 * mean[None]])
    del sums, cross, with_s, with_basis
    half += left.T @ right
    return mean, half + half.T


@single_threaded_blas()  # once, and not for each of the many small tasks
def _gram_and_cross(
    chunk: Chunk, terms: Array, batches: Array, n_batches: int, is_weighted: bool
) -> Array:
    """S'S, in its lower triangle, and below it for each batch, terms' [S, terms].

    The rows are in batch order. Their last term is the root of their weight.
    """
    device, width, n_terms = chunk.rows.device, chunk.transform.width, terms.shape[1]
    sums = device.xp.zeros((width + n_batches * n_terms, width + n_terms), np.float32)
    kernels, roots = device.kernels(_cpu, _cuda), terms[:, -1:].astype(np.float32)
    gram = kernels.Gram(device, width)

    def put(task: tuple[int, slice]) -> list[tuple[slice, Array, Array]]:
        slot, part = task
        tile = chunk[part].tile()
        if is_weighted:
            tile *= roots[part]
        gram.put(slot, tile)
        return kernels.batch_products(device, terms[part], tile, batches[part], n_batches)

    tiles = slices_of(len(terms), gram.tile_height)
    for slab in slices_of(len(tiles), gram.n_slots):
        for places, with_s, with_basis in chain(*device.map(put, enumerate(tiles[slab]))):
            target = sums[width:][places]
            target[:, :width] += with_s
            target[:, width:] += with_basis
        gram.add(len(tiles[slab]))
    gram.write(sums[:width, :width])
    return sums


def with_split(view: View) -> tuple[View, Split]:
    """The view, with what further arrays the split needs for its cells; and the split.

    Where the transform does not know its split, a sample of the cells tells which columns are
    sparse. That affects speed and rounding alone.
    """
    transform, cells = view.transform, spread_cells(view.shape[0])
    if split := transform.split(view.per_cell):
        return view, split
    if isinstance(transform, Affine):
        inner = View(view.matrix, transform.inner, view.per_cell[:-2])
        # A limit applies to the sum of both parts, which the sparse one cannot see.
        if np.isinf(transform.limits).all() and (split := transform.inner.split(inner.per_cell)):
            return _over_split(view, transform, split)
        shares = (inner.sample(cells) != 0).mean(axis=0)
        order = np.argsort(-shares, kind="stable")
        # In a column with few zeros, the two parts would cancel in float32.
        is_split = shares[order] < 0.5
        sparse = replace(transform.taking(order), n_split=int(is_split.sum()))
        coefficients = sparse.coefficients * sparse.scales[:, None] * is_split
        return view, Split(sparse, order, coefficients, _own_terms)
    # Where most cells have one value, as zeros have after scaling, that is the median.
    sample = view.sample(cells)
    medians = np.partition(sample, len(sample) // 2, axis=0)[len(sample) // 2]
    order = np.argsort((sample == medians).sum(axis=0), kind="stable")
    offsets = medians[None, None, order].astype(np.float64)
    sparse_part = shifted(view.taking(order), -offsets)
    return sparse_part, Split(sparse_part.transform, order, offsets, _own_terms)


def _over_split(view: View, outer: Affine, inner: Split) -> tuple[View, Split]:
    """The shifts join the low-rank part, whose batches are the pairs of batch and group in use."""
    *own, terms, groups = view.per_cell
    assert inner.basis is not None
    assert inner.coefficients is not None
    parts = slices_of(view.shape[0], CELLS_PER_BASIS)
    batches = [inner.basis(np, *(each[part] for each in own))[1] for part in parts]
    codes = np.concatenate(batches).astype(np.int64) * len(outer.scales) + groups
    pairs, codes = np.unique(codes, return_inverse=True)
    batch, group = np.divmod(pairs, len(outer.scales))

    outer, low_rank = outer.taking(inner.order), inner.coefficients[batch]
    shifts, scales, limits = outer.coefficients[group], outer.scales[group], outer.limits[group]
    coefficients = np.concatenate([low_rank[:, :-1], shifts], axis=1)
    coefficients[:, -1] += low_rank[:, -1]
    sparse = Affine(inner.sparse, shifts, scales, limits, n_split=outer.width)
    basis = partial(_both_terms, inner.basis)
    split = Split(sparse, inner.order, coefficients * scales[:, None], basis)
    return View(view.matrix, sparse, (*own, terms, codes.astype(np.int32))), split


def _both_terms(inner: Callable[..., Any], xp: Any, *per_cell: Array) -> tuple[Array, Array]:
    *own, terms, pairs = per_cell
    return xp.concatenate([inner(xp, *own)[0][:, :-1], terms], axis=1), pairs


def _own_terms(xp: Any, *per_cell: Array) -> tuple[Array, Array]:
    return per_cell[-2], per_cell[-1]
