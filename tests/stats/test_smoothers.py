import numpy as np
import pytest

from gpunorm.stats.smoothers import density_mode


@pytest.mark.parametrize(("margin", "in_r"), [(0, 1.355772994129159), (3, 1.362961062806881)])
def test_the_mode_is_that_of_r(margin, in_r):
    values = np.array([0.1, 0.2, 0.25, 0.9, 1.4, 1.45, 1.5, 1.55, 3, 7])
    assert density_mode(values, margin) == pytest.approx(in_r, abs=1e-13)


def test_values_without_spread():
    assert density_mode(np.array([2.5]), 3) == 2.5
    assert density_mode(np.array([0, *[1] * 20, 5]), 0) == pytest.approx(1, abs=0.01)
