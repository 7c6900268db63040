import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.stats
from scipy.optimize import minimize
from scipy.stats import f, nbinom
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import ShuffleSplit
from sklearn.neighbors import KNeighborsClassifier

import gpunorm as gn
from gpunorm.comparison import scores
from gpunorm.comparison.scores import choose_contrast, overlaps
from gpunorm.comparison.table import verdict
from tests.matrices import real_counts


def test_kappa_is_one_for_separate_groups_and_allows_for_chance():
    rng = np.random.default_rng(0)
    labels = (np.arange(200) < 50).astype(int)
    noise = rng.normal(size=(200, 3))
    assert scores.kappas(noise + 20 * labels[:, None], labels, 0).tolist() == [1] * scores.N_SPLITS
    # The larger group alone would be right for three cells in four.
    assert abs(scores.kappas(noise, labels, 0).mean()) < 0.1


@pytest.mark.parametrize(("n_cells", "k"), [(40, 5), (400, 15)])
def test_kappas_are_those_of_scikit_learns_classifier(n_cells, k):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=n_cells)
    X = rng.normal(size=(n_cells, 3)) + labels[:, None]
    expected = [
        cohen_kappa_score(labels[b], KNeighborsClassifier(k).fit(X[a], labels[a]).predict(X[b]))
        for a, b in ShuffleSplit(scores.N_SPLITS, test_size=0.3, random_state=5).split(X)
    ]
    assert scores.kappas(X, labels, 5).tolist() == expected


def test_correlation_is_the_largest_of_the_leading_three():
    components = np.random.default_rng(0).normal(size=(500, 4))
    assert scores.leading_correlation(components, 5 - components[:, 2]) == pytest.approx(1)
    assert scores.leading_correlation(components, components[:, 3]) < 0.15
    assert np.isnan(scores.leading_correlation(components, np.ones(500)))


def test_overlap_counts_shared_neighbours_without_the_cell_itself():
    first, second = np.random.default_rng(0).normal(size=(2, 300, 2))
    assert scores.neighbour_overlap(first, -3 * first) == 1
    assert scores.neighbour_overlap(first, second) == pytest.approx(15 / 299, abs=0.01)


def test_calls_are_welchs_with_the_false_discovery_rate():
    rng = np.random.default_rng(0)
    labels = pd.Series(pd.Categorical(["small"] * 20 + ["large"] * 50 + ["other"] * 5))
    values = np.log1p(rng.poisson(rng.gamma(4, 1, (3, 200))[labels.cat.codes]))
    values[:70, 0], values[:, 1] = 0, 0.7
    own = np.arange(200) != 2
    contrast = choose_contrast(sp.csr_matrix(values), own, labels, None)
    assert contrast.groups == ("large", "small")
    assert np.flatnonzero(~contrast.genes).tolist() == [0, 2]

    test = scipy.stats.ttest_ind(values[20:70, 3:], values[:20, 3:], equal_var=False)
    found = scipy.stats.false_discovery_control(np.r_[1, test.pvalue]) <= 0.05
    expected = found * np.sign(np.r_[0, test.statistic])
    assert set(expected) == {-1, 0, 1}
    np.testing.assert_array_equal(contrast.calls(sp.csr_matrix(values)), expected)


def test_genes_overlap_only_in_the_same_direction():
    found = overlaps(pd.DataFrame({"a": [1, 1, -1, 0, 0], "b": [1, -1, 0, 1, 0], "c": [0] * 5}))
    np.testing.assert_array_equal(found, [[1, 0.25, 0], [0.25, 1, 0], [0, 0, np.nan]])


def one_type(n_cells, n_genes, dispersion=0.3):
    rng = np.random.default_rng(0)
    truth = rng.lognormal(0, 0.6, n_cells)
    means = np.outer(truth, np.geomspace(0.5, 100, n_genes))
    return rng.poisson(rng.gamma(1 / dispersion, means * dispersion)).astype(float), truth


