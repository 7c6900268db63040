"""A clustering is judged by the factors that it leads to."""

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.factors.clustering import _cpu, _cuda, kmeans
from gpunorm.factors.clustering.kmeans import merge_small, rough_clusters
from gpunorm.matrix import as_counts
from gpunorm.matrix.rows import rows_from_dense
from gpunorm.simulation import draw, estimation_error
from tests.matrices import real_counts, shared_path

MOST_ERROR = {"no_de": 0.03, "moderate": 0.035, "strong": 0.125, "varying": 0.03}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scenario", MOST_ERROR)
def test_error_on_the_papers_scenarios(scenario, seed):
    simulation = draw(scenario, rng=seed)
    factors = gn.size_factors(simulation.counts, method="pooled", rng=seed)
    assert estimation_error(factors, simulation.size_factors) <= MOST_ERROR[scenario]


@pytest.mark.parametrize("name", ["pbmc_facs", "pbmc3k"])
def test_close_to_scran_with_its_own_clusters(name):
    expected = np.load(shared_path(f"reference/scran/{name}.npz"))["quick_default"]
    assert (
        estimation_error(gn.size_factors(real_counts(name)[0], method="pooled"), expected) <= 0.15
    )


def test_a_sample_finds_the_populations_on_each_device(device, monkeypatch):
    monkeypatch.setattr(kmeans, "SMALLEST_SAMPLE", 200)
    simulation = draw("strong", n_cells=600, n_genes=200)
    labels = rough_clusters(as_counts(simulation.counts, device), 0)
    assert len(set(zip(labels, simulation.populations, strict=True))) == len(set(labels)) == 3
    np.testing.assert_array_equal(labels, rough_clusters(as_counts(simulation.counts, "cpu"), 0))


def test_both_devices_give_one_clustering_of_real_cells(gpu):
    X, _ = real_counts("pbmc3k")
    labels = rough_clusters(as_counts(X, gpu), 0)
    np.testing.assert_array_equal(labels, rough_clusters(as_counts(X, "cpu"), 0))
    assert np.bincount(labels).min() >= 100


def test_centres_that_float32_cannot_tell_apart(device):
    rng = np.random.default_rng(0)
    X, basis = rng.poisson(1, (200, 50)).astype(np.float32), rng.normal(size=(50, 20)) / 7
    multipliers, columns = rng.uniform(0.5, 2, 200), np.arange(50, dtype=np.int32)
    points = np.log1p(X * multipliers[:, None]) @ basis
    directions, offsets = rng.normal(size=(20, 3)), np.zeros(3)
    leads = points @ (directions[:, 0] - directions[:, 1])
    offsets[1:] = leads[0] + 1e-9, -1000
    for expected in 1, 0:
        arrays = map(device.asarray, (multipliers, columns, basis, directions, offsets))
        rows = rows_from_dense(device, device.asarray(X))[0]
        found = device.to_host(device.kernels(_cpu, _cuda).closest(rows, *arrays))
        np.testing.assert_array_equal(found, (points @ directions + offsets).argmax(axis=1))
        assert found[0] == expected
        offsets[1] -= 2e-9


def test_only_small_or_indistinct_clusters_are_joined():
    centres = np.array([[0.0, 0], [0.5, 0], [20, 0], [30, 0]])
    labels = np.repeat(np.arange(4), [120, 130, 300, 20])
    points = centres[labels] + np.random.default_rng(0).normal(size=(len(labels), 2))
    assert (
        merge_small(CpuDevice(), np.bincount(labels), centres, points)[labels].tolist()
        == [1] * 250 + [0] * 320
    )


def test_a_sample_larger_than_the_gpu(small_gpu):
    X = draw("strong", n_cells=600, n_genes=1000, depth=0.2).counts
    labels = rough_clusters(as_counts(X, small_gpu(4 * 600 * 1000)), 0)
    np.testing.assert_array_equal(labels, rough_clusters(as_counts(X, "cpu"), 0))
