"""The quantile regressions, against a linear program."""

import numpy as np
import pytest
from scipy.optimize import linprog

from gpunorm.device import offsets_of
from gpunorm.methods.scnorm._cpu import Samples
from gpunorm.methods.scnorm.fit import median_slopes, polynomial_fits


def loss(residuals, tau):
    return np.sum(residuals * (tau - (residuals < 0)))


def least_loss(x, y, degree, tau):
    basis = np.polynomial.legendre.legvander((x - x.mean()) / np.ptp(x) * 2, degree)
    return -linprog(-y, A_eq=basis.T, b_eq=np.zeros(degree + 1), bounds=(tau - 1, tau)).fun


def one_sample(device, x, y):
    """y has a row for each x."""
    values, repeats = zip(*(np.unique(row, return_counts=True) for row in y), strict=True)
    runs, ranks = offsets_of([len(run) for run in values]), offsets_of(np.concatenate(repeats))
    arrays = map(device.asarray, (x, runs, np.concatenate(values), ranks))
    return Samples(device, np.array([0, len(x)]), *arrays)


@pytest.mark.parametrize("mean", [0.2, 3, 500], ids=["mostly ones", "ties", "distinct"])
def test_polynomials_reach_the_least_loss(device, mean):
    rng = np.random.default_rng(0)
    x = np.sort(rng.normal(9, 0.7, 45)).round(1)  # several cells at one depth
    y = np.log(1 + rng.poisson(mean * np.exp(x - 9)[:, None] * rng.gamma(2, 0.5, (45, 7))))
    taus = [0.05, 0.5, 0.8]
    fits = device.to_host(polynomial_fits(one_sample(device, x, y), device.asarray(x), 6, taus))[0]
    for degree, of_degree in enumerate(fits, 1):
        for tau, fit in zip(taus, of_degree, strict=True):
            expected = least_loss(np.repeat(x, 7), y.ravel(), degree, tau)
            assert loss(y - fit[:, None], tau) == pytest.approx(expected, rel=1e-9)


def test_too_few_depths_give_no_fit(device):
    x, y = np.array([1.0, 1, 2, 3, 3]), np.array([[1.0], [1], [4], [9], [9]])
    fits = device.to_host(polynomial_fits(one_sample(device, x, y), device.asarray(x), 3, [0.5]))
    np.testing.assert_allclose(fits[0, 1, 0], x**2)
    assert np.isnan(fits[0, 2]).all()


def test_median_slopes(device):
    rng = np.random.default_rng(1)
    xs = [np.sort(rng.normal(size=size)) for size in (2, 11, 32, 33, 150)]
    ys = [np.log(1 + rng.poisson(4 * np.exp(x))) for x in xs]
    xs += [np.linspace(0, 1, 70), np.ones(5)]
    ys += [0.3 * xs[-2] + 2, np.arange(5.0)]
    points = (device.asarray(np.concatenate(each)) for each in (xs, ys))
    *slopes, on_line, upright = median_slopes(device, *points, offsets_of([len(x) for x in xs]))
    for x, y, slope in zip(xs, ys, slopes, strict=False):
        residuals = y - slope * x
        expected = pytest.approx(least_loss(x, y, 1, 0.5), abs=1e-9)
        assert loss(residuals - np.median(residuals), 0.5) == expected
    assert on_line == pytest.approx(0.3)
    assert np.isnan(upright)
