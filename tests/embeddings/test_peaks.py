"""Peaks and antibodies in `embed`, `integrate` and `project`; TF-IDF and LSI."""

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.embeddings import default
from gpunorm.stats.pca import components
from tests.embeddings.measures import at_two_depths, kappa, mixing
from tests.matrices import dense, real_adata


def simulated(n_cells, n_peaks, depth=600, seed=0, batch_effect=0.0):
    """Four types, which differ a little in many peaks; and two batches."""
    model, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    labels, batches = np.arange(n_cells) % 4, np.arange(n_cells) // 4 % 2
    logs = model.normal(0, 1, n_peaks) + model.normal(0, 0.5, (4, n_peaks))[labels]
    levels = np.exp(logs + model.normal(0, batch_effect, (2, n_peaks))[batches])
    sizes = depth * rng.lognormal(0, 0.4, (n_cells, 1)) / levels.sum(axis=1, keepdims=True)
    names = [f"chr1:{n}000-{n}500" for n in range(1, n_peaks + 1)]
    obs = {"label": pd.Categorical(labels.astype(str)), "batch": pd.Categorical(batches)}
    X = sp.csr_matrix(rng.poisson(levels * sizes).astype(np.float32))
    return anndata.AnnData(X, obs, pd.DataFrame(index=names))


PEAKS = simulated(240, 7000)


def joint():
    genes = gn.simulate("strong", n_cells=240, n_genes=300).X
    antibodies = np.random.default_rng(0).poisson(20 + 200 * np.eye(4, 6)[np.arange(240) % 4])
    X = sp.hstack([genes, sp.csr_matrix(antibodies), PEAKS.X[:, :2500]], "csr", np.float32)
    types = ["Gene Expression"] * 300 + ["Antibody Capture"] * 6 + ["Peaks"] * 2500
    var = pd.DataFrame({"feature_types": types}, [f"f{n}" for n in range(len(types))])
    return anndata.AnnData(X, PEAKS.obs.copy(), var)


@pytest.mark.parametrize("binary", [False, True])
def test_all_peaks_that_are_seen_are_embedded(binary):
    adata = PEAKS.copy()
    adata.X = adata.X.sign() if binary else adata.X
    adata.var["highly_variable"] = np.arange(7000) < 100
    gn.pp.embed(adata, device="cpu")
    np.testing.assert_array_equal(adata.varm["PCs"].any(axis=1), adata.X.sum(axis=0).A1 >= 3)
    assert kappa(adata.obsm["X_pca"], adata.obs["label"]) > 0.95
    placed = gn.load_fit(adata).transform(adata.X[:9], device="cpu")
    np.testing.assert_allclose(placed, adata.obsm["X_pca"][:9], atol=1e-4)


@pytest.mark.parametrize("longest_in_float64", [0, 10**6])
def test_sparse_passes_give_what_the_covariance_does(device, monkeypatch, longest_in_float64):
    X = simulated(40, 1100, depth=150).X.toarray()
    X[:, 5], X[3], X[4] = X[:, 5] + 40, 0, np.arange(1100) == 9  # abundant, empty, nearly empty
    options = {"genes": np.arange(1090)[::-1], "device": "cpu"}
    expected = gn.embed(X, 3, **options)
    monkeypatch.setattr(components, "LONGEST_IN_FLOAT64", longest_in_float64)
    for module in components, default:
        monkeypatch.setattr(module, "MOST_GENES_FOR_COVARIANCE", 10)
    found = gn.embed(X, 3, **options | {"device": device})
    np.testing.assert_allclose(found.variance_ratio, expected.variance_ratio, rtol=1e-4)
    np.testing.assert_allclose(found.scores, expected.scores, atol=2e-3)


def test_storage_changes_nothing(tmp_path):
    PEAKS.write_h5ad(tmp_path / "peaks.h5ad")
    held, lazy = PEAKS.copy(), PEAKS.copy()
    lazy.X = dask.array.from_array(PEAKS.X, chunks=(100, -1))
    gn.pp.embed(held, 3, device="cpu")
    for adata in lazy, anndata.read_h5ad(tmp_path / "peaks.h5ad", backed="r"):
        with gn.settings.override(memory="1MB" if adata.isbacked else None):
            gn.pp.embed(adata, 3, device="cpu")
        np.testing.assert_allclose(adata.obsm["X_pca"], held.obsm["X_pca"], atol=1e-3)


def test_each_type_of_a_joint_matrix_keeps_its_embedding():
    adata, alone = joint(), {}
    gn.pp.embed(adata, 3, device="cpu")
    alone["genes"] = adata.obsm["X_pca"]
    for kind, spelt in ("antibodies", "Antibody Capture"), ("peaks", "Peaks"):
        with pytest.warns(gn.GpunormWarning, match="is now obsm"):
            gn.pp.embed(adata, 3, feature_types=spelt, device="cpu")
        gn.pp.embed(part := joint()[:, adata.var["feature_types"] == spelt].copy(), 3, device="cpu")
        alone[kind] = part.obsm["X_pca"]
        assert kappa(alone[kind], adata.obs["label"]) > 0.8
    for kind, key in zip(alone, ["X_pca_genes", "X_pca_antibodies", "X_pca"], strict=True):
        np.testing.assert_allclose(adata.obsm[key], alone[kind], atol=1e-4)
        gn.pp.project(query := joint(), adata, key=key, max_novelty=None, device="cpu")
        np.testing.assert_allclose(query.obsm[key], alone[kind], atol=1e-3)
    assert adata.varm["X_pca_genes"][:300].any()


