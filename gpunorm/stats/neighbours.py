"""Each point's nearest neighbours, and how well batches mix among them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.device import Array, CpuDevice, Device, slices_of

# Up to either size, comparing all pairs on the CPU takes no longer than an index does.
MOST_KNOWN_EXACT, MOST_QUERIES_EXACT = 15_000, 1000
# The index sorts the known points into lists by k-means, and a query reads the nearest lists. So
# its work hardly grows with the number of points.
POINTS_PER_LIST, LISTS_READ = 96, 24
TRAINING_POINTS_PER_LIST, TRAINING_ROUNDS = 16, 4
QUERIES_PER_TASK, FEWEST_QUERIES_PER_TILE = 8192, 32
# A batch's own mixing is given where enough of the drawn cells are from it.
MIXING_NEIGHBOURS, FEWEST_DRAWN = 15, 10
# An atlas is judged by a sample of this size.
MOST_CELLS_MIXED = 100_000
#: Below this, samples count as lying apart. Two protocols of equal size give at most 0.5.
LOW_MIXING = 0.6


class Neighbours(NamedTuple):
    #: Queries x neighbours, the nearest first: rows of the known points, in int32.
    indices: np.ndarray
    #: In float32. By angle, a distance is 1 less the cosine.
    distances: np.ndarray


def nearest(
    known: np.ndarray,
    queries: np.ndarray | None,
    k: int,
    *,
    metric: str = "euclidean",
    device: Device | None = None,
) -> Neighbours:
    """The `k` known points that lie nearest to each query, or all of them if there are fewer.

    Without queries, each known point gets its nearest others. The search is exact, but for many
    queries among many points on the CPU, where it misses a few. It always gives the same result.
    """
    device, among_themselves = device or CpuDevice(), queries is None
    known, queries = _prepared(known, queries, metric)
    k = min(k + among_themselves, len(known))
    is_large = len(known) > MOST_KNOWN_EXACT and len(queries) > MOST_QUERIES_EXACT
    if k == 0 or len(queries) == 0:
        indices = np.zeros((len(queries), k), np.int32)
    elif device.kind == "cpu" and is_large:
        indices = _from_index(known, queries, k, device)
    else:
        indices = _from_all_pairs(known, queries, k, device)
    if among_themselves and k > 0:
        indices = _without(indices, np.arange(len(indices)))
    indices, squares = _in_order(known, queries, indices)
    return Neighbours(indices, squares / 2 if metric == "cosine" else np.sqrt(squares))


def _prepared(
    known: np.ndarray, queries: np.ndarray | None, metric: str
) -> tuple[np.ndarray, np.ndarray]:
    """Points whose euclidean distances rank as the metric does, centred for float32's sake."""
    if metric not in ("euclidean", "cosine"):
        raise InputError(f"`metric` must be 'euclidean' or 'cosine', not {metric!r}.")
    sets = [np.asarray(each) for each in (known, queries) if each is not None]
    if not all(np.isfinite(each).all() for each in sets):
        raise InputError("Neighbours cannot be found among scores that hold NaN or infinity.")
    if metric == "cosine":
        sets = [each / np.maximum(np.linalg.norm(each, axis=1), 1e-30)[:, None] for each in sets]
    centre = sets[0].sum(axis=0, dtype=np.float64) / max(len(known), 1)
    sets = [np.subtract(each, centre, out=np.empty(each.shape, np.float32)) for each in sets]
    return sets[0], sets[-1]


