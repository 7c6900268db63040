from inspect import signature

import numpy as np
import pytest
import scipy.sparse

import gpunorm as gn
from gpunorm.factors.pooling.refined import common_ratios
from gpunorm.simulation import SCENARIOS, draw, estimation_error
from tests.factors.pooling.measures import split_half
from tests.matrices import real_adata


def error(drawn, **options):
    found = gn.size_factors(drawn.counts, device="cpu", **({"method": "refined"} | options))
    return estimation_error(found, drawn.size_factors)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_error_in_the_papers_simulations(scenario):
    assert error(draw(scenario, rng=11)) < 0.022


@pytest.mark.parametrize("depth", [0.02, 0.1])
@pytest.mark.parametrize("scenario", ["moderate", "strong"])
def test_shallow_counts_do_better_than_by_pooling(scenario, depth):
    drawn = draw(scenario, depth=depth, rng=12)
    assert error(drawn) < error(drawn, method="pooled")


def test_pooling_corrects_a_cluster_of_mixed_cells():
    drawn = draw("moderate", n_cells=150)  # the weighted totals alone do worse than pooling
    assert error(drawn) < error(drawn, method="pooled")


def test_the_common_ratio_is_not_pulled_by_raised_genes():
    rng, sizes = np.random.default_rng(0), np.array([100, 300])
    means = rng.gamma(2, 0.25, 4000)
    folds = np.where(np.arange(4000) < 1600, 4, 1)
    profiles = rng.poisson([1.5 * folds * means * 100, means * 300]) / sizes[:, None]
    profiles = profiles[:, profiles.all(axis=0)]
    n_genes = profiles.shape[1]
    levels, doubts = common_ratios(profiles, sizes, np.zeros(n_genes), np.ones(n_genes, bool))
    assert np.median(profiles[0] / profiles[1]) > 1.7
    np.testing.assert_allclose(np.exp(levels), 1.5, rtol=0.02)
    assert doubts.max() < 0.05


@pytest.mark.parametrize("n_batches", [2, 40])
def test_batches_of_other_depth_and_with_genes_of_their_own_share_one_scale(n_batches):
    drawn, rng = draw("moderate", n_cells=720, n_genes=3000), np.random.default_rng(0)
    batch = np.arange(720) % n_batches
    kept = np.where(batch % 2, 0.4, 1)
    chances = np.tile(kept[:, None], 3000)
    if n_batches == 2:
        chances[batch == 0, :450] /= 5
    X = rng.binomial(drawn.counts.toarray(), chances)
    found = gn.size_factors(X, method="refined", batch=batch, device="cpu")
    gaps = np.log2(found / (drawn.size_factors * kept))
    assert abs(gaps[batch % 2 == 0].mean() - gaps[batch % 2 == 1].mean()) < 0.02
    assert gaps.std() < 0.05


def test_devices_agree_and_every_cell_has_a_status(device):
    drawn = draw("strong", n_cells=60, n_genes=80)
    X, clusters = drawn.counts.toarray(), np.repeat(["a", "b"], [45, 15])
    X[0] = 0
    with pytest.warns(gn.GpunormWarning, match="1 of 60 cells are empty"):
        found, expected = (
            gn.refined_size_factors(X, clusters=clusters, device=each) for each in (device, "cpu")
        )
    np.testing.assert_allclose(found.size_factors, expected.size_factors, rtol=1e-7)
    assert found.size_factors[0] == 0
    assert found.size_factors[1:].mean() == pytest.approx(1)
    assert found.status.tolist() == ["empty"] + ["refined"] * 44 + ["weighted_total"] * 15


def test_left_out_genes_have_no_say():
    X = draw("strong", n_cells=240, n_genes=500).counts.toarray()
    X[:100, :50] *= 100
    options = {"method": "refined", "min_mean": 0.1, "device": "cpu"}
    np.testing.assert_allclose(
        gn.size_factors(X, genes=np.arange(50, 500), **options),
        gn.size_factors(X[:, 50:], **options),
    )


