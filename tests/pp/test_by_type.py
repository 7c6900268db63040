"""Each type of feature gets its own normalization, and the methods for antibodies are right."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.cli import main
from tests.annotated import STORAGES, in_storage, loaded
from tests.matrices import SHARED, dense

TYPES = {
    "Gene Expression": 120,
    "Antibody Capture": 12,
    "Multiplexing Capture": 3,
    "Peaks": 30,
    "CRISPR Guide Capture": 2,
}
GENES, ANTIBODIES, HASHTAGS, PEAKS, GUIDES = np.split(np.arange(167), [120, 132, 135, 165])


def joint(n_cells=120, n_empty=0):
    """The last two antibodies are isotypes, and every cell is positive for three others."""
    rng, n = np.random.default_rng(0), n_cells + n_empty
    is_cell, stickiness = np.arange(n) < n_cells, rng.lognormal(0, 0.4, (n, 1))
    genes = gn.simulate(n_cells=n_cells, n_genes=120, depth=8).X.toarray()
    genes = np.vstack([genes, rng.poisson(30 * genes.sum(0) / genes.sum(), (n_empty, 120))])
    marked = (np.arange(12) // 3 == np.arange(n)[:, None] % 3) & is_cell[:, None]
    antibodies = rng.poisson(stickiness * (np.linspace(1, 9, 12) + 300 * marked))
    rest = rng.poisson(rng.lognormal(0, 0.5, (n, 1)) * np.ones(35))
    var = pd.DataFrame({"feature_types": np.repeat(list(TYPES), list(TYPES.values()))})
    var.index = [f"IgG{k}_isotype" if k in (130, 131) else f"f{k}" for k in range(167)]
    obs = pd.DataFrame(index=[f"barcode{k}" for k in range(n)])
    X = sp.csr_matrix(np.hstack([genes, antibodies, rest]).astype(np.float32))
    return anndata.AnnData(X, obs, var)


def layer_of(adata, device="cpu", **options):
    gn.pp.normalize(adata, device=device, **options)
    return loaded(adata.layers["normalized"])


def clr(counts, axis=1):
    return np.log1p(counts / np.exp(np.log1p(counts).mean(axis, keepdims=True)))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


def test_each_type_gets_its_own_default(device):
    X, values = (adata := joint()).X.toarray(), layer_of(adata, device)
    np.testing.assert_array_equal(values[:, GENES], layer_of(adata[:, GENES].copy(), device))
    totals = X[:, PEAKS].sum(axis=1, keepdims=True)
    assert_close(values[:, PEAKS], np.log1p(X[:, PEAKS] / totals * totals.mean()))
    assert_close(values[:, GUIDES], np.log1p(X[:, GUIDES]))
    for columns in ANTIBODIES, HASHTAGS:
        assert_close(values[:, columns], clr(X[:, columns]))
    types = adata.uns["gpunorm"]["normalize"]["types"]
    assert [each["method"] for each in types.values()][1:] == ["library", "clr", "clr", "none"]
    factors = adata.obs[[types["antibodies"]["factors"]]].to_numpy()
    assert_close(values[:, ANTIBODIES], np.log1p(X[:, ANTIBODIES] / factors))
    for columns in ANTIBODIES, PEAKS, np.append(ANTIBODIES, HASHTAGS):
        assert_close(layer_of(joint()[:, columns].copy(), device), values[:, columns])


def test_a_name_goes_to_its_own_type():
    X, default = (adata := joint()).X.toarray(), layer_of(adata)
    values = layer_of(adata, method="clr", across="cells")
    np.testing.assert_array_equal(values[:, GENES], default[:, GENES])
    assert_close(values[:, ANTIBODIES], clr(X[:, ANTIBODIES], axis=0))
    assert "size_factors_antibodies" not in adata.obs
    for method in "library", "sctransform":
        assert_close(layer_of(adata, method=method)[:, 120:], default[:, 120:])
    values = layer_of(adata, method={"Gene Expression": "tmm", "ADT": "clrm1", "peaks": "tfidf"})
    for columns, method in (GENES, "tmm"), (ANTIBODIES, "clrm1"), (PEAKS, "tfidf"):
        assert_close(values[:, columns], layer_of(adata[:, columns].copy(), method=method))
    with pytest.raises(gn.InputError, match="no antibodies for the method 'clr'"):
        gn.pp.normalize(adata[:, np.append(GENES, PEAKS)].copy(), method="clr")
    with pytest.warns(gn.GpunormWarning, match="is used on genes"):
        gn.pp.normalize(adata[:, GENES].copy(), method="clr")
    with pytest.raises(gn.InputError, match="each must be one of"):
        gn.pp.normalize(adata, method={"lipids": "clr"})
    with pytest.raises(gn.InputError, match="is not for genes"):
        gn.pp.size_factors(adata, method="clrm1")


def test_clrm1_passes_over_antibodies_without_counts(device):
    counts = joint().X.toarray()[:, ANTIBODIES].astype(float)
    expected = np.expm1(np.log1p(counts).mean(axis=1))
    found = gn.size_factors(np.pad(counts, ((0, 0), (1, 0))), method="clrm1", device=device)
    assert_close(found, expected / expected.mean())


def test_one_or_two_antibodies_are_not_divided():
    adata = joint()[:, :122].copy()
    assert_close(layer_of(adata)[:, 120:], np.log1p(adata.X.toarray()[:, 120:]))


def test_samples_with_other_panels_end_on_one_scale():
    X, sample = (adata := joint()).X.toarray(), np.arange(120) % 3
    X[sample == 1, 120:124], X[sample == 2, 120:132] = 0, 0
    adata.X = sp.csr_matrix(X)
    values = layer_of(adata, batch=sample)
    assert_close(values[:, 124:132], clr(X[:, 124:132]))
    assert (values[sample == 0, 120:123] > 1).all()


@pytest.mark.parametrize("shift", [0, -1])
def test_antibodies_that_were_transformed_are_copied(shift):
    X = (adata := joint()).X.toarray()
    X[:, ANTIBODIES] = clr(X[:, ANTIBODIES]) + shift
    adata.X = sp.csr_matrix(X)
    with pytest.warns(gn.GpunormWarning, match="antibodies are not counts"):
        values = layer_of(adata)
    np.testing.assert_array_equal(values[:, ANTIBODIES], X[:, ANTIBODIES])
    assert_close(values[:, HASHTAGS], clr(X[:, HASHTAGS]))
    with pytest.raises(gn.InputError, match="antibodies are not counts"):
        gn.pp.normalize(adata, method="clr")
    for each in adata, adata[:, ANTIBODIES].copy():
        with pytest.raises(gn.InputError, match=r"not (hold )?counts"):
            gn.pp.embed(each, feature_types="antibodies")


def test_antibodies_that_are_taken_out_leave_the_factors_of_the_genes_behind():
    layer_of(adata := joint())
    gn.pp.log_pca(part := adata[:, ANTIBODIES].copy(), 2, device="cpu")
    assert part.uns["pca"]["params"]["size_factors"] == "size_factors_antibodies"
    layer_of(part)
    gn.pp.log_pca(part, 2, device="cpu")
    assert part.uns["pca"]["params"]["size_factors"] == "size_factors"


def test_new_cells_are_placed_among_centred_log_ratios():
    gn.pp.log_pca(adata := joint(), 2, method="clr", device="cpu")
    sizes = np.exp(np.log1p(adata.X[:, ANTIBODIES].toarray()).mean(axis=1))
    gn.pp.project(query := joint(), adata, size_factors=sizes, max_novelty=None, device="cpu")
    np.testing.assert_allclose(query.obsm["X_pca"], adata.obsm["X_pca"], atol=1e-3)


def plain_dsb(cells, empties):
    from sklearn.mixture import GaussianMixture

    logs = np.log(empties + 10.0)
    scaled = (np.log(cells + 10.0) - logs.mean(axis=0)) / logs.std(axis=0, ddof=1)
    mixture = GaussianMixture(2, reg_covar=0.01, random_state=0)
    lower = [mixture.fit(row[:, None]).means_.min() for row in scaled]
    covariates = np.column_stack([lower, scaled[:, -2:]])
    noise = np.linalg.svd(covariates - covariates.mean(axis=0), full_matrices=False)[0][:, 0]
    return scaled, scaled - np.outer(noise, noise @ scaled)


def test_dsb_follows_its_description(device):
    raw = joint(60, 200)
    cells, X = raw[:60].copy(), raw.X.toarray()[:, ANTIBODIES]
    scaled, denoised = plain_dsb(X[:60], X[60:])
    values = layer_of(cells, device, method="dsb", background=raw[60:].copy(), denoise=False)
    assert_close(values[:, ANTIBODIES], scaled)
    values = layer_of(cells, device, method="dsb", background=X[60:])
    np.testing.assert_allclose(values[:, ANTIBODIES], denoised, atol=0.02)
    assert sp.issparse(cells.layers["normalized"])
    assert cells.layers["normalized"].has_canonical_format
    np.testing.assert_array_equal(values[:, GENES], layer_of(cells, device)[:, GENES])


@pytest.mark.parametrize("storage", STORAGES)
def test_any_storage_gives_the_same(storage, tmp_path, fast_device):
    raw = joint(120, 50)
    options = {"method": {"genes": "library", "antibodies": "dsb"}, "background": raw[120:].copy()}
    with in_storage(raw[:120], storage, tmp_path) as adata:
        found = layer_of(adata, fast_device, **options)
    np.testing.assert_allclose(found, layer_of(raw[:120].copy(), **options), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*cells are empty")
def test_dsb_finds_the_empty_droplets(tmp_path, capsys):
    raw = joint(120, 1500)[:, np.r_[GENES, ANTIBODIES, HASHTAGS, GUIDES]].copy()
    with pytest.raises(gn.InputError, match="needs the antibodies of empty droplets"):
        gn.pp.normalize(raw[:120].copy(), method="dsb")
    expected = layer_of(raw[:120].copy(), method="dsb", background=raw[120:].copy())
    masked = layer_of(raw.copy(), method="dsb", background=np.arange(raw.n_obs) >= 120)
    np.testing.assert_allclose(masked[:120], expected, atol=1e-4)

    stray = anndata.AnnData(sp.eye(3000, 137, format="csr", dtype=np.float32), var=raw.var)
    raw = anndata.concat([raw, stray], merge="same")
    raw.write_h5ad(tmp_path / "raw.h5ad")
    raw[:120].copy().write_h5ad(tmp_path / "cells.h5ad")
    gn.pp.call_cells(raw)
    for adata in raw, raw[raw.obs["is_cell"]].copy():
        np.testing.assert_allclose(layer_of(adata, method="dsb")[:120], expected, atol=1e-4)

    files = [str(tmp_path / "cells.h5ad"), "-o", str(tmp_path / "out.h5ad")]
    options = ["--method", "genes=auto,ADT=dsb", "--option", f"background={tmp_path / 'raw.h5ad'}"]
    assert main(["preprocess", *files, *options, "--embedding", "log-pca"]) == 0
    found = gn.read(tmp_path / "out.h5ad").layers["normalized"]
    np.testing.assert_allclose(dense(found), expected, atol=1e-4)
    printed = capsys.readouterr().out
    for line in "12 antibodies: by dsb", "3 hashtags: by clr", "2 guides: not divided":
        assert line in printed


def test_dsb_takes_each_sample_by_itself():
    adata = joint(120, 200)[:, ANTIBODIES].copy()
    X, sample = adata.X.toarray(), np.arange(320) % 2
    X[sample == 1] *= 3
    X[sample == 1, 0] = 0
    adata.X, adata.obs["is_cell"] = X, np.arange(320) < 120
    values = layer_of(adata, method="dsb", batch=sample)
    for k in 0, 1:
        alone = layer_of(adata[sample == k, k:].copy(), method="dsb")
        np.testing.assert_allclose(values[sample == k, k:], alone, atol=1e-3)
    assert not values[sample == 1, 0].any()
    with pytest.raises(gn.InputError, match="has fewer of 'b'"):
        gn.pp.normalize(adata, method="dsb", batch=np.where(np.arange(320) < 50, "b", "a"))


@pytest.mark.parametrize("name", ["citeseq_bremsc", "eccite_pbmc_hashed", "dsb_adt_with_empties"])
def test_real_antibodies_pass_the_checks(name):
    if not (path := SHARED / "data" / f"{name}.h5ad").exists():
        pytest.skip("needs the shared data")
    adata = gn.read(path)
    adata = adata[:, adata.var["feature_types"] == "Antibody Capture"].copy()
    assert_close(layer_of(adata), clr(adata.X.toarray()))
