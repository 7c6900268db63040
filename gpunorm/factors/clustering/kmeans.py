"""k-means on the leading components of the most deviant genes, fitted on a seeded sample.

All of it is decided in float64, so that rounding moves no cell and both devices agree.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpunorm.base.options import Seed, as_generator
from gpunorm.base.progress import step
from gpunorm.device import Array, CpuDevice, Device, single_threaded_blas, slices_of
from gpunorm.factors.clustering import _cpu, _cuda
from gpunorm.matrix import Counts, Rows, columns_of, map_sample
from gpunorm.matrix import _cpu as matrix_cpu
from gpunorm.matrix import _cuda as matrix_cuda
from gpunorm.matrix.row_ops import moved, selected
from gpunorm.stats.deviance import null_log_likelihood, saturated_sums

N_GENES, N_COMPONENTS, POWER_ITERATIONS = 1000, 20, 3
MOST_CENTRES, MOST_ITERATIONS, DRAWS_PER_CENTRE = 40, 25, 4
# A tenth of the cells are sampled, within these limits.
SMALLEST_SAMPLE, LARGEST_SAMPLE = 3000, 20_000
# The working memory of a point that is compared with the centres.
BYTES_PER_POINT = 32 * MOST_CENTRES

#: A smaller cluster cannot hold the largest default pools.
MIN_SIZE = 100
# Below this size a cluster's profile is noisy enough to bias the rescaling between clusters, so it
# must also be distinct: its squared distance to the next, over the cells' mean squared distance to
# their own centre, must reach the limit. Halves of one cloud of noise are at about 0.2.
COMFORTABLE_SIZE, LEAST_SEPARATION = 500, 0.5


@step("Clustering")
def rough_clusters(
    counts: Counts, rng: Seed, n_batches: int = 1, cells: np.ndarray | None = None
) -> np.ndarray:
    """Each cell's cluster, numbered by falling size; -1 for a cell without counts.

    `cells` lists the cells with counts, in the order that the random draws refer to.
    """
    cells = np.flatnonzero(counts.totals > 0) if cells is None else cells
    if len(cells) < 2 * MIN_SIZE:
        return np.where(counts.totals > 0, 0, -1)
    device, rng = counts.device, as_generator(rng)
    n_sampled = min(int(np.clip(len(cells) // 10, SMALLEST_SAMPLE, LARGEST_SAMPLE)), len(cells))
    drawn = cells[np.sort(rng.choice(len(cells), n_sampled, replace=False))]
    sample = np.sort(drawn)
    depth = float(np.median(counts.totals[sample]))
    genes, parts = _read_sample(counts, sample, depth)

    with single_threaded_blas():  # on matrices this small its threads only get in the way
        loadings, points = _leading_components(device, parts, rng)
        del parts
        origin = points.mean(axis=0)
        home = device if BYTES_PER_POINT * n_sampled <= device.chunk_bytes() else CpuDevice()
        points = home.asarray((points - origin)[np.searchsorted(sample, drawn)])
        # More centres than the data is likely to need: merging takes back those without use.
        n_centres = min(int(np.sqrt(len(cells) / 20)), MOST_CENTRES)
        centres = fit_centres(home, points, n_centres, rng)

        columns = device.asarray(columns_of(genes, counts.n_genes))
        space = columns, loadings, device.asarray(origin), device.fetch(centres, home)
        nearest = counts.stack(_assigning(depth, *space), counts.totals)
        sizes = np.bincount(nearest, minlength=len(centres) + 1)[:-1]
        return np.append(merge_small(home, sizes, centres, points, n_batches), -1)[nearest]


def _read_sample(counts: Counts, sample: np.ndarray, depth: float) -> tuple[np.ndarray, list[Rows]]:
    """The sample's most deviant genes, and the logs of their counts after scaling to `depth`.

    The logs come in consecutive parts: on the device if they fit there, and otherwise on the host.
    """
    device, source = counts.device, counts.source
    room = device.chunk_bytes()
    # A file is read once where the whole rows can be held until the genes are known.
    hold = not source.is_at_hand and source.row_bytes()[sample].sum() <= room

    def add_up(rows: Rows, totals: Array) -> tuple[np.ndarray, Any]:
        sums = saturated_sums(rows, totals, np.array([0, len(rows)]), binomial=False)
        copy = (selected(rows, None, rows.n_genes), totals) if hold else None
        return rows.device.to_host(sums[0]), copy

    sums, held = zip(*map_sample(counts, sample, add_up, counts.totals), strict=True)
    genes = _most_deviant(counts.genes, counts.totals[sample].sum(), *np.transpose(sum(sums)))
    columns = device.asarray(columns_of(genes, counts.n_genes))
    home = device if 12 * len(sample) * len(genes) <= room else CpuDevice()

    def features(rows: Rows, totals: Array) -> Rows:
        rows = selected(rows, columns, len(genes))
        logs = rows.device.xp.empty(len(rows.values))
        rows.device.kernels(matrix_cpu, matrix_cuda).scale_rows(rows, depth / totals, True, logs)
        return moved(replace(rows, values=logs), home)

    if hold:
        return genes, [features(*part) for part in held]
    return genes, map_sample(counts, sample, features, counts.totals)


def _most_deviant(
    allowed: np.ndarray, total: float, gene_totals: np.ndarray, saturated: np.ndarray
) -> np.ndarray:
    deviance = saturated - null_log_likelihood(gene_totals, total, False)
    candidates = np.flatnonzero(allowed & (gene_totals > 0))
    # In order of deviance, so that the result does not depend on the order of genes.
    return candidates[np.argsort(-deviance[candidates], kind="stable")[:N_GENES]]


def _leading_components(
    device: Device, parts: list[Rows], rng: np.random.Generator
) -> tuple[Array, np.ndarray]:
    """A basis of the sample's leading subspace, by power iteration, and the cells' scores."""
    kernels, width = device.kernels(_cpu, _cuda), parts[0].n_genes
    n_cells = sum(len(part) for part in parts)

    def over_parts(kernel: Callable[..., Array], basis: np.ndarray) -> Iterator[np.ndarray]:
        on_device = device.asarray(basis)
        return (device.to_host(kernel(moved(part, device), on_device)) for part in parts)

    basis = rng.standard_normal((width, min(N_COMPONENTS, width)))
    for _ in range(POWER_ITERATIONS):
        uncentred, sums = np.hsplit(sum(over_parts(kernels.moments, basis)), [-1])
        basis = np.linalg.qr(uncentred - sums @ (sums.T @ basis) / n_cells)[0]
    return device.asarray(basis), np.concatenate(list(over_parts(kernels.scores, basis)))


def fit_centres(
    device: Device,
    points: Array,
    n_centres: int,
    rng: np.random.Generator,
    most_iterations: int = MOST_ITERATIONS,
) -> Array:
    """k-means, with fewer than `n_centres` centres where the points do not differ enough."""
    xp, kernels = device.xp, device.kernels(_cpu, _cuda)
    centres, labels = _spread_centres(device, points, n_centres, rng), xp.full(len(points), -1)
    with_ones = xp.concatenate([points, xp.ones((len(points), 1))], axis=1)
    for _ in range(most_iterations):
        offsets = (centres * centres).sum(axis=1) / -2
        previous, labels = labels, kernels.best_columns(device, points @ centres.T, offsets)
        if bool((labels == previous).all()):  # synchronizes
            break
        sums = kernels.sums_by_label(device, with_ones, labels, len(centres))
        sums = sums[sums[:, -1] > 0]
        centres = sums[:, :-1] / sums[:, -1:]
    return centres


def _spread_centres(
    device: Device, points: Array, n_centres: int, rng: np.random.Generator
) -> Array:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007): the best of a few draws for each centre."""
    xp, first = device.xp, device.asarray(rng.integers(len(points), size=1))
    lengths, ones = (points * points).sum(axis=1, keepdims=True), xp.ones((len(points), 1))
    # The product of a row of each is the squared distance of two points.
    left = xp.concatenate([-2 * points, lengths, ones], axis=1)
    right = xp.concatenate([points, ones, lengths], axis=1).T.copy()

    chosen, nearest = [first], xp.maximum(left[first] @ right, 0)[0]
    while len(chosen) < n_centres:
        running = xp.cumsum(nearest)
        # Cells that are copies of one profile differ by rounding alone.
        if (total := float(running[-1])) <= 1e-12 * len(points):  # synchronizes
            break
        places = device.asarray(rng.random(DRAWS_PER_CENTRE) * total)
        draws = xp.searchsorted(running[:-1], places, "right")
        outcomes = xp.clip(left[draws] @ right, 0, nearest)
        best = int(outcomes.sum(axis=1).argmin())
        chosen.append(draws[best : best + 1])
        nearest = outcomes[best]
    return points[xp.concatenate(chosen)]


