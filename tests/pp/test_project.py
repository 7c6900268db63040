"""Stored fits, and new cells under them."""

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import real_adata, thinned

anndata = pytest.importorskip("anndata")
from tests.annotated import in_storage  # noqa: E402

EMBEDDINGS = {
    "embed": (gn.pp.embed, {}),
    "embed, factors": (gn.pp.embed, {"size_factors": "true_size_factors"}),
    "log": (gn.pp.log_pca, {}),
    "log, tmm": (gn.pp.log_pca, {"method": "tmm", "target_sum": 1e4}),
    "log, all": (
        gn.pp.log_pca,
        {"size_factors": "true_size_factors", "scale": True, "max_value": 2}
        | {"regress_out": ["age", "plate", "side"]},
    ),
    "residual": (gn.pp.residual_pca, {}),
    "residual, all": (
        gn.pp.residual_pca,
        {"batch": "plate", "size_factors": "true_size_factors", "family": "negative_binomial"},
    ),
    "glm": (gn.pp.glm_pca, {"tol": 1e-8}),
    "glm, all": (gn.pp.glm_pca, {"batch": "plate", "covariates": ["age", "side"], "tol": 1e-8}),
}


def simulated():
    adata = gn.simulate("strong", n_cells=150, n_genes=120, depth=4)
    adata.obs["plate"] = np.array(["a", "b", "c"] * 50)
    adata.obs["side"] = np.array(["l", "r"] * 75)
    adata.obs["age"] = 1e4 + np.random.default_rng(0).random(150)
    adata.var["highly_variable"] = np.arange(120) % 6 > 0
    return adata


def embedded(name, adata=None):
    (function, options), adata = EMBEDDINGS[name], simulated() if adata is None else adata
    function(adata, 2, key_added="X_fit", device="cpu", **options)
    return adata


def own_factors(name, query):
    """The option that gives the reference's own cells the factors that they were fitted with."""
    options = EMBEDDINGS[name][1]
    if "method" in options:
        factors = gn.size_factors(simulated().X, method=options["method"], device="cpu")
        return {"size_factors": factors[simulated().obs_names.get_indexer(query.obs_names)]}
    return {"size_factors": options.get("size_factors")}


