"""`method="auto"` pools where that is reliable, and is never much worse than library sizes."""

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.factors.pooling.auto import automatic_size_factors
from gpunorm.matrix import as_counts
from gpunorm.simulation import SCENARIOS, draw, estimation_error
from tests.matrices import real_counts, small_counts, thinned

pytestmark = pytest.mark.filterwarnings("ignore:.*cells are empty")


def factors(X, method="auto"):
    return gn.size_factors(X, method=method, device="cpu")


def excess_error(X, truth):
    used = (X.getnnz(axis=1) > 0) & (truth > 0)
    ours, library = (
        estimation_error(factors(X, m)[used], truth[used]) for m in ("auto", "library")
    )
    return ours - library


@pytest.mark.parametrize(
    ("sizes", "method", "reason"),
    [
        ({"n_cells": 330, "n_genes": 1500}, "pooled", "corrects the totals"),
        ({"n_cells": 60, "n_genes": 4000, "depth": 50}, "pooled", "so deep"),
        ({"n_cells": 330, "n_genes": 300, "depth": 0.3}, "refined", "so few counts or genes"),
        ({"n_cells": 330, "n_genes": 40}, "library", "too few genes (40)"),
        ({"n_cells": 24, "n_genes": 1500}, "library", "too few cells"),
    ],
)
def test_it_gives_the_factors_of_the_method_that_it_names(fast_device, sizes, method, reason):
    X, _ = small_counts(**sizes)
    result = automatic_size_factors(as_counts(X, fast_device))
    assert result.method == method
    assert reason in result.reason
    named = gn.size_factors(X, method=method, device=fast_device)
    np.testing.assert_allclose(result.size_factors, named, rtol=1e-12)


def test_a_given_cluster_that_pooling_cannot_solve_well():
    X, labels = small_counts(n_cells=330, n_genes=1500)
    labels[:23] = 3
    result = automatic_size_factors(as_counts(X, "cpu"), clusters=labels)
    assert (result.method, result.reason) == (
        "refined",
        "pooling is unstable in a cluster of 23 cells",
    )


@pytest.mark.parametrize("name", ["pbmc3k", "pbmc_facs"])
def test_ordinary_data_is_pooled(name):
    X, _ = real_counts(name)
    np.testing.assert_array_equal(factors(X), factors(X, "pooled"))


@pytest.mark.parametrize("depth", [100, 250, 500])
@pytest.mark.parametrize("name", ["mixology_celseq2", "pbmc3k"])
def test_shallow_cells(name, depth):
    X, _ = real_counts(name)
    part = thinned(X, depth / np.median(X.sum(axis=1).A1))
    assert excess_error(part, factors(X - part, "pooled")) <= 0.03


@pytest.mark.parametrize(("every", "depth"), [(4, 370), (4, 1100), (10, 550), (30, 550), (50, 100)])
@pytest.mark.parametrize("name", ["mixology_celseq2", "mixology_rnamix_celseq2"])
def test_a_minority_of_much_shallower_cells(name, every, depth):
    X, _ = real_counts(name)
    shallow = np.arange(X.shape[0]) % every == 0
    kept = np.where(shallow, depth / np.median(X.sum(axis=1).A1), 1)
    part, truth = thinned(X, kept), factors(X, "pooled") * kept
    ratios = factors(part) / truth
    assert np.median(ratios[shallow]) / np.median(ratios[~shallow]) == pytest.approx(1, abs=0.15)
    assert excess_error(part, truth) <= 0


def test_a_shallow_minority_among_few_deep_cells():
    X, _ = real_counts("mixology_celseq2")
    kept = np.where(np.arange(90) % 4 == 0, 0.01, 1)
    assert excess_error(thinned(X[:90], kept), factors(X, "pooled")[:90] * kept) <= 0.03


def test_two_failed_wells_do_not_cost_the_rest_a_large_correction():
    X, _ = real_counts("islam2011")
    np.testing.assert_array_equal(factors(X), factors(X, "pooled"))


def test_few_cells():
    X, _ = real_counts("pbmc3k")
    truth = factors(X, "pooled")
    assert max(excess_error(X[:n], truth[:n]) for n in (22, 25, 30, 41, 60, 100)) <= 0.03


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_very_shallow_simulations(scenario):
    drawn = draw(scenario, depth=0.02)
    assert excess_error(drawn.counts, drawn.size_factors) <= (
        0.01 if scenario == "no_de" else -0.03
    )


@pytest.mark.parametrize("method", ["auto", "refined"])
def test_a_gene_panel_is_not_noisy(method):
    X, _ = real_counts("osmfish_cortex")
    X = X[X.sum(axis=1).A1 >= 50]
    half = thinned(X, 0.5)
    ours, library = (
        estimation_error(factors(half, m), factors(X - half, m)) for m in (method, "library")
    )
    assert ours <= 1.2 * library
