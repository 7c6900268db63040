from collections import namedtuple

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.base.options import Labels
from gpunorm.device import CpuDevice
from gpunorm.embeddings import integration
from gpunorm.embeddings.default import Plan
from gpunorm.matrix import as_counts
from gpunorm.matrix.scaling import stored
from gpunorm.stats.moments import as_batches
from tests.embeddings.measures import neighbours
from tests.reference.embedding import embedding

N_GENES = 150


def study(n_cells, depth=1.0):
    """Counts, types, batches and factors. The batches differ in their mix, and one has a type of
    its own."""
    rng = np.random.default_rng(0)
    levels = rng.lognormal(0.5, 0.8, N_GENES) * rng.lognormal(0, 0.7, (4, N_GENES))
    factors = rng.lognormal(0, 0.6, (2, N_GENES))
    mixes = [0.5, 0.25, 0.15, 0.1], [0.25, 0.35, 0.4, 0]
    types = np.concatenate([rng.choice(4, n_cells // 2, p=mix) for mix in mixes])
    batches = np.arange(n_cells) // (n_cells // 2)
    sizes = rng.lognormal(0, 0.3, n_cells) * np.where(batches, depth, 1)
    return rng.poisson(sizes[:, None] * levels[types] * factors[batches]), types, batches, factors


Integrated = namedtuple("Integrated", ["fit", "batches", "factors"])


def integrated(X, *columns, device="cpu", **options):
    labels = [as_batches(each, X.shape[0]) for each in columns]
    counts, rng = as_counts(X, device), np.random.default_rng(0)
    return Integrated(*integration.integrate(counts, labels, 5, rng, **options))


def assert_joined(scores, types, batches):
    near, shared = neighbours(scores), types < 3
    for each in np.unique(types):
        assert (types[near][types == each] == each).mean() > 0.95
    share = np.bincount(types, batches) / np.bincount(types)
    ideal = np.where(batches, 1 - share[types], share[types])
    assert (batches[near] != batches[:, None])[shared].mean() > 0.85 * ideal[shared].mean()


@pytest.mark.parametrize("sample_size", [8000, 400], ids=["all cells", "a sample"])
def test_batches_are_joined_and_their_factors_found(monkeypatch, sample_size):
    monkeypatch.setattr(integration, "SAMPLE_SIZE", sample_size)
    monkeypatch.setattr(integration, "LEAST_PER_BATCH", 300)  # so that fewer still give the axes
    X, types, batches, factors = study(1000)
    fit, _, found = integrated(X, batches)
    assert_joined(fit.scores, types, batches)
    errors = np.log(found[0] / found[1] / (factors[0] / factors[1]))
    of_totals = np.log(X[:500].sum(axis=0) / X[500:].sum(axis=0) / (factors[0] / factors[1]))
    assert errors.std() < 0.12 < of_totals.std() / 1.5


def test_a_far_deeper_batch_that_has_most_cells_needs_no_more_than_its_factors():
    X, types, batches, factors = study(1000, depth=70)
    X, types, batches = X[200:], types[200:], batches[200:].astype(np.int32)
    sizes = (X / factors[batches]).sum(axis=1)
    plan = Plan.of(as_counts(X, "cpu"), None, None, as_batches(batches, 800), sizes)
    scores = plan.embedded(3, np.random.default_rng(0), factors, batches)["scores"]
    for each in range(3):
        shallow, deep = (scores[(types == each) & (batches == batch)] for batch in (0, 1))
        assert (np.abs(shallow.mean(axis=0) - deep.mean(axis=0)) < shallow.std(axis=0) / 2).all()


def test_batches_of_other_types_are_not_drawn_together():
    X, types, batches, _ = study(2000)
    X, types = X[batches == 0], types[batches == 0]
    near = neighbours(integrated(X, types % 2).fit.scores)
    assert (types[near] == types[:, None]).mean() > 0.99


def test_factors_enter_the_values_as_in_the_plain_formula(device):
    X, _, batches, factors = study(120)
    plan = Plan.of(as_counts(X, device), None, 40, as_batches(batches, 120), None)
    found = plan.embedded(2, np.random.default_rng(0), factors, batches.astype(np.int32))["scores"]
    own = factors[batches][:, plan.genes]
    expected = embedding(X, plan.genes, 2, batches=batches, factors=own)[0]
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_a_cluster_of_one_batch_says_nothing_about_its_factors():
    X, types, batches, _ = study(600)
    marker = 9 * (types == 3)
    counts = stored(as_counts(np.column_stack([X, marker]), "cpu"))
    types[np.flatnonzero(batches)[:3]] = 3  # strays
    labels = Labels(batches, np.arange(2)), Labels(types, np.arange(4))
    found = integration.factors_within(counts, X.sum(axis=1) / 400, *labels)[:, -1]
    assert found[0] / found[1] < 1.5


def test_the_devices_and_small_chunks_agree(fast_device):
    X, _, batches, _ = study(200)
    expected = integrated(X, batches, device=CpuDevice(chunk_bytes=100_000))
    found = integrated(sp.csr_matrix(X), batches, device=fast_device)
    np.testing.assert_allclose(found.factors, expected.factors, rtol=1e-3)
    np.testing.assert_allclose(found.fit.scores, expected.fit.scores, atol=0.02)


def test_each_combination_of_two_columns_has_its_factors():
    X, types, batches, _ = study(600)
    lanes = np.where(batches, np.arange(600) % 2, 0)
    fit, combined, factors = integrated(X, np.array(["a", "b"])[batches], lanes)
    assert list(combined.names) == ["a, 0", "b, 0", "b, 1"]
    assert np.log(factors[1] / factors[2]).std() < np.log(factors[0] / factors[1]).std() / 4
    assert_joined(fit.scores, types, batches)


def test_empty_cells_and_genes_and_tiny_batches():
    X, types, batches, _ = study(400)
    padded = np.pad(X, [(0, 2), (0, 1)])
    padded[400, :N_GENES] = X[0]
    fit, _, factors = integrated(padded, np.append(batches, [2, 3]))
    assert_joined(fit.scores[:400], types, batches)
    assert np.isfinite(fit.scores).all()
    assert not fit.scores[401].any()
    assert (factors[3] == 1).all()
    assert (factors[:, -1] == 1).all()


def test_one_batch_gives_the_plain_embedding():
    X = study(100)[0]
    with pytest.warns(gn.GpunormWarning, match="one batch"):
        fit, _, factors = integrated(X, np.zeros(100), size_factors=X.sum(axis=1))
    np.testing.assert_allclose(fit.scores, gn.embed(X, 5, device="cpu").scores, atol=1e-3)
    assert (factors == 1).all()
