"""Deals clusters into groups of bounded size, and lays each group's cells on a ring."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.slices import offsets_of
from gpunorm.device import Device


@dataclass(frozen=True)
class Groups:
    #: The cells of one group after another, each group in ring order.
    cells: np.ndarray
    #: Group g is `cells[offsets[g]:offsets[g + 1]]`.
    offsets: np.ndarray
    #: What each group was dealt from: a cluster or, with batches, one of its `Parts`.
    parts: np.ndarray

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    def for_cells(self, per_group: np.ndarray) -> np.ndarray:
        """One value a group, repeated for each of `cells`."""
        return np.repeat(per_group, self.sizes)

    def means(self, per_cell: np.ndarray) -> np.ndarray:
        """Each group's mean, of one value for each of `cells`."""
        return np.add.reduceat(per_cell, self.offsets[:-1]) / self.sizes


def split_into_groups(
    device: Device, cells: np.ndarray, clusters: np.ndarray, scales: np.ndarray, max_size: int
) -> Groups:
    """Group `cells`, given each one's cluster number and scale."""
    xp = device.xp
    cluster_sizes = np.bincount(clusters)
    groups_in_cluster = -(-cluster_sizes // max_size)
    first_group = offsets_of(groups_in_cluster)

    # Sorting a million cells on the host would take as long as all the rest on a GPU.
    order = xp.argsort(device.asarray(clusters), kind="stable")
    cluster = device.asarray(clusters)[order]
    turn = xp.arange(len(cells)) - device.asarray(offsets_of(cluster_sizes))[cluster]
    group = device.asarray(first_group)[cluster] + turn % device.asarray(groups_in_cluster)[cluster]
    by_group_and_scale = xp.lexsort(xp.stack([device.asarray(scales)[order], group]))
    order, group = order[by_group_and_scale], group[by_group_and_scale]

    # Up the even ranks and down the odd ones, so that all neighbours have like scales.
    offsets = xp.searchsorted(group, xp.arange(int(first_group[-1]) + 1))
    start, end = offsets[group], offsets[group + 1]
    rank = xp.arange(len(cells)) - start
    ring = xp.empty_like(order)
    ring[xp.where(rank % 2 == 0, start + rank // 2, end - 1 - rank // 2)] = order
    return Groups(
        cells[device.to_host(ring)],
        device.to_host(offsets).astype(np.int64),
        np.repeat(np.arange(len(cluster_sizes)), groups_in_cluster),
    )