def _from_all_pairs(known: np.ndarray, queries: np.ndarray, k: int, device: Device) -> np.ndarray:
    """By matrix products, a tile of queries at a time.

    Selecting among all distances would cost more than the products. So the known points are dealt
    into sets, and only the `k` sets with the nearest members are searched, which hold the answer.
    """
    xp, (n_known, width) = device.xp, known.shape
    per_set = max(math.isqrt(n_known // k), 1)
    n_sets = -(-n_known // per_set)
    # A query and a 1, times a column, is its squared distance but for a term of the query's own.
    columns = np.zeros((width + 1, per_set * n_sets), np.float32)
    columns[:-1, :n_known], columns[-1, n_known:] = -2 * known.T, np.finfo(np.float32).max
    columns[-1, :n_known] = np.einsum("ij,ij->i", known, known)
    on_device, members = device.asarray(columns), xp.arange(per_set)[:, None] * n_sets

    def least(values: Array) -> Array:
        return xp.argpartition(values, k - 1, axis=1)[:, :k]

    def search(part: slice) -> np.ndarray:
        tile = device.asarray(np.pad(queries[part], ((0, 0), (0, 1)), constant_values=1))
        distances, rows = tile @ on_device, xp.arange(len(tile))[:, None]
        sets = least(distances.reshape(len(tile), per_set, n_sets).min(axis=1))
        candidates = (sets[:, None, :] + members).reshape(len(tile), -1)
        found = candidates[rows, least(distances.ravel().take(candidates + rows * len(columns.T)))]
        return device.to_host(found.astype(np.int32))  # synchronizes

    query_bytes = 4 * columns.shape[1] + 32 * (n_sets + k * per_set)
    # Each tile reads all known points, which too few queries would not repay.
    n_queries = max(device.tile_bytes() // query_bytes, FEWEST_QUERIES_PER_TILE)
    return np.concatenate(device.map(search, slices_of(len(queries), n_queries)))


def _from_index(known: np.ndarray, queries: np.ndarray, k: int, device: Device) -> np.ndarray:
    """By an inverted file of Faiss (Douze et al. 2024)."""
    import faiss

    def padded(points: np.ndarray) -> np.ndarray:
        """Its loops are fastest over whole vectors of eight."""
        return np.pad(points, ((0, 0), (0, -points.shape[1] % 8)))

    def in_parts(function: Callable[[np.ndarray], np.ndarray], points: np.ndarray) -> np.ndarray:
        def task(part: slice) -> np.ndarray:
            with _one_faiss_thread():
                return function(padded(points[part]))

        return np.concatenate(device.map(task, slices_of(len(points), QUERIES_PER_TASK)))

    # Beyond a million points the lists grow, since choosing among them would take over.
    n_lists = max(min(len(known) // POINTS_PER_LIST, 10 * math.isqrt(len(known))), 1)
    drawn = np.random.default_rng(0).permutation(len(known))[: TRAINING_POINTS_PER_LIST * n_lists]
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(width := padded(known[:1]).size), width, n_lists)
    index.cp.niter, index.cp.min_points_per_centroid = TRAINING_ROUNDS, 1
    index.nprobe = min(max(LISTS_READ, k // 4), n_lists)
    with _one_faiss_thread():
        index.train(padded(known[drawn]))
        index.add(padded(known))

    # Queries that read the same lists follow each other, and so find them in the cache.
    order = np.argsort(in_parts(lambda part: index.quantizer.search(part, 1)[1], queries)[:, 0])
    indices = np.empty((len(queries), k), np.int32)
    indices[order] = in_parts(lambda part: index.search(part, k)[1], queries[order])
    if (short := indices[:, -1] < 0).any():  # their lists held fewer than k points
        indices[short] = _from_all_pairs(known, queries[short], k, device)
    return indices


@contextmanager
def _one_faiss_thread() -> Iterator[None]:
    """OpenMP's threads hang after a fork, and ours make results that ignore their number."""
    import faiss

    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)  # for the calling thread alone
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


def _without(indices: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Drops each point from its own neighbours; or the last, if its copies have crowded it out."""
    dropped = indices == own[:, None]
    dropped[:, -1] |= ~dropped.any(axis=1)
    return indices[~dropped].reshape(len(indices), indices.shape[1] - 1)


def _in_order(
    known: np.ndarray, queries: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By squared distance, and then by number. Differences keep the digits that products lose."""
    indices, squares, host = np.sort(indices), np.empty(indices.shape, np.float32), CpuDevice()

    def order(part: slice) -> None:
        differences = known.take(indices[part], axis=0)
        differences -= queries[part, None]
        found = np.einsum("ijk,ijk->ij", differences, differences)
        ranks = np.argsort(found, kind="stable")
        indices[part] = np.take_along_axis(indices[part], ranks, 1)
        squares[part] = np.take_along_axis(found, ranks, 1)

    query_bytes = max(4 * indices.shape[1] * known.shape[1], 1)
    host.map(order, slices_of(len(queries), host.tile_bytes() // query_bytes))
    return indices, squares


def mixing_by_batch(
    scores: np.ndarray, batches: np.ndarray, device: Device | None = None
) -> tuple[float, np.ndarray]:
    """The share of a draw of cells' neighbours from other batches, over what a perfect mix would
    give: for all of them, and for those of each batch.

    It is near 0 where batches lie apart, and 1 where they cannot be told apart. Cells with a
    negative batch, or with scores of 0 as empty cells have, are left out. NaN for one batch.
    """
    n_batches = int(batches.max(initial=-1)) + 1
    used = np.flatnonzero((batches >= 0) & scores.any(axis=1))
    used = np.random.default_rng(0).permutation(used)[:MOST_CELLS_MIXED]
    sizes, by_batch = np.bincount(batches[used], minlength=n_batches), np.full(n_batches, np.nan)
    if np.count_nonzero(sizes) < 2:
        return math.nan, by_batch
    drawn = used[:MOST_QUERIES_EXACT]
    found = nearest(scores[used], scores[drawn], MIXING_NEIGHBOURS + 1, device=device).indices
    others = used[_without(found, np.arange(len(drawn)))]
    shares = (batches[others] != batches[drawn, None]).mean(axis=1)
    n_drawn, observed = (np.bincount(batches[drawn], each, n_batches) for each in (None, shares))
    perfect = n_drawn * (len(used) - sizes) / (len(used) - 1)
    np.divide(observed, perfect, out=by_batch, where=n_drawn >= FEWEST_DRAWN)
    return min(float(observed.sum() / perfect.sum()), 1.0), np.minimum(by_batch, 1)
