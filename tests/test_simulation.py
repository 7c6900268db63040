import numpy as np
import pytest

import gpunorm as gn
from gpunorm.simulation import draw, estimation_error


@pytest.mark.parametrize(
    ("scenario", "published"),
    [("no_de", 0.017), ("moderate", 0.15), ("strong", 0.38), ("varying", 0.46)],
)
def test_library_size_errs_as_in_the_paper(scenario, published):
    simulation = draw(scenario)
    factors = gn.size_factors(simulation.counts, method="library")
    assert estimation_error(factors, simulation.size_factors) == pytest.approx(published, rel=0.1)


def test_counts_have_the_stated_mean_and_dispersion():
    simulation = draw("strong", n_cells=900, n_genes=500, depth=20)
    means = simulation.size_factors[:, None] * simulation.means[simulation.populations]
    counts, expressed = simulation.counts.toarray(), means > 0
    assert not counts[~expressed].any()
    residuals = (counts - means)[expressed] / np.sqrt(means + 0.1 * means**2)[expressed]
    assert (residuals.mean(), residuals.std()) == pytest.approx((0, 1), abs=0.01)


def test_the_anndata_carries_the_truth_and_follows_the_seed(tmp_path):
    pytest.importorskip("anndata")
    first, again, other = (gn.simulate(n_cells=10, n_genes=50, rng=rng) for rng in (1, 1, 2))
    assert (first.X != again.X).nnz == 0 < (first.X != other.X).nnz
    assert first.obs["label"].value_counts().tolist() == [4, 3, 3]
    assert first.obs["true_size_factors"].mean() == pytest.approx(1)
    first.write_h5ad(tmp_path / "simulated.h5ad")


def test_unknown_scenario():
    with pytest.raises(gn.InputError, match="'no_de', 'moderate', 'strong', 'varying'"):
        draw("weak")
