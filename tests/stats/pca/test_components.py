import numpy as np
import pytest

import gpunorm as gn
from gpunorm.stats.pca import _cuda

SIZE, WANTED = 500, 10
AXES = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
NOISE = np.linspace(1.5, 0.5, SIZE)
SPECTRA = {
    "noise": NOISE,
    "a few giants": np.r_[1e6, 1e4, 30, NOISE[3:]],
    "steep": np.geomspace(1e30, 1e-10, SIZE),
    "repeated": np.r_[[5] * 4, NOISE[4:]],
    "low rank": np.r_[3, 2, 1, np.zeros(SIZE - 3)],
    "zero": np.zeros(SIZE),
}


def check_leading_pairs(gpu, spectrum):
    matrix = AXES * spectrum @ AXES.T
    rng = np.random.default_rng(1)
    values, vectors = _cuda.leading_eigenpairs(gpu, gpu.asarray(matrix), WANTED, rng)
    rounding = 1e-12 * spectrum[0]
    np.testing.assert_allclose(values, spectrum[:WANTED], rtol=1e-10, atol=rounding)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(WANTED), atol=1e-12)
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    assert (residuals <= 1e-7 * values + rounding).all()


@pytest.mark.parametrize("name", SPECTRA)
def test_a_gpu_finds_the_leading_pairs(gpu, name):
    check_leading_pairs(gpu, SPECTRA[name])


@pytest.mark.parametrize(("n_copies", "on_gpu"), [(4, False), (7, True)])
@pytest.mark.parametrize("is_budget", [False, True])
def test_the_host_takes_over_where_cusolver_has_no_room(small_gpu, n_copies, on_gpu, is_budget):
    room = n_copies * AXES.nbytes
    gpu = small_gpu(1 << 30 if is_budget else room)
    with gn.settings.override(gpu_memory=room if is_budget else None):
        check_leading_pairs(gpu, SPECTRA["repeated"])
    assert gpu.xp.memory.peak_bytes <= room
    assert (gpu.xp.memory.peak_bytes >= 5 * AXES.nbytes) == on_gpu
