"""The mean counts of small clusters of a reference, with which a query's counts are compared.

A stored fit keeps them, so that mapping needs none of the reference's own counts. They describe
places in the embedding, and so stay right when the reference's cells are dropped or reordered.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from gpunorm.base.progress import step
from gpunorm.device import Array, CpuDevice, single_threaded_blas, slices_of
from gpunorm.factors.clustering.kmeans import fit_centres, nearest_centre
from gpunorm.matrix import Counts, Rows, selected, weighted_gene_sums
from gpunorm.matrix.counts import offsets_of_reads
from gpunorm.matrix.rows import owners_of, tiles_of
from gpunorm.stats.moments import powers_of_rows

CELLS_PER_CLUSTER, FEWEST_IN_CLUSTER, MOST_CLUSTERS = 30, 5, 128
# However few the cells, types may differ among them.
FEWEST_CLUSTERS = 8
# The centres are fitted to this many cells, in this many rounds.
N_SAMPLED, N_ROUNDS = 2000, 5
# A profile is the mean of at most this many cells.
MOST_SUMMED = 50
# Only a draw of this many cells is clustered, which has that many of a type of 1 in 2,000.
MOST_CLUSTERED = 100_000
# The most genes that are summed, and the most that are stored: 3 MB, with the most clusters.
MOST_GENES_SUMMED, MOST_GENES_STORED = 40_000, 12_000
# The height of the point from which cells are seen, over their median distance from the origin.
HEIGHT = 0.5
CELLS_PER_TILE = 4096

Result = TypeVar("Result")


@dataclass(frozen=True)
class Profiles:
    #: Clusters x (components + 1), among the `directions` of the scores at this `height`.
    centres: np.ndarray
    height: float
    #: The column numbers of the genes that are most abundant in some cluster.
    genes: np.ndarray
    #: Clusters x those genes: the mean counts in uint16, as multiples of each gene's step.
    levels: np.ndarray
    steps: np.ndarray
    #: Every gene's mean count over all clusters, which stands for those that are not stored.
    overall_means: np.ndarray
    #: The number of cells in each cluster's mean.
    n_summed: np.ndarray
    #: About 1 for counts of molecules, and far more for reads.
    counts_per_molecule: float

    @classmethod
    @step("Summing small clusters")
    def of(cls, counts: Counts, scores: np.ndarray, metric: str) -> "Profiles":
        rng, cells = np.random.default_rng(0), np.flatnonzero(counts.totals > 0)
        if len(cells) > MOST_CLUSTERED:
            cells = np.sort(rng.choice(cells, MOST_CLUSTERED, replace=False))
        height = height_of(scores := scores[cells], metric)
        centres, clusters = small_clusters(scores, height, CELLS_PER_CLUSTER, rng)
        drawn = drawn_from_each(clusters, MOST_SUMMED, rng)
        genes, n_summed = summed_genes(counts), np.bincount(clusters[drawn])

        def add_up(rows: Rows, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            ones, to_host = rows.device.xp.ones(len(rows)), rows.device.to_host
            sums = to_host(weighted_gene_sums(rows, ones, offsets_in(own)))
            first = offsets_in(own)[:2] * (own[0] == 0)  # only the first cluster needs squares
            return sums, to_host(powers_of_rows(rows, ones, first))[0]

        means, first = np.zeros((len(centres), len(genes)), np.float32), np.zeros((len(genes), 2))
        for own, (sums, powers) in map_clusters(counts, cells[drawn], clusters[drawn], add_up):
            means[own[0] : own[-1] + 1] += sums.astype(np.float32).take(genes, axis=1)
            first += powers[genes]
        per_molecule = counts_per_molecule(first[None, :, 0], first[None, :, 1], n_summed[:1])
        overall_means = np.zeros(counts.n_genes, np.float32)
        overall_means[genes] = means.sum(axis=0) / len(drawn)
        means /= n_summed[:, None].astype(np.float32)
        # One count is taken off, or the genes that a small cluster has by chance would come first.
        highest = (means - 1 / n_summed[:, None].astype(np.float32)).max(axis=0)
        kept = np.sort(np.argsort(-highest, kind="stable")[:MOST_GENES_STORED])
        means = means.take(kept, axis=1)
        steps = np.maximum(means.max(axis=0) / np.float32(65_000), np.finfo(np.float32).tiny)
        levels = np.rint(means / steps).astype(np.uint16)
        stored = genes[kept].astype(np.int32), levels, steps, overall_means
        return cls(centres, height, *stored, n_summed, per_molecule)

    def means(self, genes: np.ndarray) -> np.ndarray:
        """Clusters x these columns of the fitted matrix."""
        places = np.searchsorted(self.genes, genes).clip(max=len(self.genes) - 1)
        stored = self.levels.take(places, axis=1) * self.steps[places]
        return np.where(self.genes[places] == genes, stored, self.overall_means[genes])

    def clusters_of(self, scores: np.ndarray) -> np.ndarray:
        return _nearest(scores, self.height, self.centres)


# Small clusters of like cells.


def directions(scores: np.ndarray, height: float) -> np.ndarray:
    """Unit vectors to the cells, from a point at this height above the origin.

    A type's scores are shorter or longer in another protocol, but point the same way. The height
    keeps cells near the origin together, and loses nothing of an embedding with few components.
    """
    points = np.empty((len(scores), scores.shape[1] + 1), np.float32)
    points[:, :-1], points[:, -1] = scores, height
    points /= np.maximum(np.sqrt(_squared_lengths(points)), np.float32(1e-30))[:, None]
    return points


def height_of(scores: np.ndarray, metric: str) -> float:
    if metric == "cosine":
        return 0.0
    return HEIGHT * float(np.sqrt(np.median(_squared_lengths(scores))))


def _squared_lengths(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points)


def small_clusters(
    scores: np.ndarray, height: float, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """k-means on the cells' directions: the centres, and each cell's cluster. None is empty."""
    n_cells, sample = len(scores), scores
    n_clusters = max(n_cells // size, min(n_cells // (2 * FEWEST_IN_CLUSTER), FEWEST_CLUSTERS), 1)
    if n_cells > N_SAMPLED:
        # Rare types lie far out, and are drawn more often for that.
        chances = _squared_lengths(scores)
        keys = rng.exponential(size=n_cells) / (chances + chances.mean() + 1e-30)
        sample = scores[np.sort(np.argpartition(keys, N_SAMPLED)[:N_SAMPLED])]
    with single_threaded_blas():
        points = directions(sample, height).astype(np.float64)
        centres = fit_centres(CpuDevice(), points, min(n_clusters, MOST_CLUSTERS), rng, N_ROUNDS)
    centres = centres.astype(np.float32)
    clusters = _nearest(scores, height, centres)
    sizes = np.bincount(clusters, minlength=len(centres))
    kept = sizes >= min(FEWEST_IN_CLUSTER, sizes.max())
    strays, clusters = ~kept[clusters], (np.cumsum(kept, dtype=np.int32) - 1)[clusters]
    clusters[strays] = _nearest(scores[strays], height, centres[kept])
    return centres[kept], clusters


def _nearest(scores: np.ndarray, height: float, centres: np.ndarray) -> np.ndarray:
    clusters = np.empty(len(scores), np.int32)
    with single_threaded_blas():
        for tile in slices_of(len(scores), CELLS_PER_TILE):
            clusters[tile] = nearest_centre(directions(scores[tile], height), centres)
    return clusters


def drawn_from_each(clusters: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """The places of up to `most` random cells of each cluster, in the order of the clusters."""
    order = rng.permutation(len(clusters))
    order = order[np.argsort(clusters[order], kind="stable")]
    ranks = np.arange(len(order)) - offsets_in(clusters[order])[clusters[order]]
    return order[ranks < most]


# The counts of such clusters.


def summed_genes(counts: Counts) -> np.ndarray:
    """The column numbers of the genes that count. Of very many, as of peaks, the most abundant."""
    genes = np.flatnonzero(counts.genes)
    if len(genes) <= MOST_GENES_SUMMED:
        return genes
    return np.sort(genes[np.argsort(-counts.gene_totals[genes], kind="stable")[:MOST_GENES_SUMMED]])


def map_clusters(
    counts: Counts,
    cells: np.ndarray,
    clusters: np.ndarray,
    function: Callable[[Rows, np.ndarray], Result],
) -> Iterator[tuple[np.ndarray, Result]]:
    """For consecutive parts of the cells: their clusters, and `function(rows, those clusters)`.

    `clusters` has one for each of `cells`, and ascends without gaps. A part leaves room for sums of
    all genes in each of its clusters. A cluster may go on in the next part.
    """

    def of_part(rows: Rows, _: slice, own: Array) -> tuple[np.ndarray, Result]:
        return (own := rows.device.to_host(own)), function(rows, own)

    offsets = offsets_of_reads(len(cells))
    room = 48 * counts.n_genes * int(clusters[-1] + 1) // (len(offsets) - 1)
    return counts.map_groups(of_part, cells, offsets, clusters, bytes_per_group=room)


def counts_per_molecule(sums: np.ndarray, squares: np.ndarray, n_cells: np.ndarray) -> float:
    """The median gene's variance over its mean, within clusters. The sums are clusters x genes."""
    scatter, totals = (squares - sums**2 / n_cells[:, None]).sum(axis=0), sums.sum(axis=0)
    return float(np.median(scatter[totals > 0] / totals[totals > 0]).clip(1)) if totals.any() else 1


