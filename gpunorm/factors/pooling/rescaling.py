"""Puts groups of cells, or batches that were normalized apart, on one scale."""

from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, warn
from gpunorm.base.options import as_number
from gpunorm.device import Array, Device, DeviceLike, on_gpu_of_data, slices_of
from gpunorm.factors.pooling.design import Design
from gpunorm.factors.pooling.pools import Profiles
from gpunorm.matrix import Matrix, as_counts, columns_of, stored
from gpunorm.stats.fit import cell_sizes, cells_with_counts, in_genes
from gpunorm.stats.moments import as_batches, group_sums

PAIRS_PER_BLOCK = 1 << 20
# The median of smaller counts lies far below their mean, which would lower shallow batches.
LEAST_EXPECTED_COUNT = 5
# A median over fewer genes is less sure than the ratio of the totals.
LEAST_GENES = 100
# Two profiles have no genes in common, as with two species, where the median is this many times
# from the ratio of the totals, and this share of the genes is as far on the other side.
FAR, OPPOSED_SHARE = 8, 0.1
# `rescale_batches` warns of a median over fewer genes, which can be that of a few markers.
FEWEST_GENES = 10


def group_levels(
    design: Design, profiles: Profiles, sizes: np.ndarray, reference: int | None
) -> np.ndarray:
    """Each group's median ratio to the reference, by default the profile with the most genes.

    The groups have `sizes` cells. In one with few counts, the genes that reach `min_mean` are those
    that chance has raised. If it is also too small for any pool, the group most like it stands in.
    """
    thin = are_thin(design, profiles, sizes)
    if thin.all():
        everyone = np.zeros(len(sizes), np.intp)
        average = profiles.averaged(sizes, everyone)
        return levels_on_sure_genes(design, profiles, sizes, average, everyone)
    if reference is None or thin[reference]:
        reference = int(np.argmax(profiles.lengths * ~thin))
    sound, levels = profiles[np.flatnonzero(~thin)], np.empty(len(sizes))
    levels[~thin] = levels_against(design, sound, profiles[reference : reference + 1])
    if thin.any():
        small = profiles[np.flatnonzero(thin)]
        nearest = most_alike(small, sound)
        ratios = levels_on_sure_genes(design, small, sizes[thin], sound, nearest)
        levels[thin] = ratios * levels[~thin][nearest]
    return levels


def levels_against(design: Design, profiles: Profiles, reference: Profiles) -> np.ndarray:
    """Each profile's median ratio to the one `reference`, as scran takes it."""
    device, all_totals = profiles.device, profiles.totals
    target, target_total = reference.dense(), reference.totals[0]

    def of_block(groups: slice) -> np.ndarray:
        block, totals = profiles[groups].dense(), device.asarray(all_totals[groups, None])
        average = (block / totals + target / target_total) / 2 * (totals + target_total) / 2
        used = average >= design.min_mean
        genes = device.xp.flatnonzero(used.any(axis=0))  # synchronizes
        block, own, used = (each.take(genes, axis=1) for each in (block, target, used))
        return _median_ratios(device, block, own, used, all_totals[groups] / target_total)

    return np.concatenate(device.map(of_block, profiles.dense_blocks(profiles.n_genes)))


def are_thin(design: Design, profiles: Profiles, sizes: np.ndarray) -> np.ndarray:
    """Whether a group is too small for any pool, and has few counts of most of its genes."""
    thin = sizes < design.pool_sizes[0]
    if thin.any():
        small = profiles[np.flatnonzero(thin)].on_host()
        n_genes = np.diff(small.indptr)
        counts = small.data * np.repeat(sizes[thin], n_genes)
        n_sure = np.add.reduceat(counts >= LEAST_EXPECTED_COUNT, small.indptr[:-1], dtype=np.int64)
        thin[thin] = 2 * n_sure < n_genes
    return thin


