"""Our Harmony beside harmonypy, and the neighbour search beside scikit-learn's, on one thread."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.neighbors import NearestNeighbors

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, report
from gpunorm.device import CpuDevice
from gpunorm.embeddings.harmony import harmony
from gpunorm.stats.neighbours import nearest
from tests.embeddings.measures import batch_mixing

# A batch keeps a share of each gene's molecules, which is log-normal about this median.
MEDIAN_SHARE, SPREAD_OF_SHARES = 0.6, 0.4
N_NEIGHBOURS, N_CHECKED = 15, 2000


def run(n_cells=200_000, n_batches=20):
    X, labels, batches = grown_study(n_cells, n_batches)
    scores = gn.embed(X, device="cpu").scores
    del X
    report_harmony(scores, labels, batches)
    for n_known in n_cells // 20, n_cells // 2:
        report_search(f"{n_known:,} grown cells", scores[:n_known], scores[-n_known:])
    # Grown cells cluster about their parents, which suits an index. Clouds of noise do not.
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(12, 30)) * np.linspace(4, 0.2, 30)
    points = centres[rng.integers(12, size=n_cells)]
    points += rng.normal(size=points.shape) * np.linspace(1.5, 0.5, 30)
    report_search(f"{n_cells // 2:,} points in 12 clouds", *np.split(points, 2))


def grown_study(n_cells, n_batches):
    """Grown cells, of which each batch catches each gene with an efficiency of its own."""
    (X, labels), rng = grow(n_cells), np.random.default_rng(0)
    batches = rng.integers(n_batches, size=n_cells)
    shares = np.minimum(
        MEDIAN_SHARE * rng.lognormal(0, SPREAD_OF_SHARES, (n_batches, X.shape[1])), 1
    )
    for cell, batch in enumerate(batches):
        row = slice(*X.indptr[cell : cell + 2])
        X.data[row] = rng.binomial(X.data[row].astype(int), shares[batch, X.indices[row]])
    X.eliminate_zeros()
    return X, labels, batches


def report_harmony(scores, labels, batches):
    import harmonypy

    table, corrected = pd.DataFrame({"batch": pd.Categorical(batches.astype(str))}), {}

    def ours():
        corrected["ours"] = harmony(scores, batches, CpuDevice()).scores

    def theirs():
        result = harmonypy.run_harmony(scores, table, "batch", verbose=False, ncores=1)
        corrected["theirs"] = np.asarray(result.Z_corr)

    def quality(values):
        near = nearest(values, values[:1000], N_NEIGHBOURS + 1).indices[:, 1:]
        purity = (labels[near] == labels[:1000, None]).mean()
        return f"mixing {batch_mixing(values, batches):.3f}, purity {purity:.3f}"

    seconds, peer = best_seconds(ours, repeats=3), best_seconds(theirs, repeats=2)
    report(f"{len(scores):,} cells in {batches.max() + 1} batches", "", quality(scores))
    report("  harmonypy", f"{peer:.2f} s", quality(corrected["theirs"]))
    note = f"{quality(corrected['ours'])}; {peer / seconds:.0f} times as fast"
    report("  gpunorm", f"{seconds:.2f} s", note)


def report_search(what, known, queries):
    search, checked = partial(nearest, known, queries, N_NEIGHBOURS), queries[:N_CHECKED]
    exact = NearestNeighbors(n_neighbors=N_NEIGHBOURS, algorithm="brute").fit(known)
    seconds = best_seconds(search, repeats=2)
    peer = best_seconds(partial(exact.kneighbors, checked), repeats=2) * len(queries) / N_CHECKED
    found, truth = search().indices[:N_CHECKED], exact.kneighbors(checked)[1]
    recall = (found[:, :, None] == truth[:, None]).any(axis=2).mean()
    note = f"recall {recall:.4f}; scikit-learn {peer:.1f} s, scaled from {N_CHECKED:,} queries"
    report(f"neighbours of {what}, among as many", f"{seconds:.2f} s", note)
