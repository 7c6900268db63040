"""The clustering of Lun, Bach and Marioni (2016): rank correlation, Ward's tree, a dynamic cut.

No size factor changes ranks. The tree is built on a sample, and the other cells are then assigned.
"""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import Seed, as_generator
from gpunorm.base.progress import step
from gpunorm.device import Array, Device, slices_of
from gpunorm.factors.clustering import _cpu, _cuda
from gpunorm.factors.clustering.kmeans import MIN_SIZE, nearest_centre
from gpunorm.matrix import CellArrays, Chunk, Counts, Rows, Transform, View, columns_of, map_sample
from gpunorm.matrix.scaling import fill_as_stored, stored
from gpunorm.stats.moments import group_sums

# The distances among so many cells take 256 MB, with the copies that the tree needs.
LARGEST_TREE = 4000
MOST_CELLS_PER_BLOCK = 512

# The cut's floor is the height of this quantile of the merges. Its ceiling is a share of the way
# from there to the top, and the other two are shares of the way to the ceiling.
FLOOR, CEILING, MOST_SCATTER, LEAST_GAP = 0.05, 0.99, 0.73, 0.2025


@step("Clustering")
def rank_clusters(
    counts: Counts, min_mean: float, rng: Seed, cells: np.ndarray | None = None
) -> np.ndarray:
    """Each cell's cluster, numbered by falling size; -1 for a cell without counts.

    `cells` lists the cells with counts, in the order that the random draw refers to.
    """
    labels = np.where(counts.totals > 0, 0, -1)
    cells = np.flatnonzero(counts.totals > 0) if cells is None else cells
    if len(cells) < 2 * MIN_SIZE:
        return labels
    sample = cells
    if len(cells) > LARGEST_TREE:
        sample = np.sort(as_generator(rng).choice(cells, LARGEST_TREE, replace=False))
    ranks = ranked(counts, min_mean)
    sample_ranks = ranks_on_host(ranks, sample)
    # A cell whose ranks are all tied has no correlation with any other.
    if not (varies := sample_ranks.any(axis=1)).all():
        sample, sample_ranks = sample[varies], sample_ranks[varies]
    if len(sample) < 2 * MIN_SIZE or (found := _cut_tree(counts.device, sample_ranks)).max() < 1:
        return labels

    if np.count_nonzero(found >= 0) < len(cells):
        labels[cells] = _nearest_clusters(ranks, sample_ranks, found)[cells]
    labels[sample[found >= 0]] = found[found >= 0]
    places = np.argsort(np.argsort(-np.bincount(labels[cells]), kind="stable"))
    labels[cells] = places[labels[cells]]
    return labels


def _cut_tree(device: Device, ranks: np.ndarray) -> np.ndarray:
    from scipy.cluster.hierarchy import ward  # slow to import, and seldom needed
    from scipy.spatial.distance import squareform

    distances = rank_distances(device, ranks)
    return dynamic_cut(ward(squareform(distances, checks=False)), distances, MIN_SIZE)


