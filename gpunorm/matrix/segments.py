"""Sums over groups of rows, cut into segments so that even one group occupies a whole device."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpunorm.base.slices import offsets_of, slices_of
from gpunorm.device import Array, Device
from gpunorm.matrix import _cpu, _cuda


@dataclass(frozen=True)
class Segments:
    """Segment s is the rows from `offsets[s]` up to `offsets[s + 1]`, of the group `groups[s]`."""

    offsets: np.ndarray
    groups: np.ndarray


def sums_by_group(
    device: Device,
    offsets: np.ndarray,
    shape: tuple[int, ...],
    add_up: Callable[[np.ndarray, Array], None],
) -> Array:
    """Groups x `shape`, where group g is the rows from `offsets[g]` up to `offsets[g + 1]`.

    `add_up(offsets, sums)` does the same for some segments, into zeroed sums. How a group is cut
    and added depends on its length alone, and so does the rounding.
    """
    kernels = device.kernels(_cpu, _cuda)
    segments = _cut(offsets, kernels.ROWS_PER_SEGMENT, kernels.MOST_SEGMENTS)
    totals = device.xp.zeros((len(offsets) - 1, *shape))
    for part in slices_of(len(segments.groups), device.chunk_bytes() // (2 * totals[0].nbytes)):
        sums = device.xp.zeros((part.stop - part.start, *shape))
        add_up(segments.offsets[part.start : part.stop + 1], sums)
        kernels.add_segments(device, sums, segments.groups[part], totals)
        del sums  # so that the next part can take its memory
    return totals


def _cut(offsets: np.ndarray, rows_per_segment: int, most_per_group: int) -> Segments:
    lengths = np.diff(offsets)
    in_group = np.minimum(-(-lengths // rows_per_segment), most_per_group)
    groups = np.repeat(np.arange(len(lengths)), in_group)
    index = np.arange(len(groups)) - offsets_of(in_group)[groups]
    starts = offsets[groups] + index * lengths[groups] // in_group[groups]
    return Segments(np.append(starts, offsets[-1]).astype(np.int64), groups)
