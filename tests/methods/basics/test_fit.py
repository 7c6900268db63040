"""BASiCS on simulated counts."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gpunorm as gn
from gpunorm.base.errors import ConvergenceError, GpunormWarning, InputError
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from gpunorm.methods.basics import sampler
from gpunorm.methods.basics.fit import basics, check_size
from tests.reference.basics import random_walk, simulate

SHORT = {"n_draws": 20, "burn_in": 8}


def fit(data, device="cpu", **options):
    return basics(as_counts(data.X, device), **(data.options | options))


def test_the_chain_samples_the_posterior():
    """So few counts that the priors, and the constraint on phi, decide much of it."""
    own = np.array(
        [[3, 0, 9, 1, 0, 2], [0, 1, 2, 0, 0, 0], [14, 2, 30, 0, 5, 9], [1, 0, 0, 4, 0, 1]]
    )
    totals, batches = np.array([4, 9, 3, 1]), np.array([0, 1, 0, 1])
    counts = as_counts(np.column_stack([own, totals]), "cpu")
    found = basics(counts, spike_ins=[6], spike_concentration=[8], batch=batches, n_draws=4000)
    for name, draws in random_walk(own, totals, 8, batches, found.prior_log_mu[:6]).items():
        fitted = slice(draws.shape[1])
        errors = np.log(getattr(found, name)[fitted]) - np.median(draws, axis=0)
        assert np.abs(errors / draws.std(axis=0)).max() < 0.15, name
        lower, upper = np.log(getattr(found, f"{name}_interval")[fitted]).T
        assert_allclose(((lower < draws) & (draws < upper)).mean(axis=0), 0.95, atol=0.025)


def test_intervals_cover_the_truth_and_phi_mixes():
    data = simulate(100, 150)
    found = fit(data, n_draws=600)
    assert found.converged
    assert max(found.rhat.values()) < 1.1
    assert np.median(found.phi_ess) > 250
    at_mode = fit(data, estimate="mode")
    assert at_mode.phi_interval is None
    assert at_mode.phi.mean() == pytest.approx(1)
    for name in "mu", "delta", "phi", "nu":
        truth = getattr(data, name)
        lower, upper = getattr(found, f"{name}_interval")[: len(truth)].T
        assert ((lower < truth) & (truth < upper)).mean() >= 0.88, name
        peak = getattr(at_mode, name)[: len(truth)]
        assert ((lower < peak) & (peak < upper)).all(), name


@pytest.mark.filterwarnings("ignore:The chain")
def test_devices_run_the_same_chain(gpu):
    data = simulate(30, 20)
    expected, found = fit(data, **SHORT), fit(data, gpu, **SHORT)
    for name in "mu_interval", "delta", "phi", "s", "theta":
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-4)
    assert_allclose(found.normalized.compute(), expected.normalized.compute(), rtol=1e-4)
    assert not np.allclose(fit(data, rng=1, **SHORT).phi, expected.phi, rtol=1e-4)


def test_denoised_counts_with_empty_cells_and_unfitted_genes(device):
    data = simulate(25, 12)
    data.X[3], data.X[:, 2] = 0, 0
    with pytest.warns(GpunormWarning, match="1 of 25 cells are empty"):
        found = fit(data, device, estimate="mode", genes=np.arange(10), log=False)
    assert_array_equal(np.flatnonzero(np.isfinite(found.mu)), np.arange(10))
    assert np.isnan(found.phi[3])
    divisors = np.where(np.arange(36) < 12, found.phi_nu[:, None], found.nu[:, None])
    assert_allclose(found.normalized.compute(), np.nan_to_num(data.X / divisors), rtol=1e-6)
    assert_allclose(found.size_factors, np.nan_to_num(found.phi_nu / np.nanmean(found.phi_nu)))


def test_each_batch_has_its_own_theta():
    """Capture that varies as the prior of s does needs no more noise; far wider capture does."""
    data, rng = simulate(200, 10), np.random.default_rng(0)
    nu = np.concatenate([rng.lognormal(-1.5, 2, 100), rng.exponential(1, 100)]) + 1e-3
    data.X = rng.poisson(np.outer(nu, [*data.mu * 100, *data.options["spike_concentration"]]))
    found = fit(data, estimate="mode", batch=["noisy"] * 100 + ["even"] * 100)
    assert list(found.batches) == ["even", "noisy"]
    assert found.theta[1] > 4 * found.theta[0]


@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_the_unit_of_the_amounts_hardly_moves_the_size_factors(scale):
    data = simulate(40, 60)
    amounts = data.options["spike_concentration"] * scale
    found = fit(data, estimate="mode", spike_concentration=amounts)
    assert_allclose(found.size_factors, fit(data, estimate="mode").size_factors, rtol=0.01)


def test_normalize_stores_a_fit_that_can_be_saved(tmp_path):
    anndata = pytest.importorskip("anndata")
    pd = pytest.importorskip("pandas")
    data = simulate(30, 20)
    names = [f"gene{i}" for i in range(20)] + [f"ERCC-{i}" for i in range(24)]
    amounts = np.r_[np.full(20, np.nan), data.options["spike_concentration"]]
    var = pd.DataFrame({"spike_concentration": amounts}, index=names)
    adata = anndata.AnnData(scipy.sparse.csr_matrix(data.X), var=var)
    adata.obs["plate"] = ["a", "b"] * 15
    with pytest.warns(GpunormWarning, match=r'has not converged.*estimate="mode"'):
        gn.pp.normalize(adata, method="basics", batch="plate", device="cpu", **SHORT)
    adata.write_h5ad(tmp_path / "fit.h5ad")
    saved = anndata.read_h5ad(tmp_path / "fit.h5ad")
    expected = np.log1p(data.X[:, :20] / saved.obs[["basics_phi_nu"]].to_numpy())
    assert_allclose(saved.layers["normalized"][:, :20].toarray(), expected, rtol=1e-6)
    assert saved.varm["basics_delta_interval"].shape == (44, 2)
    overall = saved.uns["gpunorm"]["fits"]["basics"]
    assert not overall["converged"]
    assert overall["theta_interval"].shape == (2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spike_ins": None}, 'needs spike-ins.*method="pooled"'),
        ({"spike_concentration": None}, 'concentrations.*method="spike_in"'),
        ({"genes": [0, 1]}, 'at least 3 cells with counts and 3 genes.*method="spike_in"'),
        ({"estimate": "map"}, "`estimate` must be one of"),
        ({"n_draws": 5}, "`n_draws` must be a whole number of at least 20"),
        ({"n_draws": 10**12}, 'in memory.*method="spike_in"'),
        ({"batch": [1, 2]}, "`batch` has length 2"),
    ],
)
def test_unusable_options(options, message):
    with pytest.raises(InputError, match=message):
        fit(simulate(10, 10, level=6), **options)


def test_unusable_counts():
    with pytest.raises(InputError, match="at least 3 cells"):
        fit(simulate(2, 10))
    data = simulate(10, 10)
    data.X[4, 10:] = 0
    with pytest.raises(InputError, match=r'no spike-in counts, first cell 4.*method="pooled"'):
        fit(data)


def test_a_failed_search_is_an_error(monkeypatch):
    monkeypatch.setattr(sampler, "MOST_ROUNDS", 0)
    with pytest.raises(ConvergenceError, match=r'did not converge.*method="spike_in"'):
        fit(simulate(10, 10), estimate="mode")


def test_large_inputs_are_told_at_once(small_gpu):
    with pytest.raises(InputError, match=r"1,000 x 2,000 counts.*Emulated GPU"):
        check_size(small_gpu(4 << 20), 1000, 2000, 0, 0)
    with pytest.raises(InputError, match="150 x 600 counts"):  # they fit, but pooling them does not
        check_size(small_gpu(1_500_000), 150, 600, 0, 0)
    with pytest.warns(GpunormWarning, match=r'about 2\.5 hours.*estimate="mode"'):
        check_size(CpuDevice(), 1000, 2000, 20, 10**6)
