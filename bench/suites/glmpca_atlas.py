"""GLM-PCA of a million cells on disk, beside the last release. It needs 9 GB of room."""

import tempfile
from pathlib import Path

import anndata
import numpy as np
from scipy.special import xlogy

import gpunorm as gn
from bench.measure import report
from bench.release import RELEASE, in_new_process
from bench.suites.atlas import write_grown

N_GENES, N_COMPS, CELLS_AT_ONCE = 2000, 30, 5000
FIT = f"""
import sys, time
import anndata, numpy as np
import gpunorm as gn
path, genes, output = sys.argv[1:]
adata, genes = anndata.read_h5ad(path, backed="r"), np.load(genes)
gn.glm_pca(adata.X[:500], 3, genes=genes, tol=0.1, device="cpu")  # compiles the kernels
started, spent = time.perf_counter(), time.process_time()
fit = gn.glm_pca(adata.X, {N_COMPS}, genes=genes, device="cpu")
print(time.perf_counter() - started, time.process_time() - spent, len(fit.objective), fit.converged)
np.savez(output, scores=fit.scores, loadings=fit.loadings, intercepts=fit.intercepts)
"""


def run(n_cells=1_000_000, path=None):
    """`n_cells` is a multiple of 20,000. With `path`, the counts are those of that h5ad file."""
    with tempfile.TemporaryDirectory() as folder:
        if path is None:
            write_grown(path := Path(folder, "counts.h5ad"), n_cells)
        adata, chosen = anndata.read_h5ad(path, backed="r"), Path(folder, "genes.npy")
        genes = np.sort(np.argsort(-gn.gene_deviance(adata.X, device="cpu"))[:N_GENES])
        np.save(chosen, genes)
        print(f"{adata.n_obs:,} cells x {N_GENES:,} genes, {N_COMPS} components, two threads")
        results, stored = [], Path(folder, "fit.npz")
        for name, release in ("this checkout", None), (f"release {RELEASE}", RELEASE):
            process = in_new_process(FIT, Path(path).resolve(), chosen, stored, release=release)
            seconds, spent, n_sweeps, converged = process.lines[-1].split()
            with np.load(stored) as fit:
                results.append((float(seconds), objective_of(adata.X, genes, **fit)))
            note = (
                f"{float(spent):.0f} s of CPU; {process.peak_gigabytes:.1f} GB; {n_sweeps} sweeps"
            )
            note += f"; converged: {converged}; objective {results[-1][1]:,.0f}"
            report(f"  {name}", f"{float(seconds):.0f} s", note)
        adata.file.close()
    (ours, our_objective), (theirs, their_objective) = results
    note = f"objective {our_objective / their_objective - 1:+.4%}"
    report("  times as fast", f"{theirs / ours:.2f}", note)


def objective_of(X, genes, scores, loadings, intercepts):
    """Half the Poisson deviance and the default penalty, from a fit's public results in float64."""
    total = np.linalg.norm(scores.astype(float), axis=0).sum()
    for first in range(0, X.shape[0], CELLS_AT_ONCE):
        cells = X[first : first + CELLS_AT_ONCE]
        sizes, counts = np.asarray(cells.astype(float).sum(axis=1)), cells[:, genes].tocoo()
        log_shares = intercepts + scores[first : first + CELLS_AT_ONCE] @ loadings.T
        means, found = sizes.reshape(-1, 1) * np.exp(log_shares), counts.data.astype(float)
        total += means.sum() + (xlogy(found, found / means[counts.row, counts.col]) - found).sum()
    return total
