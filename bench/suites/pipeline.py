"""scanpy's pipeline from QC to PCA, with its own functions and with ours, on one thread."""

import time
import warnings
from collections import defaultdict
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import scanpy as sc
from anndata import AnnData

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, report, threads

N_CELLS = 50_000
TO_GENES = [
    ("calculate_qc_metrics", {"qc_vars": ["mt"], "inplace": True}),
    ("filter_cells", {"min_genes": 200}),
    ("filter_genes", {"min_cells": 3}),
    ("normalize_total", {"target_sum": 1e4}),
    ("log1p", {}),
]
GENES, SCALE = {"n_top_genes": 2000}, ("scale", {"max_value": 10})
ROUTES = {
    "with scaling": [
        *TO_GENES,
        ("highly_variable_genes", GENES | {"subset": True}),
        SCALE,
        ("pca", {}),
    ],
    "without scaling": [
        *TO_GENES,
        ("highly_variable_genes", GENES),
        ("pca", {"svd_solver": "covariance_eigh"}),
    ],
    "with regression": [
        *TO_GENES,
        ("highly_variable_genes", GENES | {"subset": True}),
        ("regress_out", {"keys": ["total_counts", "pct_counts_mt"]}),
        SCALE,
        ("pca", {"svd_solver": "covariance_eigh"}),
    ],
}


def annotated(X):
    adata = AnnData(X)
    adata.var["mt"] = np.arange(adata.n_vars) % 1000 == 0
    adata.obs["batch"] = (np.arange(adata.n_obs) % 4).astype(str)
    return adata


def seconds_by_step(pp, steps, X, repeats):
    """The best of each step, after compiling on a few cells."""
    times = defaultdict(list)
    for counts in [X[:2500]] + [X] * repeats:
        adata = annotated(counts.copy())
        for name, options in steps:
            started = time.perf_counter()
            getattr(pp, name)(adata, **options)
            times[name].append(time.perf_counter() - started)
    return {name: min(each[1:]) for name, each in times.items()}


def beside(what, own, peer, name="scanpy"):
    report(what, f"{own:.3f} s", f"{name} {peer:.3f} s; {peer / own:.1f} times as fast")


def single_functions(X):
    logs = annotated(X.copy())
    gn.pp.normalize_total(logs)
    gn.pp.log1p(logs)
    for name, values, options in [
        ("highly_variable_genes", logs.X, {"flavor": "cell_ranger"}),
        ("highly_variable_genes", logs.X, {"batch_key": "batch"}),
        ("highly_variable_genes", X, {"flavor": "seurat_v3"}),
        ("scale", logs.X, {"zero_center": False}),
        ("pca", logs.X, {}),
    ]:
        own, peer = (seconds_by_step(pp, [(name, options)], values, 1) for pp in (gn.pp, sc.pp))
        given = ", ".join(f"{key}={value}" for key, value in options.items()) or "all genes"
        beside(f"{name}, {given}", own[name], peer[name])


def beside_scranpy(X):
    import scranpy

    adata = annotated(X)
    gn.pp.highly_variable_genes(adata, method="library", **GENES)
    logs = gn.log_normalize(X, gn.size_factors(X, method="library"))
    by_cell = logs[:, adata.var["highly_variable"].to_numpy()].T
    own = best_seconds(lambda: gn.pp.log_pca(adata, scale=True), repeats=3)
    peer = best_seconds(lambda: scranpy.run_pca(by_cell, 50, scale=True, num_threads=1), repeats=1)
    beside("log_pca, scaled, from the counts", own, peer, f"scranpy {version('scranpy')}")


def run():
    warnings.simplefilter("ignore")
    X = grow(N_CELLS)[0]
    print(f"{N_CELLS:,} cells, beside scanpy {version('scanpy')}")
    with threads(1):
        for route, steps in ROUTES.items():
            own, peer = (seconds_by_step(pp, steps, X, n) for pp, n in ((gn.pp, 3), (sc.pp, 2)))
            for name in own:
                beside(f"  {name}", own[name], peer[name])
            beside(f"QC to PCA, {route}", sum(own.values()), sum(peer.values()))
        single_functions(X)
        if find_spec("scranpy"):
            beside_scranpy(X)
