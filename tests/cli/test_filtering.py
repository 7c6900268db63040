"""`--min-counts`, `--min-genes` and `--min-cells` give what filtering beforehand gives."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix.checks import counts, droplets
from gpunorm.matrix.disk import files
from tests.annotated import assert_same
from tests.matrices import small_counts, with_empty_droplets

anndata = pytest.importorskip("anndata")
pytestmark = pytest.mark.filterwarnings("ignore:.*(zarr v3|autoshard|auto.shard)")

X = with_empty_droplets(sp.csr_matrix(small_counts(n_cells=60, n_genes=200, depth=2)[0]), 400)
X = X[np.random.default_rng(0).permutation(460)].toarray()
LIMITS = ("--min-counts", 150, "--min-genes", 90, "--min-cells", 25)
CELLS = (X.sum(axis=1) >= 150) & (np.count_nonzero(X, axis=1) >= 90)
GENES = np.count_nonzero(X[CELLS], axis=0) >= 25


def with_everything(form):
    rng = np.random.default_rng(0)
    adata = anndata.AnnData(form(X), uns={"note": "kept"})
    adata.obs["donor"] = pd.Categorical(rng.choice(["a", "b"], 460))
    adata.obs["kind"] = pd.Categorical(np.where(CELLS, "cell", "ambient"))
    adata.uns["kind_colors"] = np.array(["grey", "red"], object)
    adata.var["number"] = np.arange(200)
    adata.layers["twice"] = sp.csc_matrix(2 * X)
    adata.obsm["place"], adata.varm["load"] = rng.random((460, 2)), rng.random((200, 3))
    adata.obsm["table"] = adata.obs.copy()
    adata.obsp["graph"] = sp.random(460, 460, 0.1, "csr", random_state=0)
    adata.varp["pairs"] = rng.random((200, 200))
    adata.raw = adata.copy()
    return adata


@pytest.mark.parametrize(
    ("form", "kind", "output"),
    [
        (sp.csr_matrix, "h5ad", "h5ad"),
        (sp.csc_matrix, "h5ad", "zarr"),
        (np.asarray, "h5ad", "h5ad"),
        (sp.csr_matrix, "zarr", "h5ad"),
        (np.asarray, "zarr", "zarr"),
    ],
)
def test_every_element_is_filtered(run, form, kind, output):
    adata = with_everything(form)
    getattr(adata, f"write_{kind}")(f"in.{kind}")
    options = (*LIMITS, "--memory", "300kB", "--scratch", ".")
    status, out, err = run("normalize", f"in.{kind}", "-o", f"out.{output}", *options)
    assert (status, err) == (0, "")
    assert f"kept {CELLS.sum()} of 460 cells, and {GENES.sum()} of 200 genes" in out
    assert sorted(path.name for path in Path().iterdir()) == [f"in.{kind}", f"out.{output}"]

    written, expected = gn.read(f"out.{output}"), adata[CELLS, GENES].copy()
    gn.pp.normalize(expected)
    assert written.uns["gpunorm"]["filter"]["params"]["min_cells"] == 25
    assert written.uns["note"] == "kept"
    assert list(written.obs["kind"].cat.categories) == ["cell"]
    assert list(written.uns["kind_colors"]) == ["red"]
    for part in "X", "layers", "obs", "var", "obsm", "varm", "obsp", "varp":
        assert_same(getattr(written, part), getattr(expected, part), part)
    assert_same(written.raw.X, expected.raw.X)


def test_counts_in_raw(run):
    adata = with_everything(sp.csr_matrix)
    adata.X = adata.X.log1p()
    adata.write_h5ad("in.h5ad")
    assert run("preprocess", "in.h5ad", "-o", "out.h5ad", "--raw", *LIMITS)[0] == 0
    written = gn.read("out.h5ad")
    np.testing.assert_array_equal(written.raw.X.toarray(), X[CELLS][:, GENES])
    assert written.shape == written.raw.shape


def test_a_table_is_refused_until_it_is_filtered(run):
    names = [f"cell{n}" for n in range(460)]
    pd.DataFrame(X.T, [f"gene{n}" for n in range(200)], names).to_csv("in.csv")
    for command in "preprocess in.csv -o out.h5ad", "compare in.csv -o out.html --methods none":
        assert "--min-counts" in run(*command.split())[2]
        assert run(*command.split(), *LIMITS)[0] == 0
    np.testing.assert_array_equal(gn.read("out.h5ad").X.toarray(), X[CELLS][:, GENES])


def test_other_features_neither_save_a_cell_nor_are_dropped(run):
    adata = anndata.AnnData(sp.csr_matrix(np.column_stack([X, np.full(460, 500), np.zeros(460)])))
    adata.var["feature_types"] = ["Gene Expression"] * 200 + ["Antibody Capture"] * 2
    adata.write_h5ad("in.h5ad")
    assert run("normalize", "in.h5ad", "-o", "out.h5ad", *LIMITS)[0] == 0
    assert gn.read("out.h5ad").shape == (CELLS.sum(), GENES.sum() + 2)


@pytest.mark.parametrize("flag", LIMITS[::2])
def test_a_limit_that_leaves_nothing(run, flag):
    anndata.AnnData(X).write_h5ad("in.h5ad")
    status, _, err = run("normalize", "in.h5ad", "-o", "out.h5ad", flag, 99_999)
    assert (status, Path("out.h5ad").exists()) == (1, False)
    assert f"reaches {flag} 99999. The most is" in err


@pytest.mark.parametrize("kind", ["h5ad", "zarr", "old h5ad"])
def test_an_earlier_glm_pca_still_names_its_genes(run, kind):
    adata = anndata.AnnData(sp.csr_matrix(X[CELLS]))
    used = np.flatnonzero(adata.X.getnnz(axis=0))[::2]
    options = {"batch": np.arange(adata.n_obs) % 2, "covariates": np.arange(adata.n_obs)[:, None]}
    with warnings.catch_warnings(action="ignore", category=gn.GpunormWarning):
        gn.pp.glm_pca(adata, 2, genes=used, family="negative_binomial", max_iter=2, **options)
    suffix = kind.removeprefix("old ")
    getattr(adata, f"write_{suffix}")(f"in.{suffix}")
    if kind == "old h5ad":
        with pytest.importorskip("h5py").File("in.h5ad", "r+") as file:
            file["obs"].attrs["encoding-version"] = "0.1.0"
    options = ("--min-cells", 25, "--method", "library")
    assert run("normalize", f"in.{suffix}", "-o", "out.h5ad", *options)[0] == 0

    written, stays = gn.read("out.h5ad"), GENES[used]
    before, after = adata.uns["glmpca"], written.uns["glmpca"]
    assert 0 < stays.sum() < len(used)
    assert list(written.var_names[after["genes"]]) == list(adata.var_names[used[stays]])
    for name in "intercepts", "coefficients", "theta":
        np.testing.assert_array_equal(after[name], before[name][stays])
    np.testing.assert_array_equal(after["batch_effects"], before["batch_effects"][:, stays])
    assert after["params"]["family"] == "negative_binomial"
    gn.pp.filter_genes(adata, min_cells=25)
    assert_same(adata.uns["glmpca"]["genes"], after["genes"])
    assert_same(adata.uns["glmpca"]["intercepts"], after["intercepts"])


@pytest.mark.parametrize("more", [["--results-only"], [], ["--compression", "gzip"]])
def test_no_copy_is_made_and_each_check_runs_once(run, monkeypatch, more):
    with_everything(sp.csr_matrix).write_h5ad("in.h5ad")
    (scratch := Path("scratch")).mkdir()
    calls = Counter()

    def counted(module, name):
        def noting(*arguments, **options):
            calls[name] += 1
            assert list(scratch.iterdir()) == []
            return function(*arguments, **options)

        function = getattr(module, name)
        monkeypatch.setattr(module, name, noting)

    counted(counts, "check_signs")
    counted(droplets, "unfiltered_samples")
    options = *LIMITS, "--scratch", scratch, "--n-comps", 3, *more
    assert run("preprocess", "in.h5ad", "-o", "out.h5ad", *options)[0] == 0
    assert calls == {"check_signs": 1, "unfiltered_samples": 1}


@pytest.mark.parametrize("form", [sp.csr_matrix, np.asarray])
@pytest.mark.parametrize(("fault", "cause"), [("NaN", "NaN values"), ("logs", "already log")])
def test_values_that_are_not_counts_are_named_and_not_filtered_away(run, form, fault, cause):
    values = np.log1p(X[CELLS]) if fault == "logs" else X.astype(float)
    values[0, 0] = np.nan if fault == "NaN" else 0
    anndata.AnnData(form(values)).write_h5ad("in.h5ad")
    status, _, err = run("normalize", "in.h5ad", "-o", "out.h5ad", "--min-counts", 400)
    assert (status, cause in err) == (1, True), err


@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_matrix])
def test_large_integers_and_compression_are_kept(run, form):
    adata = anndata.AnnData(sp.csr_matrix(X), layers={"ids": form((X > 0) * (2**60 + 1))})
    adata.write_h5ad("in.h5ad", compression="gzip")
    assert run("normalize", "in.h5ad", "-o", "out.h5ad", *LIMITS)[0] == 0
    assert set(gn.read("out.h5ad").layers["ids"].data.tolist()) == {2**60 + 1}
    with pytest.importorskip("h5py").File("out.h5ad") as file:
        assert file["layers/ids/data"].compression == file["X/data"].compression == "gzip"


@pytest.mark.parametrize("more", [[], ["--raw"]])
def test_a_cluster_gets_the_filtered_counts(run, more):
    distributed = pytest.importorskip("distributed")
    with_everything(sp.csr_matrix).write_h5ad("in.h5ad")
    command = "normalize", "in.h5ad", "--method", "library", *LIMITS, *more, "-o"
    assert run(*command, "local.h5ad")[0] == 0
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        assert run(*command, "out.h5ad", "--scheduler", cluster.scheduler_address)[0] == 0
    for part in "X", "layers", "obs":
        assert_same(*(getattr(gn.read(name), part) for name in ("out.h5ad", "local.h5ad")), part)


@pytest.mark.parametrize("output", ["out.h5ad", "out.zarr"])
def test_odd_colours_and_a_column_with_a_slash_stay(run, output):
    adata = with_everything(sp.csr_matrix)
    adata.uns |= {"donor_colors": {"a": "red", "b": "blue"}, "kind_colors": "viridis"}
    adata.write_h5ad("in.h5ad")
    with pytest.importorskip("h5py").File("in.h5ad", "r+") as file:
        anndata.io.write_elem(file["obs"].create_group("CD4"), "CD8", np.arange(460))
        file["obs"].attrs["column-order"] = [*adata.obs, "CD4/CD8"]
    assert run("normalize", "in.h5ad", "-o", output, *LIMITS)[0] == 0
    written = gn.read(output)
    assert written.uns["donor_colors"] == {"a": "red", "b": "blue"}
    assert written.uns["kind_colors"] == "viridis"
    np.testing.assert_array_equal(written.obs["CD4/CD8"], np.flatnonzero(CELLS))


def test_a_compressed_input_is_decompressed_once(run, monkeypatch):
    with_everything(sp.csr_matrix).write_h5ad("in.h5ad", compression="gzip")
    n_read, inflate = Counter(), files._inflate

    def counting(dataset, start, out):
        n_read[dataset.name] += len(out)
        return inflate(dataset, start, out)

    monkeypatch.setattr(files, "_inflate", counting)
    status, _, err = run("normalize", "in.h5ad", "-o", "out.h5ad", *LIMITS, "--memory", "300kB")
    assert (status, err) == (0, "")
    assert n_read["/X/data"] == n_read["/X/indices"] == np.count_nonzero(X)
    np.testing.assert_array_equal(anndata.read_h5ad("out.h5ad").X.toarray(), X[CELLS][:, GENES])
