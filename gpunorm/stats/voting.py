"""Labels cells by their nearest labelled neighbours."""

import numpy as np
import scipy.sparse


def neighbour_vote(
    known: np.ndarray, labels: np.ndarray, new: np.ndarray, n_neighbours: int, metric: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each new point's label, and the share of the votes that it got. A label of -1 has no vote."""
    from sklearn.neighbors import NearestNeighbors

    known, labels = known[labels >= 0], labels[labels >= 0]
    n_neighbours = min(n_neighbours, len(known))
    search = NearestNeighbors(n_neighbors=n_neighbours, algorithm="brute", metric=metric).fit(known)
    nearest = labels[search.kneighbors(new, return_distance=False)]
    # Of labels with equal votes, that with the nearer voters wins.
    weights = np.tile(1 + np.linspace(0.5, 0, n_neighbours) / n_neighbours, len(new))
    offsets = np.arange(len(new) + 1) * n_neighbours
    votes = scipy.sparse.csr_array((weights, nearest.flatten(), offsets))
    votes.sum_duplicates()
    winners = votes.argmax(axis=1)
    return winners, (nearest == winners[:, None]).mean(axis=1)
