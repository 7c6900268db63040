import re
from pathlib import Path

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.matrix import opening
from tests.embeddings.measures import neighbours

anndata = pytest.importorskip("anndata")
EMBEDDINGS = {
    "default": ("embed", "X_pca"),
    "residual-pca": ("residual_pca", "X_pca"),
    "glm-pca": ("glm_pca", "X_glmpca"),
}


@pytest.fixture
def adata(tmp_path):
    adata = gn.simulate("strong", n_cells=600, n_genes=300)
    adata.obs["donor"] = ["a", "b"] * 300
    adata.write_h5ad(tmp_path / "in.h5ad")
    return adata


@pytest.mark.parametrize(("n_genes", "options"), [(0, []), (100, ["--embed-type", "Peaks"])])
def test_peaks_are_embedded_alone_or_beside_genes(run, adata, tmp_path, n_genes, options):
    adata.var["feature_types"] = ["Gene Expression"] * n_genes + ["Peaks"] * (300 - n_genes)
    adata.write_h5ad(tmp_path / "in.h5ad")
    status, out, _ = run("preprocess", "in.h5ad", "-o", "out.h5ad", "--n-comps", "2", *options)
    assert (status, "PCA of the peaks" in out) == (0, True)
    gn.pp.embed(adata, 2, feature_types="peaks")
    found = anndata.read_h5ad(tmp_path / "out.h5ad").obsm["X_pca"]
    np.testing.assert_allclose(found, adata.obsm["X_pca"], atol=1e-4)


@pytest.mark.parametrize("options", [[], ["--min-genes", "1"], ["--raw"]])
def test_the_genes_embedding_outlasts_that_of_the_peaks(run, adata, tmp_path, options):
    adata.var["feature_types"] = ["Gene Expression"] * 100 + ["Peaks"] * 200
    adata.raw = adata.copy()
    gn.pp.embed(adata, 2)
    adata.write_h5ad(tmp_path / "in.h5ad")
    run("preprocess", "in.h5ad", "-o", "out.h5ad", "--embed-type", "peaks", *options)
    fit = gn.load_fit(anndata.read_h5ad(tmp_path / "out.h5ad"), key="X_pca_genes")
    np.testing.assert_array_equal(fit.scores, adata.obsm["X_pca"])


@pytest.mark.parametrize("memory", ["2GB", "1MB"])
@pytest.mark.parametrize("embedding", EMBEDDINGS)
def test_it_gives_what_the_functions_give_in_memory(run, adata, embedding, memory):
    options = (
        f"--embedding {embedding} --n-top-genes 80 --n-comps 2 --batch donor --memory {memory}"
    )
    status, out, err = run("preprocess", "in.h5ad", "-o", "out.h5ad", *options.split())
    assert (status, err, len(re.findall(r" in [\d.]+ s\n", out))) == (0, "", 5)

    function, key = EMBEDDINGS[embedding]
    gn.pp.normalize(adata, batch="donor")
    gn.pp.highly_deviant_genes(adata, n_top_genes=80, batch="donor")
    own_choice = {"n_top_genes": 80} if function == "embed" else {}
    getattr(gn.pp, function)(adata, 2, batch="donor", **own_choice)
    if own_choice:
        adata.var["highly_variable"] = adata.varm["PCs"].any(axis=1)
        assert '80 genes, chosen by their variation within obs["donor"]' in out
    written = anndata.read_h5ad("out.h5ad")
    assert (written.X != adata.X).nnz == 0
    assert abs(written.layers["normalized"] - adata.layers["normalized"]).max() < 1e-5
    np.testing.assert_allclose(written.obs["size_factors"], adata.obs["size_factors"], rtol=1e-9)
    np.testing.assert_allclose(*(a.var["binomial_deviance"] for a in (written, adata)), rtol=1e-9)
    assert written.var["highly_deviant"].equals(adata.var["highly_deviant"])
    assert written.var["highly_variable"].equals(adata.var["highly_variable"])
    scores, tolerance = adata.obsm[key], 1e-4
    if embedding == "glm-pca":
        # The default `tol` stops with scores 4e-3 of the largest from the optimum.
        tolerance, objectives = 1e-3, (a.uns["glmpca"]["objective"] for a in (written, adata))
        np.testing.assert_allclose(*objectives, rtol=1e-6)
    np.testing.assert_allclose(written.obsm[key], scores, atol=tolerance * np.abs(scores).max())
    assert (set(written.uns), set(written.varm)) == (set(adata.uns), set(adata.varm))


