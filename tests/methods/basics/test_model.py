"""The likelihood, the distributions and the diagnostics, each against SciPy or a known answer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, special, stats

from gpunorm.methods.basics import _cpu, model
from gpunorm.methods.basics.fit import summarize
from gpunorm.methods.basics.model import Likelihood, Point


def test_likelihood_and_its_derivatives(device, monkeypatch):
    monkeypatch.setattr(_cpu, "ENTRIES_PER_TASK", 1000)
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(0.5, 0.1, (35, 131)) / np.float32(1)
    counts[3], counts[4], counts[5, 0] = 0, 7, 50_000
    likelihood = Likelihood(device, counts.astype(np.float32))
    here, there = ([rng.normal(size=n) for n in (35, 35, 131)] for _ in range(2))

    def exact(log_mu, log_delta, log_size):
        odds = np.exp((log_mu + log_delta)[:, None] + log_size)
        return stats.nbinom.logpmf(counts, np.exp(-log_delta)[:, None], 1 / (1 + odds))

    def point(log_mu, log_delta, log_size):
        return Point(log_mu, log_delta, log_size, log_nu=None, log_theta=None)

    def by_gene(log_mu, log_delta):
        rest = likelihood.mean_terms(point(log_mu, log_delta, here[2]))
        return rest + likelihood.dispersion_terms(log_delta)

    gains = exact(*there[:2], here[2]) - exact(*here)
    assert_allclose(by_gene(*there[:2]) - by_gene(*here[:2]), gains.sum(1), rtol=1e-9)
    gains = exact(*here[:2], there[2]) - exact(*here)
    assert_allclose(likelihood.cell_changes(point(*here), there[2]), gains.sum(0), rtol=1e-9)

    def moved(*steps):
        return exact(*(each + 1e-3 * step for each, step in zip(here, steps, strict=True)))

    value, slopes = likelihood.value_and_gradient(point(*here))
    assert value == pytest.approx((exact(*here) + special.gammaln(counts + 1.0)).sum(), rel=1e-10)
    bends, coupling = likelihood.curvature(point(*here))
    for name, step, axis in zip(("mu", "delta", "size"), np.eye(3), (1, 1, 0), strict=True):
        up, down = moved(*step), moved(*-step)
        assert_allclose(getattr(slopes, name), (up - down).sum(axis) / 2e-3, 1e-5, 1e-4)
        assert_allclose(getattr(bends, name), (2 * exact(*here) - up - down).sum(axis) / 1e-6, 1e-4)
    crossed = moved(1, -1, 0) + moved(-1, 1, 0) - moved(1, 1, 0) - moved(-1, -1, 0)
    assert_allclose(coupling, crossed.sum(1) / 4e-6, 1e-4)


@pytest.mark.parametrize("theta", [1e-4, 0.03, 0.04, 1, 8])
@pytest.mark.parametrize("nu", [1e-6, 0.4, 300])
def test_s_is_integrated_out_and_drawn_exactly(nu, theta):
    log_s = np.linspace(-30, 10, 40_001)
    s = np.exp(log_s)
    joint = stats.gamma.logpdf(nu, 1 / theta, scale=s * theta) - s + log_s + np.log(nu)
    given = np.full(5000, np.log(nu)), np.full(5000, np.log(theta))
    integral = special.logsumexp(joint) + np.log(1e-3)
    assert model.capture_log_density(*given)[0] == pytest.approx(integral, abs=1e-8)
    assert np.log(model.modal_s(*given)[0]) == pytest.approx(log_s[joint.argmax()], abs=1e-3)
    draws = np.log(model.draw_s(*given, np.random.default_rng(1)))
    shares = np.interp(draws, log_s + 5e-4, np.cumsum(special.softmax(joint)))
    assert stats.kstest(shares, "uniform").pvalue > 1e-3


def test_summaries_of_known_chains():
    noise = np.random.default_rng(0).normal(size=(20_000, 2))
    sticky = signal.lfilter([1], [1, -0.8], noise[:, 1])
    exponential = np.log(stats.expon.ppf(stats.norm.cdf(noise[:, 0])))
    drifting = noise[:, 0] + np.linspace(0, 4, 20_000)
    found = summarize(np.column_stack([exponential, sticky, drifting, np.ones(20_000)]))
    assert found.median[0] == pytest.approx(np.log(2), abs=0.02)
    assert_allclose(found.interval[0], [0, -np.log(0.05)], atol=0.08)  # shortest, not central
    assert_allclose(found.ess[[0, 1, 3]], [20_000, 20_000 * 0.2 / 1.8, 1], rtol=0.15)
    assert found.ess[2] < 10
    assert found.rhat[:2].max() < 1.01 < 1.3 < found.rhat[2:].min()
