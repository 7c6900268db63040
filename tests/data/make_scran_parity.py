"""Makes scran_parity.npz: simulated counts, and what scuttle computes from them.

Run `python -m tests.data.make_scran_parity` with R and scuttle (Debian: r-bioc-scran) installed.
"""

from pathlib import Path

import numpy as np

from bench.r import run_r
from gpunorm.simulation import draw

CALLS = """
pooled <- function(...) scuttle::pooledSizeFactors(counts, positive = FALSE, ...)
labels <- given("labels")
keep("labels_raw", pooled(clusters = labels))
keep("no_clusters_raw", pooled())
keep("labels_paper_sizes", pooled(clusters = labels, sizes = c(20, 40, 60, 80, 100)))
keep("labels_min_mean_1", pooled(clusters = labels, min.mean = 1))
keep("labels_max_size_60", pooled(clusters = labels, max.cluster.size = 60))
keep("labels_reference_1", pooled(clusters = labels, ref.clust = "1"))
keep("labels_even_genes", pooled(clusters = labels, subset.row = seq(1, nrow(counts), 2)))
keep("labels_scaling_detected", pooled(clusters = labels, scaling = colSums(counts > 0)))
keep("scuttle_version", unlist(packageVersion("scuttle")))
"""

if __name__ == "__main__":
    simulation = draw("moderate", n_cells=320, n_genes=400, rng=2016)
    labels = simulation.populations
    results = run_r(CALLS, simulation.counts, labels=labels)
    counts = simulation.counts.toarray().astype(np.uint16)
    path = Path(__file__).with_name("scran_parity.npz")
    np.savez_compressed(path, counts=counts, labels=labels, **results)
