import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import CpuDevice
from tests.embeddings.measures import neighbours
from tests.matrices import small_counts
from tests.reference.embedding import embedding, gene_terms, typical

X = small_counts(n_cells=300, n_genes=90, depth=2)[0]
SIZES = X.sum(axis=1) / np.median(X.sum(axis=1))
BATCHES = {
    "one": np.zeros(300, int),
    "long and one of a cell": np.repeat([2, 0, 1], [200, 99, 1]),
    "many short": np.arange(300) % 40,
}


def best_first(fit):
    return fit.genes[np.argsort(fit.gene_ranks)]


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_genes_and_weights_are_those_of_the_plain_formulas(device, batch):
    fit = gn.embed(X, 2, n_top_genes=25, batch=batch, device=device)
    evidence = gene_terms(X, SIZES / typical(SIZES, batch), batch)[2]
    np.testing.assert_array_equal(best_first(fit), np.argsort(-evidence)[:25])
    expected = embedding(X, fit.genes, 2, batches=batch)[0]
    np.testing.assert_allclose(fit.scores, expected, atol=1e-4 * np.abs(expected).max())


def test_many_chunks_and_several_passes_give_the_same():
    options = {"n_top_genes": 25, "batch": BATCHES["many short"]}
    expected = gn.embed(X, 2, device="cpu", **options)
    with gn.settings.override(memory=120_000):  # room for ten batches a pass
        found = gn.embed(X, 2, device=CpuDevice(chunk_bytes=60_000), **options)
    np.testing.assert_array_equal(best_first(found), best_first(expected))
    np.testing.assert_allclose(found.variance, expected.variance, rtol=1e-5)


def test_the_order_of_the_genes_plays_no_part():
    counts = np.random.default_rng(0).binomial(X, 0.2)  # many genes have the same total
    counts = counts[counts.any(axis=1)]
    forward, back = (gn.embed(each, 2, n_top_genes=30) for each in (counts, counts[:, ::-1]))
    np.testing.assert_array_equal(best_first(forward), 89 - best_first(back))


def test_a_gene_that_only_tells_batches_apart_is_not_chosen():
    batch = np.arange(300) % 2
    counts = np.column_stack([X, np.random.default_rng(0).poisson(6 * SIZES * batch)])
    assert 90 in gn.embed(counts, 2, n_top_genes=5, device="cpu").genes
    assert 90 not in gn.embed(counts, 2, n_top_genes=20, batch=batch, device="cpu").genes


def test_the_choice_is_among_the_given_genes():
    ranked = best_first(gn.embed(X, 2, device="cpu"))
    fit = gn.embed(X, 2, genes=ranked[::-2], n_top_genes=5, device="cpu")
    np.testing.assert_array_equal(best_first(fit), ranked[::-2][::-1][:5])
    assert gn.embed(X, 2, genes=ranked, device="cpu").gene_ranks is None


def test_twenty_cells_with_markers_of_their_own_stay_together():
    rng, counts = np.random.default_rng(0), gn.simulate("strong", n_cells=1500, n_genes=3000).X
    markers = np.zeros((1500, 10), np.int32)
    totals = np.asarray(counts.sum(axis=1)).reshape(-1, 1)
    markers[:20] = rng.poisson(3 * totals[:20] / np.median(totals), (20, 10))
    fit = gn.embed(sp.hstack([counts, markers], "csr"), device="cpu")
    assert np.isin(np.arange(3000, 3010), fit.genes).all()
    assert (neighbours(fit.scores)[:20, :8] < 20).mean() > 0.9


def test_batches_of_one_cell_each_are_refused():
    with pytest.raises(gn.InputError, match="within a batch"):
        gn.embed(X, batch=np.arange(300), device="cpu")
