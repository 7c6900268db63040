"""`method="auto"` on shallow and on few cells, and pooling among empty droplets."""

import warnings
from collections import Counter
from functools import partial

import numpy as np

import gpunorm as gn
from bench.grown import grow, seed_cells
from bench.measure import best_seconds, report
from gpunorm.factors.pooling.auto import automatic_size_factors
from gpunorm.matrix import as_counts
from gpunorm.simulation import estimation_error
from tests.matrices import SHARED, real_counts, thinned, with_empty_droplets

DEEP = "mixology_celseq2", "mixology_rnamix_celseq2", "pbmc3k", "pbmc_facs", "zeisel_subset"
OTHERS = "islam2011", "worm_neurons", "osmfish_cortex"
N_DRAWS = 5

factors = partial(gn.size_factors, device="cpu")


def automatic(X):
    return automatic_size_factors(as_counts(X, "cpu"))


def run():
    warnings.simplefilter("ignore")
    if SHARED.exists():
        for name in DEEP + OTHERS:
            result = automatic(X := real_counts(name)[0])
            same = np.array_equal(result.size_factors, factors(X, method=result.method))
            report(
                name, result.method, f"{'the same bits' if same else 'DIFFERS'}; {result.reason}"
            )
        print("Errors of auto, pooled and library, against the pooled factors of far more data.")
        for name in DEEP:
            report_less_data(name, real_counts(name)[0])
    X, _ = grow(20_000)
    ours, pooled = (best_seconds(partial(factors, X, method=m)) for m in ("auto", "pooled"))
    report("20,000 cells, one thread", f"{ours:.3f} s", f"{ours / pooled:.2f} times pooled")
    report_droplets()


def report_less_data(name, X):
    for depth in 100, 250, 500:
        parts = [thinned(X, depth / np.median(X.sum(axis=1).A1), seed) for seed in range(N_DRAWS)]
        trials = [(part, factors(X - part, method="pooled")) for part in parts]
        report_errors(f"{name}, {depth} counts a cell", trials)
    truth, rng = factors(X, method="pooled"), np.random.default_rng(0)
    for n_cells in 22, 25, 40, 60, 100:
        draws = (rng.choice(len(truth), n_cells, replace=False) for _ in range(N_DRAWS))
        report_errors(f"{name}, {n_cells} cells", [(X[cells], truth[cells]) for cells in draws])


def report_errors(what, trials):
    errors, choices = [], Counter()
    for X, truth in trials:
        used, result = (X.getnnz(axis=1) > 0) & (truth > 0), automatic(X)
        found = result.size_factors, factors(X, method="pooled"), factors(X, method="library")
        errors.append([estimation_error(each[used], truth[used]) for each in found])
        choices[result.method] += 1
    worst = max(ours - library for ours, _, library in errors)
    means = "  ".join(f"{error:.3f}" for error in np.mean(errors, axis=0))
    report(what, means, f"at worst {worst:+.3f} from library; {', '.join(choices)}")


def report_droplets():
    cells, times = seed_cells()[0], []
    for n_barcodes in 10_000, 100_000, 1_000_000:
        X = with_empty_droplets(cells, n_barcodes - cells.shape[0])
        times.append(best_seconds(partial(factors, X, method="pooled"), repeats=2))
        note = f"{times[-1] / times[-2]:.1f} times a tenth of them" if len(times) > 1 else ""
        report(f"pooled, {n_barcodes:,} barcodes, one thread", f"{times[-1]:.2f} s", note)