def placed(query, reference, **options):
    gn.pp.project(query := query.copy(), reference, **options)
    return query.obsm["X_fit"]


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_the_references_own_cells_land_on_their_scores(name, fast_device, tmp_path):
    embedded(name).write_h5ad(tmp_path / "reference.h5ad")
    reference = anndata.read_h5ad(tmp_path / "reference.h5ad")
    cells, genes = np.arange(140, 3, -7), np.random.default_rng(0).permutation(120)
    query = simulated()[cells][:, genes]
    query = anndata.concat([query, query[:, :9]], axis=1, merge="first", index_unique="/")
    query.var_names = [*(name[:-2] for name in query.var_names[:120]), *"ABCDEFGHI"]
    expected = reference.obsm["X_fit"]
    scores = placed(query, reference, device=fast_device, **own_factors(name, query))
    tolerance = 5e-3 if "glm" in name else 1e-4  # to which that fit has converged
    np.testing.assert_allclose(scores, expected[cells], atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_a_missing_gene_is_no_zero_and_a_new_batch_is_placed(name):
    reference = embedded(name)
    query = simulated()[:, np.arange(120) % 3 != 1].copy()
    query.obs["plate"] = "new"
    gn.pp.project(query, reference, labels="label")
    scores, expected = query.obsm["X_fit"], reference.obsm["X_fit"]
    assert np.linalg.norm(scores - expected) < 0.3 * np.linalg.norm(expected)
    assert (query.obs["predicted_label"] == query.obs["label"]).all()
    alone = placed(query[7:8], reference)
    np.testing.assert_allclose(alone, scores[7:8], atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["embed", "log", "residual", "glm"])
def test_fits_are_saved_as_plain_arrays(name, tmp_path):
    reference = embedded(name)
    reference.write_zarr(tmp_path / "reference.zarr")
    gn.load_fit(anndata.read_zarr(tmp_path / "reference.zarr")).save(tmp_path / "fit")
    fit, expected = gn.load_fit(tmp_path / "fit"), placed(simulated(), reference)
    np.testing.assert_array_equal(fit.scores, reference.obsm["X_fit"])
    np.testing.assert_allclose(fit.transform(reference.X), expected, atol=1e-4)
    np.testing.assert_array_equal(placed(simulated(), fit, key="X_fit"), expected)

    with np.load(tmp_path / "fit", allow_pickle=False) as arrays:
        np.savez(tmp_path / "newer.npz", **{**arrays, "format_version": 99, "version": "9.0"})
    with pytest.raises(gn.InputError, match=r"newer format, from gpunorm 9\.0"):
        gn.load_fit(tmp_path / "newer.npz")


def test_results_of_matrices_are_saved_too(tmp_path):
    X, batch = simulated().X, np.arange(150) % 2
    for fit, options in [
        (gn.embed(X, 2), {}),
        (gn.residual_pca(X, 2, batch=batch), {"batch": batch}),
        (gn.glm_pca(X, 2, batch=batch, family="negative_binomial"), {"batch": batch}),
    ]:
        fit.save(tmp_path / "fit.npz")
        loaded = gn.load_fit(tmp_path / "fit.npz")
        assert type(loaded) is type(fit)
        np.testing.assert_array_equal(loaded.loadings, fit.loadings)
        np.testing.assert_array_equal(loaded.transform(X, **options), fit.transform(X, **options))


@pytest.mark.parametrize("storage", ["dense", "backed", "dask"])
def test_every_storage(storage, tmp_path):
    reference = embedded("log, all")
    with in_storage(simulated(), storage, tmp_path) as query:
        gn.pp.project(query, reference)
    np.testing.assert_allclose(query.obsm["X_fit"], placed(simulated(), reference), atol=1e-3)


def test_genes_are_matched_by_whichever_names_both_have():
    reference, query = simulated(), simulated()
    reference.var["gene_ids"] = query.var_names = [f"ENSG{number}" for number in range(120)]
    reference = embedded("embed", reference)
    np.testing.assert_allclose(placed(query, reference), reference.obsm["X_fit"], atol=1e-4)


def test_symbols_and_versioned_ids_are_found_in_a_reference_from_cellxgene():
    reference, by_symbol, by_id = simulated(), simulated(), simulated()
    reference.var["feature_name"] = reference.var_names
    reference.var_names = [f"ENSG{number:011}" for number in range(120)]
    by_id.var_names = reference.var_names + ".4"
    reference = embedded("embed", reference)
    for query in by_symbol, by_id:
        scores = placed(query[:, ::-1], reference)
        np.testing.assert_allclose(scores, reference.obsm["X_fit"], atol=1e-4)


def test_mistakes():
    reference, query = embedded("log, all"), simulated()
    for given, against, message in [
        (query[:, :50], reference, "only 41 of the 100 genes"),
        (query, simulated(), "holds no stored fit"),
        (anndata.AnnData(query.X, var=query.var), reference, r"fitted with obs\['age'\]"),
        (query, gn.embed(query.X, 2), "no gene names"),
    ]:
        with pytest.raises(gn.InputError, match=message):
            placed(given, against)
    gn.pp.pca(reference, 2, key_added="X_fit")
    with pytest.raises(gn.InputError, match="has been replaced"):
        placed(query, reference)


def lineage_accuracies(function, seed=0, **options):
    """Each lineage of the held-out cells is projected alone, whole and thinned to a quarter."""
    adata = real_adata("pbmc_facs")
    lineages = adata.obs["label"].astype(str)
    adata.obs["lineage"] = lineages.where(lineages.str.contains("CD14|CD19|CD34|CD56"), "T")
    fitted = np.random.default_rng(seed).random(adata.n_obs) < 0.7
    reference = adata[fitted].copy()
    gn.pp.highly_deviant_genes(reference)
    function(reference, **options)
    for lineage in adata.obs["lineage"].unique():
        query = adata[~fitted & (adata.obs["lineage"] == lineage)].copy()
        for share in 1, 0.25:
            query.X = thinned(sp.csr_matrix(query.X), share)
            gn.pp.project(query, reference, labels="lineage")
            yield lineage, share, (query.obs["predicted_lineage"] == lineage).mean()


def test_each_sorted_lineage_is_labelled_rightly():
    found = list(lineage_accuracies(gn.pp.embed))
    assert len(found) == 10
    assert [each for each in found if each[2] < 0.93] == []


@pytest.mark.parametrize("name", ["embed", "glm"])
def test_changed_scores_are_noticed_and_dropped_cells_are_not(name):
    reference = embedded(name)
    scores = reference.obsm["X_fit"]
    placed(simulated(), reference[::-20, :9].copy(), labels="label")
    for changed in scores + 0.1, scores[:, :1]:
        reference.obsm["X_fit"] = changed
        with pytest.raises(gn.InputError, match="has been replaced"):
            placed(simulated(), reference, labels="label")


def test_a_reference_that_is_projected_onto_itself_keeps_its_fit():
    reference = embedded("log")
    gn.pp.project(reference, reference)
    np.testing.assert_allclose(placed(simulated(), reference), reference.obsm["X_fit"], atol=1e-4)


def test_a_saved_fit_knows_its_ids_and_its_column_of_batches(tmp_path):
    reference, query = simulated(), simulated()
    reference.var["gene_ids"] = query.var_names = [f"ENSG{number}" for number in range(120)]
    reference.obs["plate"] = np.arange(150) % 3
    query.obs["plate"] = np.arange(150) % 3.0
    gn.load_fit(embedded("residual, all", reference)).save(tmp_path / "fit.npz")
    scores = placed(
        query, gn.load_fit(tmp_path / "fit.npz"), key="X_fit", size_factors="true_size_factors"
    )
    np.testing.assert_allclose(scores, reference.obsm["X_fit"], atol=1e-3)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_missing_and_ambiguous_names_match_nothing():
    reference, query = simulated(), simulated()[:, ::-1].copy()
    reference.var["gene_ids"] = query.var["gene_ids"] = np.nan
    reference = embedded("log", reference)
    np.testing.assert_allclose(placed(query, reference), reference.obsm["X_fit"], atol=1e-4)
    query.var_names = [query.var_names[1], *query.var_names[1:]]
    np.testing.assert_allclose(placed(query, reference), placed(query[:, 2:], reference), atol=1e-4)


def test_unusable_covariates_and_cut_fits():
    reference = embedded("log, all")
    for name, value, message in ("age", "old", "must hold numbers"), ("side", None, "missing"):
        query = simulated()
        query.obs[name] = value
        with pytest.raises(gn.InputError, match=message):
            placed(query, reference)
    stored = reference.uns["gpunorm"]["models"]["X_fit"]
    stored["gene_names"] = stored["gene_names"][1:]
    with pytest.raises(gn.InputError, match="damaged fit"):
        gn.load_fit(reference)


@pytest.mark.parametrize("name", ["embed, factors", "log, all", "residual, all"])
def test_one_more_count_hardly_moves_a_cell(name):
    reference, query = embedded(name), simulated()
    before, counts = placed(query, reference), query.X.toarray()
    counts[:, np.argsort(counts.sum(axis=0))[-20]] += 1
    query.X = sp.csr_matrix(counts)
    assert np.linalg.norm(placed(query, reference) - before) < 0.02 * np.linalg.norm(before)


def test_held_out_cells_land_where_their_true_factors_put_them():
    adata = gn.simulate("strong", n_cells=600, n_genes=1000)
    reference, query = adata[::2].copy(), adata[1::2].copy()
    gn.pp.log_pca(reference, 2, size_factors="true_size_factors", key_added="X_fit", device="cpu")
    expected = placed(query, reference, size_factors="true_size_factors")
    per_count = reference.obs["true_size_factors"].sum() / reference.X.sum()
    by_totals = placed(query, reference, size_factors=per_count * np.ravel(query.X.sum(axis=1)))
    error = np.linalg.norm(placed(query, reference) - expected)
    assert error < 0.25 * np.linalg.norm(by_totals - expected)


def test_a_lazy_reference(tmp_path):
    pytest.importorskip("xarray")
    (reference := embedded("log, all")).write_zarr(tmp_path / "reference.zarr")
    lazy = anndata.experimental.read_lazy(tmp_path / "reference.zarr")
    scores = placed(simulated(), lazy, labels="label", size_factors="true_size_factors")
    np.testing.assert_allclose(scores, reference.obsm["X_fit"], atol=1e-3)