def most_alike(profiles: Profiles, others: Profiles) -> np.ndarray:
    """For each profile, the other one that is nearest by Hellinger's distance."""
    roots = profiles.on_host().sqrt()
    best, nearest = np.full(len(profiles), -1, np.float32), np.zeros(len(profiles), np.intp)
    for part in others.sparse_blocks():
        candidates, norms = others[part].on_host().sqrt().T.tocsr(), np.sqrt(others.totals[part])
        for block in slices_of(len(profiles), PAIRS_PER_BLOCK // len(norms)):
            # Rounding must not choose among equals.
            overlaps = ((roots[block] @ candidates).toarray() / norms).astype(np.float32)
            is_better = overlaps.max(axis=1) > best[block]
            nearest[block][is_better] = part.start + overlaps.argmax(axis=1)[is_better]
            best[block] = np.maximum(best[block], overlaps.max(axis=1))
    return nearest


def levels_on_sure_genes(
    design: Design, profiles: Profiles, sizes: np.ndarray, targets: Profiles, which: np.ndarray
) -> np.ndarray:
    """Each profile's ratio to `targets[which]`, on the genes that it has measured well."""
    device, of_totals = profiles.device, profiles.totals / targets.totals[which]
    # Only these genes can reach `min_mean` in any target.
    rows = targets.rows
    can_count = device.xp.zeros(rows.n_genes, bool)
    can_count[rows.genes[rows.values >= np.float32(0.99 * design.min_mean)]] = True
    genes = np.flatnonzero(device.to_host(can_count))
    if len(genes) < LEAST_GENES:
        return of_totals
    columns = device.asarray(columns_of(genes, rows.n_genes)), len(genes)

    def of_block(groups: slice) -> np.ndarray:
        distinct, places = np.unique(which[groups], return_inverse=True)
        block, own = profiles[groups].dense(*columns), targets[distinct].dense(*columns)
        own = own[device.asarray(places)]
        expected = own * device.asarray(of_totals[groups, None] * sizes[groups, None])
        used = (own >= design.min_mean) & (expected >= LEAST_EXPECTED_COUNT)
        used = used & (used.sum(axis=1, keepdims=True) >= LEAST_GENES)
        return _median_ratios(device, block, own, used, of_totals[groups])

    return np.concatenate(device.map(of_block, profiles.dense_blocks(len(genes))))


def _median_ratios(
    device: Device, profiles: Array, targets: Array, used: Array, of_totals: np.ndarray
) -> np.ndarray:
    """Each profile's median ratio to its target, over the used genes.

    The ratio of the totals stands in where that median is 0 or infinite, or is set by stray counts.
    """
    if used.size == 0:
        return of_totals
    xp = device.xp
    # Unused genes sort to the end, behind those that the target lacks.
    finite = used & (targets > 0)
    ratios = xp.sort(xp.where(finite, profiles / xp.where(finite, targets, 1.0), np.inf), axis=1)
    n_used, rows = used.sum(axis=1), xp.arange(len(profiles))
    medians = (ratios[rows, xp.maximum(n_used - 1, 0) // 2] + ratios[rows, n_used // 2]) / 2
    fallback = device.asarray(of_totals)
    low, high = fallback / FAR, fallback * FAR
    n_below = (ratios < low[:, None]).sum(axis=1)
    n_above = n_used - (ratios <= high[:, None]).sum(axis=1)
    n_opposed = (medians > high) * n_below + (medians < low) * n_above
    stray = n_opposed >= xp.maximum(OPPOSED_SHARE * n_used, LEAST_GENES)
    sound = (medians > 0) & xp.isfinite(medians) & ~stray
    return device.to_host(xp.where(sound, medians, fallback))


@on_gpu_of_data
def rescale_batches(
    X: Matrix,
    size_factors: Any,
    batch: Any,
    *,
    min_mean: float = 1.0,
    genes: Any = None,
    device: DeviceLike = "auto",
) -> np.ndarray:
    """Put size factors that were estimated for each batch alone on one scale.

    Every batch is scaled down to the shallowest, as by batchelor's `multiBatchNorm`. Most genes
    should not differ between the batches.

    Parameters
    ----------
    X
        Raw counts of all batches, cells x genes.
    size_factors
        One factor a cell, on any scale within each batch; or `None` for the cells' totals.
    batch
        One label a cell.
    min_mean
        Genes with a lower average count in two batches are left out of their comparison.
    genes
        A boolean mask or column numbers: the genes to use. Leave spike-ins out with it.

    Returns
    -------
    One factor a cell, and 0 for an empty cell. They average 1 in the shallowest batch, and more in
    the others. `gpunorm.log_normalize` takes them as they are.

    Examples
    --------
    >>> apart = [*gn.size_factors(counts[:100]), *gn.size_factors(counts[100:])]
    >>> together = gn.rescale_batches(counts, apart, ["a"] * 100 + ["b"] * 100)
    """
    min_mean = as_number(min_mean, "min_mean")
    counts = as_counts(X, device)
    used, batches = in_genes(counts, genes), as_batches(batch, counts.n_cells)
    measured = used if size_factors is None else counts
    cells, codes = cells_with_counts(measured), batches.codes
    n_cells = np.bincount(codes[cells], minlength=len(batches.names))
    present = n_cells > 0

    sizes, factors = cell_sizes(measured, size_factors)[cells], np.zeros(counts.n_cells)
    factors[cells] = sizes * n_cells[codes[cells]] / np.bincount(codes[cells], sizes)[codes[cells]]
    weights = np.divide(1, factors * n_cells[codes], out=np.zeros(len(factors)), where=factors > 0)
    averages = group_sums(stored(counts), batches, weights)[np.ix_(present, used.genes)]

    ratios = _ratios_of_depths(averages, min_mean, batches.names[present].tolist())
    levels = np.ones(len(present))
    levels[present] = ratios[:, ratios.min(axis=0).argmin()]
    return factors / levels[codes]


def _ratios_of_depths(averages: np.ndarray, min_mean: float, names: list[Any]) -> np.ndarray:
    """Entry (a, b) is the depth of batch b over that of batch a."""
    totals, ratios, fewest = averages.sum(axis=1), np.ones((len(names), len(names))), np.inf
    if not totals.all():
        raise InputError(f"Batch {names[totals.argmin()]!r} has no counts in the genes used.")
    for a, b in zip(*np.triu_indices(len(names), 1), strict=True):
        means = (averages[a] / totals[a] + averages[b] / totals[b]) * (totals[a] + totals[b]) / 4
        kept = (means >= min_mean) & (means > 0)
        pair = f"Batches {names[a]!r} and {names[b]!r}"
        if not kept.any():
            raise InputError(
                f"{pair} have no gene with an average count of {min_mean:g} or more; the highest "
                f"is {means.max():.2g}. Lower `min_mean`."
            )
        first, second = averages[a, kept], averages[b, kept]
        with np.errstate(divide="ignore"):
            ratios[a, b], ratios[b, a] = np.median(second / first), np.median(first / second)
        if not np.isfinite(ratios[a, b] + ratios[b, a]):
            raise InputError(
                f"{pair} cannot be compared: one has no counts of half or more of the "
                f"{kept.sum():,} genes that reach `min_mean`. Choose the genes that all batches "
                "measured with `genes`, or leave out a batch of very few cells."
            )
        fewest = min(fewest, kept.sum())
    if fewest < FEWEST_GENES:
        warn(
            f"Two batches were compared on only {fewest} genes, which reach an average count of "
            f"{min_mean:g}. A lower `min_mean`, such as 0.1, gives a surer scale."
        )
    return ratios