@pytest.mark.filterwarnings("ignore:.*is now obsm")
@pytest.mark.parametrize("use_raw", [False, True])
def test_no_type_overwrites_another(use_raw):
    adata, options = joint(), {"use_raw": use_raw, "device": "cpu"}
    adata.raw = adata.copy()
    gn.pp.embed(adata, 3, **options)
    scores, loadings = adata.obsm["X_pca"], adata.varm["PCs"]
    for _ in range(2):  # these fits have no model to tell their type
        gn.pp.log_pca(adata, 2, method="clr", across="cells", **options)
    assert sorted(adata.obsm) == ["X_pca", "X_pca_genes"]
    np.testing.assert_array_equal(adata.obsm["X_pca_genes"], scores)
    np.testing.assert_array_equal(adata.varm["X_pca_genes"], loadings)
    placed = gn.load_fit(adata, key="X_pca_genes").transform(adata.X, device="cpu")
    np.testing.assert_allclose(placed, scores, atol=1e-3)


def test_samples_with_peaks_of_their_own_are_refused(tmp_path):
    for n in range(2):  # the genes, which they share, outnumber the peaks
        names = [f"gene{k}" for k in range(30)] + [f"chr1:{k}00-{k}5{n}" for k in range(1, 11)]
        sample = anndata.AnnData(PEAKS.X[:, :40], var=pd.DataFrame(index=names))
        sample.write_h5ad(tmp_path / f"{n}.h5ad")
    with pytest.raises(gn.InputError, match="shares 0 of its 10 peaks"):
        gn.read(tmp_path)


@pytest.mark.parametrize("seeds", [(0, 1), (2, 3)])
def test_batches_of_peaks_are_joined_and_mapped(seeds):
    adata, query = (simulated(400, 6000, 1000, seed, batch_effect=0.4) for seed in seeds)
    gn.pp.integrate(adata, "batch", 10, device="cpu")
    assert mixing(adata.obsm["X_integrated"], adata.obs["batch"].to_numpy() == 0) > 0.7
    assert kappa(adata.obsm["X_integrated"], adata.obs["label"]) > 0.95
    gn.pp.project(query, adata, labels="label", device="cpu")
    assert (query.obs["predicted_label"].astype(str) == query.obs["label"]).mean() > 0.95


@pytest.mark.parametrize("per_fragment", [1, 2])
def test_real_peaks(per_fragment):
    adata = real_adata("atac_buenrostro").copy()
    X, shallow = at_two_depths(adata.X)
    adata.X = adata.X * per_fragment
    gn.pp.embed(adata, device="cpu")
    gn.pp.embed(mixed := anndata.AnnData(X * per_fragment, var=adata.var), device="cpu")
    assert kappa(adata.obsm["X_pca"], adata.obs["label"]) > 0.74
    assert mixing(mixed.obsm["X_pca"], shallow) > 0.9


def test_cut_sites_level_off_later_than_fragments():
    gn.pp.embed(fragments := PEAKS.copy(), 3, device="cpu")
    gn.pp.embed(sites := anndata.AnnData(2 * PEAKS.X, var=PEAKS.var), 3, device="cpu")
    ceilings = [gn.load_fit(each).model.transform.ceilings.min() for each in (fragments, sites)]
    assert ceilings[1] > 4 * ceilings[0]
    assert kappa(sites.obsm["X_pca"], PEAKS.obs["label"]) > 0.95


def tfidf(X, variant="signac"):
    tf, idf = 1e4 * X / X.sum(axis=1, keepdims=True), len(X) / np.maximum(X.sum(axis=0), 1)
    return np.log1p(tf * idf) if variant == "signac" else np.log1p(tf) * np.log1p(idf)


@pytest.mark.parametrize("variant", ["signac", "muon"])
def test_tfidf(device, variant):
    adata = PEAKS[:30, :400].copy()
    gn.pp.normalize(adata, method="tfidf", variant=variant, device=device)
    expected = tfidf(dense(adata.X).astype(float), variant)
    np.testing.assert_allclose(dense(adata.layers["normalized"]), expected, rtol=1e-6)


@pytest.mark.parametrize("n_peaks", [600, 5500])
def test_lsi_is_the_svd_and_places_new_cells(fast_device, n_peaks, tmp_path):
    adata = PEAKS[:80, :n_peaks].copy()
    gn.pp.log_pca(adata, 4, method="tfidf", device=fast_device)
    left = np.linalg.svd(tfidf(dense(adata.X).astype(float)), full_matrices=False)[0][:, :4]
    expected, scores = (left - left.mean(axis=0)) / left.std(axis=0), adata.obsm["X_pca"]
    np.testing.assert_allclose(
        scores, expected * np.sign((expected * scores).sum(axis=0)), atol=2e-3
    )
    adata.write_h5ad(tmp_path / "lsi.h5ad")
    query, reference = (
        PEAKS[:20, n_peaks + 9 :: -1].copy(),
        anndata.read_h5ad(tmp_path / "lsi.h5ad"),
    )
    gn.pp.project(query, reference, max_novelty=None, device=fast_device)
    np.testing.assert_allclose(query.obsm["X_pca"], scores[:20], atol=1e-3)


def test_lsi_takes_the_peaks_of_a_joint_matrix():
    gn.pp.log_pca(adata := joint(), 2, method="tfidf", device="cpu")
    assert not adata.varm["PCs"][:306].any()
    with pytest.raises(gn.InputError, match="LSI neither"):
        gn.pp.log_pca(adata, method="tfidf", scale=True, device="cpu")
