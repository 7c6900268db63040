"""Scores of an embedding, and of size factors."""

import numpy as np
from sklearn.metrics import cohen_kappa_score, silhouette_score
from sklearn.model_selection import ShuffleSplit
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

from gpunorm.models.simulation import estimation_error

N_SPLITS, TEST_SHARE = 100, 0.3
MOST_NEIGHBOURS = 15
# The chance that too few of these are training cells is below 1e-18.
SEARCHED_NEIGHBOURS = 75
N_LEADING = 3


def kappas(components: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """The measure of Lytal, Ran and An (2020), for each split that tests more than one label."""
    # One search serves all splits, where a classifier would search anew for each.
    search = NearestNeighbors(n_neighbors=min(SEARCHED_NEIGHBOURS, len(labels) - 1))
    nearest = search.fit(components).kneighbors(return_distance=False)
    splits, found = ShuffleSplit(N_SPLITS, test_size=TEST_SHARE, random_state=seed), []
    for train, test in splits.split(labels):
        if np.ptp(labels[test]) > 0:
            in_training = np.isin(nearest[test], train)
            cells, ranks = np.nonzero(
                in_training & (in_training.cumsum(1) <= _n_neighbours(len(train)))
            )
            votes = np.zeros((len(test), labels.max() + 1), int)
            np.add.at(votes, (cells, labels[nearest[test[cells], ranks]]), 1)
            found.append(cohen_kappa_score(labels[test], votes.argmax(axis=1)))
    return np.array(found)


def label_scores(components: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, float]:
    found = kappas(components, labels, seed)
    silhouette = {"silhouette": float(silhouette_score(components, labels))}
    return silhouette | ({"kappa": found.mean(), "kappa_sd": found.std()} if found.size else {})


def leading_correlation(components: np.ndarray, values: np.ndarray) -> float:
    leading = [each for each in components.T[:N_LEADING] if np.ptp(each) > 0]
    if not leading or np.ptp(values) == 0:
        return np.nan
    return float(np.abs(np.corrcoef(values, leading)[0, 1:]).max())


def neighbour_overlap(first: np.ndarray, second: np.ndarray) -> float:
    if len(first) < 2:
        return np.nan
    k = _n_neighbours(len(first))
    return kneighbors_graph(first, k).multiply(kneighbors_graph(second, k)).sum() / (k * len(first))


def mixing(components: np.ndarray, shallow: np.ndarray) -> float:
    """The share of neighbours that have the other depth, over the share that chance would give."""
    n_cells, n_shallow = len(shallow), int(shallow.sum())
    if not 0 < n_shallow < n_cells:
        return np.nan
    search = NearestNeighbors(n_neighbors=_n_neighbours(n_cells)).fit(components)
    across = shallow[search.kneighbors(return_distance=False)] != shallow[:, None]
    return across.mean() * n_cells * (n_cells - 1) / (2 * n_shallow * (n_cells - n_shallow))


def log_ratio_spread(factors: np.ndarray, others: np.ndarray) -> float:
    both = (factors > 0) & (others > 0)
    return estimation_error(factors[both], others[both]) if both.sum() > 1 else np.nan


def _n_neighbours(n_cells: int) -> int:
    return min(MOST_NEIGHBOURS, int(np.sqrt(n_cells)))
