"""Finds the sparse and the low-rank part of a view whose transform does not know them.

A sample of the cells tells which columns are sparse. It affects speed and rounding alone.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.matrix import View
from gpunorm.matrix.sampling import map_sample, spread_cells
from gpunorm.matrix.transform import Split
from gpunorm.stats.affine import Affine, shifted

CELLS_PER_BASIS = 65_536


def with_split(view: View) -> tuple[View, Split]:
    """The view, with what further arrays the split needs for its cells; and the split."""
    device, transform = view.device, view.transform
    if split := transform.split(device, view.per_cell):
        return view, split
    if isinstance(transform, Affine):
        # A limit applies to the sum of both parts, which the sparse one cannot see.
        is_linear = np.isinf(device.to_host(transform.limits)).all()
        if is_linear and (split := transform.inner.split(device, view.per_cell[:-2])):
            return _over_split(view, transform, split)
        shares = (_sample(View(view.matrix, transform.inner, view.per_cell[:-2])) != 0).mean(axis=0)
        order = np.argsort(-shares, kind="stable")
        # In a column with few zeros, the two parts would cancel in float32.
        is_split = shares[order] < 0.5
        sparse = replace(transform.taking(device, order), n_split=int(is_split.sum()))
        coefficients = sparse.coefficients * sparse.scales[:, None] * device.asarray(is_split)
        return view, Split(sparse, order, coefficients, _own_terms)
    # Where most cells have one value, as zeros have after scaling, that is the median.
    sample = _sample(view)
    medians = np.partition(sample, len(sample) // 2, axis=0)[len(sample) // 2]
    order = np.argsort((sample == medians).sum(axis=0), kind="stable")
    offsets = medians[None, None, order].astype(np.float64)
    sparse_part = shifted(view.taking(order), -offsets)
    return sparse_part, Split(sparse_part.transform, order, device.asarray(offsets), _own_terms)


def _over_split(view: View, outer: Affine, inner: Split) -> tuple[View, Split]:
    """The shifts join the low-rank part, whose batches are the pairs of batch and group in use."""
    device, xp, (*own, terms, groups) = view.device, view.device.xp, view.per_cell
    assert inner.basis is not None
    assert inner.coefficients is not None
    batches = [
        device.to_host(inner.basis(device, *(device.asarray(each[part]) for each in own))[1])
        for part in slices_of(view.shape[0], CELLS_PER_BASIS)
    ]
    codes = np.concatenate(batches).astype(np.int64) * len(outer.scales) + groups
    pairs, codes = np.unique(codes, return_inverse=True)
    batch, group = map(device.asarray, np.divmod(pairs, len(outer.scales)))

    outer, low_rank = outer.taking(device, inner.order), inner.coefficients[batch]
    shifts, scales, limits = outer.coefficients[group], outer.scales[group], outer.limits[group]
    coefficients = xp.concatenate([low_rank[:, :-1], shifts], axis=1)
    coefficients[:, -1] += low_rank[:, -1]
    sparse = Affine(inner.sparse, shifts, scales, limits, n_split=outer.width)
    basis = partial(_both_terms, inner.basis)
    split = Split(sparse, inner.order, coefficients * scales[:, None], basis)
    return View(view.matrix, sparse, (*own, terms, codes.astype(np.int32))), split


def _both_terms(inner: Callable[..., Any], device: Device, *per_cell: Array) -> tuple[Array, Array]:
    *own, terms, pairs = per_cell
    return device.xp.concatenate([inner(device, *own)[0][:, :-1], terms], axis=1), pairs


def _own_terms(device: Device, *per_cell: Array) -> tuple[Array, Array]:
    return per_cell[-2], per_cell[-1]


def _sample(view: View) -> np.ndarray:
    on_host = view.on_rows(lambda chunk: chunk.rows.device.to_host(chunk.tile()))
    return np.concatenate(
        map_sample(view.matrix, spread_cells(view.shape[0]), on_host, *view.per_cell)
    )
