"""Pooled size factors on the CPU: beside the release and scran, with batches, and their accuracy.

`python -m bench.suites.pooling [CELLS ...]` runs only the comparison with the release, without R.
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, peak_megabytes, report
from bench.r import run_r
from bench.release import RELEASE, in_new_process
from gpunorm.simulation import SCENARIOS, draw, estimation_error

SIZES = (20_000, 200_000)
N_BATCHES, N_ROUNDS = 500, 2
CASES = {
    "given": "pooled, given clusters",
    "automatic": "pooled, automatic clusters",
    "default": "the default",
    "batches": f"the default, {N_BATCHES} batches",
}
# Prints each case's CPU time, and leaves its factors in the folder.
TIMING = f"""
import sys, time
import numpy as np, scipy.sparse
import gpunorm as gn

folder, name = sys.argv[1:]
X, labels = scipy.sparse.load_npz(folder + "/X.npz"), np.load(folder + "/labels.npy")
batch = np.random.default_rng(0).integers({N_BATCHES}, size=len(labels))
options = [dict(method="pooled", clusters=labels), dict(method="pooled"), {{}}, dict(batch=batch)]
for case, given in zip({list(CASES)}, options):
    few = {{key: value if key == "method" else value[:5000] for key, value in given.items()}}
    gn.size_factors(X[:5000], device="cpu", **few)  # compiles
    times = []
    for _ in range(3 if len(labels) < 100_000 else 1):
        started = time.process_time()
        factors = gn.size_factors(X, device="cpu", **given)
        times.append(time.process_time() - started)
    np.save(f"{{folder}}/{{name}}-{{case}}.npy", factors)
    print(min(times))
"""
SCRAN = """
labels <- given("labels")
pooled <- scuttle::pooledSizeFactors
keep("seconds", system.time(factors <- pooled(counts, clusters = labels))[["elapsed"]])
keep("factors", factors)
"""
pooled = partial(gn.size_factors, method="pooled", device="cpu")


def run():
    for n_cells in SIZES:
        beside_release(n_cells)
    beside_scran()
    report_memory()
    for scenario in SCENARIOS:
        drawn = (draw(scenario, rng=seed) for seed in range(10))
        errors = [estimation_error(pooled(each.counts), each.size_factors) for each in drawn]
        note = f"mean of 10 seeds; worst {max(errors):.3f}"
        report(f"error with automatic clusters, {scenario}", f"{np.mean(errors):.3f}", note)


def beside_release(n_cells):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_cells(folder, n_cells)

        def seconds(release):
            lines = in_new_process(
                TIMING, folder, release, release=RELEASE if release else None, threads=1
            ).lines
            return [float(line) for line in lines]

        before, now = np.min([[seconds(True), seconds(False)] for _ in range(N_ROUNDS)], axis=0)
        for (case, words), old, new in zip(CASES.items(), before, now, strict=True):
            theirs, ours = (np.load(folder / f"{release}-{case}.npy") for release in (True, False))
            note = f"{old / new:.2f} times {RELEASE} ({old:.3f} s)"
            note += f"; factors within {np.abs(ours / theirs - 1).max():.0e}"
            report(f"{n_cells:,} cells, one thread: {words}", f"{new:.3f} s", note)
    note = f"{RELEASE}: {before[3] / before[2]:.2f}"
    report(f"  {N_BATCHES} batches over one", f"{now[3] / now[2]:.2f}", note)


def write_cells(folder, n_cells):
    X, labels = grow(n_cells)
    scipy.sparse.save_npz(folder / "X.npz", X, compressed=False)
    np.save(folder / "labels.npy", labels)


def beside_scran():
    X, labels = grow(SIZES[0])
    given = partial(pooled, X, clusters=labels)
    one, two = best_seconds(given), best_seconds(given, 2)
    report(f"{SIZES[0]:,} cells, given clusters, one thread", f"{one:.3f} s")
    report("  two threads", f"{two:.3f} s", f"{one / two:.2f} times one thread")
    if shutil.which("Rscript") is None:
        report("  scran", "not run", "Rscript is not installed")
        return
    scran = run_r(SCRAN, X, labels=labels)
    peer = scran["seconds"][0]
    report("  scran", f"{peer:.1f} s", f"{peer / one:.0f} times as long as one thread")
    report("  largest relative difference", f"{np.abs(given() / scran['factors'] - 1).max():.1e}")


def report_memory():
    X, _ = grow(SIZES[1])
    batch = np.random.default_rng(0).integers(N_BATCHES, size=X.shape[0])
    for case, given in ("default", None), ("batches", batch):
        peak = peak_megabytes(partial(gn.size_factors, X, batch=given, device="cpu"))
        report(f"{SIZES[1]:,} cells, {CASES[case]}", f"{peak:.0f} MB", "beyond the input")


if __name__ == "__main__":
    for size in sys.argv[1:] or SIZES:
        beside_release(int(size))
