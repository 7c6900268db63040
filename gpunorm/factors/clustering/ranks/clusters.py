"""Builds and cuts the tree on a sample of bounded size, and assigns the other cells."""

import numpy as np

from gpunorm.base.options import Seed, as_generator
from gpunorm.device import Array, Device
from gpunorm.factors.clustering.kmeans import nearest_centre
from gpunorm.factors.clustering.merging import MIN_SIZE
from gpunorm.factors.clustering.ranks.correlation import rank_distances, ranked, ranks_on_host
from gpunorm.factors.clustering.ranks.dynamic_cut import dynamic_cut
from gpunorm.matrix import Counts, View

# The distances among so many cells take 256 MB, with the copies that the tree needs.
LARGEST_TREE = 4000


def rank_clusters(
    counts: Counts, min_mean: float, rng: Seed, cells: np.ndarray | None = None
) -> np.ndarray:
    """Each cell's cluster, numbered by falling size; -1 for a cell without counts.

    `cells` are those with counts, in the order that the random draw refers to.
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
    """By the distance to their centres, which is what Ward's tree keeps small."""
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
