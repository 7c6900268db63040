"""Finds the sparse and the low-rank part of a view whose transform does not know them.

A sample of the cells tells which columns are sparse. It affects speed and rounding alone.
"""

from dataclasses import replace

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.matrix import View
from gpunorm.matrix.sampling import map_sample, spread_cells
from gpunorm.matrix.transform import Split
from gpunorm.stats.affine import Affine, shifted


def with_split(view: View) -> tuple[View, Split]:
    """The view, with what further arrays the split needs for its cells; and the split."""
    device, transform = view.device, view.transform
    if split := transform.split(device, view.per_cell):
        return view, split
    if isinstance(transform, Affine):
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


def _own_terms(device: Device, *per_cell: Array) -> tuple[Array, Array]:
    return per_cell[-2], per_cell[-1]


def _sample(view: View) -> np.ndarray:
    on_host = view.on_rows(lambda chunk: chunk.rows.device.to_host(chunk.tile()))
    return np.concatenate(
        map_sample(view.matrix, spread_cells(view.shape[0]), on_host, *view.per_cell)
    )
