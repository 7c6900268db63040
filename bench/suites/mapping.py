"""How `project` with labels grows with the cells, and what the profiles add to a fit."""

import anndata
import numpy as np

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, peak_megabytes, report
from gpunorm.embeddings.profiles import Profiles
from gpunorm.matrix import as_counts

SIZES, N_FITTED, N_BATCHES = (15_000, 150_000), 50_000, 50


def grown(n_cells, seed):
    X, labels = grow(n_cells, seed)
    return anndata.AnnData(X, {"label": labels.astype(str)})


def run():
    profiles()
    small = projecting(SIZES[0], repeats=3)
    report(f"project with labels, {SIZES[0]:,} cells on each side", f"{small[0]:.2f} s", small[1])
    seconds, note = projecting(SIZES[1], repeats=1)
    note = f"{seconds / small[0]:.1f} times as long; {note}"
    report(f"project with labels, {SIZES[1]:,} cells on each side", f"{seconds:.2f} s", note)
    batch = np.arange(SIZES[1]) % N_BATCHES
    seconds, note = projecting(SIZES[1], repeats=1, batch=batch)
    report(f"the same, with {N_BATCHES} batches in the query", f"{seconds:.2f} s", note)


def profiles():
    adata = grown(N_FITTED, 0)
    whole = best_seconds(lambda: gn.pp.embed(adata, device="cpu"), repeats=3)
    fit, counts = gn.load_fit(adata), as_counts(adata.X, "cpu")
    seconds = best_seconds(lambda: Profiles.of(counts, fit.scores, "euclidean"), repeats=3)
    size = sum(np.asarray(each).nbytes for each in vars(fit.profiles).values())
    note = f"{seconds / (whole - seconds):.1%} of the rest of embed; {size / 1e6:.1f} MB"
    report(f"profiles of {N_FITTED:,} cells", f"{seconds:.3f} s", note)


def projecting(n_cells, repeats, **options):
    reference, query, times = grown(n_cells, 0), grown(n_cells, 1), []
    gn.pp.embed(reference, device="cpu")

    def call():
        gn.pp.project(query, reference, labels="label", device="cpu", **options)

    peak = peak_megabytes(lambda: times.append(best_seconds(call, repeats=repeats)))
    right = (query.obs["predicted_label"].astype(str) == query.obs["label"]).mean()
    return times[0], f"{right:.1%} right; {peak:.0f} MB beyond the input"
