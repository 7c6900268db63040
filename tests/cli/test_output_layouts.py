"""`--raw` with other genes than X, `--log-in-x` and `--results-only`."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.studies import samples, shuffled, write

COUNTS = samples(1, 60)["s0"]
SMALL = "--method", "library", "--n-top-genes", 30, "--n-comps", 3


def same(first, second):
    first, second = (sp.csr_matrix(each).toarray() for each in (first, second))
    np.testing.assert_allclose(first, second, rtol=1e-5, atol=1e-6)


@pytest.fixture
def expected(run):
    COUNTS.write_h5ad("counts.h5ad")
    assert run("preprocess", "counts.h5ad", "-o", "ref.h5ad", *SMALL)[0] == 0
    return gn.read("ref.h5ad")


@pytest.fixture
def logged(run):
    adata = shuffled(COUNTS, 0)[:, :50].copy()
    adata.X, adata.raw, adata.uns["log1p"] = adata.X.log1p(), COUNTS, {}
    adata.layers["counts"], adata.varm["own"] = 3 * adata.X, np.ones((50, 2))
    adata.write_h5ad("in.h5ad")
    return adata


@pytest.mark.parametrize(("output", "more"), [("out.h5ad", ()), ("out.h5ad", ("--min-cells", 1))])
def test_raw_with_other_genes(run, expected, logged, output, more):
    assert run("preprocess", "in.h5ad", "-o", output, "--raw", *SMALL, *more)[::2] == (0, "")
    found, part = gn.read(output), expected[:, logged.var_names]
    same(found.X, logged.X)
    same(found.raw.X, COUNTS.X)
    same(found.layers["normalized"], part.layers["normalized"])
    same(found.obsm["X_pca"], expected.obsm["X_pca"])
    same(found.varm["PCs"], part.varm["PCs"])
    assert "own" in found.varm
    assert list(found.var["highly_variable"]) == list(part.var["highly_variable"])
    assert found.uns["gpunorm"]["raw_var"]["highly_variable"].sum() == 30


def test_genes_that_raw_lacks(run, logged):
    logged.raw = COUNTS[:, COUNTS.var_names != logged.var_names[0]].copy()
    logged.write_h5ad("in.h5ad")
    assert "1 genes of X are not in" in run("preprocess", "in.h5ad", "-o", "o.h5ad", "--raw")[2]
    assert gn.read("o.h5ad").layers["normalized"][:, 0].nnz == 0


@pytest.mark.parametrize(
    ("kind", "output", "more"),
    [
        ("h5ad", "out.h5ad", ()),
        ("h5ad", "out.h5ad", ("--min-counts", 1)),
        ("h5ad", "out.zarr", ()),
        ("zarr", "out.zarr", ()),
        ("h5", "out.h5ad", ()),
    ],
)
def test_logs_in_x(run, expected, kind, output, more):
    path = write(COUNTS, Path("in"), kind)
    status, out, _ = run("preprocess", path, "-o", output, "--log-in-x", *SMALL, *more)
    found = gn.read(output)
    assert (status, list(filter(None, found.layers)), "log1p" in found.uns) == (0, ["counts"], True)
    same(found.X, expected.layers["normalized"])
    same(found.layers["counts"], COUNTS.X)
    assert 'the counts in layers["counts"]\n  the normalized values in X' in out


def test_logs_in_x_replace_nothing(run, expected, logged):
    out = run("preprocess", "in.h5ad", "-o", "out.h5ad", "--raw", "--log-in-x", *SMALL)[1]
    found, part = gn.read("out.h5ad"), expected[:, logged.var_names]
    same(found.X, part.layers["normalized"])
    same(found.layers["counts"], part.X)
    same(found.layers["original_X"], logged.X)
    same(found.layers["original_counts"], logged.layers["counts"])
    assert "use_raw=False" in out
    options = "--layer", "counts", "--assume-counts", "--log-in-x", "--compression", "lzf"
    assert run("normalize", "in.h5ad", "-o", "layer.h5ad", "--method", "library", *options)[0] == 0
    same(gn.read("layer.h5ad").layers["counts"], logged.layers["counts"])
    same(gn.read("layer.h5ad").layers["original_X"], logged.X)
    assert "rules out" in run("normalize", "in.h5ad", "-o", "o.h5ad", "--log-in-x", "--no-log")[2]


@pytest.mark.usefixtures("logged")
@pytest.mark.parametrize("source", ["counts.h5ad", "in.h5ad --raw"])
def test_results_only(run, expected, source):
    command = "preprocess", *source.split(), "--results-only", *SMALL, "-f", "-o"
    assert run(*command, "out.h5ad")[0] == 0
    found = gn.read("out.h5ad")
    assert (found.X, found.raw, list(filter(None, found.layers))) == (None, None, [])
    assert found.obs.equals(expected.obs)
    assert found.var.equals(expected.var)
    same(found.obsm["X_pca"], expected.obsm["X_pca"])
    assert "lose its counts" in run(*command, source.split()[0])[2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("command", ["normalize", "preprocess --log-in-x"])
def test_the_last_lines_run(run, monkeypatch, command):
    scanpy = pytest.importorskip("scanpy")
    COUNTS.write_h5ad("in.h5ad")

    def in_two_clusters(adata, **_):  # the real ones compile for half a minute
        adata.obs["leiden"] = adata.obsm["X_pca"][:, 0] > 0
        adata.obs["leiden"] = adata.obs["leiden"].astype(str).astype("category")

    def neighbours(adata, **given):
        ((option, place),) = given.items()
        assert option == ("use" if "use" in options else "use_rep")
        assert place.removeprefix("obsm.") in adata.obsm

    options = inspect.signature(scanpy.pp.neighbors).parameters
    monkeypatch.setattr(scanpy.pp, "neighbors", neighbours)
    monkeypatch.setattr(scanpy.tl, "leiden", in_two_clusters)
    lines = run(*command.split(), "in.h5ad", "-o", "out.h5ad")[1].partition("in Python:\n")[2]
    exec("\n".join(map(str.strip, lines.splitlines())), names := {})
    assert "rank_genes_groups" in names["adata"].uns
