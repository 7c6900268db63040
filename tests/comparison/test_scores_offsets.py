import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import f, nbinom

import gpunorm as gn
from gpunorm.comparison import scores as offsets
from gpunorm.comparison.table import verdict
from tests.matrices import real_counts


def one_type(n_cells, n_genes, dispersion=0.3):
    rng = np.random.default_rng(0)
    truth = rng.lognormal(0, 0.6, n_cells)
    means = np.outer(truth, np.geomspace(0.5, 100, n_genes))
    return rng.poisson(rng.gamma(1 / dispersion, means * dispersion)).astype(float), truth


def test_p_values_are_those_of_a_general_optimizer():
    counts, truth = one_type(80, 4)
    given, design = truth**0.8, np.column_stack([np.ones(80), np.log(truth)])
    means, dispersions = offsets.fit_means(counts, design, np.outer(given, counts.mean(axis=0)))
    pearson = ((counts - means) ** 2 / (means + dispersions * means**2)).sum(axis=0)
    # A gene that varies less than a Poisson's stays at the least dispersion.
    expected = np.where(dispersions > offsets.LEAST_DISPERSION, 78, np.minimum(pearson, 78))
    np.testing.assert_allclose(pearson, expected, rtol=1e-3)

    def least_loss(y, phi, terms):
        def loss(beta):
            return -nbinom.logpmf(y, 1 / phi, 1 / (1 + phi * given * np.exp(terms @ beta))).sum()

        return minimize(loss, np.zeros(terms.shape[1])).fun

    ratios = [
        2 * (least_loss(y, phi, design[:, :1]) - least_loss(y, phi, design))
        for y, phi in zip(counts.T, dispersions, strict=True)
    ]
    found = offsets.covariate_p_values(counts, given, truth)
    np.testing.assert_allclose(found, f.sf(ratios, 1, 78), rtol=1e-3)


@pytest.mark.parametrize("dispersion", [1e-4, 0.3, 2])
def test_true_offsets_are_rejected_by_chance_alone(dispersion):
    counts, truth = one_type(100, 1000, dispersion)
    assert 0.025 < np.mean(offsets.covariate_p_values(counts, truth, truth**0.5) < 0.05) < 0.075
    assert offsets.rejected_share(counts, truth, truth**0.5) < 0.01
    assert offsets.rejected_share(counts, truth**0.5, truth) > 0.15
    assert np.isnan(offsets.rejected_share(counts, truth, np.ones(100)))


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
    scores = offsets.OneType(np.arange(len(totals)), counts, totals).scores(totals**0.9)
    assert len(scores) == 2 * (n_cells >= offsets.FEWEST_IN_TYPE)
    assert np.isfinite(list(scores.values())).all()


def test_the_papers_finding_on_the_brain():
    X, labels = real_counts("zeisel_subset")
    cells = labels == np.bincount(labels).argmin()
    counts = X[cells][:, offsets.testable(X[cells])].toarray().astype(float)
    pooled = gn.size_factors(X, method="pooled", clusters="ranks")[cells]
    with pytest.warns(gn.GpunormWarning, match="differences in log depth"):
        deseq = gn.size_factors(X, method="deseq", variant="nonzero")[cells]
    as_offsets = offsets.rejected_share(counts, pooled, deseq)
    assert 10 * as_offsets < offsets.rejected_share(counts, deseq, pooled)
