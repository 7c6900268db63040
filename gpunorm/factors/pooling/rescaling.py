"""Puts the groups on one scale, by the median ratio of each one's profile to a reference."""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from gpunorm.base.slices import slices_of
from gpunorm.device import Array, Device
from gpunorm.factors.pooling.design import Design

BYTES_PER_ENTRY, PAIRS_PER_BLOCK = 64, 1 << 20
# The median of smaller counts lies far below their mean, which would lower shallow batches.
LEAST_EXPECTED_COUNT = 5
# A median over fewer genes is less sure than the ratio of the totals.
LEAST_GENES = 100
# Two profiles have no genes in common, as with two species, where the median is this many times
# from the ratio of the totals, and this share of the genes is as far on the other side.
FAR, OPPOSED_SHARE = 8, 0.1


def group_levels(
    design: Design, profiles: scipy.sparse.csr_array, sizes: np.ndarray, reference: int | None
) -> np.ndarray:
    """For groups of `sizes` cells. The default reference is the first of the profiles with the most
    non-zero genes.

    In a group with few counts, the genes that reach `min_mean` are those that chance has raised.
    If it is also too small for any pool, it takes its level from the group that it is most like.
    """
    device, thin = design.counts.device, are_thin(design, profiles, sizes)
    if thin.all():
        everyone = np.zeros(len(sizes), np.intp)
        average = average_profiles(profiles, sizes, everyone)
        return _levels_on_sure_genes(design, profiles, sizes, average, everyone)
    if reference is None or thin[reference]:
        reference = int(np.argmax(np.diff(profiles.indptr) * ~thin))
    target = device.asarray(profiles[reference : reference + 1].toarray())
    sound = profiles[~thin] if thin.any() else profiles

    def of_block(groups: slice) -> np.ndarray:
        block = device.asarray(sound[groups].toarray())
        totals, target_total = block.sum(axis=1, keepdims=True), target.sum()
        average = (block / totals + target / target_total) / 2 * (totals + target_total) / 2
        return _median_ratios(device, block, target, average >= design.min_mean)

    levels = np.empty(len(sizes))
    levels[~thin] = _in_blocks(device, of_block, sound)
    if thin.any():
        nearest = most_alike(profiles[thin], sound)
        ratios = _levels_on_sure_genes(design, profiles[thin], sizes[thin], sound, nearest)
        levels[thin] = ratios * levels[~thin][nearest]
    return levels


def levels_through_clusters(
    design: Design,
    profiles: scipy.sparse.csr_array,
    sizes: np.ndarray,
    clusters: np.ndarray,
    reference: int | None,
) -> np.ndarray:
    """Compares each group with its cluster's average over all batches, and those with one another.

    A small or shallow batch is thus compared only with cells of its own kind. The cluster of the
    group `reference` is the reference.
    """
    clusters = np.unique(clusters, return_inverse=True)[1]
    averages = average_profiles(profiles, sizes, clusters)
    reference = None if reference is None else int(clusters[reference])
    between = group_levels(design, averages, np.bincount(clusters, sizes), reference)
    return _levels_on_sure_genes(design, profiles, sizes, averages, clusters) * between[clusters]


def are_thin(design: Design, profiles: scipy.sparse.csr_array, sizes: np.ndarray) -> np.ndarray:
    """Whether a group is too small for any pool, and has few counts of most of its genes."""
    thin = sizes < design.pool_sizes[0]
    if thin.any():
        small = profiles[thin]
        n_genes = np.diff(small.indptr)
        counts = small.data * np.repeat(sizes[thin], n_genes)
        n_sure = np.add.reduceat(counts >= LEAST_EXPECTED_COUNT, small.indptr[:-1], dtype=np.int64)
        thin[thin] = 2 * n_sure < n_genes
    return thin


def most_alike(profiles: scipy.sparse.csr_array, others: scipy.sparse.csr_array) -> np.ndarray:
    """For each profile, the other one that is nearest by Hellinger's distance."""
    roots, norms = others.sqrt().T.tocsr(), np.sqrt(others.sum(axis=1))
    blocks = slices_of(profiles.shape[0], PAIRS_PER_BLOCK // len(norms))
    overlaps = ((profiles[block].sqrt() @ roots).toarray() / norms for block in blocks)
    # Rounding must not choose among equals.
    return np.concatenate([each.astype(np.float32).argmax(axis=1) for each in overlaps])


def _levels_on_sure_genes(
    design: Design,
    profiles: scipy.sparse.csr_array,
    sizes: np.ndarray,
    targets: scipy.sparse.csr_array,
    which: np.ndarray,
) -> np.ndarray:
    """Each profile's ratio to `targets[which]`, on the genes that it has measured well."""
    device = design.counts.device

    def of_block(groups: slice) -> np.ndarray:
        block = device.asarray(profiles[groups].toarray())
        own = device.asarray(targets[which[groups]].toarray())
        group_totals = block.sum(axis=1) * device.asarray(sizes[groups])
        expected = own * (group_totals / own.sum(axis=1))[:, None]
        used = (own >= design.min_mean) & (expected >= LEAST_EXPECTED_COUNT)
        used = used & (used.sum(axis=1, keepdims=True) >= LEAST_GENES)
        return _median_ratios(device, block, own, used)

    return _in_blocks(device, of_block, profiles)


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
