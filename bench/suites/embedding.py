"""The default embedding and integration as cells grow in number: their quality and their time."""

import warnings
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc

import gpunorm as gn
from bench import labelled
from bench.grown import DATA, grow
from bench.measure import best_seconds, report, report_growth
from bench.suites import scorecard
from bench.suites.harmony import grown_study

# A cluster is of one depth if more than this share of its cells are from one half.
ONE_SIDED = 0.85


def residual_pca(adata):
    gn.pp.highly_deviant_genes(adata := adata.copy(), device="cpu")
    gn.pp.residual_pca(adata, scorecard.N_COMPS, device="cpu")
    return adata.obsm["X_pca"]


def run():
    warnings.simplefilter("ignore")
    if DATA.is_dir():
        report_clusters()
        report_more_cells()
    report_times()


def report_clusters():
    methods = scorecard.EMBEDDINGS | {"residual PCA": residual_pca}
    print(f"Cells in clusters of one depth, for {'; '.join(methods)}.")
    for name in "pbmc3k", "pbmc_facs":
        mixed, shallow = scorecard.at_two_depths(labelled.tidy(labelled.read(name)))
        shares = [in_one_sided_clusters(method(mixed), shallow) for method in methods.values()]
        report(name, "  ".join(f"{share:.0%}" for share in shares))


def in_one_sided_clusters(scores, shallow):
    adata = sc.AnnData(shape=(len(scores), 1), obsm={"X_pca": scores})
    sc.pp.neighbors(adata, use_rep="X_pca")
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    of_cluster = pd.Series(shallow).groupby(adata.obs["leiden"].to_numpy()).transform("mean")
    return (np.maximum(of_cluster, 1 - of_cluster) > ONE_SIDED).mean()


def report_more_cells():
    print(f"Recall / depth, for {'; '.join(scorecard.EMBEDDINGS)}.")
    for name in "pbmc_facs", "worm_neurons":
        whole = labelled.read(name)
        sets = {f"{n:,} of": labelled.tidy(whole, n) for n in (500, 1500)}
        X, labels = grow(20_000, 0, (whole.X, whole.obs["label"].cat.codes.to_numpy()))
        sets["20,000 grown from"] = ad.AnnData(X, {"label": labels})
        for what, adata in sets.items():
            rows = scorecard.of_sample(adata, plant=False).values()
            pairs = (f"{row['recall']:.3f} / {row['depth']:.2f}" for row in rows)
            report(f"{what} {name}", "   ".join(pairs))


def report_times(n_cells=50_000, n_batches=20):
    X, _, batches = grown_study(n_cells, n_batches)
    adata = ad.AnnData(X, {"batch": pd.Categorical(batches)})
    embed = partial(gn.pp.embed, adata, n_top_genes=scorecard.N_GENES, device="cpu")
    integrate = partial(gn.pp.integrate, adata, "batch", device="cpu")
    for n_threads in 1, 2:
        plain, joined = (best_seconds(each, n_threads, 3) for each in (embed, integrate))
        report(f"embed, {n_cells:,} cells, threads: {n_threads}", f"{plain:.2f} s")
        report(
            f"  integrate, {n_batches} batches", f"{joined:.2f} s", f"{joined / plain:.2f} times"
        )
    large, _ = grow(200_000)
    report_growth("embed, one thread", partial(gn.embed, device="cpu"), large[:20_000], large)
