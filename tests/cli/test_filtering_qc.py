"""`--qc` and `--max-mito` drop what `gn.pp.qc` and a limit would, and keep a record of it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.annotated import assert_same

anndata = pytest.importorskip("anndata")
pytestmark = pytest.mark.filterwarnings("ignore:.*(zarr v3|autoshard|auto.shard)")
QUICK = ("--method", "library")


def raw_sample(seed, n_cells=150):
    """Cells, of which five are damaged; 1,600 empty droplets; and 300 barcodes without counts."""
    rng = np.random.default_rng(seed)
    cells = gn.simulate("strong", n_cells=n_cells, n_genes=300, rng=seed).X.toarray()
    cells[:, :5] = rng.poisson(cells.sum(axis=1, keepdims=True) / 100, (n_cells, 5))
    cells[:5, 5:] = rng.binomial(cells[:5, 5:].astype(int), 0.12)
    empties = rng.poisson(20 * cells.sum(axis=0) / cells.sum(), (1600, 300))
    X = np.vstack([cells, empties, np.zeros((300, 300))])
    adata = anndata.AnnData(sp.csr_matrix(X, dtype=np.float32))
    adata.obs_names = [f"barcode{seed}-{n}" for n in range(len(X))]
    adata.var_names = [f"MT-ND{n + 1}" if n < 5 else f"gene{n}" for n in range(300)]
    return adata


def write_study(**samples):
    Path("in").mkdir()
    for name, adata in samples.items():
        adata.write_h5ad(f"in/{name}.h5ad")


@pytest.mark.parametrize(
    "options",
    ["-o out.h5ad --memory 2MB", "-o out.zarr --raw", "-o out.h5ad --results-only --raw"],
)
def test_the_cells_are_those_that_pass(run, options):
    expected = raw_sample(0)
    stored = expected.copy()
    if "--raw" in options:
        stored.raw, stored.X = stored.copy(), stored.X.log1p()
    stored.write_h5ad("in.h5ad")
    assert run("normalize", "in.h5ad", "--qc", *QUICK, *options.split())[::2] == (0, "")

    gn.pp.qc(expected)
    written, passes = gn.read(options.split()[1]), expected.obs["qc_pass"].to_numpy()
    assert list(written.obs_names) == list(expected.obs_names[passes])
    assert 130 < written.n_obs <= 145
    for name in "total_counts", "doublet_score", "cell_fdr":
        np.testing.assert_allclose(written.obs[name], expected.obs[name][passes], atol=1e-4)
    np.testing.assert_allclose(written.var["ambient"], expected.var["ambient"])
    if "--results-only" not in options:
        assert_same(written.X, stored.X[passes])

    record = written.uns["gpunorm"]["filter"]
    removed = expected.obs[~passes & (expected.obs["total_counts"] > 0)]
    assert list(record["removed"].index) == list(removed.index)
    assert list(record["removed"]["reason"]) == list(removed["qc_reason"])
    np.testing.assert_allclose(record["removed"]["pct_counts_mt"], removed["pct_counts_mt"], 1e-6)
    assert dict(record["samples"].loc["all"]) == dict(expected.obs["qc_reason"].value_counts())


def test_a_study_with_a_failed_sample_and_further_limits(run):
    blank = raw_sample(2)[-300:].copy()
    write_study(a=raw_sample(0), b=raw_sample(1)[:150].copy(), blank=blank)
    limits = "--max-mito", "5%", "--min-cells", 100, "--integrate", "sample", "--n-comps", 3
    command = "preprocess", "in", "-o", "out.h5ad", "--qc", "--report", "run.html"
    status, out, err = run(*command, *limits, *QUICK)
    assert (status, "seem to have failed: 'blank: no cells'" in err) == (0, True), err

    with pytest.warns(gn.GpunormWarning, match="failed"):
        gn.pp.qc(study := gn.read("in"))
    reasons = study.obs["qc_reason"].astype(str)
    reasons[(reasons == "pass") & (study.obs["pct_counts_mt"] > 5)] = "max_mito"
    kept, written = study[reasons == "pass"], gn.read("out.h5ad")
    assert_same(written.X, kept.X[:, kept.X.getnnz(axis=0) >= 100])
    assert written.n_vars < 300
    assert written.varm["ambient"].shape == (written.n_vars, 3)
    table = written.uns["gpunorm"]["filter"]["samples"]
    expected = pd.crosstab(study.obs["sample"], reasons)
    np.testing.assert_array_equal(table[expected.columns], expected)
    assert table["max_mito"].sum() > 0
    assert re.search("  a +" + " +".join(map("{:,}".format, table.loc["a"])) + "\n", out)
    assert re.search(r"  blank .* FAILED: no cells\n", out)

    page = Path("run.html").read_text(encoding="utf-8")
    assert "seem to have failed: blank." in page
    assert page.count('aria-label="counts against rank"') == 3
    assert f"{table.loc['a', 'max_mito']} max_mito" in page

    from matplotlib.figure import Figure

    from_file, in_python = (gn.pl.qc(each, "a", figure=Figure()) for each in (written, study))
    for figure in from_file, in_python:
        curve, genes, _, doublets = figure.axes
        n_drawn = [sum(len(each.get_offsets()) for each in p.collections) for p in (curve, genes)]
        assert n_drawn == [table.loc["a"].sum() - 300, table.loc["a"].sum() - table.iloc[0, 1]]
        threshold = study.uns["gpunorm"]["find_doublets"]["samples"]["threshold"][0]
        assert doublets.lines[0].get_ydata()[0] == pytest.approx(threshold)
    with pytest.raises(gn.InputError, match="some of 'a', 'b'"):
        gn.pl.qc(written, ["c"])
    with pytest.raises(gn.InputError, match=r"after gpunorm\.pp\.qc"):
        gn.pl.qc(blank)


def test_steps_are_left_out_and_results_are_written_though_nothing_is_dropped(run):
    adata = anndata.AnnData(sp.csr_matrix(np.random.default_rng(0).poisson(3, (40, 100))))
    adata.obs["plate"] = np.repeat([1, 2], 20)
    adata.write_h5ad("in.h5ad")
    options = "--qc --assume-cells --keep-doublets --mito none --batch plate --report run.html"
    assert run("normalize", "in.h5ad", "-o", "out.h5ad", *options.split(), *QUICK)[::2] == (0, "")
    written = gn.read("out.h5ad")
    assert written.obs["qc_pass"].sum() == 40
    assert {"is_cell", "doublet_score"}.isdisjoint(written.obs)
    assert written.uns["gpunorm"]["filter"]["removed"].empty
    assert dict(written.uns["gpunorm"]["filter"]["samples"]["pass"]) == {"1": 20, "2": 20}


def test_dsb_takes_the_background_of_the_dropped_droplets(run):
    genes, rng = raw_sample(0), np.random.default_rng(0)
    tags = rng.poisson(np.repeat([40, 5, 0], [150, 1600, 300])[:, None], (genes.n_obs, 12))
    adata = anndata.AnnData(sp.hstack([genes.X, tags], "csr", np.float32), genes.obs)
    adata.var_names = [*genes.var_names, *(f"CD{n}" for n in range(12))]
    adata.var["feature_types"] = ["Gene Expression"] * 300 + ["Antibody Capture"] * 12
    adata.raw = adata.copy()
    adata.write_h5ad("in.h5ad")
    gn.pp.qc(adata)
    gn.pp.normalize(adata := adata[adata.obs["qc_pass"]].copy(), method="dsb")
    for more in [], ["--raw"]:
        command = "normalize", "in.h5ad", "-fo", "out.h5ad", "--qc", "--method", "dsb", *more
        assert run(*command)[0] == 0
        found, expected = (
            each.layers["normalized"][:, 300:] for each in (gn.read("out.h5ad"), adata)
        )
        np.testing.assert_allclose(found.toarray(), expected.toarray(), atol=1e-3)
        assert run(*command, "--results-only")[0] == 0
        kept = gn.read("out.h5ad").varm["background_mean"]
        np.testing.assert_allclose(kept, adata.varm["background_mean"], atol=1e-5)


def test_the_other_commands_and_a_cluster_take_it(run):
    distributed = pytest.importorskip("distributed")
    raw_sample(0).write_h5ad("in.h5ad")
    assert "--qc" in run("preprocess", "in.h5ad", "-o", "ref.h5ad")[2]
    filters = "in.h5ad", "--qc", "--min-genes", 50
    assert run("preprocess", *filters, "-o", "ref.h5ad", "--n-comps", 3, *QUICK)[0] == 0
    names = gn.read("ref.h5ad").obs_names
    assert (
        f"kept {len(names)} of" in run("compare", *filters, "-o", "a.html", "--methods", "none")[1]
    )
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        more = "--reference", "ref.h5ad", "--scheduler", cluster.scheduler_address
        assert run("project", *filters, "-o", "out.h5ad", *more)[0] == 0
    assert gn.read("out.h5ad").obs_names.equals(names)


@pytest.mark.parametrize("form", [sp.csr_matrix, np.asarray])
def test_max_mito_is_a_percentage_of_the_genes_counts(run, form):
    adata = raw_sample(0)[:150].copy()
    X = adata.X.toarray()
    adata.X, adata.var["spike_in"] = form(X), np.arange(300) >= 290
    adata.write_h5ad("in.h5ad")
    command = "normalize", "in.h5ad", "-o", "out.h5ad", *QUICK, "--max-mito"
    assert "The least is" in run(*command, "0.1%")[2]
    assert "finds no mitochondrial gene" in run(*command, 5, "--mito", "none")[2]
    assert run(*command, 5)[0] == 0
    is_kept = X[:, :5].sum(axis=1) <= X[:, :290].sum(axis=1) / 20
    assert 10 < is_kept.sum() < 140
    assert gn.read("out.h5ad").obs_names.equals(adata.obs_names[is_kept])


@pytest.mark.parametrize(
    "options", ["--max-mito 0.2", "--max-mito 101", "--max-mito nan", "--keep-doublets"]
)
def test_mistakes_in_the_arguments(run, capsys, options):
    with pytest.raises(SystemExit):
        run("normalize", "in.h5ad", "-o", "out.h5ad", *options.split())
    assert re.search("is not a percentage|need --qc", capsys.readouterr().err)
