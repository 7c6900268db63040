"""The default embedding beside scanpy and residual PCA: cell types, depth, growth and time."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import scanpy as sc

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, report, report_growth
from gpunorm.stats.deviance import most_deviant
from tests.embeddings.measures import (
    DATA_SETS,
    at_two_depths,
    kappa,
    labelled_counts,
    mixing,
    scanpy_scores,
)
from tests.matrices import SHARED

N_SEEDS = 3
# A cluster is of one depth if more than this share of its cells are from one half.
ONE_SIDED = 0.85

embed = partial(gn.embed, device="cpu")


def top_genes(X):
    return np.sort(most_deviant(gn.gene_deviance(X, device="cpu"), 2000))


def residual_pca(X):
    return gn.residual_pca(X, 30, genes=top_genes(X), device="cpu").scores


METHODS = {"embed": lambda X: embed(X).scores, "scanpy": scanpy_scores, "residual": residual_pca}


def run():
    warnings.simplefilter("ignore")
    if SHARED.exists():
        print(f"Kappa / mixing (mean of {N_SEEDS} thinnings) for {', '.join(METHODS)}.")
        scores = [report_quality(name, *labelled_counts(name)) for name in DATA_SETS]
        report("mean", in_a_row(np.mean(scores, axis=0)))
        report_clusters()
        report_more_cells()
    report_times()


def in_a_row(pairs):
    return "   ".join(f"{of_types:.3f} / {of_depth:.2f}" for of_types, of_depth in pairs)


def report_quality(what, X, labels, n_seeds=N_SEEDS):
    thinnings = [at_two_depths(X, seed) for seed in range(n_seeds)]
    mixings = np.array([[mixing(f(Y), half) for Y, half in thinnings] for f in METHODS.values()])
    pairs = np.column_stack([[kappa(f(X), labels) for f in METHODS.values()], mixings.mean(axis=1)])
    report(what, in_a_row(pairs), f"embed's least mixing {mixings[0].min():.2f}")
    return pairs


def report_clusters():
    for name in "pbmc3k", "pbmc_facs":
        X, shallow = at_two_depths(labelled_counts(name)[0])
        shares = [in_one_sided_clusters(method(X), shallow) for method in METHODS.values()]
        report(f"{name}: cells in clusters of one depth", "  ".join(f"{s:.0%}" for s in shares))


def in_one_sided_clusters(scores, shallow):
    adata = sc.AnnData(shape=(len(scores), 1), obsm={"X_pca": scores})
    sc.pp.neighbors(adata, use_rep="X_pca")
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    of_cluster = pd.Series(shallow).groupby(adata.obs["leiden"].to_numpy()).transform("mean")
    return (np.maximum(of_cluster, 1 - of_cluster) > ONE_SIDED).mean()


def report_more_cells():
    for name in "pbmc_facs", "worm_neurons":
        X, labels = labelled_counts(name)
        order = np.random.default_rng(0).permutation(len(labels))
        for n_cells in 500, 1500:
            report_quality(f"{n_cells:,} of {name}", X[order[:n_cells]], labels[order[:n_cells]])
        origin = X, np.unique(labels, return_inverse=True)[1]
        for n_cells in 5000, 50_000:
            report_quality(f"{n_cells:,} grown from {name}", *grow(n_cells, 0, origin), n_seeds=1)


def report_times():
    large, _ = grow(200_000)
    genes = top_genes(large)
    for n_cells in 3000, 50_000:
        for n_threads in 1, 2:
            ours, *peers = (
                best_seconds(partial(function, large[:n_cells], n_comps, genes=genes), n_threads)
                for function, n_comps in [
                    (embed, 30),
                    (partial(gn.residual_pca, device="cpu"), 30),
                    (partial(gn.residual_pca, device="cpu"), 50),
                ]
            )
            note = "{:.2f} times residual PCA; {:.2f} with its 50 components"
            note = note.format(*(ours / peer for peer in peers))
            report(f"{n_cells:,} cells, threads: {n_threads}", f"{ours:.2f} s", note)
    report_growth("one thread", partial(embed, genes=genes), large[:20_000], large)
