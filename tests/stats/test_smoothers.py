import numpy as np
import pytest

from gpunorm.stats.smoothers import density_mode, lowess, weighted_median


def test_the_smooths_are_those_of_r():
    t = np.arange(1, 301) ** 1.5 / 1000
    y = np.sin(t) + np.cos(np.arange(1, 301) ** 2) / 5 + 3 * (np.arange(300) % 37 == 0)
    # lowess(t, y, f=0.3) and limma::weightedLowess(t, y, weights=1 + t)
    plain = 0.04071626213287, 0.9372367104232, -1.123877302708
    weighted = 0.1182390442925, 0.9029796709643, -1.01485720912
    np.testing.assert_allclose(lowess(t, y)[[0, 120, 299]], plain, rtol=1e-9)
    np.testing.assert_allclose(lowess(t, y, 1 + t)[[0, 120, 299]], weighted, rtol=1e-9)


def test_weighted_median():
    values = np.array([4.0, 1, 2, 8])
    assert weighted_median(values, np.ones(4)) == 3
    assert weighted_median(values, np.array([1.0, 1, 1, 4])) == 8


@pytest.mark.parametrize(("margin", "in_r"), [(0, 1.355772994129159), (3, 1.362961062806881)])
def test_the_mode_is_that_of_r(margin, in_r):
    values = np.array([0.1, 0.2, 0.25, 0.9, 1.4, 1.45, 1.5, 1.55, 3, 7])
    assert density_mode(values, margin) == pytest.approx(in_r, abs=1e-13)


def test_values_without_spread():
    assert density_mode(np.array([2.5]), 3) == 2.5
    assert density_mode(np.array([0, *[1] * 20, 5]), 0) == pytest.approx(1, abs=0.01)