@pytest.mark.parametrize("embedding", ["log-pca", "sctransform"])
def test_the_embeddings_of_normalized_values(run, adata, embedding):
    options = f"--embedding {embedding} --n-top-genes 80 --n-comps 2 --batch donor --report r.html"
    assert run("preprocess", "in.h5ad", "-o", "out.h5ad", *options.split())[::2] == (0, "")
    if embedding == "sctransform":
        gn.pp.sctransform(adata, n_top_genes=80, n_comps=2, batch="donor")
    else:
        gn.pp.normalize(adata, batch="donor")
        gn.pp.highly_deviant_genes(adata, n_top_genes=80, batch="donor")
        gn.pp.log_pca(adata, 2, size_factors="size_factors")
    written, scores = anndata.read_h5ad("out.h5ad"), adata.obsm["X_pca"]
    assert written.var["highly_variable"].equals(adata.var["highly_variable"])
    np.testing.assert_allclose(written.obsm["X_pca"], scores, atol=1e-4 * np.abs(scores).max())


@pytest.mark.parametrize("embedding", ["default", "residual-pca", "sctransform"])
def test_genes_are_left_out_by_a_pattern_and_a_column(run, adata, embedding):
    adata.var_names = [f"{'RPL' if n < 40 else 'G_RPL'}{n}" for n in range(300)]
    adata.var["cycle"] = np.arange(300) >= 280
    adata.write_h5ad("in.h5ad")
    options = f"--embedding {embedding} --exclude-genes RP[LS] --exclude-genes cycle --n-comps 2"
    status, out, _ = run("preprocess", "in.h5ad", "-o", "out.h5ad", *options.split())
    assert (status, "60 genes are left out" in out) == (0, True)
    used = np.flatnonzero(anndata.read_h5ad("out.h5ad").varm["PCs"].any(axis=1))
    assert 40 <= used.min() < used.max() < 280
    assert len(used) > 100


def test_genes_that_are_left_out_do_not_count_in_size_factors(run, adata):
    command = "normalize", "in.h5ad", "-o", "out.h5ad", "-f", "--method", "library"
    assert run(*command, "--exclude-genes", f"{adata.var_names[0]}$")[0] == 0
    expected = gn.size_factors(adata.X[:, 1:], method="library")
    np.testing.assert_allclose(anndata.read_h5ad("out.h5ad").obs["size_factors"], expected)
    for pattern, message in ("(", "regular expression"), (".", "leaves no gene"), ("zz", "no gene"):
        assert message in run(*command, "--exclude-genes", pattern)[2]


def test_it_integrates_over_several_columns(run, adata):
    adata.obs["day"] = np.arange(600) // 300
    adata.write_h5ad("in.h5ad")
    command = "preprocess", "in.h5ad", "-o", "out.h5ad", "--n-comps", "3", "--integrate", "donor"
    status, out, err = run(*command, "--integrate", "week")
    assert (status, "no such column" in err, "Normalized" in out) == (1, True, False)
    assert run(*command, "--integrate", "day")[::2] == (0, "")
    gn.pp.embed(adata, 3)
    gn.pp.integrate(adata, ["donor", "day"], 3)
    written = anndata.read_h5ad("out.h5ad")
    assert written.varm["batch_factors"].shape == (300, 4)
    for key in "X_pca", "X_integrated":
        np.testing.assert_allclose(written.obsm[key], adata.obsm[key], atol=1e-3)


