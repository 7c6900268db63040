"""sctransform beside Seurat's, and on a million cells from disk beside the default embedding.

GPUNORM_RSCRIPT names an `Rscript` that finds Seurat and glmGamPoi. The file needs 9 GB of room in
the temporary folder. `python -m bench.suites.sctransform --help` runs parts of it.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import anndata
import numpy as np
import scipy.linalg

import gpunorm as gn
from bench.grown import grow, seed_cells
from bench.measure import best_seconds, report
from bench.r import run_r
from bench.release import in_new_process
from bench.suites.atlas import CELLS_PER_BLOCK, write_grown

# Without glmGamPoi, Seurat would quietly fit by another method.
SEURAT = """
suppressMessages({library(glmGamPoi); library(Seurat)})
options(future.globals.maxSize = Inf)
dimnames(counts) <- list(paste0("g", seq_len(nrow(counts))), paste0("c", seq_len(ncol(counts))))
cells <- CreateSeuratObject(counts)
first <- system.time(cells <- SCTransform(cells, verbose = FALSE))[["elapsed"]]
second <- system.time(cells <- RunPCA(cells, verbose = FALSE))[["elapsed"]]
keep("seconds", c(first, second))
keep("genes", match(VariableFeatures(cells), rownames(counts)) - 1)
keep("scores", t(Embeddings(cells, "pca")))
"""
FROM_DISK = """
import sys
import anndata
import gpunorm as gn
from gpunorm.cli.stages import stage
adata = anndata.read_h5ad(sys.argv[1], backed="r")
with stage("the call"):
    gn.pp.{}(adata, device="cpu")
"""


def run():
    small()
    large()
    atlas()


def small():
    counts, _, name = seed_cells()
    beside_seurat(name, counts, bar=30)


def large():
    beside_seurat("20,000 grown cells", grow(20_000)[0], bar=60)


def beside_seurat(name, counts, bar):
    """On one thread each, from counts in memory to 3,000 variable genes and 50 components."""
    adata = anndata.AnnData(counts)
    ours = best_seconds(lambda: gn.pp.sctransform(adata, device="cpu"))
    report(f"{name}: gn.pp.sctransform", f"{ours:.2f} s")
    try:
        peer = run_r(SEURAT, counts, os.environ.get("GPUNORM_RSCRIPT", "Rscript"))
    except (OSError, subprocess.CalledProcessError):
        report("  Seurat", "did not run", "set GPUNORM_RSCRIPT")
        return
    note = "SCTransform {:.1f} s, RunPCA {:.1f} s".format(*peer["seconds"])
    report("  Seurat", f"{peer['seconds'].sum():.1f} s", note)
    report("  gpunorm is faster by", f"{peer['seconds'].sum() / ours:.1f} times", f"bar: {bar}")
    shared = adata.var["highly_variable"].to_numpy()[peer["genes"].astype(int)]
    report("  variable genes shared", f"{shared.sum():,}", f"of {len(shared):,}")
    scores = adata.obsm["X_pca"][:, :10], peer["scores"].reshape(adata.n_obs, -1)[:, :10]
    least = np.cos(scipy.linalg.subspace_angles(*scores)).min()
    report("  least canonical correlation of the first 10 components", f"{least:.4f}")


def atlas(n_cells=1_000_000):
    """Each in a new process, from raw counts, and choosing its own genes."""
    with tempfile.TemporaryDirectory() as folder:
        small_file, path, times = Path(folder, "small.h5ad"), Path(folder, "counts.h5ad"), []
        write_grown(small_file, CELLS_PER_BLOCK)
        write_grown(path, n_cells)
        for function in "embed", "sctransform":
            in_new_process(FROM_DISK.format(function), small_file)  # compiles
            run = in_new_process(FROM_DISK.format(function), path)
            peak, [(_, took)] = run.peak_gigabytes, run.stages
            times.append(float(took.removesuffix(" s").replace(",", "")))
            what = f"{n_cells:,} cells from disk: gn.pp.{function}"
            report(what, took, f"peak {peak:.2f} GB resident")
    note = "bars, at a million cells: 2.5 times, and 2.5 GB"
    report("  sctransform against embed", f"{times[1] / times[0]:.2f} times", note)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["small", "large", "atlas"])
    parser.add_argument("--cells", type=int, default=1_000_000, help="for atlas")
    arguments = parser.parse_args()
    {"small": small, "large": large, "atlas": lambda: atlas(arguments.cells)}[arguments.part]()
