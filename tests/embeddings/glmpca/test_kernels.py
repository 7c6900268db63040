from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import gammaln, xlogy

from gpunorm.embeddings.glmpca import _cpu, _cuda
from gpunorm.embeddings.glmpca.steps import DAMPING, RELATIVE_DAMPING, newton_steps


@pytest.mark.parametrize("poisson", [True, False])
@pytest.mark.parametrize("shape", [(1, 1), (19, 33), (35, 1100)])
def test_terms_against_the_formulas(device, shape, poisson):
    rng = np.random.default_rng(0)
    log_means = rng.normal(0, 3, shape).astype(np.float32)
    counts = (rng.poisson(2, shape) * rng.choice([1, 0.7, 50], shape)).astype(np.float32)
    thetas = rng.lognormal(2, 3, 0 if poisson else shape[1]).astype(np.float32)
    y, mu, theta = counts.astype(float), np.exp(log_means.astype(float)), thetas.astype(float)
    if poisson:
        loss, saturated, normalizer, damping = mu - y * log_means, y - xlogy(y, y), 0 * y, 1
    else:
        loss = theta * np.log1p(mu / theta) + y * np.log1p(theta / mu)
        saturated = theta * np.log1p(y / theta) + xlogy(y, y + theta) - xlogy(y, y)
        normalizer, damping = gammaln(theta) - gammaln(y + theta), 1 + mu / theta

    kernels = device.kernels(_cpu, _cuda)
    intercepts = rng.integers(-2, 3, (3, shape[1])).astype(np.float32)
    codes = rng.integers(3, size=shape[0], dtype=np.int32)
    arrays = {"intercepts": intercepts, "codes": codes, "counts": counts, "thetas": thetas}
    tile = SimpleNamespace(device=device, **{n: device.asarray(a) for n, a in arrays.items()})
    weights = device.asarray(log_means - intercepts[codes])
    residuals = device.xp.empty(shape, np.float32)
    by_row, by_column = kernels.likelihood_terms(tile, weights, True, residuals)
    constants = kernels.constant_terms(tile)
    for result, expected in [
        (by_row, loss.sum(axis=1)),
        (by_column, loss.sum(axis=0)),
        (weights, mu / damping),
        (residuals, (y - mu) / damping),
        (constants, [saturated.sum(axis=0), normalizer.sum(axis=0)]),
    ]:
        np.testing.assert_allclose(device.to_host(result), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("size", [1, 2, 13])
def test_small_systems(device, size, dtype, error):
    rng = np.random.default_rng(0)
    roots, gradients = rng.normal(size=(70, size, 30)), rng.normal(size=(size, 70))
    matrices = roots @ roots.transpose(0, 2, 1)
    packed = matrices[:, *np.tril_indices(size)].T.astype(dtype)
    steps = newton_steps(device, device.asarray(packed), device.asarray(gradients), np.ones(size))
    damped = matrices * (1 + RELATIVE_DAMPING * np.eye(size)) + (1 + DAMPING) * np.eye(size)
    expected = np.linalg.solve(damped, gradients.T[..., None])[..., 0].T
    np.testing.assert_allclose(device.to_host(steps), expected, atol=error)


@pytest.mark.parametrize("shape", [(1, 1), (35, 300)])
def test_root_excess(device, shape):
    rng = np.random.default_rng(0)
    counts = rng.poisson(2, shape).astype(np.float32)
    sizes, shares = (rng.lognormal(size=n).astype(np.float32) for n in (shape[0], (3, shape[1])))
    codes = rng.integers(3, size=shape[0], dtype=np.int32)
    expected = np.sqrt(counts + 3 / 8) - np.sqrt(sizes[:, None] * shares[codes] + 3 / 8)
    excess, *factors = map(device.asarray, (counts, sizes, shares, codes))
    device.kernels(_cpu, _cuda).root_excess(device, excess, *factors)
    np.testing.assert_allclose(device.to_host(excess), expected, atol=1e-5)


@pytest.mark.parametrize(("n_terms", "width"), [(1, 1), (3, 130), (35, 5)])
def test_batch_sums(device, n_terms, width):
    rng, offsets = np.random.default_rng(0), np.array([0, 1, 4, 150])
    residuals, weights = rng.normal(size=(2, 150, width)).astype(np.float32)
    design = rng.normal(size=(n_terms, 150)).astype(np.float32)
    arrays = map(device.asarray, (residuals, weights, design))
    gradients, information = device.kernels(_cpu, _cuda).batch_sums(device, *arrays, offsets)
    for result, terms in [
        (gradients, design[0, :, None] * residuals),
        (information, design.T[:, :, None] * weights[:, None]),
    ]:
        expected = np.add.reduceat(terms, offsets[:-1], dtype=float)
        np.testing.assert_allclose(device.to_host(result), expected, atol=1e-4)


@pytest.mark.parametrize(("n_batches", "size", "width"), [(1, 1, 1), (4, 3, 130)])
def test_eliminating_the_intercepts(device, n_batches, size, width):
    rng, kernels = np.random.default_rng(0), device.kernels(_cpu, _cuda)
    of_batch = rng.normal(size=(n_batches, size + 1, width)).astype(np.float32)
    own, inverses = rng.normal(size=(2, n_batches, width))
    cross, lower = of_batch[:, 1:].astype(float), np.tril_indices(size)
    information, gradients = (device.asarray(np.ones((n, width))) for n in (len(lower[0]), size))
    given = [device.asarray(each) for each in (of_batch, own, inverses)]
    kernels.eliminate(device, *given, information, gradients)
    reduced = 1 - np.einsum("big,bg,bg->ig", cross, own, inverses)
    for result, expected in [
        (information, 1 - np.einsum("big,bjg,bg->ijg", cross, cross, inverses)[lower]),
        (gradients, reduced),
        (kernels.substitute(device, given[0], gradients), (cross * reduced).sum(axis=1)),
    ]:
        np.testing.assert_allclose(device.to_host(result), expected, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_systems_that_rounding_has_made_indefinite(device, dtype):
    packed = np.array([[1e9], [1.001e9], [1e9]], dtype)
    gradients = device.asarray(np.ones((2, 1)))
    steps = device.to_host(newton_steps(device, device.asarray(packed), gradients, np.ones(2)))
    assert 0 < steps.sum() < np.inf
