import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpunorm as gn
from tests.matrices import shared_path

anndata = pytest.importorskip("anndata")


@pytest.fixture
def adata(tmp_path):
    adata = gn.simulate(n_cells=120, n_genes=200)
    adata.obs["note"] = "text"
    adata.write_h5ad(tmp_path / "in.h5ad", convert_strings_to_categoricals=False)
    return adata


def files():
    return sorted(path.name for path in Path().iterdir())


def test_output_holds_the_input_and_the_results(run, adata):
    status, out, err = run("normalize", "in.h5ad", "-o", "out.h5ad", "--clusters", "label")
    assert (status, err, files()) == (0, "", ["in.h5ad", "out.h5ad"])
    assert "120 cells x 200 genes" in out
    gn.pp.normalize(adata, clusters="label")
    written = anndata.read_h5ad("out.h5ad")
    assert written.obs.equals(adata.obs)
    assert (written.X != adata.X).nnz == 0
    assert (written.layers["normalized"] != adata.layers["normalized"]).nnz == 0
    np.testing.assert_array_equal(written.varm["true_means"], adata.varm["true_means"])


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_compressed_output_is_smaller_and_the_same(run, adata, compression):
    run("normalize", "in.h5ad", "-o", "plain.h5ad")
    assert run("normalize", "in.h5ad", "-o", "small.h5ad", "--compression", compression)[0] == 0
    assert Path("small.h5ad").stat().st_size < Path("plain.h5ad").stat().st_size
    small, plain = (anndata.read_h5ad(f"{name}.h5ad") for name in ("small", "plain"))
    assert (small.layers["normalized"] != plain.layers["normalized"]).nnz == 0


def test_a_real_file_gives_scrans_answer(run):
    path = shared_path("data/pbmc_facs.h5ad")
    run("normalize", path, "-o", "o.h5ad", "--method", "pooled", "--clusters", "none")
    expected = np.load(shared_path("reference/scran/pbmc_facs.npz"))["no_clusters_raw"]
    np.testing.assert_allclose(anndata.read_h5ad("o.h5ad").obs["size_factors"], expected, rtol=1e-6)


def test_counts_in_raw(run, adata):
    expected = gn.size_factors(adata.X)
    adata.raw, adata.X = adata.copy(), adata.X.log1p()
    adata.write_h5ad("in.h5ad")
    assert "--raw" in run("normalize", "in.h5ad", "-o", "out.h5ad")[2]
    assert run("normalize", "in.h5ad", "-o", "out.h5ad", "--raw")[0] == 0
    written = anndata.read_h5ad("out.h5ad")
    np.testing.assert_array_equal(written.obs["size_factors"], expected)
    assert [name for name in written.layers if name] == ["normalized"]


def test_an_existing_file_is_replaced_only_when_told(run, adata):
    before = Path("in.h5ad").read_bytes()
    status, _, err = run("normalize", "in.h5ad", "-o", "in.h5ad")
    assert (status, Path("in.h5ad").read_bytes()) == (1, before)
    assert "exists" in err
    assert run("normalize", "in.h5ad", "-o", "in.h5ad", "--force")[0] == 0
    assert "normalized" in anndata.read_h5ad("in.h5ad").layers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.h5ad -o out.h5ad", "does not exist"),
        ("text.h5ad -o out.h5ad", "not an HDF5 file"),
        (". -o out.h5ad", "taken as samples. Could not read cut.h5ad"),
        ("cut.h5ad -o out.h5ad", "damaged"),
        ("logged.h5ad -o out.h5ad", "log-transformed"),
        ("in.h5ad -o nowhere/out.h5ad", "does not exist"),
        ("in.h5ad -o out.csv", "must end in .h5ad"),
        ("in.h5ad -o out.h5ad --clusters leiden", "no such column"),
        ("in.h5ad -o out.h5ad --batch donor", "`batch` is 'donor'"),
        ("in.h5ad -o out.h5ad --layer counts", "no layer"),
        ("in.h5ad -o out.h5ad --raw", "no raw.X"),
        ("in.h5ad -o out.h5ad --method magic", "must be one of"),
        ("in.h5ad -o out.h5ad --method library --clusters label", "no option"),
    ],
)
def test_errors_take_one_line_and_write_nothing(run, adata, arguments, message):
    Path("text.h5ad").write_text("gene,cell\n")
    Path("cut.h5ad").write_bytes(Path("in.h5ad").read_bytes()[:50_000])
    anndata.AnnData(adata.X.log1p()).write_h5ad("logged.h5ad")
    before = files()
    status, _, err = run("normalize", *arguments.split())
    assert (status, err.count("\n"), files()) == (1, 1, before)
    assert err.startswith("gpunorm: error: ")
    assert message in err


def test_a_warning_takes_one_line(run):
    anndata.AnnData(np.array([[1, 2], [0, 0]])).write_h5ad("in.h5ad")
    status, _, err = run("normalize", "in.h5ad", "-o", "out.h5ad")
    assert (status, err.count("\n")) == (0, 1)
    assert err.startswith("gpunorm: warning: 1 of 2 cells are empty")


@pytest.mark.parametrize("limit", [2000, 100_000, 250_000])
def test_a_failed_write_leaves_the_old_output(run, adata, limit):
    resource = pytest.importorskip("resource")
    assert run("normalize", "in.h5ad", "-o", "out.h5ad")[0] == 0
    before = Path("out.h5ad").read_bytes()
    ended = subprocess.run(
        [sys.executable, "-B", "-m", "gpunorm", "normalize", "in.h5ad", "-o", "out.h5ad", "-f"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert ended.stderr == (
        "gpunorm: error: Could not write out.h5ad: File too large. Nothing was written.\n"
    )
    assert (ended.returncode, files()) == (1, ["in.h5ad", "out.h5ad"])
    assert Path("out.h5ad").read_bytes() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_termination_leaves_no_file(run, adata, monkeypatch, number):
    if signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("the signal is ignored, as under nohup")

    def terminated_midway(file, *_, **__):
        file["half"] = np.ones(100_000)
        os.kill(os.getpid(), number)

    monkeypatch.setattr(anndata.io, "write_elem", terminated_midway)
    with pytest.raises(SystemExit, match=str(128 + number)):
        run("normalize", "in.h5ad", "-o", "out.h5ad")
    assert files() == ["in.h5ad"]


@pytest.mark.parametrize("options", [[], ["--results-only"]])
def test_very_many_cells_names_are_put_away_while_they_are_normalized(
    run, adata, monkeypatch, options
):
    adata.obs_names = [f"célula {number}" for number in range(adata.n_obs)]
    adata.obs_names.name = "barcode"
    adata.write_h5ad("in.h5ad")
    usual = run("preprocess", "in.h5ad", "-o", "usual.h5ad", *options)[1]
    normalize, held = gn.pp.normalize, []

    def watched(adata, **options):
        tables = (each for each in gc.get_objects() if type(each).__name__ == "Index")
        held.extend(each for each in tables if each.name == "barcode")
        normalize(adata, **options)

    adata.obs_names.name = None
    gc.collect()
    monkeypatch.setattr("gpunorm.cli.normalize.MOST_NAMES_HELD", 100)
    monkeypatch.setattr(gn.pp, "normalize", watched)
    out = run("preprocess", "in.h5ad", "-o", "out.h5ad", *options)[1]
    assert held == []
    assert ("new values" in out) == ("new values" in usual)
    written, expected = (anndata.read_h5ad(f"{name}.h5ad").obs for name in ("out", "usual"))
    assert written.equals(expected)
    assert (written.index.name, written.index[1]) == ("barcode", "célula 1")