def test_the_counts_are_checked_once(run, adata, monkeypatch):
    checks = []
    monkeypatch.setattr(opening, "check_structure", checks.append)
    options = "--method library --batch donor --n-top-genes 20"
    assert run("preprocess", "in.h5ad", "-o", "out.h5ad", *options.split())[0] == 0
    assert len(checks) == 1
    assert anndata.read_h5ad("out.h5ad").obsm["X_pca"].shape == (600, 19)


def test_its_own_output_can_be_processed_again(run, adata):
    assert run("preprocess", "in.h5ad", "-o", "once.h5ad")[0] == 0
    out = run("preprocess", "once.h5ad", "-o", "twice.h5ad", "--n-comps", "3")[1]
    assert re.search("new values for the input's .*obsm/X_pca", out)
    written = anndata.read_h5ad("twice.h5ad")
    assert written.obsm["X_pca"].shape[1] == len(written.uns["pca"]["variance"]) == 3
    assert Path("twice.h5ad").stat().st_size < 1.1 * Path("once.h5ad").stat().st_size


def test_a_late_failure_writes_nothing(run, adata):
    status, _, err = run("preprocess", "in.h5ad", "-o", "out.h5ad", "--n-comps", "5000")
    assert (status, [path.name for path in Path().iterdir()]) == (1, ["in.h5ad"])
    assert "n_comps" in err


def test_one_cell_cannot_be_embedded(run, adata):
    adata[:1].write_h5ad("one.h5ad")
    assert "at least two cells" in run("preprocess", "one.h5ad", "-o", "out.h5ad")[2]


def test_no_result_takes_the_place_of_the_names(run, adata):
    adata.obs.index.name = "size_factors"
    adata.write_h5ad("in.h5ad")
    assert "index of obs" in run("normalize", "in.h5ad", "-o", "in.h5ad", "--force")[2]


def test_it_says_and_records_which_size_factors_ran(run, adata):
    out = run("preprocess", "in.h5ad", "-o", "out.h5ad")[1]
    notes = anndata.read_h5ad("out.h5ad").uns["gpunorm"]
    record = notes["size_factors"]
    assert (record["requested"], record["params"]["method"]) == ("auto", "refined")
    assert f"auto chose refined (gpunorm's own method): {record['reason']}" in out
    assert "embed" in notes


def test_samples_with_different_mixes_of_the_same_cells_stay_together(run, adata):
    first_type = (adata.obs["label"] == "population_1").to_numpy()
    in_a = np.random.default_rng(0).random(600) < np.where(first_type, 0.2, 0.8)
    adata.obs["donor"] = np.where(in_a, "a", "b")
    adata.write_h5ad("in.h5ad")
    assert run("preprocess", "in.h5ad", "-o", "out.h5ad", "--batch", "donor")[0] == 0
    nearest = neighbours(anndata.read_h5ad("out.h5ad").obsm["X_pca"])
    assert in_a[nearest[first_type & ~in_a]].mean() > 0.7 * in_a[first_type].mean()


@pytest.mark.parametrize("method", ["auto", "library"])
@pytest.mark.parametrize("embedding", ["default", "glm-pca", "log-pca", "sctransform"])
def test_the_seed_reaches_every_step_that_draws(run, adata, method, embedding):
    options = f"--method {method} --embedding {embedding} --n-top-genes 40 --n-comps 2 --seed 7"
    assert run("preprocess", "in.h5ad", "-o", "out.h5ad", *options.split())[0] == 0
    notes = anndata.read_h5ad("out.h5ad").uns["gpunorm"]
    step = "embed" if embedding == "default" else embedding.replace("-", "_")
    assert notes[step]["params"]["rng"] == 7
    assert notes["size_factors"]["params"].get("rng") == (7 if method == "auto" else None)
