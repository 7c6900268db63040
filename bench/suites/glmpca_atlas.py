"""GLM-PCA of a million cells on disk, to convergence. It needs 9 GB in the temporary folder."""

import tempfile
import time
from pathlib import Path

import anndata

import gpunorm as gn
from bench.measure import peak_megabytes, report
from bench.suites.atlas import write_grown


def run(n_cells=1_000_000):
    with tempfile.TemporaryDirectory() as folder:
        write_grown(path := Path(folder, "counts.h5ad"), n_cells)
        adata = anndata.read_h5ad(path, backed="r")
        gn.pp.highly_deviant_genes(adata, device="cpu")
        started = time.perf_counter()
        peak = peak_megabytes(lambda: gn.pp.glm_pca(adata, device="cpu"))
        seconds, fit = time.perf_counter() - started, adata.uns["glmpca"]
        note = f"{len(fit['deviance'])} sweeps; converged: {fit['converged']}; {peak:,.0f} MB"
        report(f"{n_cells:,} cells x 2,000 genes, 30 components", f"{seconds:.0f} s", note)
        adata.file.close()