def _assigning(
    depth: float, columns: Array, loadings: Array, origin: Array, centres: Array
) -> Callable[[Rows, Array], Array]:
    directions, offsets = centres.T.copy(), ((centres / -2 - origin) * centres).sum(axis=1)

    def assign(rows: Rows, totals: Array) -> Array:
        """Each cell's nearest centre; or, for an empty one, the number of centres."""
        device, xp = rows.device, rows.device.xp
        closest = device.kernels(_cpu, _cuda).closest
        multipliers = depth / xp.where(totals > 0, totals, np.inf)

        def of_part(part: slice) -> Array:
            return closest(rows[part], multipliers[part], columns, loadings, directions, offsets)

        parts = slices_of(len(rows), device.tile_bytes() // BYTES_PER_POINT)
        nearest = xp.concatenate(device.map(of_part, parts))
        return xp.where(totals > 0, nearest, len(offsets)).astype(np.int8)

    return assign


def merge_small(
    device: Device, sizes: np.ndarray, centres: Array, sample: Array, n_batches: int = 1
) -> np.ndarray:
    """Joins clusters too small to keep apart. Gives each centre's cluster, by falling size.

    `sizes` counts all cells; `sample` holds the points that gave the centres.
    """
    nearest = nearest_centre(sample, centres)
    distances = device.to_host(((sample - centres[nearest]) ** 2).sum(axis=1))
    sizes, centres = sizes.copy(), device.to_host(centres).copy()
    sample_labels = device.to_host(nearest)
    sampled = np.maximum(np.bincount(sample_labels, minlength=len(centres)), 1)
    spreads = np.bincount(sample_labels, distances, len(centres)) / sampled

    # Clusters will be divided by batch, and their parts should be large enough for pools too.
    comfortable = max(COMFORTABLE_SIZE, MIN_SIZE * n_batches)
    joined_to = np.arange(len(centres))
    while pair := _next_pair(sizes, centres, spreads, comfortable):
        small, target = pair
        centres[target] = np.average(centres[pair], axis=0, weights=sizes[pair])
        spreads[target] = np.average(spreads[pair], weights=sizes[pair])
        sizes[target], sizes[small] = sizes[pair].sum(), 0
        joined_to[joined_to == small] = target
    rank = np.argsort(np.argsort(-sizes, kind="stable"))
    return rank[joined_to]


def _next_pair(
    sizes: np.ndarray, centres: np.ndarray, spreads: np.ndarray, comfortable: int
) -> list[int]:
    """The smallest cluster that should be joined, and its nearest neighbour; or nothing."""
    alive = np.flatnonzero(sizes)
    for small in alive[np.argsort(sizes[alive], kind="stable")][:-1]:
        if sizes[small] >= comfortable:
            break
        others = alive[alive != small]
        distances = ((centres[others] - centres[small]) ** 2).sum(axis=1)
        pair = [small, others[np.argmin(distances)]]
        if sizes[small] < MIN_SIZE or distances.min() < LEAST_SEPARATION * spreads[pair].mean():
            return pair
    return []


def nearest_centre(points: Array, centres: Array) -> Array:
    closeness = points @ centres.T
    closeness -= (centres * centres).sum(axis=1) / 2
    return closeness.argmax(axis=1)
