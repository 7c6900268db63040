import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix import as_counts
from gpunorm.stats import variance
from gpunorm.stats.smoothers import density_weights
from gpunorm.stats.variance import distance_to_median, gene_variance
from tests.matrices import awkward_counts, real_counts, shared_path, small_counts

FIELDS = ("mean", "total", "tech", "p", "distance_to_median")


def variances(X, device="cpu", **options):
    return gene_variance(as_counts(X, device), **options)


def assert_same(found, expected):
    for name in FIELDS:
        # The curve's fit stops near its optimum, at a place that rounding moves.
        rtol = 1e-10 if name in ("mean", "total") else 1e-5
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol, 1e-12)


@pytest.mark.parametrize("name", ["pbmc3k", "pbmc_facs"])
@pytest.mark.parametrize("block", ["", "block_"])
@pytest.mark.filterwarnings("ignore:invalid value")  # R's NA is a signalling NaN
def test_same_as_scran(name, block):
    X, labels = real_counts(name)
    r = np.load(shared_path(f"reference/scran-variance/{name}.npz"))
    found = variances(X, batch=labels if block else None)
    np.testing.assert_allclose(found.mean, r[f"{block}mean"], rtol=1e-7)
    np.testing.assert_allclose(found.total, r[f"{block}total"], rtol=1e-7)
    np.testing.assert_allclose(found.tech, r[f"{block}tech"], rtol=1e-4)
    np.testing.assert_allclose(found.p, r[f"{block}p_value"], rtol=0, atol=1e-4)
    np.testing.assert_array_equal(found.top(2000), r[f"{block}top_2000"])
    if not block:
        np.testing.assert_allclose(found.distance_to_median, r["dm"], rtol=1e-7, atol=1e-12)
        assert set(np.flatnonzero(found.fdr <= 0.05)) == set(r["top_fdr_05"])
        weights = density_weights(found.mean[found.mean >= 0.1])
        np.testing.assert_allclose(weights, r["weights"], rtol=1e-6)


def test_moments_follow_their_definition_and_devices_agree(device):
    X, batch = awkward_counts()
    factors = np.linspace(2, 6, len(X))
    with pytest.warns(gn.GpunormWarning, match="1 of 60 cells are empty"):
        found, on_cpu = (
            variances(X, d, size_factors=factors, batch=batch) for d in (device, "cpu")
        )
    kept = X.any(axis=1)
    logs = np.log2(1 + X / factors[:, None] * factors[kept].mean())
    parts = [logs[kept & (batch == each)] for each in range(3)]
    np.testing.assert_allclose(found.mean, np.mean([p.mean(0) for p in parts], 0), 1e-12)
    np.testing.assert_allclose(found.total, np.mean([p.var(0, ddof=1) for p in parts], 0), 1e-10)
    assert_same(found, on_cpu)
    # Gene 5 has no counts at all, and gene 6 none in one batch.
    assert (found.tech[5], found.bio[5]) == (0, 0)
    assert np.flatnonzero(np.isnan(found.p)).tolist() == [5]
    assert np.flatnonzero(np.isnan(found.distance_to_median)).tolist() == [5]


def test_planted_genes_come_first_unless_they_follow_the_batch():
    rng, half = np.random.default_rng(0), np.arange(200) % 2
    means = np.tile(rng.permutation(np.geomspace(0.2, 30, 400)), (200, 1))
    means[:, :5] = np.where(half, 1, 12)[:, None]
    X = rng.poisson(means)
    found = variances(X)
    assert set(found.top(5)) == set(range(5))
    assert (found.fdr[:5] < 1e-6).all()
    assert (np.abs(variances(X, batch=half).bio[:5]) < 0.1 * found.bio[:5]).all()
    assert len(found.top(400)) == np.count_nonzero(found.bio > 0) < 400


def test_on_disk_and_on_dask(tmp_path, fast_device):
    anndata, da = pytest.importorskip("anndata"), pytest.importorskip("dask.array")
    X, batch = small_counts(200, 150)
    X = sp.csr_matrix(X)
    expected = variances(X, batch=batch)
    assert_same(
        variances(da.from_array(X, (70, -1), asarray=False), fast_device, batch=batch), expected
    )
    anndata.AnnData(X).write_h5ad(tmp_path / "counts.h5ad")
    backed = anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    with gn.settings.override(scratch=tmp_path, memory="300kB"):
        assert_same(variances(backed.X, fast_device, batch=batch), expected)


@pytest.mark.parametrize("name", ["osmfish_cortex", "worm_neurons", "islam2011"])
@pytest.mark.parametrize("n_cells", [30, None])
def test_hard_input_is_finite(name, n_cells):
    X = real_counts(name)[0][:n_cells]
    found = variances(X)
    assert np.isfinite([found.mean, found.total, found.tech]).all()
    assert np.isfinite([found.p[found.total > 0], found.distance_to_median[found.total > 0]]).all()
    assert len(found.top(10)) == 10


def test_a_batch_of_one_cell_is_left_out():
    X, factors = small_counts()[0], np.ones(75)
    with pytest.warns(gn.GpunormWarning, match="left out of the variances: 'a'"):
        found = variances(X, size_factors=factors, batch=["a"] + ["b"] * 74)
    assert_same(found, variances(X[1:], size_factors=factors[1:]))


def test_errors_name_the_cause():
    X = small_counts()[0]
    with pytest.raises(gn.InputError, match=r"at least 4 genes .* there are 3 in batch 0"):
        variances(X[:, :3] + 1, batch=np.arange(75) % 2)
    with pytest.raises(gn.InputError, match="2 cells with counts in one batch"):
        variances(X, batch=np.arange(75))
    with pytest.raises(gn.InputError, match="`size_factors` must be positive"):
        variances(X, size_factors=np.arange(75))


@pytest.mark.parametrize("n_genes", [4, 5, 12, 300])
@pytest.mark.parametrize("n_distinct", [1, 2, 1000])
def test_a_trend_through_few_or_tied_means_is_finite(n_genes, n_distinct):
    rng = np.random.default_rng(0)
    for _ in range(3):
        means = rng.choice(rng.uniform(0.1, 12, n_distinct), n_genes)
        trend, spread = variance.fit_trend(means, rng.lognormal(0, 1, n_genes))
        assert np.isfinite([*np.log(trend), np.log(spread)]).all()


def test_the_curve_is_recovered_or_else_its_start_is_used(monkeypatch):
    means, truth = np.linspace(0.1, 8, 100), np.log([3, 2, 0.8])
    noisy = variance.curve(means, truth) + 1e-4 * (-1) ** np.arange(100)
    np.testing.assert_allclose(variance.fit_curve(means, noisy, np.ones(100)), truth, atol=1e-3)
    monkeypatch.setattr(variance, "MOST_STEPS", 1)
    start = variance.starting_curve(means, noisy)
    np.testing.assert_array_equal(variance.fit_curve(means, noisy, np.ones(100)), start)


@pytest.mark.parametrize("n_genes", [0, 1, 2, 3, 4, 33, 52, 200])
def test_genes_on_a_straight_line_have_no_distance(n_genes):
    means = np.geomspace(0.01, 100, n_genes)
    np.testing.assert_allclose(distance_to_median(means, means), np.zeros(n_genes), atol=1e-12)
