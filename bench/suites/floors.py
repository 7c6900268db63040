"""Each hot routine's time over the floor that its bytes and operations set, on one thread.

An operation is a multiply-add, or any other single step of arithmetic, and is charged at the rate
of a large matrix product. Bytes are those that must come from memory, each once.
"""

import math
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import anndata
import h5py
import numpy as np

import gpunorm as gn
from bench.grown import grow
from bench.machine import Rates, file_seconds
from bench.measure import best_seconds, report, threads
from gpunorm.embeddings.glmpca import fit
from gpunorm.factors.clustering import kmeans
from gpunorm.factors.pooling import _cpu, pooled
from gpunorm.factors.pooling.design import N_STARTS, WIDTH
from gpunorm.matrix import as_counts
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.source import stored_rows
from gpunorm.stats.pca import components

N_CELLS, N_CHOSEN = 50_000, 2000
# Operations for a logarithm or an exponential to full precision, and for a deviance residual.
LOG_32, LOG_64, RESIDUAL = 14, 20, 40


def run():
    rates = Rates.measured()
    report("reading memory", f"{rates.memory / 1e9:.1f} GB/s")
    for name in "float32", "float64":
        report(f"multiply-adds in {name}", f"{getattr(rates, name) / 1e9:.1f} G/s")
    X, labels = grow(N_CELLS)
    chosen = np.sort(np.argsort(-gn.gene_deviance(X))[:N_CHOSEN])
    print(f"{N_CELLS:,} cells with {X.nnz:,} non-zeros")

    for name, seconds, needs in (
        *pooling(X, labels),
        clustering(X),
        deviance(X),
        covariance(X, chosen),
        *(glm_pca_sweep(X, chosen, n_comps) for n_comps in (10, 30)),
    ):
        n_operations = needs.get("float32", 0) + needs.get("float64", 0)
        work = f"{needs['n_bytes'] / 1e6:,.1f} MB, {n_operations / 1e9:.2f} G operations"
        report_gap(name, seconds, rates.floor(**needs), work)
    report_gap(*reading(X))


def report_gap(name, seconds, floor, work):
    note = f"{seconds / floor:.1f} times the floor of {floor:.4f} s; {work}"
    report(name, f"{seconds:.3f} s", note)


def inside(call, module, *names, repeats=3):
    """The least time that `call` spends in some functions of a module, and their arguments."""
    times, calls = [], []

    def timed(function, *arguments):
        started = time.perf_counter()
        result = function(*arguments)
        times[-1] += time.perf_counter() - started
        calls.append(arguments)
        return result

    replacements = {name: partial(timed, getattr(module, name)) for name in names}
    with threads(1), mock.patch.multiple(module, **replacements):
        for _ in range(repeats):
            times.append(0)
            calls.clear()
            call()
    return min(times), calls


def bytes_of(X):
    return X.data.nbytes + X.indices.nbytes


def pooling(X, labels):
    call = partial(gn.size_factors, X, method="pooled", clusters=labels, device="cpu")
    seconds, calls = inside(call, _cpu, "pool_medians")
    # For each cell and kept gene: a prefix sum; and for each pool a difference, and the two
    # comparisons that an exact median needs.
    entries = sum(arcs[:, N_STARTS] @ arcs[:, WIDTH] for *_, arcs, _ in calls)
    per_entry = 3 * len(calls[0][-1])
    needs = {"n_bytes": bytes_of(X), "float32": per_entry * entries, "float64": entries + X.nnz}
    yield "pool medians", seconds, needs

    seconds, [(_, excess, offsets, *_)] = inside(call, pooled, "deconvolve")
    # A real transform of each ring, and its inverse.
    transforms = sum(2 * 1.25 * length * math.log2(length) for length in np.diff(offsets))
    yield "solver", seconds, {"n_bytes": 2 * excess.nbytes, "float64": transforms}


def clustering(X):
    counts = as_counts(X, "cpu")
    seconds = best_seconds(partial(kmeans.rough_clusters, counts, 0), repeats=3)
    featured = X[:, np.argsort(-gn.gene_deviance(X))[: kmeans.N_GENES]].nnz / N_CELLS
    k, centres = kmeans.N_COMPONENTS, kmeans.MOST_CENTRES
    per_cell = featured * (LOG_64 + k) + k * centres
    per_sampled = per_cell + featured * k * 2 * kmeans.POWER_ITERATIONS
    n_operations = N_CELLS * per_cell + N_CELLS // 10 * per_sampled
    return "clustering", seconds, {"n_bytes": bytes_of(X), "float64": n_operations}


def deviance(X):
    seconds = best_seconds(partial(gn.gene_deviance, X, device="cpu"))
    # Each count is added to two totals, and its term comes from a table.
    return "deviance, with validation", seconds, {"n_bytes": bytes_of(X), "float64": 3 * X.nnz}


def covariance(X, chosen):
    call = partial(gn.residual_pca, X, genes=chosen, device="cpu")
    seconds, _ = inside(call, components, "scatter_matrix")
    # Each non-zero times the denser columns.
    by_column = np.sort(X[:, chosen].getnnz(axis=0))[::-1]
    n_operations = by_column @ (np.arange(1, N_CHOSEN + 1) + RESIDUAL)
    return "residual covariance", seconds, {"n_bytes": bytes_of(X), "float32": n_operations}


def glm_pca_sweep(X, chosen, k):
    call, fits = partial(gn.glm_pca, X, k, genes=chosen, device="cpu"), []
    gn.glm_pca(X[:500], k, genes=chosen, tol=0.1, device="cpu")  # compiles
    # The floor is that of exact information, and of all cells.
    with mock.patch.multiple(fit, MANY_CELLS=math.inf, FEWEST_CELLS=math.inf):
        seconds, _ = inside(lambda: fits.append(call()), fit, "_sweep", repeats=1)
    n_sweeps = len(fits[0].objective)
    # Two evaluations; and for cells and for genes, the gradients and information matrices.
    per_entry = 2 * (k + 2 + LOG_32 + 3) + (2 * k + 1) + (k + 1) ** 2
    needs = {"n_bytes": bytes_of(X), "float32": per_entry * N_CELLS * N_CHOSEN}
    return f"GLM-PCA sweep, {k} components", seconds / n_sweeps, needs


def reading(X):
    """The floor is that of a plain read of the file, from the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "counts.h5ad")
        with h5py.File(path, "w") as file:
            anndata.io.write_elem(file, "X", X)
        with h5py.File(path) as file:
            stored = stored_rows(anndata.io.sparse_dataset(file["X"]), Budget.current(), False)
            height = Budget.current().chunk * N_CELLS // bytes_of(X)

            def read():
                for first in range(0, N_CELLS, height):
                    stored.read(slice(first, min(first + height, N_CELLS)))

            seconds = best_seconds(read)
        return "reading an h5ad", seconds, file_seconds(path), f"{bytes_of(X) / 1e6:,.1f} MB"
