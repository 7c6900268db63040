import numpy as np
import pytest

import gpunorm as gn
from tests.matrices import dense, real_adata, shared_path, small_counts

SPIKES = np.arange(90) < 10


@pytest.fixture
def X():
    return small_counts(depth=3)[0] + SPIKES.astype(np.int32)


def result_of_r(name):
    return np.load(shared_path(f"reference/survey/{name}.npz"))


def test_factors_follow_the_spike_ins(X, device):
    totals = X[:, SPIKES].sum(axis=1)
    found = gn.size_factors(X, method="spike_in", spike_ins=SPIKES, device=device)
    np.testing.assert_allclose(found, totals / totals.mean(), rtol=1e-12)


def test_unusable_spike_ins_name_another_method(X):
    def refused(cause, **options):
        with pytest.raises(gn.InputError, match=f'{cause}.*method="pooled"'):
            gn.size_factors(X, method="spike_in", **options)

    refused("none were found")
    X[[4, 9], :10] = 0
    refused("2 of 75 cells have no spike-in counts, first cell 4", spike_ins=SPIKES)
    X[:, :10] = 0
    refused("no counts in any cell", spike_ins=SPIKES)


def test_scuttle_and_samstrt(fast_device):
    adata = real_adata("islam2011")
    adata.X = adata.X.astype(np.float64)
    gn.pp.size_factors(adata, method="spike_in", device=fast_device)
    expected = result_of_r("spikein_islam2011")
    np.testing.assert_allclose(adata.obs["size_factors"], expected["size_factor"], rtol=1e-12)
    np.testing.assert_array_equal(adata.obs["spike_in_total"], expected["spike_total"])

    gn.pp.normalize(adata, method="samstrt", log=False, device=fast_device)
    expected = result_of_r("samstrt_islam2011")
    np.testing.assert_allclose(adata.obs["size_factors"], expected["depth"], rtol=1e-12)
    # R's limit includes the noise's mean. Put it back, and scale again.
    spike_ins, values = adata.var["spike_in"].to_numpy(), dense(adata.layers["normalized"])
    np.testing.assert_allclose(values[:, spike_ins].sum(axis=1), 2234.8, rtol=1e-12)
    common_total = adata.obs["samstrt_spike_in_total"].mean() * expected["depth_geomean"]
    means = values * (common_total / 2234.8) + 0.05
    limit = 2234.8 * means / means[:, spike_ins].sum(axis=1, keepdims=True)
    np.testing.assert_allclose(limit[:, expected["gene_subset"]], expected["expected"], rtol=1e-12)

    gn.pp.normalize(adata, method="samstrt", log=False, resample=True, device=fast_device)
    errors = (
        (adata.layers["normalized"] / limit - 1) * means / np.sqrt((means - 0.05 + 1 / 1200) / 20)
    )
    # The rescaling adds a cell's own error, which only abundant genes would show.
    for chosen in means == 0.05, (means > 0.05) & (means < 20):
        assert abs(errors[chosen].mean()) < 0.02
        assert abs(errors[chosen].std() - 1) < 0.02


@pytest.mark.parametrize("name", ["islam2011", "pbmc_facs"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.int32, 1e-5)])
def test_scuttle_and_seurat_on_all_columns(fast_device, name, dtype, tolerance):
    expected = result_of_r(f"lognormalize_{name}")
    X = real_adata(name).X[expected.get("cell_subset", slice(None))]
    adata = pytest.importorskip("anndata").AnnData(X.astype(dtype))
    gn.pp.normalize(adata, method="library", target_sum=1e4, device=fast_device)
    values = dense(adata.layers["normalized"][:, expected["gene_subset"]])
    np.testing.assert_allclose(values, expected["normalized"], rtol=tolerance)
    factors = result_of_r(f"libsize_{name}")["size_factor"]
    np.testing.assert_allclose(adata.obs["size_factors"], factors, rtol=1e-12)


@pytest.mark.parametrize("name", ["mixology_celseq2", "mixology_rnamix_celseq2", "zeisel_subset"])
def test_defaults_on_real_spike_ins(name):
    adata = real_adata(name)
    for method in "library", "deseq", "tmm", "spike_in", "samstrt":
        gn.pp.normalize(adata, method=method)
        values = adata.layers["normalized"].data
        assert np.isfinite(values).all()
        assert (values > 0).all()
