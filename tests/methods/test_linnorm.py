"""Linnorm on simulated counts."""

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.base.errors import GpunormWarning, InputError
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from gpunorm.methods.linnorm import (
    Shares,
    fixed_order,
    linnorm,
    lowest_fraction,
    objective,
    running_moments,
)
from tests.matrices import HOST_FORMS, dense, real_adata

VARIANTS = ["normalization", "transformation"]


def simulated(n_cells=40, n_genes=700, powers=1.0, least_mean=1.0, shape=10, depth=1):
    rng = np.random.default_rng(0)
    means = np.geomspace(least_mean, 500, n_genes) ** powers * rng.uniform(0.5, 2, (n_cells, 1))
    return rng.poisson(depth * means * rng.gamma(shape, 1 / shape, means.shape)).astype(np.float64)


def fitted(X, device="cpu", **options):
    return linnorm(as_counts(X, device), **options)


def test_half_of_each_cells_distortion_is_corrected():
    powers = np.linspace(0.85, 1.15, 40)
    X = simulated(
        powers=powers[:, None], least_mean=30, shape=1000, depth=100
    )  # noise flattens lines
    X[::2, 300:310] *= 30
    fit = fitted(X, log=False)
    np.testing.assert_allclose(fit.slope, (1 + 1 / powers) / 2, atol=0.01)
    assert not fit.stable[300:310].any()


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_values_follow_from_the_stable_genes(variant, device):
    X = simulated()
    fit = fitted(X, device, variant=variant)
    scaled = fit.scale * X / X.sum(axis=1, keepdims=True)
    logs = np.ma.log(scaled[:, fit.stable])
    for cell, own in enumerate(logs):
        means, own = logs.mean(axis=0)[~own.mask], own.compressed()
        slope = (1 + np.polyfit(own, means, 1)[0]) / 2
        expected = np.exp((means.mean() - slope * own.mean()) / 2) * scaled[cell] ** slope
        np.testing.assert_allclose(fit.normalized.compute()[cell], np.log1p(expected), rtol=1e-9)
    np.testing.assert_array_equal(fit.stable, fitted(X, variant=variant).stable)


def test_the_scale_is_the_best_whole_number():
    X = simulated()
    fit, shares = fitted(X), Shares(as_counts(X, "cpu"))
    stable = np.flatnonzero(fit.stable)
    stable = stable[np.argsort(shares.log_moments(stable).mean)]
    trials = fit.scale, fit.scale - 1, fit.scale + 1, *np.geomspace(1, 1e7, 50).round()
    assert np.argmin([objective(each) for each in shares.log1p_moments(stable, trials)]) == 0


@pytest.mark.parametrize(("peak", "expected"), [(-1, 0.01), (0.495, 0.4), (2, 0.75)])
def test_the_low_fraction_ends_where_the_spread_starts_to_fall(peak, expected):
    mean = np.linspace(0, 1, 3000)
    assert lowest_fraction(mean, 5 - np.abs(mean - peak)) == expected


def test_running_moments_chain_across_chunks():
    X = simulated(600, 50, least_mean=0.1)
    cells, mean, squares = np.random.default_rng(0).permutation(600), 0, 0
    for number, logs in enumerate(np.log1p(1e4 * X / X.sum(axis=1, keepdims=True))[cells], 1):
        step = (logs - mean) * (logs > 0)
        mean, squares = mean + step / number, squares + step**2 * (number - 1) / number
    shares = Shares(as_counts(X, CpuDevice(chunk_bytes=100_000, tile_bytes=30_000)))
    expected = mean, np.sqrt(squares / (np.count_nonzero(X, axis=0) - 1))
    np.testing.assert_allclose(running_moments(shares, np.arange(50), 1e4, cells), expected, 1e-10)


def test_cells_of_equal_totals_get_a_fixed_order():
    X = np.random.default_rng(0).multinomial(500, [0.02] * 50, 30)
    ordered = (M[fixed_order(Shares(as_counts(M, "cpu")), np.arange(50))] for M in (X, X[::-1]))
    np.testing.assert_array_equal(*ordered)


