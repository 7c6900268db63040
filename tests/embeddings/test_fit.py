"""New cells' size factors, and the result that the embeddings share."""

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.embeddings import fit
from gpunorm.embeddings.fit import Sizes
from gpunorm.matrix import as_counts
from tests.matrices import real_adata

RNG = np.random.default_rng(0)
#: Two types that differ in 5 abundant genes alone, which treble the total of the second.
LEVELS = np.tile(RNG.lognormal(0, 1, 400), (2, 1))
LEVELS[1, :5] = 2 * LEVELS[0].sum() / 5
FACTORS = RNG.lognormal(0, 0.4, 300)
X = RNG.poisson(FACTORS[:, None] * LEVELS[np.arange(300) % 2]).astype(np.float32)
GENES = np.arange(400)


def estimated(reference, factors, query, genes, device="cpu"):
    sizes = Sizes.of(as_counts(reference, device), factors)
    return sizes.estimated(as_counts(query[:, genes], device), genes)


def error(found, expected):
    return np.sqrt(np.mean(np.log(found / expected) ** 2))


@pytest.mark.parametrize("genes", [GENES, GENES[::-1], GENES[::2], GENES[5:]])
def test_new_cells_get_their_true_factors_whichever_genes_they_have(fast_device, genes):
    found = estimated(X[:200], FACTORS[:200], X[200:], genes, fast_device)
    assert error(found, FACTORS[200:]) < 0.07
    alone = estimated(X[:200], FACTORS[:200], X[203:204], genes, fast_device)
    np.testing.assert_allclose(alone, found[3:4], rtol=1e-9)


def test_factors_that_follow_the_totals_go_on_doing_so():
    totals = X.sum(axis=1, dtype=np.float64)
    np.testing.assert_allclose(estimated(X[:200], totals[:200] / 7, X, GENES), totals / 7, 1e-6)


def test_a_factor_grows_with_depth_and_stays_positive_in_the_oddest_cell():
    odd = np.vstack([50 * np.eye(400), np.zeros(400)])
    found = estimated(X, FACTORS, np.vstack([X[:2], 3 * X[:2], odd]), GENES)
    np.testing.assert_allclose(found[2:4], 3 * found[:2])
    assert (found[:-1] > 0).all()
    assert found[-1] == 0


@pytest.mark.parametrize(("n_cells", "n_genes"), [(2, 400), (300, 3), (1, 1)])
def test_a_tiny_reference_gives_finite_factors(n_cells, n_genes):
    counts = X[:, :n_genes] + 1
    found = estimated(counts[:n_cells], FACTORS[:n_cells], counts, GENES[:n_genes])
    assert np.isfinite(np.log(found)).all()


def test_what_is_kept_for_factors_does_not_grow_with_the_cells(monkeypatch):
    monkeypatch.setattr(fit, "N_LEARNT_CELLS", 101)
    few, many = (Sizes.of(as_counts(X[:n], "cpu"), FACTORS[:n]) for n in (50, 300))
    assert (few.n_cells, many.n_cells) == (50, 101)
    assert list(map(np.shape, vars(few).values())) == list(map(np.shape, vars(many).values()))


def test_held_out_pancreas_cells_get_nearly_their_pooled_factors():
    counts = real_adata("pancreas_baron_donor1").X
    factors, genes = gn.size_factors(counts, device="cpu"), np.arange(counts.shape[1])
    # In proportion to their totals, they would err by 0.27.
    assert error(estimated(counts[::2], factors[::2], counts[1::2], genes), factors[1::2]) < 0.06


@pytest.mark.parametrize("option", ["size_factors", "batch", "covariates"])
def test_transform_refuses_what_the_fit_did_not_have(option):
    with pytest.raises(gn.InputError, match=f"`{option}`"):
        gn.embed(X, 2, device="cpu").transform(X, **{option: FACTORS})
