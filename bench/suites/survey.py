"""The simple methods on one thread, beside their R packages or those packages' recorded times."""

from functools import partial

import anndata
import numpy as np

import gpunorm as gn
from bench.grown import DATA, seed_cells
from bench.measure import best_seconds, report
from bench.r import run_r
from gpunorm.simulation import SCENARIOS, draw, estimation_error

# The bulk packages get a dense matrix, and making it is not timed.
PEERS = """
for (package in c("edgeR", "DESeq2", "scuttle")) suppressMessages(loadNamespace(package))
timed <- function(name, call, repeats = 1) {
  run <- function(.) sum(system.time(result <<- call())[c("user.self", "sys.self")])
  keep(paste(name, "seconds"), min(sapply(seq_len(repeats), run)))
  keep(name, result)
}
totals <- colSums(counts)
timed("library", function() scuttle::librarySizeFactors(counts), 5)
dense <- as.matrix(counts)
timed("tmm", function() totals * edgeR::calcNormFactors(dense))
timed("tmmwsp", function() totals * edgeR::calcNormFactors(dense, method = "TMMwsp"))
timed("plain", function() DESeq2::estimateSizeFactorsForMatrix(dense))
timed("poscounts", function() DESeq2::estimateSizeFactorsForMatrix(dense, type = "poscounts"))
"""
CASES = {
    "library": ("scuttle", {"method": "library"}),
    "tmm": ("edgeR", {"method": "tmm"}),
    "tmmwsp": ("edgeR", {"method": "tmm", "variant": "tmmwsp"}),
    "plain": ("DESeq2", {"method": "deseq", "variant": "plain"}),
    "poscounts": ("DESeq2", {"method": "deseq"}),
}
#: The file with a peer's recorded time, and our options.
RECORDED = {
    "lognormalize_islam2011": {"method": "library", "target_sum": 1e4},
    "spikein_islam2011": {"method": "spike_in", "log": False},
    "samstrt_islam2011": {"method": "samstrt", "log": False, "resample": True},
}


def run():
    X = seed_cells()[0]
    peers = run_r(PEERS, X)
    for name, (package, options) in CASES.items():
        call = partial(gn.size_factors, X, device="cpu", **options)
        ours, peer = best_seconds(call), peers[f"{name} seconds"][0]
        differences = np.abs(call() / peers[name] * peers[name].mean() - 1)
        note = (
            f"{package} {peer:.3g} s, {peer / ours:.1f} times as long; differences: median "
            f"{np.median(differences):.1e}, largest {differences.max():.1e}"
        )
        report(f"{name}, {X.shape[0]:,} x {X.shape[1]:,}", f"{ours:.3g} s", note)
    report_errors()
    if (DATA / "islam2011.h5ad").exists():
        report_recorded(anndata.read_h5ad(DATA / "islam2011.h5ad"))


def report_errors():
    for scenario in SCENARIOS:
        drawn = draw(scenario)
        for method in "pooled", "library", "deseq", "tmm":
            factors = gn.size_factors(drawn.counts, method=method, device="cpu")
            report(
                f"error, {scenario}, {method}",
                f"{estimation_error(factors, drawn.size_factors):.3f}",
            )


def report_recorded(adata):
    for name, options in RECORDED.items():
        peer = float(np.load(DATA.parent / f"reference/survey/{name}.npz")["cpu_seconds"])
        ours = best_seconds(partial(gn.pp.normalize, adata, device="cpu", **options))
        report(name, f"{ours:.3g} s", f"recorded {peer:.3g} s, {peer / ours:.1f} times as long")