@pytest.mark.parametrize("form", ["csc", "unsorted", "explicit zeros", "chunks", "dask"])
def test_the_form_and_the_order_of_cells_do_not_matter(form):
    X, order = simulated(), np.random.default_rng(0).permutation(40)
    other = HOST_FORMS.get(form, sp.csr_matrix)(X[order])
    if form == "dask":
        other = pytest.importorskip("dask.array").from_array(X[order], (15, -1))
    device = CpuDevice(chunk_bytes=100_000, tile_bytes=30_000) if form == "chunks" else "cpu"
    fit, expected = fitted(other, device), fitted(X)
    assert (fit.low_fraction, fit.scale) == (expected.low_fraction, expected.scale)
    np.testing.assert_allclose(
        dense(fit.normalized.compute()), expected.normalized.compute()[order], rtol=1e-9
    )


def test_empty_cells_and_spike_ins_are_left_out_of_the_fit(tmp_path):
    anndata = pytest.importorskip("anndata")
    X = simulated()
    X[3] = 0
    adata = anndata.AnnData(sp.csr_matrix(X))
    adata.var["spike_in"] = np.arange(700) >= 690
    with pytest.warns(GpunormWarning, match="1 of 40 cells are empty"):
        gn.pp.normalize(adata, method="linnorm")
    adata.write_h5ad(tmp_path / "saved.h5ad")
    adata = anndata.read_h5ad(tmp_path / "saved.h5ad")
    normalized, expected = dense(adata.layers["normalized"]), fitted(np.delete(X, 3, 0)[:, :690])
    np.testing.assert_allclose(
        np.delete(normalized, 3, 0)[:, :690], expected.normalized.compute(), 1e-9
    )
    assert not normalized[3].any()
    assert adata.var["linnorm_stable"].tolist() == [*expected.stable, *[False] * 10]


def test_a_cell_without_a_line_is_only_scaled():
    X = simulated()
    X[0] = np.arange(700) % 3 == 0
    with pytest.warns(GpunormWarning, match="1 of 40 cells have too few counts"):
        fit = fitted(X)
    assert fit.slope[0] == 1
    assert np.isfinite(fit.normalized.compute()).all()


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (simulated(2), {}, "at least 3 cells.*there are 2 and 700.*pooled"),
        (simulated(40, 499), {}, "500 genes.*pooled"),
        (simulated() * (np.arange(700) > 400), {}, "500 genes that are seen.*299.*pooled"),
        (np.vstack([simulated(), np.eye(700)[:2]]), {}, "2 cells have fewer.*normalization"),
        (np.tile(simulated(1), (9, 1)), {}, "share varies"),
        (simulated(), {"variant": "raw"}, "`variant`"),
        (simulated(), {"low_fraction": 0.9}, "at most 0.75"),
        (simulated(), {"scale": 0}, "`scale`"),
    ],
)
def test_unusable_input(X, options, message):
    with pytest.raises(InputError, match=message):
        fitted(X, **options)


@pytest.mark.parametrize("name", ["mixology_celseq2", "mixology_rnamix_celseq2", "zeisel_subset"])
def test_real_counts_by_default(name):
    adata = real_adata(name)
    gn.pp.normalize(adata, method="linnorm")
    values = adata.layers["normalized"].data
    assert np.isfinite(values).all()
    assert (values > 0).all()


def test_gpu_with_little_memory(small_gpu):
    X = sp.csr_matrix(simulated(150, 600), dtype=np.float32)
    np.testing.assert_allclose(fitted(X, small_gpu(3_000_000)).slope, fitted(X).slope, rtol=1e-8)


def test_the_results_of_many_tiles_are_not_kept_on_the_gpu(small_gpu):
    X = sp.csr_matrix(simulated(150, 2000), dtype=np.float32)
    np.testing.assert_allclose(fitted(X, small_gpu(5_000_000)).slope, fitted(X).slope, rtol=1e-8)
