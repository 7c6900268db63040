"""Puts the groups on one scale, by the median ratio of each one's profile to a reference."""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from gpunorm.batching import slices_of
from gpunorm.device import Array, Device

BYTES_PER_ENTRY = 64
# The median of smaller counts lies far below their mean, which would lower shallow batches.
LEAST_EXPECTED_COUNT = 5
# A median over fewer genes is less sure than the ratio of the totals.
LEAST_GENES = 100
# Two profiles have no genes in common, as with two species, where the median is this many times
# from the ratio of the totals, and this share of the genes is as far on the other side.
FAR, OPPOSED_SHARE = 8, 0.1


def group_levels(
    device: Device, profiles: scipy.sparse.csr_array, reference: int | None, min_mean: float
) -> np.ndarray:
    """The default reference is the first of the profiles with the most non-zero genes."""
    if reference is None:
        reference = int(np.argmax(np.diff(profiles.indptr)))
    target = device.asarray(profiles[reference : reference + 1].toarray())

    def levels(groups: slice) -> np.ndarray:
        block = device.asarray(profiles[groups].toarray())
        totals, target_total = block.sum(axis=1, keepdims=True), target.sum()
        average = (block / totals + target / target_total) / 2 * (totals + target_total) / 2
        return _median_ratios(device, block, target, average >= min_mean)

    return _in_blocks(device, levels, profiles)


def levels_through_clusters(
    device: Device,
    profiles: scipy.sparse.csr_array,
    sizes: np.ndarray,
    clusters: np.ndarray,
    reference: int | None,
    min_mean: float,
) -> np.ndarray:
    """Compares each group with its cluster's average over all batches, and those with one another.

    A small or shallow batch is thus compared only with cells of its own kind, on genes that it has
    measured well. The cluster of the group `reference` is the reference.
    """
    clusters = np.unique(clusters, return_inverse=True)[1]
    averages = average_profiles(profiles, sizes, clusters)

    def levels(groups: slice) -> np.ndarray:
        block = device.asarray(profiles[groups].toarray())
        targets = device.asarray(averages[clusters[groups]].toarray())
        group_totals = block.sum(axis=1) * device.asarray(sizes[groups])
        expected = targets * (group_totals / targets.sum(axis=1))[:, None]
        used = (targets >= min_mean) & (expected >= LEAST_EXPECTED_COUNT)
        used = used & (used.sum(axis=1, keepdims=True) >= LEAST_GENES)
        return _median_ratios(device, block, targets, used)

    reference = None if reference is None else int(clusters[reference])
    between = group_levels(device, averages, reference, min_mean)
    return _in_blocks(device, levels, profiles) * between[clusters]


def average_profiles(
    profiles: scipy.sparse.csr_array, sizes: np.ndarray, owners: np.ndarray
) -> scipy.sparse.csr_array:
    """For each owner, numbered from 0, the average over the cells of its groups."""
    weights = sizes / np.bincount(owners, sizes)[owners]
    places = np.array([owners, np.arange(len(owners))], profiles.indices.dtype)
    return scipy.sparse.csr_array((weights, tuple(places))) @ profiles


def _in_blocks(
    device: Device, levels: Callable[[slice], np.ndarray], profiles: scipy.sparse.csr_array
) -> np.ndarray:
    n_groups, n_genes = profiles.shape
    per_block = device.tile_bytes() // (BYTES_PER_ENTRY * n_genes)
    return np.concatenate(device.map(levels, slices_of(n_groups, per_block)))


def _median_ratios(device: Device, profiles: Array, targets: Array, used: Array) -> np.ndarray:
    """Over the used genes; or the ratio of the totals, where that median is 0 or infinite, or is
    set by stray counts."""
    xp = device.xp
    # Unused genes sort to the end, behind those that the target lacks.
    finite = used & (targets > 0)
    ratios = xp.sort(xp.where(finite, profiles / xp.where(finite, targets, 1.0), np.inf), axis=1)
    n_used, rows = used.sum(axis=1), xp.arange(len(profiles))
    medians = (ratios[rows, xp.maximum(n_used - 1, 0) // 2] + ratios[rows, n_used // 2]) / 2
    of_totals = profiles.sum(axis=1) / targets.sum(axis=1)
    low, high = of_totals / FAR, of_totals * FAR
    n_below = (ratios < low[:, None]).sum(axis=1)
    n_above = n_used - (ratios <= high[:, None]).sum(axis=1)
    n_opposed = (medians > high) * n_below + (medians < low) * n_above
    stray = n_opposed >= xp.maximum(OPPOSED_SHARE * n_used, LEAST_GENES)
    sound = (medians > 0) & xp.isfinite(medians) & ~stray
    return device.to_host(xp.where(sound, medians, of_totals))
