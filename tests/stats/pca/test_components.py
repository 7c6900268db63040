import numpy as np
import pytest

from gpunorm.stats.pca import _cuda
from gpunorm.stats.pca.components import leading_of_matrix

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
    values, vectors = leading_of_matrix(gpu, gpu.asarray(matrix), WANTED, np.random.default_rng(1))
    rounding = 1e-12 * spectrum[0]
    np.testing.assert_allclose(values, spectrum[:WANTED], rtol=1e-10, atol=rounding)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(WANTED), atol=1e-12)
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    assert (residuals <= 1e-7 * values + rounding).all()


@pytest.mark.parametrize("name", SPECTRA)
def test_a_gpu_finds_the_leading_pairs_without_the_others(gpu, monkeypatch, name):
    monkeypatch.setattr(gpu.xp.linalg, "eigh", None)
    check_leading_pairs(gpu, SPECTRA[name])


def test_rounds_that_do_not_converge_give_way_to_a_full_reduction(gpu, monkeypatch):
    monkeypatch.setattr(_cuda, "MOST_ROUNDS", 1)
    check_leading_pairs(gpu, NOISE)
