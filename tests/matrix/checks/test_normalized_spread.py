import numpy as np
import pytest

from gpunorm.matrix.checks.normalized import spread_widely


@pytest.mark.parametrize("n_cells", [1, 5, 30, 5000])
def test_it_never_overstates_the_spread(n_cells):
    rng = np.random.default_rng(0)
    for spread in np.geomspace(0.01, 1, 50):
        totals = rng.lognormal(5, spread, n_cells).round() * (rng.random(n_cells) < 0.9)
        if spread_widely(totals, 0.3):
            low, middle, high = np.quantile(totals[totals > 0], [0.1, 0.5, 0.9])
            assert high - low > 0.3 * middle
    assert spread_widely(totals, 0.3) or n_cells < 100


def test_an_unlike_sample_does_not_mislead():
    totals = np.full(20_000, 100.0)
    totals[::21] = np.linspace(10, 1000, len(totals[::21]))
    assert not spread_widely(totals, 0.3)
