import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from tests.matrices import (
    awkward_counts,
    real_counts,
    shared_path,
    with_duplicates,
    with_explicit_zeros,
)
from tests.reference.count_models import entry_deviance, null_means

X, BATCH = awkward_counts(n_cells=130)


def plain(X, family, batch=None):
    return entry_deviance(X.astype(float), null_means(X, batch), family).sum(axis=0)


@pytest.mark.parametrize("batch", [None, BATCH], ids=["one", "batches"])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("scale", [1, 0.7])
def test_against_the_plain_way(device, family, batch, scale):
    deviance = gn.gene_deviance(X * scale, family=family, batch=batch, device=device)
    np.testing.assert_allclose(deviance, plain(X * scale, family, batch), rtol=1e-9)
    assert deviance[5] == 0


@pytest.mark.parametrize("form", [sp.csc_matrix, with_duplicates, with_explicit_zeros])
def test_forms_and_chunks(form):
    deviance = gn.gene_deviance(form(X), batch=BATCH, device=CpuDevice(chunk_bytes=5000))
    np.testing.assert_allclose(deviance, plain(X, "binomial", BATCH), rtol=1e-9)


def test_a_gene_with_all_of_a_cells_counts_and_a_batch_without_any(device):
    counts = np.array([[5, 0], [1, 3], [0, 0], [7, 0]])
    deviance = gn.gene_deviance(counts, batch=[0, 0, 1, 2], device=device)
    np.testing.assert_allclose(deviance, plain(counts[:2], "binomial"))


@pytest.mark.parametrize("name", ["osmfish_cortex", "pbmc3k", "pbmc_facs", "worm_neurons"])
@pytest.mark.parametrize("key", ["binomial", "poisson", "binomial_batch"])
def test_same_as_scry(fast_device, name, key, record_property):
    counts, labels = real_counts(name)
    expected = np.load(shared_path(f"reference/scry/{name}.npz"))[f"deviance_{key}"]
    batch = labels if "batch" in key else None
    deviance = gn.gene_deviance(counts, family=key.split("_")[0], batch=batch, device=fast_device)
    record_property(
        "difference", float(np.max(np.abs(deviance - expected) / np.maximum(expected, 1e-9)))
    )
    np.testing.assert_allclose(deviance, expected, rtol=1e-6)


def test_bad_options():
    with pytest.raises(gn.InputError, match="'binomial', 'poisson'"):
        gn.gene_deviance(X, family="negative_binomial")
    with pytest.raises(gn.InputError, match="`batch` has length 2"):
        gn.gene_deviance(X, batch=[0, 1])


def test_stored_zeros_on_each_device(device):
    counts = awkward_counts()[0]
    found = gn.gene_deviance(with_explicit_zeros(counts), device=device)
    np.testing.assert_allclose(found, gn.gene_deviance(counts, device="cpu"), rtol=1e-9)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_cells_within_and_beyond_the_tables(device, family):
    totals = [40, 2**16 - 1, 2**16, 10**7]
    counts = np.random.default_rng(0).multinomial(totals, np.arange(1, 9) / 36).astype(np.float32)
    counts = np.vstack([counts, [0.5, 1.5, 3, 0, 1, 0, 0, 2]])  # fractions with a whole total
    with gn.settings.override(assume_counts=True):
        deviance = gn.gene_deviance(counts, family=family, device=device)
    np.testing.assert_allclose(deviance, plain(counts, family), rtol=1e-8)


@pytest.mark.parametrize("sizes", [[3000], [1000, 1, 999, 1000], [2500, 500], [6] * 500], ids=len)
def test_batches_that_begin_and_end_anywhere_in_a_task(sizes):
    rng = np.random.default_rng(0)
    X, batch = rng.poisson(2, (3000, 9)), rng.permutation(np.repeat(range(len(sizes)), sizes))
    counts = as_counts(X, "cpu")
    deviance = gn.gene_deviance(counts, batch=batch)
    np.testing.assert_allclose(deviance, plain(X, "binomial", batch), rtol=1e-9)
    np.testing.assert_array_equal(counts.findings["gene totals"], X.sum(axis=0))


def test_gene_totals_include_cells_that_hold_only_other_features():
    X = np.array([[1, 2, 3], [0, 0, 4], [2, 1, 0]])
    counts = as_counts(X, "cpu", genes=np.array([True, True, False]))
    gn.gene_deviance(counts)
    np.testing.assert_array_equal(counts.gene_totals, X.sum(axis=0))