@pytest.mark.filterwarnings("ignore:.*cells are empty")
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (3, 4), (30, 5), (70, 40)])
@pytest.mark.parametrize("mean", [0.05, 3, 1e7])
def test_tiny_inputs_get_positive_factors_and_finite_errors(shape, mean):
    rng = np.random.default_rng(0)
    X = rng.poisson(mean * rng.gamma(0.5, 2, shape))
    X[0, 0] += 1
    for clusters in "auto", np.arange(len(X)) % 7:
        found = gn.refined_size_factors(
            scipy.sparse.csr_matrix(X),
            clusters=clusters,
            positive=False,
            standard_errors=len(X) < 10,
            device="cpu",
        )
        np.testing.assert_array_equal(found.size_factors > 0, X.any(axis=1))
        assert np.isfinite(found.size_factors).all()
        assert len(X) >= 10 or np.isfinite(found.standard_errors).all()


def test_cells_that_differ_in_depth_alone_get_their_totals():
    depths = np.arange(1, 61)
    X = np.outer(depths, np.arange(1, 31))
    found = gn.size_factors(X, method="refined", clusters=depths > 30, device="cpu")
    np.testing.assert_allclose(found, depths / depths.mean(), rtol=2e-3)


@pytest.mark.parametrize("name", ["pbmc_facs", "pbmc3k", "worm_neurons"])
def test_real_data_is_less_noisy_than_pooled_and_nearer_to_it_than_totals_are(name):
    noise, distance = split_half(real_adata(name).X, "auto", 7)
    assert noise[0] < 0.6 * noise[1]
    # At 120 counts a half, pooling is no yardstick. ../test_automatic.py has one for that depth.
    assert distance[0] < distance[1 if name == "worm_neurons" else 2]


def test_known_amounts_of_rna():
    adata = real_adata("mixology_rnamix_celseq2").copy()
    errors = []
    for method in "refined", "pooled":
        gn.pp.size_factors(adata, method=method, device="cpu")
        errors.append(estimation_error(adata.obs["size_factors"], adata.obs["rna_amount_pg"]))
    assert errors[0] < errors[1] + 0.01


def two_kinds(n_cells=200, n_genes=600):
    """Counts, their means, the true factors, and the mask of the first kind of cell."""
    drawn = draw("no_de", n_cells=n_cells, n_genes=n_genes)
    means = np.outer(drawn.size_factors, drawn.means[0])
    return drawn.counts.toarray(), means, drawn.size_factors, np.arange(n_cells) < n_cells // 2


@pytest.mark.parametrize("stray", [0, 0.002, 0.02, 0.08])
def test_two_species_keep_their_totals_scale(stray):
    own, means, truth, first = two_kinds()
    other = np.random.default_rng(0).poisson(stray * means)
    X = np.where(first[:, None], np.hstack([own, other]), np.hstack([other, own]))
    found = gn.refined_size_factors(X, clusters=first, device="cpu").size_factors
    assert estimation_error(found, truth) < 0.1


@pytest.mark.parametrize("n_filled", [25, 100])
def test_a_few_genes_that_fill_a_cluster_are_still_corrected_for(n_filled):
    own, _, truth, _ = two_kinds()
    filled = np.arange(200) < n_filled
    X = np.hstack([own, np.random.default_rng(0).poisson(np.outer(truth * filled, [1e4] * 3))])
    for method in "refined", "pooled":
        with pytest.warns(gn.GpunormWarning, match=r"differ \d\d-fold.*two species"):
            found = gn.size_factors(X, method=method, clusters=filled, device="cpu")
        assert estimation_error(found, truth) < 0.2


def test_it_takes_poolings_options():
    assert signature(gn.refined_size_factors) == signature(gn.pooled_size_factors)
