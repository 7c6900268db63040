"""Counts on disk: a million cells through `gpunorm preprocess`, and more than 2^31 non-zeros.

It needs 35 GB of room in the temporary folder, and 18 GB of memory for the run in memory.
"""

import tempfile
import time
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

import gpunorm as gn
from bench.grown import grow
from bench.measure import peak_megabytes, report
from bench.release import RELEASE, in_new_process
from gpunorm.matrix import as_counts

CELLS_PER_BLOCK = 20_000
ON_DISK = """
import sys
from gpunorm.cli import main
assert main(["preprocess", sys.argv[1], "-o", *sys.argv[2:], "--device", "cpu"]) == 0
"""
IN_MEMORY = """
import sys
import anndata
import gpunorm as gn
from gpunorm.cli.stages import stage
with stage("Read"):
    adata = anndata.read_h5ad(sys.argv[1])
for step in gn.pp.normalize, gn.pp.highly_deviant_genes, gn.pp.embed:
    with stage(step.__name__):
        step(adata, device="cpu", **({"n_top_genes": 2000} if step is gn.pp.embed else {}))
adata.X = None
del adata.layers["normalized"]
adata.write_h5ad(sys.argv[2])
"""


def run():
    with tempfile.TemporaryDirectory() as folder:
        million_cells(Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        past_32_bits(Path(folder))


def write_grown(path, n_cells):
    for seed in range(n_cells // CELLS_PER_BLOCK):
        block, _ = grow(CELLS_PER_BLOCK, seed)
        with h5py.File(path, "a") as file:
            if seed == 0:
                anndata.io.write_elem(file, "X", block)
                for name, length in ("obs", n_cells), ("var", block.shape[1]):
                    names = np.arange(length).astype(str).astype(object)
                    anndata.io.write_elem(file, name, pd.DataFrame(index=pd.Index(names, object)))
                file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
            else:
                anndata.io.sparse_dataset(file["X"]).append(block)


def million_cells(folder, n_cells=1_000_000):
    counts, streamed, held = (folder / f"{name}.h5ad" for name in ("counts", "streamed", "held"))
    write_grown(counts, CELLS_PER_BLOCK)
    for release in RELEASE, None:
        in_new_process(ON_DISK, counts, streamed, "--memory", "200MB", release=release)  # compiles
        streamed.unlink()
    counts.unlink()
    write_grown(counts, n_cells)
    report(f"{n_cells:,} cells in an uncompressed h5ad", f"{counts.stat().st_size / 1e9:.1f} GB")
    times = []
    for name, script, release, output, *options in (
        (f"gpunorm preprocess, release {RELEASE}", ON_DISK, RELEASE, streamed),
        ("gpunorm preprocess", ON_DISK, None, streamed),
        ("gpunorm preprocess --results-only", ON_DISK, None, streamed, "--results-only"),
        ("in memory, without writing the matrices", IN_MEMORY, None, held),
    ):
        output.unlink(missing_ok=True)
        read_into_cache(counts)
        run = in_new_process(script, counts, output, *options, release=release)
        times.append(run.seconds)
        run.report(name, f"{times[0] / run.seconds:.2f} times as fast as the release")
    with h5py.File(streamed) as ours, h5py.File(held) as expected:
        for name in "obs/size_factors", "var/binomial_deviance", "obsm/X_pca":
            report_difference(name, np.abs(ours[name]), np.abs(expected[name]))


def read_into_cache(path):
    """Twice, since the system keeps what has been read again."""
    for _ in range(2):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def past_32_bits(folder):
    """The file repeats one block of cells, through virtual datasets, so every answer is known."""
    block, labels = grow(CELLS_PER_BLOCK)
    repeats = 2**31 // block.nnz + 3
    with h5py.File(folder / "repeated.h5", "w") as file:
        group = file.create_group("X")
        shape = repeats * CELLS_PER_BLOCK, block.shape[1]
        group.attrs.update({"encoding-type": "csr_matrix", "shape": shape})
        lengths = np.tile(np.diff(block.indptr), repeats)
        group["indptr"] = np.append(0, np.cumsum(lengths, dtype=np.int64))
        for name in "data", "indices":
            once = file.create_dataset(name, data=getattr(block, name))
            layout = h5py.VirtualLayout((repeats * block.nnz,), once.dtype)
            for start in range(0, repeats * block.nnz, block.nnz):
                layout[start : start + block.nnz] = h5py.VirtualSource(once)
            group.create_virtual_dataset(name, layout)

        found = {}
        clusters = (labels + (labels.max() + 1) * np.arange(repeats)[:, None]).ravel()

        def compute():
            counts = as_counts(anndata.io.sparse_dataset(group), "cpu")
            found["totals"] = counts.totals
            found["deviance"] = gn.gene_deviance(counts)
            found["factors"] = gn.size_factors(counts, clusters=clusters)

        started = time.perf_counter()
        peak = peak_megabytes(compute)
        what = f"{repeats * block.nnz:,} non-zeros in {shape[0]:,} cells"
        report(what, f"{time.perf_counter() - started:.1f} s", f"{peak:,.0f} MB")
    totals = np.asarray(block.sum(axis=1, dtype=np.float64)).ravel()
    factors = gn.size_factors(block, clusters=labels, device="cpu")
    report_difference("totals", found["totals"], np.tile(totals, repeats))
    report_difference(
        "deviance", found["deviance"], repeats * gn.gene_deviance(block, device="cpu")
    )
    report_difference("factors", found["factors"], np.tile(factors, repeats))


def report_difference(name, found, expected):
    difference = np.abs(found - expected).max() / np.abs(expected).max()
    report(f"  {name}: largest difference, over the largest value", f"{difference:.1e}")
