import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.stats
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import ShuffleSplit
from sklearn.neighbors import KNeighborsClassifier

from gpunorm.comparison import scores
from gpunorm.comparison.scores import choose_contrast, overlaps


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
