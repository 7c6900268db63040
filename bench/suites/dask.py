"""Pooled size factors from an h5ad file on one and on two Dask workers, and on no cluster."""

import tempfile
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
from distributed import Client, LocalCluster

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, report

N_CELLS = 200_000
BLOCK_HEIGHTS = 1000, 10_000
pooled = partial(gn.size_factors, method="pooled", device="cpu")


def cluster_of(n_workers):
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        memory_limit="8GB",
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def read_lazily(path, height):
    with h5py.File(path) as file:
        return anndata.experimental.read_elem_lazy(file["X"], (height, -1))


def run():
    with tempfile.TemporaryDirectory() as folder:
        path, X = Path(folder, "grown.h5ad"), grow(N_CELLS)[0]
        anndata.AnnData(X).write_h5ad(path)
        expected = pooled(X)
        del X
        differences = []

        def seconds(height, n_threads=1):
            array = read_lazily(path, height)

            def call():
                differences.append(np.abs(pooled(array) / expected - 1).max())

            return best_seconds(call, n_threads, repeats=2)

        times = {}
        for n_workers in 1, 2:
            with cluster_of(n_workers) as cluster, Client(cluster):
                times |= {(height, n_workers): seconds(height) for height in BLOCK_HEIGHTS}
        for height in BLOCK_HEIGHTS:
            one, two = times[height, 1], times[height, 2]
            report(f"{N_CELLS:,} cells in blocks of {height:,}: one worker", f"{one:.1f} s")
            report("  two workers", f"{two:.1f} s", f"{one / two:.2f} times one worker")
            report("  no cluster, two threads", f"{seconds(height, 2):.1f} s")
        report("largest relative difference from the answer in memory", f"{max(differences):.1e}")
