"""Outliers and doublets: what they find on real data, and their speed beside scanpy's scrublet."""

import warnings

import anndata
import numpy as np
import scipy.sparse
from sklearn.metrics import average_precision_score

import gpunorm as gn
from bench.grown import DATA, grow
from bench.measure import best_seconds, report
from gpunorm.pp.feature_types import mitochondrial_genes

LABELLED = "pbmc3k", "pbmc4k_with_soup", "pancreas_baron_donor1", "pbmc_facs", "xenium_breast"
MARKED = "demuxlet_pbmc_1a", "hashing_cell_lines", "eccite_pbmc_hashed"
PAIRED = "pancreas_baron_donor1", "worm_neurons", "pbmc4k_with_soup"
N_SEEDS = 5


def run():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if DATA.exists():
            outliers()
            doublets()
        speed()


def read(name):
    return anndata.read_h5ad(DATA / f"{name}.h5ad")


def outliers():
    for name in LABELLED:
        adata = read(name)
        for method in "neighbours", "mad":
            gn.pp.find_outliers(adata, method=method)
            lost = adata.obs.groupby("label", observed=True)["outlier"].mean()
            lost = lost.drop(
                "unassigned", errors="ignore"
            )  # those that the labels' authors dropped
            copy, is_damaged = damaged(adata)
            gn.pp.find_outliers(copy, method=method)
            note = f"of damaged cells caught; undamaged, {adata.obs['outlier'].mean():.1%} lost, "
            note += f"and {lost.max():.0%} of {lost.idxmax()}"
            report(f"{name}, {method}", f"{copy.obs['outlier'][is_damaged].mean():.0%}", note)


def damaged(adata, seed=0):
    """A copy in which a random 5% of the cells keep 12% of their counts, but all mitochondrial."""
    rng, copy = np.random.default_rng(seed), adata.copy()
    is_damaged, X = rng.random(adata.n_obs) < 0.05, copy.X
    thinned = np.repeat(is_damaged, np.diff(X.indptr)) & ~mitochondrial_genes(adata)[X.indices]
    X.data[thinned] = rng.binomial(X.data[thinned], 0.12)
    return copy, is_damaged


def doublets():
    precisions = [precision(name, adata := read(name), adata.obs["doublet"]) for name in MARKED]
    report("mean of those three", f"{np.mean(precisions):.3f}", "the port of scDblFinder has 0.50")
    plates = read("mixology_celseq2")
    precision("mixology_celseq2", plates, plates.obs["demuxlet_call"] == "DBL")
    for name in PAIRED:
        precision(f"{name}, with pairs of its cells", *with_pairs(read(name)))


def precision(name, adata, is_doublet):
    found, is_doublet = [], np.asarray(is_doublet, bool)
    for seed in range(N_SEEDS):
        gn.pp.find_doublets(adata, rng=seed)
        found.append(average_precision_score(is_doublet, adata.obs["doublet_score"]))
    called = adata.obs["predicted_doublet"]
    note = f"average precision ({min(found):.3f} to {max(found):.3f} by seed); called: "
    note += f"{called[is_doublet].mean():.0%} of marked, {called[~is_doublet].mean():.1%} of others"
    report(name, f"{np.mean(found):.3f}", note)
    return np.mean(found)


def with_pairs(adata, share=0.06, seed=0):
    """Some cells are taken out, added up in pairs, and thinned to 60 to 100%."""
    rng, n_pairs = np.random.default_rng(seed), int(share * adata.n_obs)
    first, second, rest = np.split(rng.permutation(adata.n_obs), [n_pairs, 2 * n_pairs])
    pairs = adata.X[first] + adata.X[second]
    yields = np.repeat(rng.uniform(0.6, 1, n_pairs), np.diff(pairs.indptr))
    pairs.data = rng.binomial(pairs.data, yields).astype(pairs.dtype)
    X = scipy.sparse.vstack([pairs, adata.X[rest]], "csr")
    return anndata.AnnData(X, var=adata.var), np.arange(X.shape[0]) < n_pairs


def speed():
    import scanpy as sc

    adata = anndata.AnnData(grow(10_000)[0])
    ours = best_seconds(lambda: gn.pp.find_doublets(adata))
    report("find_doublets, 10,000 cells, one thread", f"{ours:.2f} s")
    sample = adata[:5000].copy()
    report("qc, 5,000 cells, one thread", f"{best_seconds(lambda: gn.pp.qc(sample)):.2f} s")
    sc.settings.n_jobs = 1
    # With a threshold, it needs no scikit-image.
    theirs = best_seconds(lambda: sc.pp.scrublet(adata, threshold=0.25), repeats=2)
    report("sc.pp.scrublet", f"{theirs:.1f} s", f"{theirs / ours:.0f} times as long")
