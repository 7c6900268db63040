import numpy as np
import pytest

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from gpunorm.methods.samstrt import samstrt
from tests.matrices import small_counts

SPIKES = np.arange(90) < 10


@pytest.fixture
def X():
    return small_counts(depth=3)[0] + SPIKES.astype(np.int32)


@pytest.mark.parametrize("resample", [False, True])
def test_samstrt_counts_molecules(X, device, resample):
    X[3] = 0
    options = {"spike_ins": SPIKES, "spike_molecules": 100, "resample": resample}
    with pytest.warns(gn.GpunormWarning, match="1 of 75 cells are empty"):
        values = samstrt(as_counts(X, device), log=False, **options).normalized.compute()
    with pytest.warns(gn.GpunormWarning):
        logged = samstrt(as_counts(X, CpuDevice(chunk_bytes=9000)), **options).normalized.compute()
    np.testing.assert_allclose(values[:, SPIKES].sum(axis=1), 100 * X.any(axis=1), rtol=1e-5)
    np.testing.assert_allclose(logged, np.log1p(values), rtol=1e-5)
    np.testing.assert_array_equal(values > 0, X + resample * X.any(axis=1)[:, None] > 0)


def test_seed_decides_the_draws(X):
    draws = [samstrt(as_counts(X), spike_ins=SPIKES, resample=True, rng=seed) for seed in (1, 1, 2)]
    np.testing.assert_array_equal(draws[0].normalized.compute(), draws[1].normalized.compute())
    assert (draws[0].normalized.compute() != draws[2].normalized.compute()).mean() > 0.99


def test_resampling_that_cannot_fit_is_refused(X, monkeypatch):
    counts = as_counts(X, "cpu")
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda self: 1000)
    with pytest.raises(gn.InputError, match="resample=False"):
        samstrt(counts, spike_ins=SPIKES, resample=True).normalized.compute()


def test_resampling_on_dask(X):
    array = pytest.importorskip("dask.array").from_array(X, (30, -1))
    lazy, eager = (samstrt(as_counts(a), spike_ins=SPIKES, resample=True) for a in (array, X))
    np.testing.assert_array_equal(lazy.normalized.compute().compute(), eager.normalized.compute())
