"""The commands stream their files, and keep all that the input held."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix import as_counts
from gpunorm.matrix.disk import writing
from gpunorm.matrix.disk.writing import hdf5_writer
from gpunorm.matrix.scaling import stored
from tests.matrices import dense, shared_path

anndata = pytest.importorskip("anndata")
h5py = pytest.importorskip("h5py")
pd = pytest.importorskip("pandas")
zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore:.*(zarr v3|autoshard|auto.shard|Consolidated)")
LIBRARY = "--method", "library", "--memory", "200kB"


@pytest.fixture
def adata():
    adata = gn.simulate(n_cells=120, n_genes=200)
    adata.obs["nullable"] = pd.array([1, None] * 60)
    adata.obs["size_factor_status"] = pd.Categorical(["stale"] * 120)
    adata.layers["other"] = adata.X.tocsc()
    adata.layers["normalized"] = np.ones(adata.shape)
    adata.obsm["table"] = adata.obs[["label"]]
    adata.obsp["graph"] = sp.eye(120, format="csr")
    adata.uns = {"text": "µ", "nested": {"none": None, "names": np.array(["a", "é"], object)}}
    adata.uns |= {"empty": np.zeros((0, 3)), "flag": True, "gpunorm": {"earlier": {"version": "0"}}}
    adata.raw = adata[:, :50].copy()
    return adata


def root_of(name, mode="r"):
    if name.endswith("zarr"):
        return zarr.open_group(name, mode=mode, use_consolidated=False)
    return h5py.File(name, mode)


def read(name):
    return anndata.read_zarr(name) if name.endswith("zarr") else anndata.read_h5ad(name)


def write(adata, name):
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_zarr(name) if name.endswith("zarr") else adata.write_h5ad(name)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("output", ["out.h5ad", "out.zarr"])
@pytest.mark.parametrize("source", ["in.h5ad", "in.zarr"])
def test_everything_is_kept(run, adata, source, output):
    write(adata, source)
    expected = read(source)
    root = root_of(source, "a")
    root.attrs["lab"] = "ours"
    root.create_group("unknown").attrs["sizes"] = [1, 2]
    root["unknown"]["numbers"] = np.arange(6).reshape(2, 3)
    del root
    before = contents()
    assert run("normalize", source, "-o", output, *LIBRARY)[::2] == (0, "")
    assert {p: c for p, c in contents().items() if p.parts[0] != output} == before

    root = root_of(output, "a")
    assert (root.attrs["lab"], list(root["unknown"].attrs["sizes"])) == ("ours", [1, 2])
    assert root["unknown/numbers"][...].tolist() == [[0, 1, 2], [3, 4, 5]]
    del root["unknown"]  # anndata refuses it
    written = anndata.io.read_elem(root)
    gn.pp.normalize(expected, method="library")
    pd.testing.assert_frame_equal(written.obs, expected.obs)
    pd.testing.assert_frame_equal(written.var, expected.var)
    pd.testing.assert_frame_equal(written.obsm["table"], expected.obsm["table"])
    del written.uns["gpunorm"]["command"]
    np.testing.assert_equal(written.uns, dict(expected.uns))
    for get in (
        lambda a: a.X,
        lambda a: a.raw.X,
        lambda a: a.layers["other"],
        lambda a: a.layers["normalized"],
        lambda a: a.obsp["graph"],
    ):
        assert (get(written).format, get(written).dtype) == (
            get(expected).format,
            get(expected).dtype,
        )
        assert (get(written) != get(expected)).nnz == 0


@pytest.mark.parametrize("flags", [[], ["--min-cells", "1"], ["--key-added", "logs"]])
def test_the_layer_is_written_while_the_cells_are_embedded(run, adata, flags, monkeypatch):
    del adata.layers["normalized"]
    write(adata, "in.h5ad")
    assert run("normalize", "in.h5ad", "-o", "alone.h5ad", *LIBRARY, *flags)[0] == 0
    finished, write_offsets, embed = threading.Event(), writing._write_offsets, gn.pp.embed

    def embed_after_the_layer(*arguments, **options):
        assert finished.wait(60)
        embed(*arguments, **options)

    monkeypatch.setattr(writing, "_write_offsets", lambda *a: (write_offsets(*a), finished.set()))
    monkeypatch.setattr(gn.pp, "embed", embed_after_the_layer)
    assert run("preprocess", "in.h5ad", "-o", "out.h5ad", *LIBRARY, *flags)[0] == 0
    written, alone = read("out.h5ad"), read("alone.h5ad")
    assert "X_pca" in written.obsm
    assert set(written.layers) == set(alone.layers)
    for name in alone.layers:
        np.testing.assert_array_equal(dense(written.layers[name]), dense(alone.layers[name]))


@pytest.mark.parametrize("failure", ["embedding", "disk"])
def test_a_failure_beside_the_writing_changes_nothing(run, adata, failure, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left")

    del adata.layers["normalized"]
    write(adata, "in.h5ad")
    before, flags = contents(), ["--n-comps", 500]
    if failure == "disk":
        monkeypatch.setattr(writing, "_append_entries", fill_disk)
        flags = []
    status, _, err = run("preprocess", "in.h5ad", "-o", "in.h5ad", "--force", *LIBRARY, *flags)
    assert (status, contents()) == (1, before)
    assert ("No space left. Nothing was written" if failure == "disk" else "Ask for fewer") in err


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
@pytest.mark.parametrize("layout", [sp.csc_matrix, dense])
def test_other_layouts_in_place(run, layout, name):
    adata = gn.simulate(n_cells=120, n_genes=200)
    adata.X = layout(adata.X)
    write(adata, name)
    assert run("normalize", name, "-o", name, "--force", *LIBRARY)[::2] == (0, "")
    assert os.listdir() == [name]  # noqa: PTH208
    gn.pp.normalize(adata, method="library")
    written = read(name)
    np.testing.assert_array_equal(dense(written.X), dense(adata.X))
    np.testing.assert_array_equal(*(dense(a.layers["normalized"]) for a in (written, adata)))


@pytest.mark.filterwarnings("error::anndata.OldFormatWarning")
@pytest.mark.parametrize("output", ["out.h5ad", "out.zarr"])
def test_an_old_layout_is_written_in_todays(run, output):
    with h5py.File("old.h5ad", "w") as file:
        counts = sp.csr_matrix(np.arange(12).reshape(3, 4))
        file["obs"] = np.array([(b"a", 1), (b"b", 2), (b"c", 3)], [("index", "S1"), ("n", "i4")])
        file["var"] = file["raw.var"] = np.array([b"w", b"x", b"y", b"z"], [("index", "S1")])
        for name in "X", "raw.X":
            group = file.create_group(name)
            group.attrs.update(h5sparse_format="csr", h5sparse_shape=counts.shape)
            group.update(data=counts.data, indices=counts.indices, indptr=counts.indptr)
    assert run("normalize", "old.h5ad", "-o", output, *LIBRARY)[::2] == (0, "")
    written = read(output)
    assert written.obs["n"].to_dict() == {"a": 1, "b": 2, "c": 3}
    assert (counts != written.X).nnz == (counts != written.raw.X).nnz == 0
    np.testing.assert_allclose(written.obs["size_factors"], np.array([6, 22, 38]) / 22)


def test_a_real_old_file_is_found_to_be_scaled(run):
    assert (
        "negative"
        in run("normalize", shared_path("data/formats/legacy_scaled.h5ad"), "-o", "o.h5ad")[2]
    )


def test_linked_files_are_copied_and_left_alone(run, adata):
    write(adata, "real.h5ad")
    with h5py.File("in.h5ad", "w") as file:
        file.update({name: h5py.ExternalLink("real.h5ad", name) for name in ("X", "obs", "var")})
    before = Path("real.h5ad").read_bytes()
    assert run("normalize", "in.h5ad", "-o", "out.h5ad", *LIBRARY)[0] == 0
    assert Path("real.h5ad").read_bytes() == before
    Path("real.h5ad").unlink()
    assert (read("out.h5ad").X != adata.X).nnz == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.h5ad -o out.h5ad --memory 4", "budget of 4 bytes is too small"),
        ("in.h5ad -o out.h5ad --memory 200kB --clusters none", "a group of 120 cells needs"),
        ("in.h5ad -o out.h5ad --scratch nowhere", "does not exist"),
        ("in.h5ad -o out.zarr --compression gzip", "is for h5ad"),
        ("in.h5ad -o notes.zarr --force", "not a zarr store"),
        ("in.zarr -o in.zarr/out.zarr", "inside"),
        ("in.h5ad -o in.zarr", "exists"),
        ("in.h5ad -o out.h5ad --clusters unknown", "unknown"),  # once the copy has begun
        ("in.zarr -o out.zarr --clusters unknown", "unknown"),
    ],
)
def test_refusals_change_nothing(run, arguments, message):
    for name in "in.h5ad", "in.zarr":
        write(gn.simulate(n_cells=120, n_genes=200), name)
    Path("notes.zarr").mkdir()
    before = contents()
    status, _, err = run("normalize", *arguments.split())
    assert (status, err.count("\n"), contents()) == (1, 1, before)
    assert message in err


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_termination_while_streaming_keeps_the_old_file(run, name, monkeypatch):
    write(gn.simulate(n_cells=120, n_genes=200), name)
    before = contents()
    monkeypatch.setattr(
        "gpunorm.matrix.disk.writing._append_entries",
        lambda *_: os.kill(os.getpid(), signal.SIGTERM),
    )
    with pytest.raises(SystemExit, match="143"):
        run("normalize", name, "-o", name, "--force", *LIBRARY)
    assert contents() == before


@pytest.mark.parametrize("layout", [sp.csr_matrix, sp.csc_matrix, np.asarray])
def test_lazy_results_are_streamed(tmp_path, layout):
    da = pytest.importorskip("dask.array")

    values = np.arange(200.0).reshape(50, 4) % 7
    view = stored(as_counts(da.from_array(values, chunks=(6, 2)).map_blocks(layout), "cpu"))
    with hdf5_writer(tmp_path / "out.h5") as writer:
        writing.write_blocks(writer, "X", view.blocks(), view.shape, {})
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(dense(anndata.io.read_elem(file["X"])), values)


@pytest.mark.parametrize("output", ["out.h5ad", "out.zarr"])
def test_a_disk_that_fills_while_the_layer_is_written(run, output):
    resource = pytest.importorskip("resource")
    counts = np.random.default_rng(0).integers(1, 100, (2000, 2000), np.int32)
    write(anndata.AnnData(sp.csr_matrix(counts)), "in.h5ad")
    before = contents()
    limit = Path("in.h5ad").stat().st_size + 100_000 if output == "out.h5ad" else 100_000
    ended = subprocess.run(
        [sys.executable, "-B", "-m", "gpunorm", "normalize", "in.h5ad", "-o", output, *LIBRARY[:2]],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert ended.stderr == (
        f"gpunorm: error: Could not write {output}: File too large. Nothing was written.\n"
    )
    assert (ended.returncode, contents()) == (1, before)
