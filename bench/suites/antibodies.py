"""The methods for antibodies beside muon's and scranpy's, and the default's tie to the RNA's depth.

It needs muon, scranpy and the shared data.
"""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

import gpunorm as gn
from bench.grown import DATA
from bench.measure import best_seconds, report

CITE_SEQ = (
    "citeseq_bremsc.h5ad",
    "eccite_pbmc_hashed.h5ad",
    "formats/mtx_v3_antibody",
    "formats/cellranger_v3_antibody.h5",
)


def run():
    warnings.simplefilter("ignore")
    for name in CITE_SEQ:
        default_on(name)
    droplets = ad.read_h5ad(DATA / "dsb_adt_with_empties.h5ad")
    droplets.X = droplets.X.toarray().astype(float)
    cells, empties = (droplets[droplets.obs["is_cell"] == each].copy() for each in (True, False))
    log_ratios(cells)
    dsb(cells, empties)


def ours(adata, **options):
    gn.pp.normalize(adata, device="cpu", **options)
    return adata.to_df("normalized").to_numpy()


def default_on(name):
    """Types are the authors' where a set has them, and otherwise clusters of the antibodies."""
    adata = gn.read(DATA / name, feature_types="all" if "formats" in name else None)
    is_antibody = (adata.var["feature_types"] == "Antibody Capture").to_numpy()
    values, logs = ours(adata)[:, is_antibody], np.log1p(adata.X[:, is_antibody].toarray())
    types = KMeans(6, n_init=3, random_state=0).fit_predict(logs - logs.mean(1, keepdims=True))
    types = adata.obs["label"].to_numpy(str) if "bremsc" in name else types
    depths = np.log(adata.obs["size_factors"].to_numpy())

    def tie(values):
        table = pd.DataFrame(values).assign(rna=depths)
        within = table - table.groupby(types).transform("mean")
        return f"{within.corr()['rna'].drop('rna').median():.2f}"

    report(f"correlation with RNA depth, {name}", tie(values), f"log(1 + count): {tie(logs)}")


def log_ratios(cells):
    import muon
    import scranpy

    for axis, across in enumerate(["cells", "antibodies"]):
        theirs = muon.prot.pp.clr(cells, inplace=False, axis=axis).X
        error = np.abs(ours(cells.copy(), method="clr", across=across) - theirs).max()
        report(f"clr across {across}, largest difference from muon", f"{error:.1e}")
    theirs = np.asarray(scranpy.compute_clrm1_factors(cells.X.T.copy()))
    ratios = gn.size_factors(cells.X, method="clrm1") / theirs * theirs.mean()
    report("clrm1, largest relative difference from scranpy", f"{np.abs(ratios - 1).max():.1e}")


def dsb(cells, empties):
    import muon

    isotypes, results = list(cells.var_names[cells.var["isotype"]]), []

    def theirs():
        seed, copy = len(results), cells.copy()
        muon.prot.pp.dsb(copy, empties.copy(), isotype_controls=isotypes, random_state=seed)
        results.append(copy.X)

    def agreement(first, second):
        each = pd.DataFrame(first).corrwith(pd.DataFrame(second))
        return f"{each.min():.4f}", f"{(each >= 0.999).sum()} of {len(each)} reach 0.999"

    slow = best_seconds(theirs, repeats=2)
    fast = best_seconds(lambda: ours(cells.copy(), method="dsb", background=empties))
    report("dsb", f"{fast:.3f} s", f"{slow / fast:.0f} times as fast as muon's {slow:.1f} s")
    values = ours(cells, method="dsb", background=empties)
    report("dsb, an antibody's least correlation with muon's", *agreement(values, results[0]))
    report("the same between muon's seeds 0 and 1", *agreement(*results))
