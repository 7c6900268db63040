import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import small_counts

anndata, pd = pytest.importorskip("anndata"), pytest.importorskip("pandas")
X = small_counts(60, 30)[0].astype(np.float32)
FOR_DECOUPLER = {"psbulk_cells", "psbulk_counts"}


def samples(form=sp.csr_matrix):
    adata = anndata.AnnData(form(X))
    adata.obs["sample"] = pd.Categorical.from_codes(np.arange(60) % 3, ["z", "a", "m", "unused"])
    adata.obs["cluster"] = (np.arange(60) >= 30) * (np.arange(60) % 3 > 0) * 7
    adata.obs["condition"] = pd.Categorical(np.where(np.arange(60) % 3 == 0, "sick", "well"))
    adata.obs["age"] = np.array([30, np.nan, 50])[np.arange(60) % 3]
    adata.obs["depth"] = np.arange(60)
    adata.var["spike_in"] = np.arange(30) < 2
    return adata


@pytest.mark.parametrize("place", ["csr", "csc", "dense", "backed", "lazy"])
def test_sums_and_annotation(place, fast_device, tmp_path):
    adata = samples({"csc": sp.csc_matrix, "dense": np.array}.get(place, sp.csr_matrix))
    expected = pd.DataFrame(X, adata.obs_names).groupby(
        [adata.obs["sample"], adata.obs["cluster"]], observed=True
    )
    if place in ("backed", "lazy"):
        adata.write_h5ad(path := tmp_path / "cells.h5ad")
        lazy = place == "lazy"
        adata = anndata.experimental.read_lazy(path) if lazy else anndata.read_h5ad(path, "r")
    bulk = gn.pp.pseudobulk(adata, ["sample", "cluster"], device=fast_device)
    np.testing.assert_array_equal(bulk.X, expected.sum().to_numpy(np.int64), strict=True)
    assert list(bulk.obs_names) == ["z_0", "a_0", "a_7", "m_0", "m_7"]
    assert set(bulk.obs) == {"sample", "cluster", "n_cells", "condition", "age"} | FOR_DECOUPLER
    assert list(bulk.obs["n_cells"]) == list(expected.size())
    assert list(bulk.obs["condition"]) == ["sick"] + ["well"] * 4
    assert list(bulk.obs["sample"].cat.categories) == ["z", "a", "m"]
    assert list(bulk.var["spike_in"]) == list(np.arange(30) < 2)
    bulk.write_h5ad(tmp_path / "bulk.h5ad")
    recorded = anndata.read_h5ad(tmp_path / "bulk.h5ad").uns["gpunorm"]["pseudobulk"]
    assert list(recorded["params"]["by"]) == ["sample", "cluster"]


def test_large_and_fractional_sums(fast_device):
    adata = samples()
    adata.layers["large"], adata.layers["parts"] = X.copy(), X.copy()
    adata.layers["large"][:, 3] = 2**24 - 1
    adata.layers["large"][0, 3] = 2
    adata.layers["parts"][0, 0] = 0.25
    bulk = gn.pp.pseudobulk(adata, "sample", layer="large", device=fast_device)
    assert bulk.X[0, 3] == 19 * (2**24 - 1) + 2
    assert gn.pp.pseudobulk(adata, "sample", layer="parts", device=fast_device).X[0, 0] % 1 == 0.25


def test_names_that_collide():
    adata = samples()
    adata.obs["one"], adata.obs["two"] = ["a_b", "a"] * 30, ["c", "b_c"] * 30
    assert list(gn.pp.pseudobulk(adata, ["one", "two"]).obs_names) == ["a_b_c", "a_b_c-1"]


@pytest.mark.parametrize(
    ("by", "cause"),
    [
        (["sample", "age"], "'age'.* missing labels for 20 of 60"),
        ("donor", "no such column"),
        ([], "must be the name"),
        (np.zeros(60), "must be the name"),
        (["sample", "sample"], "twice"),
    ],
)
def test_mistakes(by, cause):
    with pytest.raises(gn.InputError, match=cause):
        gn.pp.pseudobulk(samples(), by)


@pytest.mark.parametrize("form", [sp.csr_matrix, np.array])
def test_means_and_shares_of_large_groups(form, fast_device):
    adata, by = samples(form), ["sample", "cluster"]
    bulk = gn.pp.pseudobulk(adata, by, mode="mean", min_cells=11, device=fast_device)
    assert bulk.obs[["n_cells", "psbulk_cells"]].to_dict("split")["data"] == [[20, 20]]
    assert list(bulk.obs["sample"].cat.categories) == ["z"]
    assert bulk.obs["psbulk_counts"].to_dict() == {"z_0": X[::3].sum()}
    np.testing.assert_allclose(bulk.X[0], X[::3].mean(axis=0), 1e-6)
    np.testing.assert_allclose(bulk.layers["psbulk_props"][0], (X[::3] > 0).mean(axis=0), 1e-6)
    with pytest.raises(gn.InputError, match="No group has 21 cells"):
        gn.pp.pseudobulk(adata, by, min_cells=21)


def test_a_result_may_fill_much_of_the_budget(monkeypatch):
    counts = sp.random(600, 4000, 0.01, "csr", np.float32, 0).ceil()
    adata = anndata.AnnData(counts)
    adata.obs["pair"] = np.arange(600) // 2
    gn.pp.pseudobulk(adata[:4].copy(), "pair", device="cpu")
    monkeypatch.setattr(gn.settings, "memory", 3 * 300 * 4000 * 8)
    tracemalloc.start()
    bulk = gn.pp.pseudobulk(adata, "pair", device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(bulk.X, (counts[::2] + counts[1::2]).toarray())
    assert peak < gn.settings.memory