def offsets_in(clusters: np.ndarray) -> np.ndarray:
    """Where each run of ascending numbers starts, and where the last one ends."""
    return np.searchsorted(clusters, np.arange(clusters[0], clusters[-1] + 2))


def divided_by_gene(
    counts: Counts, factors: np.ndarray, batches: np.ndarray, needed: np.ndarray | None = None
) -> Counts:
    """The counts over their factors, batches x genes. Each chunk is divided when it is used.

    The totals stay as they were. Given the mask of the `needed` genes, the others are left out.
    """
    multipliers = counts.device.asarray(np.divide(1, factors, dtype=np.float32, order="C"))
    columns = None
    if needed is not None:
        columns = counts.device.asarray(np.where(needed, range(len(needed)), -1).astype(np.int32))
    resample = partial(_multiplied, multipliers, columns)
    return replace(counts, resample=resample, resample_keys=batches)


def _multiplied(table: Array, columns: Array | None, rows: Rows, batches: Array) -> Rows:
    rows = selected(rows, columns, rows.n_genes)
    values, flat = rows.values.astype(np.float32, copy=False), table.ravel()
    if len(table) == 1:
        values *= flat[rows.genes]
        return replace(rows, values=values)
    starts = batches * rows.n_genes
    for tile in tiles_of(rows, n_arrays=4):
        first, ends = int(rows.starts[tile.start]), rows.ends[tile]  # synchronizes
        places = starts[tile][owners_of(rows.device, ends - first)]
        entries = slice(first, first + len(places))
        values[entries] *= flat[places + rows.genes[entries]]
    return replace(rows, values=values)
