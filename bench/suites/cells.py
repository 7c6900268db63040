"""Cell calling beside DropletUtils' `emptyDrops`, among drawn empty droplets, and at scale."""

import shutil
from functools import partial
from itertools import combinations, product

import numpy as np
import scipy.sparse

from bench.measure import best_seconds, report
from bench.r import run_r
from gpunorm.matrix import as_counts
from gpunorm.matrix.checks.droplets import as_samples, unfiltered_samples
from gpunorm.quality.cells import call_cells
from tests.matrices import SHARED, drawn_from, real_adata, thinned

SEEDS, N_DRAWS, N_THINNED = range(3), 5, 500
EMPTY_DROPS = """
suppressMessages(library(DropletUtils))
for (seed in given("seeds")) {
  set.seed(seed)
  keep(paste0("time", seed), system.time(found <- emptyDrops(counts))[["elapsed"]])
  keep(paste0("fdr", seed), found$FDR)
}
"""


def calls(X, **options):
    return call_cells(as_counts(X, "cpu"), **options).is_cell


def run():
    if not SHARED.exists():
        print("This suite needs the folder of real data.")
        return
    if shutil.which("Rscript"):
        report_against_r(real_adata("raw_mouse_brain").X)
    X = report_false_cells(real_adata("pbmc4k_with_soup"))
    seconds = best_seconds(partial(calls, X), repeats=1)
    report(f"{X.shape[0]:,} barcodes, one thread", f"{seconds:.2f} s")
    cells = real_adata("worm_neurons").X[:, :4000]
    counts = as_counts(scipy.sparse.vstack([cells] * 240, "csr"), "cpu")
    seconds = best_seconds(partial(unfiltered_samples, counts, as_samples(None, counts.n_cells)))
    report(f"the check of {counts.n_cells:,} shallow cells", f"{seconds * 1000:.0f} ms")


def report_against_r(X):
    found = run_r(EMPTY_DROPS, X, seeds=list(SEEDS))
    theirs = [found[f"fdr{seed}"] <= 0.001 for seed in SEEDS]
    ours = [calls(X, rng=seed) for seed in SEEDS]
    of_r, own = (", ".join(str(each.sum()) for each in side) for side in (theirs, ours))
    report("cells of raw_mouse_brain, by seed", own, f"R: {of_r}")
    between, within = (
        np.mean([(one != other).sum() for one, other in pairs])
        for pairs in (product(ours, theirs), combinations(theirs, 2))
    )
    report("calls that differ from R's", f"{between:.1f}", f"between R's seeds: {within:.1f}")
    seconds, of_r = best_seconds(partial(calls, X)), min(found[f"time{s}"][0] for s in SEEDS)
    report("one thread", f"{seconds:.2f} s", f"{of_r / seconds:.0f} times as fast as R")


def report_false_cells(adata):
    """Empty droplets have the real totals up to 1,000, and some cells are thinned to 300 counts."""
    soup = scipy.sparse.csr_matrix(adata.var["soup_counts"].to_numpy())
    sizes = adata.uns["droplet_totals"].astype(int)
    small = adata.X[:N_THINNED]
    tallies = np.zeros(3, int)
    for seed in range(N_DRAWS):
        cells = thinned(small, 300 / small.sum(axis=1).A1, seed), adata.X[N_THINNED:]
        X = scipy.sparse.vstack([*cells, drawn_from(soup, sizes[sizes <= 1000], seed)], "csr")
        tallies += [each.sum() for each in np.split(calls(X), [N_THINNED, adata.n_obs])]
    report("false cells among the calls", f"{tallies[2] / tallies.sum():.4f}", "the FDR is 0.001")
    found = tallies[:2] / N_DRAWS / [N_THINNED, adata.n_obs - N_THINNED]
    report("cells found", f"{found[1]:.1%}", f"{found[0]:.1%} of the thinned ones")
    return X
