"""What releases 0.2.0, 0.3.0 and 0.4.0 stored, from simulated counts, opens whole."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import gpunorm as gn

STORED = Path(__file__).parents[1] / "data" / "stored-0.2.0"
KINDS = ["embed", "log_pca", "residual_pca", "glm_pca", "sctransform"]


@pytest.fixture(scope="module")
def adata():
    return pytest.importorskip("anndata").read_h5ad(STORED / "ready.h5ad")


def test_a_pickled_glm_pca_places_new_cells_as_it_did(adata):
    fit = gn.load_fit(STORED / "glm_pca.pkl")
    assert isinstance(fit, gn.GLMPCA)
    scores = fit.transform(adata.X[200:], batch=np.arange(40) % 2, device="cpu")
    np.testing.assert_allclose(scores, np.load(STORED / "transformed.npy"), atol=1e-4)


def test_pickled_factors_and_components_are_those_of_today(adata):
    factors, pca = (gn.load_fit(STORED / name) for name in ("pooled.pkl", "residual_pca.pkl"))
    today = gn.pooled_size_factors(adata.X[:200], device="cpu")
    assert isinstance(factors, gn.PooledFactors)
    np.testing.assert_allclose(factors.size_factors, today.size_factors, rtol=1e-9)
    np.testing.assert_array_equal(factors.status, today.status)
    again = gn.residual_pca(adata.X[:200], len(pca.variance), genes=pca.genes, device="cpu")
    assert isinstance(pca, gn.ResidualPCA)
    np.testing.assert_allclose(pca.scores, again.scores, atol=1e-3)


def test_stored_keys_are_replaced_as_a_whole(adata):
    adata = adata.copy()
    gn.pp.normalize(adata, method="library")
    assert "size_factor_status" not in adata.obs
    assert list(adata.uns["gpunorm"]["fits"]) == ["library"]


def test_no_other_pickle_is_opened(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / "other.pkl"
    for content, cause in [
        (pickle.dumps(Runs()), "mkdir, which is no part of a stored fit"),
        (pickle.dumps([1, 2]), "does not hold a stored fit"),
        ((STORED / "pooled.pkl").read_bytes()[:500], "Could not read"),
    ]:
        path.write_bytes(content)
        with pytest.raises(gn.InputError, match=cause):
            gn.load_fit(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("number", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_fit_places_its_own_cells(kind, number):
    reference = gn.read(STORED.with_name(f"stored-format-{number}.h5ad"))
    query, scores = reference[::3].copy(), reference.obsm[kind][::3]
    given = {"size_factors": "size_factors"} if (kind, number) == ("embed", 3) else {}
    gn.pp.project(query, reference, key=kind, key_added="placed", **given)
    np.testing.assert_allclose(query.obsm["placed"], scores, atol=1e-3 * np.abs(scores).max())


@pytest.mark.parametrize("source", ["h5ad", "npz", "saved again"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_of_release_0_3_0_places_its_query_as_it_did(kind, source, tmp_path):
    read_h5ad, folder = pytest.importorskip("anndata").read_h5ad, STORED.with_name("stored-0.3.0")
    query, reference = read_h5ad(folder / "query.h5ad"), read_h5ad(folder / "reference.h5ad")
    fit = gn.load_fit(folder / f"{kind}.npz")
    if source == "saved again":
        fit.save(tmp_path / "fit.npz")
        fit = gn.load_fit(tmp_path / "fit.npz")
    with np.load(folder / f"{kind}.npz") as stored:
        for name in {*stored} - {"format_version", "version"}:
            if "/" not in name:
                np.testing.assert_array_equal(getattr(fit, name), stored[name])

    gn.pp.project(query, reference if source == "h5ad" else fit, key=kind, key_added="placed")
    expected = query.obsm[kind]
    tolerance = 1e-3 if kind == "glm_pca" else 1e-5  # rounding can give a cell one more step
    tolerance *= np.abs(expected).max()
    np.testing.assert_allclose(query.obsm["placed"], expected, atol=tolerance)
