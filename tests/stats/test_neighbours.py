import numba
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpunorm.base.errors import InputError
from gpunorm.stats import neighbours
from gpunorm.stats.neighbours import mixing_by_batch, nearest
from tests.embeddings.measures import batch_mixing


def clouds(n_points, width=10, seed=0):
    centres = 4 * np.random.default_rng(0).normal(size=(8, width))
    rng = np.random.default_rng(seed + 1)
    return centres[rng.integers(8, size=n_points)] + rng.normal(size=(n_points, width))


@pytest.fixture
def indexed(monkeypatch):
    monkeypatch.setattr(neighbours, "MOST_KNOWN_EXACT", 0)
    monkeypatch.setattr(neighbours, "MOST_QUERIES_EXACT", 0)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n_known", "k"), [(701, 15), (40, 1), (17, 16), (5, 15)])
def test_small_input_is_searched_exactly(device, metric, n_known, k):
    known, queries = clouds(n_known), clouds(90, seed=1)
    distances = cdist(queries, known, metric)
    found = nearest(known, queries, k, metric=metric, device=device)
    np.testing.assert_array_equal(found.indices, np.argsort(distances)[:, :k])
    np.testing.assert_allclose(found.distances, np.sort(distances)[:, :k], rtol=1e-4)


def test_points_far_from_the_origin_keep_their_neighbours():
    points = clouds(300)
    moved = nearest(points + 1e5, None, 5)
    np.testing.assert_array_equal(moved.indices, np.argsort(cdist(points, points))[:, 1:6])


def test_a_point_is_not_its_own_neighbour_even_among_copies(device):
    points = np.repeat(clouds(3), 20, axis=0)
    found = nearest(points, None, 5, device=device)
    assert (found.indices != np.arange(60)[:, None]).all()
    assert (found.indices // 20 == np.arange(60)[:, None] // 20).all()
    assert not found.distances.any()


def test_too_few_points_give_fewer_neighbours():
    assert nearest(clouds(1), None, 5).indices.shape == (1, 0)
    assert nearest(clouds(0), clouds(3), 5).indices.shape == (3, 0)
    assert nearest(clouds(9), clouds(0), 5).distances.shape == (0, 5)


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="NaN"):
        nearest(clouds(9), np.full((1, 10), np.nan), 3)
    with pytest.raises(InputError, match="metric"):
        nearest(clouds(9), None, 3, metric="manhattan")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_index_finds_nearly_all_neighbours(indexed, metric):
    points = clouds(20_000, 30)
    found = nearest(points, points[:200] + 0.1, 15, metric=metric).indices
    truth = np.argpartition(cdist(points[:200] + 0.1, points, metric), 15)[:, :15]
    assert (found[:, :, None] == truth[:, None]).any(axis=2).mean() > 0.98


def test_the_index_ignores_the_number_of_threads(indexed, monkeypatch):
    monkeypatch.setattr(neighbours, "QUERIES_PER_TASK", 500)
    points, found = clouds(4000), []
    for threads in 1, 3:
        monkeypatch.setattr(numba, "get_num_threads", lambda threads=threads: threads)
        found.append(nearest(points, None, 10).indices)
    np.testing.assert_array_equal(*found)


def test_a_query_whose_lists_are_too_short_is_searched_exactly(indexed, monkeypatch):
    monkeypatch.setattr(neighbours, "POINTS_PER_LIST", 2)
    known, queries = clouds(400), clouds(20, seed=1)
    found = nearest(known, queries, 300).indices
    np.testing.assert_array_equal(np.sort(found), np.sort(cdist(queries, known).argsort()[:, :300]))


def test_mixing_runs_from_apart_to_alike(device):
    points, batches = clouds(1500), np.random.default_rng(0).choice(3, 1500, p=[0.7, 0.2, 0.1])
    assert batch_mixing(points, batches, device) > 0.95
    assert batch_mixing(points + 20 * batches[:, None], batches, device) == 0
    assert 0.2 < batch_mixing(points + 20 * (batches[:, None] == 2), batches, device) < 0.75


def test_mixing_leaves_out_empty_and_unlabelled_cells():
    batches = np.repeat([0, 1, -1], 100)
    points = clouds(300) + 20 * (batches[:, None] == 1)
    points[::2] = 0
    assert batch_mixing(points, batches) == 0
    assert np.isnan(batch_mixing(points, np.minimum(batches, 0)))


def test_an_atlas_is_judged_by_a_sample(monkeypatch):
    monkeypatch.setattr("gpunorm.stats.neighbours.MOST_CELLS_MIXED", 1200)
    batches = np.sort(np.random.default_rng(0).integers(-1, 3, 6000))
    points = np.random.default_rng(1).normal(size=(6000, 5)) + 50 * (batches[:, None] == 1)
    overall, by_batch = mixing_by_batch(points, batches)
    np.testing.assert_allclose([overall, *by_batch], [0.5, 0.75, 0, 0.75], atol=0.06)
