"""A real cluster of two worker processes, on the loopback interface."""

import os
import signal
import socket
import time

import anndata
import dask
import dask.array as da
import numba
import numpy as np
import pytest
import threadpoolctl
from distributed import Client, LocalCluster

import gpunorm as gn
from gpunorm.cli import main
from gpunorm.matrix import as_counts
from gpunorm.matrix.dask import scheduler
from tests.matrices import dense
from tests.matrix.dask.answers import assert_one_answer, counts, read_lazily


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_one_answer_from_a_file(client, tmp_path):
    assert_one_answer(read_lazily(counts(), tmp_path / "in.h5ad", 130), counts())


def test_one_answer_from_blocks_on_the_workers(client):
    assert_one_answer(da.from_array(counts(), (130, -1)).persist(), counts())


def test_workers_that_pause_for_lack_of_memory_are_an_error(client, monkeypatch):
    def pause_at(share, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = share

    array = da.from_array(counts(), (130, -1))
    monkeypatch.setattr(scheduler, "LONGEST_PAUSE_SECONDS", 1)
    client.run(pause_at, 1e-9)
    try:
        while any(w["status"] != "paused" for w in client.scheduler_info()["workers"].values()):
            time.sleep(0.05)
        with pytest.raises(gn.DeviceError, match=r"paused for lack of memory.*--memory-limit"):
            gn.gene_deviance(array)
    finally:
        client.run(pause_at, 0.8)
    monkeypatch.undo()
    np.testing.assert_allclose(gn.gene_deviance(array), gn.gene_deviance(counts()))


def test_each_worker_works_with_one_thread(client, tmp_path):
    def describe(_):
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return os.getpid(), max(numba.get_num_threads(), *(pool["num_threads"] for pool in blas))

    opened = as_counts(read_lazily(counts(), tmp_path / "in.h5ad", 17), "cpu")
    expected = {(pid, 1) for pid in client.run(os.getpid).values()}
    assert set(opened.map(describe)) == expected


def test_sums_are_reduced_on_the_workers(client, monkeypatch):
    opened = as_counts(da.from_array(counts(), (20, -1)).persist(), "cpu")
    received, gather = [], client.gather
    monkeypatch.setattr(
        client, "gather", lambda *a, **k: received.append(gather(*a, **k)) or received[-1]
    )
    totals = opened.sum(lambda rows: np.bincount(rows.genes, rows.values, 200))
    np.testing.assert_array_equal(totals, np.ravel(counts().sum(axis=0)))
    assert np.shape(received) == (1, 1, 200)


@pytest.mark.parametrize(
    ("name", "form", "layer"),
    [("in.h5ad", "tocsr", None), ("in.zarr", "tocsc", "counts"), ("in.h5ad", "toarray", None)],
)
def test_the_command_joins_the_cluster(client, tmp_path, monkeypatch, name, form, layer):
    monkeypatch.chdir(tmp_path)
    X = getattr(counts(), form)()
    adata = anndata.AnnData(X, layers={"counts": X})
    getattr(adata, f"write_{name[3:]}")(name)
    arguments = ["normalize", name, "-o", "out.h5ad", "--scheduler", client.scheduler.address]
    finished_before = client.cluster.scheduler.n_tasks
    assert main([*arguments, "--device", "cpu", *(["--layer", layer] if layer else [])]) == 0
    assert client.cluster.scheduler.n_tasks > finished_before

    gn.pp.normalize(adata)
    written = anndata.read_h5ad("out.h5ad")
    assert type(written.X) is type(written.layers["counts"]) is type(X)
    np.testing.assert_allclose(written.obs["size_factors"], adata.obs["size_factors"], 1e-6)
    np.testing.assert_allclose(*(dense(a.layers["normalized"]) for a in (written, adata)), 1e-5)


def test_a_damaged_file_is_reported(client, tmp_path, capsys):
    anndata.AnnData(counts()).write_zarr(path := tmp_path / "in.zarr")
    next(file for file in (path / "X/data").rglob("0") if file.is_file()).write_bytes(bytes(50))
    output = ["-o", str(tmp_path / "out.h5ad")]
    assert main(["normalize", str(path), *output, "--scheduler", client.scheduler.address]) == 1
    assert "could not read the counts" in capsys.readouterr().err


def test_a_scheduler_that_does_not_answer_is_reported(tmp_path, capsys):
    arguments = ["normalize", str(tmp_path / "in.h5ad"), "-o", str(tmp_path / "out.h5ad")]
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        closed.bind(("127.0.0.1", 0))
        for address in f"tcp://127.0.0.1:{closed.getsockname()[1]}", "":
            assert main([*arguments, "--scheduler", address]) == 1
            assert "address" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_killing_a_worker_while_cells_are_gathered_changes_nothing(client, tmp_path):
    armed = tmp_path / "armed"

    def read(block, block_id):
        if block_id[0] == 25 and armed.exists():
            armed.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    array = read_lazily(counts(), tmp_path / "in.h5ad", 20)
    opened = as_counts(array.map_blocks(read, meta=array._meta), "cpu")
    before, labels = set(client.run(os.getpid).values()), np.arange(600) % 3
    armed.touch()
    factors = gn.size_factors(opened, clusters=labels)
    client.wait_for_workers(2, timeout=60)
    assert len(before & set(client.run(os.getpid).values())) == 1
    np.testing.assert_allclose(factors, gn.size_factors(counts(), clusters=labels), 1e-9)
