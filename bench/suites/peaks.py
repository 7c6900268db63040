"""The embedding of ATAC peaks beside muon's LSI and SnapATAC2's spectral embedding.

It needs muon and snapatac2, which take some minutes. The run from disk needs 12 GB of room in the
temporary folder.
"""

import os
import tempfile
import warnings
from functools import partial
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse

import gpunorm as gn
from bench import labelled
from bench.grown import DATA
from bench.measure import best_seconds, report
from bench.release import in_new_process
from tests.embeddings.measures import at_two_depths, kappa, mixing

N_COMPS, N_PEAKS, CELLS_PER_BLOCK = 30, 200_000, 5000
N_LINEAGES, N_TYPES = 5, 25
#: This many fragments give a cell about 5,000 non-zeros.
MEAN_DEPTH = 5500
FROM_DISK = """
import sys, anndata, gpunorm as gn
gn.pp.embed(anndata.read_h5ad(sys.argv[1], backed="r"), device="cpu")
"""


def ours(adata):
    gn.pp.embed(adata, N_COMPS, device="cpu")
    return adata.obsm["X_pca"]


def muon_lsi(adata):
    import muon

    muon.atac.pp.tfidf(adata := adata.copy())
    muon.atac.tl.lsi(adata, n_comps=N_COMPS)
    return adata.obsm["X_lsi"]


def spectral(adata):
    import snapatac2

    snapatac2.tl.spectral(adata, N_COMPS, features=None, num_threads=1)
    return adata.obsm["X_spectral"]


METHODS = {"gpunorm": ours, "muon's LSI": muon_lsi, "SnapATAC2": spectral}


def run():
    warnings.simplefilter("ignore")
    os.environ["RAYON_NUM_THREADS"] = "1"
    if DATA.is_dir():
        report_quality()
    report_times()
    report_from_disk()


def report_quality():
    print("Kappa / depth.")
    for name in "atac_buenrostro", "multiome_snare_cortex":
        adata = labelled.read(name)
        adata = adata[:, adata.var["feature_types"] == "Peaks"]
        adata = adata[adata.X.getnnz(axis=1) > 0]
        mixed, shallow = at_two_depths(adata.X)
        for method, embed in METHODS.items():
            found = kappa(embed(as_peaks(adata.X)), adata.obs["label"].astype(str))
            depth = mixing(embed(as_peaks(mixed)), shallow)
            report(f"{name}, {method}", f"{found:.3f} / {depth:.2f}")


def report_times(n_cells=20_000):
    X, labels = simulated(n_cells)
    adata, times = as_peaks(X), []
    ours(as_peaks(X[:200]))  # compiles
    print(f"{n_cells:,} cells x {N_PEAKS:,} peaks, {X.nnz / n_cells:,.0f} non-zeros a cell.")
    for method, embed in METHODS.items():
        times.append(best_seconds(partial(_keep_scores, embed, adata), repeats=1))
        note = f"{times[-1] / times[0]:.1f} times; kappa {kappa(adata.obsm['last'], labels):.3f}"
        report(f"{method}, one thread", f"{times[-1]:.1f} s", note)


def _keep_scores(embed, adata):
    adata.obsm["last"] = embed(adata)


def report_from_disk(n_cells=200_000):
    with tempfile.TemporaryDirectory() as folder:
        write_simulated(path := Path(folder, "peaks.h5ad"), n_cells)
        in_new_process(FROM_DISK, path).report(f"embed, {n_cells:,} cells from disk")


def as_peaks(X):
    names = [f"chr1:{1000 * n}-{1000 * n + 500}" for n in range(X.shape[1])]
    return ad.AnnData(X.astype(np.float32), var=pd.DataFrame(index=names))


def simulated(n_cells, seed=0):
    """Counts and types. Lineages differ in many peaks, and the types of a lineage in ever fewer."""
    model, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    lineages = model.normal(0, 1.2, N_PEAKS) + model.normal(0, 0.6, (N_LINEAGES, N_PEAKS))
    sizes = rng.multinomial(n_cells, (shares := 1 / np.arange(2, N_TYPES + 2)) / shares.sum())
    blocks = []
    for label, size in enumerate(sizes):
        differs = model.random(N_PEAKS) < 0.05 / (1 + label)
        levels = np.exp(lineages[label % N_LINEAGES] + differs * model.normal(0, 1, N_PEAKS))
        repeats = np.ceil(levels * 4e6 / levels.sum()).astype(int)
        urn = np.repeat(np.arange(N_PEAKS, dtype=np.int32), repeats)
        depths = (MEAN_DEPTH * rng.lognormal(-0.125, 0.5, size)).astype(int)
        drawn = [np.sort(urn[rng.integers(len(urn), size=depth)]) for depth in depths]
        peaks, offsets = np.concatenate([urn[:0], *drawn]), np.append(0, depths.cumsum())
        arrays = np.ones(len(peaks), np.float32), peaks, offsets
        blocks.append(scipy.sparse.csr_matrix(arrays, (size, N_PEAKS)))
        blocks[-1].sum_duplicates()
    return scipy.sparse.vstack(blocks, "csr"), np.repeat(np.arange(N_TYPES), sizes)


def write_simulated(path, n_cells):
    first = as_peaks(simulated(CELLS_PER_BLOCK)[0])
    first.X.indptr = first.X.indptr.astype(np.int64)
    first.write_h5ad(path)
    with h5py.File(path, "a") as file:
        for seed in range(1, n_cells // CELLS_PER_BLOCK):
            ad.io.sparse_dataset(file["X"]).append(simulated(CELLS_PER_BLOCK, seed)[0])
        ad.io.write_elem(file, "obs", pd.DataFrame(index=np.arange(n_cells).astype(str)))
