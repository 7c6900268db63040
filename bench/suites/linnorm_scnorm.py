"""Linnorm and SCnorm on the CPU, beside the R packages' recorded times and results."""

from functools import partial

import anndata
import numpy as np

from bench.grown import DATA, grow
from bench.measure import best_seconds, peak_megabytes, report
from gpunorm.matrix import as_counts
from gpunorm.methods.linnorm import linnorm
from gpunorm.methods.scnorm.fit import scnorm

#: The stored result's name, the data, the method, and `log`.
RECORDED = [
    ("linnorm_norm", "islam2011", linnorm, False),
    ("linnorm_norm", "pbmc_facs", linnorm, False),
    ("linnorm_transform", "islam2011", linnorm, True),
    ("linnorm_transform", "pbmc_facs", linnorm, True),
    ("scnorm", "islam2011", scnorm, False),
    ("scnorm", "scnorm_example", scnorm, False),
]


def normalized(method, X, **options):
    return method(as_counts(X, "cpu"), **options).normalized.compute()


def run():
    X, _ = grow(20_000)
    for log in False, True:
        call = partial(normalized, linnorm, X, log=log)
        seconds, note = best_seconds(call, repeats=2), f"{peak_megabytes(call):.0f} MB"
        report(f"linnorm, log={log}, 20,000 cells", f"{seconds:.2f} s", note)
    if not DATA.exists():
        print("The folder of real data and R results is absent.")
        return
    for case in RECORDED:
        report_beside_r(*case)
    X = anndata.read_h5ad(DATA / "mixology_celseq2.h5ad").X
    call = partial(normalized, scnorm, X)
    seconds, note = best_seconds(call, repeats=2), f"{peak_megabytes(call):.0f} MB"
    report("scnorm, mixology_celseq2", f"{seconds:.2f} s", note)


def report_beside_r(stem, name, method, log):
    stored = np.load(DATA.parent / f"reference/survey/{stem}_{name}.npz")
    adata = anndata.read_h5ad(DATA / f"{name}.h5ad")
    X = adata.X[stored.get("cell_subset", slice(None))].astype(np.float64)
    options = {"conditions": adata.obs.get("label")} if method is scnorm else {}
    call = partial(normalized, method, X, log=log, **options)
    seconds, peer, expected = best_seconds(call), stored["cpu_seconds"], stored["normalized"]
    ours = call()[:, stored["gene_subset"]].toarray()
    difference = np.median(np.abs(np.log(ours[expected > 0] / expected[expected > 0])))
    note = f"R {peer:.2f} s, {peer / seconds:.1f} times; median |log ratio| {difference:.1e}"
    report(f"{stem}, {name}", f"{seconds:.3f} s", note)
