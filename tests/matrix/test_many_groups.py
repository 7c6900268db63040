"""With a batch or a cluster for every few cells, work keeps to the budget or is refused."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.simulation import draw

X = draw("moderate", n_cells=1200, n_genes=2000, depth=0.3).counts
GROUPS = np.arange(1200) // 2
BUDGET = 8_000_000


def peak_within_budget(function):
    tracemalloc.start()
    try:
        with gn.settings.override(memory=BUDGET):
            return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_deviance_takes_more_passes(fast_device):
    expected = gn.gene_deviance(X, batch=GROUPS, device="cpu")
    deviance = partial(gn.gene_deviance, X, batch=GROUPS, device=fast_device)
    found, peak = peak_within_budget(deviance)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-6)
    assert peak < BUDGET or fast_device.kind == "cuda"


@pytest.mark.parametrize("function", [gn.null_residuals, gn.residual_pca, gn.glm_pca])
def test_models_of_each_batch_are_refused_until_they_fit(function):
    with pytest.raises(gn.InputError, match=r"600 groups of cells by genes needs 76\.8 MB"):
        peak_within_budget(partial(function, X, batch=GROUPS, device="cpu"))


def test_few_genes_of_many_batches():
    call = partial(gn.null_residuals, X, batch=GROUPS, genes=np.arange(20), device="cpu")
    expected = call()
    found, peak = peak_within_budget(call)
    np.testing.assert_array_equal(found, expected)
    assert peak < BUDGET


@pytest.mark.parametrize("method", ["pooled", "refined"])
def test_profiles_of_clusters(method):
    call = partial(gn.size_factors, X, method=method, device="cpu")
    with pytest.raises(gn.InputError, match="600 groups of cells by genes"):
        peak_within_budget(partial(call, clusters=GROUPS))
    expected = call(clusters=GROUPS // 8)
    found, peak = peak_within_budget(partial(call, clusters=GROUPS // 8))
    np.testing.assert_array_equal(found, expected)
    assert peak < BUDGET