def _nearest_clusters(ranks: View, sample_ranks: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each cell's cluster by the distance to its centre, which is what Ward's tree keeps small."""
    centres = np.zeros((labels.max() + 1, ranks.shape[1]))
    for label, row in zip(labels[labels >= 0], np.flatnonzero(labels >= 0), strict=True):
        own = sample_ranks[row].astype(np.float64)
        centres[label] += own / np.sqrt(own @ own)
    on_device = ranks.device.asarray(centres / np.bincount(labels[labels >= 0])[:, None])

    def assign(tile: Array) -> Array:
        # Ranks are whole numbers, so only a cell whose ranks are all tied has a length below 1.
        tile /= ((tile * tile).sum(axis=1, keepdims=True) ** 0.5).clip(1, None)
        return nearest_centre(tile, on_device)

    return ranks.stack_tiles(assign, np.float64)


@dataclass(frozen=True)
class Ranks(Transform):
    """Twice a gene's rank within its cell, centred. Ties share their mean rank.

    These are whole numbers, so their products add up exactly, and both devices get one tree.
    """

    #: On the device, each gene's column or -1.
    columns: Array
    n_columns: int

    @property
    def width(self) -> int:
        return self.n_columns

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        device = rows.device
        fill_as_stored(rows, self.columns, counts := device.xp.empty(out.shape))
        device.kernels(_cpu, _cuda).rank_rows(device, counts, out)


def ranked(counts: Counts, min_mean: float) -> View:
    """Ranks the genes whose normalized average reaches `min_mean`. Ask for tiles in float64."""
    has_counts = counts.totals > 0
    weights = np.divide(1, counts.totals, out=np.zeros(counts.n_cells), where=has_counts)
    scale = counts.totals[has_counts].mean() / has_counts.sum()
    means = group_sums(stored(counts), None, weights)[0] * scale
    genes = np.flatnonzero(counts.genes & (means >= min_mean))
    if len(genes) < 2:
        raise InputError(
            f'clusters="ranks" needs at least 2 genes with an average count of {min_mean:g} or '
            f'more, and there are {len(genes)}. Lower `min_mean`, or use clusters="auto".'
        )
    return View(counts, Ranks(counts.device.asarray(columns_of(genes, counts.n_genes)), len(genes)))


def ranks_on_host(ranks: View, cells: np.ndarray) -> np.ndarray:
    """The ranks of some cells, in float32, which holds them exactly."""

    def rank_sample(chunk: Chunk) -> list[np.ndarray]:
        device = chunk.rows.device
        return device.map(
            lambda part: device.to_host(chunk[part].tile(np.float64).astype(np.float32)),
            chunk.parts(np.float64),
        )

    parts = map_sample(ranks.matrix, cells, ranks.on_rows(rank_sample))
    return np.concatenate([tile for part in parts for tile in part])


def rank_distances(device: Device, ranks: np.ndarray) -> np.ndarray:
    """sqrt((1 - correlation) / 2) for all pairs of cells, none of whose ranks are all tied."""
    n_cells, width = ranks.shape
    blocks = slices_of(n_cells, min(MOST_CELLS_PER_BLOCK, device.chunk_bytes() // (16 * width)))
    products = np.empty((n_cells, n_cells))
    for i, rows in enumerate(blocks):
        block = device.asarray(ranks[rows]).astype(np.float64)
        for columns in blocks[: i + 1]:
            found = device.to_host(block @ device.asarray(ranks[columns]).astype(np.float64).T)
            products[rows, columns], products[columns, rows] = found, found.T
    squares = products.diagonal().copy()
    for rows in blocks:  # in place, since this table is the largest thing that is held
        correlations = products[rows] / np.sqrt(np.outer(squares[rows], squares))
        products[rows] = np.sqrt(np.maximum(1 - correlations, 0) / 2)
    return products


@dataclass(eq=False)
class _Simple:
    """A branch that may become a cluster. Its cells are in the order in which they joined."""

    cells: list[int]
    #: The height at which it became part of a compound branch.
    attached: float | None = None

    @property
    def size(self) -> int:
        return len(self.cells)

    @property
    def parts(self) -> list["_Simple"]:
        return [self]

    def scatter(self, distances: np.ndarray, min_size: int) -> float:
        """The mean distance within its core, which is the cells that joined first."""
        least = min_size / 2 + 1
        core = self.cells[: int(least + np.sqrt(max(self.size - least, 0)))]
        return distances[np.ix_(core, core)].sum() / max(len(core) * (len(core) - 1), 1)


@dataclass(eq=False)
class _Compound:
    parts: list[_Simple]
    size: int


class _Forest:
    """The rules by which branches merge, and by which they count as clusters."""

    def __init__(self, heights: np.ndarray, distances: np.ndarray, min_size: int) -> None:
        self.distances, self.min_size = distances, min_size
        self.floor = heights[max(1, round(FLOOR * len(heights))) - 1]
        span = CEILING * (heights[-1] - self.floor)
        self.ceiling = self.floor + span
        self.most_scatter, self.least_gap = self.floor + MOST_SCATTER * span, LEAST_GAP * span
        #: Cells that are to join a cluster together, and the branches from which they may choose.
        self.loose: list[tuple[list[int], list[_Simple]]] = []

    def merge(
        self, first: _Simple | _Compound, second: _Simple | _Compound, height: float
    ) -> _Simple | _Compound:
        small, large = sorted((first, second), key=lambda branch: branch.size)
        for branch, other in (small, large), (large, small):
            if isinstance(branch, _Simple) and self._absorbed(branch, other, height):
                return other
        for branch in small, large:
            if isinstance(branch, _Simple):
                branch.attached = height
        return _Compound(small.parts + large.parts, small.size + large.size)

    def is_cluster(self, branch: _Simple) -> bool:
        scatter = branch.scatter(self.distances, self.min_size)
        gap = (self.ceiling if branch.attached is None else branch.attached) - scatter
        return branch.size >= self.min_size and scatter < self.most_scatter and gap > self.least_gap

    def _absorbed(self, branch: _Simple, other: _Simple | _Compound, height: float) -> bool:
        scatter = branch.scatter(self.distances, self.min_size)
        is_diffuse = scatter > self.most_scatter or height - scatter < self.least_gap
        if not (is_diffuse or branch.size < self.min_size or height < self.floor):
            return False
        if isinstance(other, _Simple):
            other.cells += branch.cells
        else:
            groups = [[cell] for cell in branch.cells] if is_diffuse else [branch.cells]
            self.loose += [(group, other.parts) for group in groups]
            other.size += branch.size
        return True


def dynamic_cut(tree: np.ndarray, distances: np.ndarray, min_size: int) -> np.ndarray:
    """Each cell's cluster from 0, or -1: the tight, well separated branches of SciPy's linkage.

    The hybrid method of Langfelder, Zhang and Horvath (2008), Bioinformatics 24:719.
    """
    heights, n_cells = tree[:, 2], len(distances)
    forest = _Forest(heights, distances, min_size)
    tops: dict[int, _Simple | _Compound] = {cell: _Simple([cell]) for cell in range(n_cells)}
    for node, (left, right, height, _) in enumerate(tree[heights <= forest.ceiling], n_cells):
        tops[node] = forest.merge(tops.pop(int(left)), tops.pop(int(right)), height)
    branches = [part for top in tops.values() for part in top.parts]
    return _labels(forest, list(filter(forest.is_cluster, branches)))


def _labels(forest: _Forest, clusters: list[_Simple]) -> np.ndarray:
    """Each cell's cluster. Loose cells join the nearest of theirs, unless even that one is far."""
    labels = np.full(len(forest.distances), -1)
    to_cluster = [forest.distances[cluster.cells].mean(axis=0) for cluster in clusters]
    reaches = []
    for number, cluster in enumerate(clusters):
        labels[cluster.cells] = number
        widest = to_cluster[number][cluster.cells].max() * cluster.size / (cluster.size - 1)
        reaches.append(max(widest, forest.ceiling))
    for cells, branches in forest.loose:
        allowed = (number for number, cluster in enumerate(clusters) if cluster in branches)
        options = [(to_cluster[number][cells].mean(), number) for number in allowed]
        if options and (nearest := min(options))[0] < reaches[nearest[1]]:
            labels[cells] = nearest[1]
    return labels