def test_p_values_are_those_of_a_general_optimizer():
    counts, truth = one_type(80, 4)
    given, design = truth**0.8, np.column_stack([np.ones(80), np.log(truth)])
    means, dispersions = scores.fit_means(counts, design, np.outer(given, counts.mean(axis=0)))
    pearson = ((counts - means) ** 2 / (means + dispersions * means**2)).sum(axis=0)
    # A gene that varies less than a Poisson's stays at the least dispersion.
    expected = np.where(dispersions > scores.LEAST_DISPERSION, 78, np.minimum(pearson, 78))
    np.testing.assert_allclose(pearson, expected, rtol=1e-3)

    def least_loss(y, phi, terms):
        def loss(beta):
            return -nbinom.logpmf(y, 1 / phi, 1 / (1 + phi * given * np.exp(terms @ beta))).sum()

        return minimize(loss, np.zeros(terms.shape[1])).fun

    ratios = [
        2 * (least_loss(y, phi, design[:, :1]) - least_loss(y, phi, design))
        for y, phi in zip(counts.T, dispersions, strict=True)
    ]
    found = scores.covariate_p_values(counts, given, truth)
    np.testing.assert_allclose(found, f.sf(ratios, 1, 78), rtol=1e-3)


@pytest.mark.parametrize("dispersion", [1e-4, 0.3, 2])
def test_true_offsets_are_rejected_by_chance_alone(dispersion):
    counts, truth = one_type(100, 1000, dispersion)
    assert 0.025 < np.mean(scores.covariate_p_values(counts, truth, truth**0.5) < 0.05) < 0.075
    assert scores.rejected_share(counts, truth, truth**0.5) < 0.01
    assert scores.rejected_share(counts, truth**0.5, truth) > 0.15
    assert np.isnan(scores.rejected_share(counts, truth, np.ones(100)))


def test_in_compare_it_finds_the_method_that_leaves_depth():
    adata = gn.simulate("no_de", n_cells=400, n_genes=300)
    adata.obs["label"] = np.arange(400) < 20
    methods = {"library": {}, "deseq": {"variant": "nonzero"}, "none": {}}
    table = gn.compare(adata, methods=methods, labels="label", n_comps=4)
    assert table.loc["library", "offset_misfit"] < 0.02
    assert table.loc["library", "offset_gain"] == 0
    assert table.loc["deseq", "offset_gain"] < -0.1
    assert table.loc["none", ["offset_misfit", "offset_gain"]].isna().all()
    assert "of deseq fit the counts worse" in " ".join(verdict(table, table.details))


@pytest.mark.parametrize("name", ["osmfish_cortex", "worm_neurons", "islam2011"])
@pytest.mark.parametrize("n_cells", [10, 30, 200])
def test_hard_input_gives_a_share_or_no_score(name, n_cells):
    X = real_counts(name)[0][:n_cells]
    totals, counts = X.sum(axis=1).A1, X[:, :2000].toarray().astype(float)
    found = scores.OneType(np.arange(len(totals)), counts, totals).scores(totals**0.9)
    assert len(found) == 2 * (n_cells >= scores.FEWEST_IN_TYPE)
    assert np.isfinite(list(found.values())).all()


def test_the_papers_finding_on_the_brain():
    X, labels = real_counts("zeisel_subset")
    cells = labels == np.bincount(labels).argmin()
    counts = X[cells][:, scores.testable(X[cells])].toarray().astype(float)
    pooled = gn.size_factors(X, method="pooled", clusters="ranks")[cells]
    with pytest.warns(gn.GpunormWarning, match="differences in log depth"):
        deseq = gn.size_factors(X, method="deseq", variant="nonzero")[cells]
    as_offsets = scores.rejected_share(counts, pooled, deseq)
    assert 10 * as_offsets < scores.rejected_share(counts, deseq, pooled)


def test_rare_recall_sees_a_lost_type_that_kappa_hardly_does():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2, 3, 4], [500, 455, 20, 20, 5])
    kept = rng.normal(size=(1000, 3)) + 20 * labels[:, None]
    lost = kept - 60 * (labels[:, None] == 3)
    assert scores.label_scores(kept, labels, 0)["rare_recall"] == 1
    found = scores.label_scores(lost, labels, 0)
    assert found["rare_recall"] == 0.5
    assert found["kappa"] > 0.94
    assert np.isnan(scores.rare_recall(kept, np.minimum(labels, 2)))
