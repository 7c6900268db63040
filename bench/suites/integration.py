"""`integrate` beside `embed` on one thread, and a million cells in 500 batches from disk.

The last needs 9 GB of room in the temporary folder.
"""

import tempfile
from functools import partial
from pathlib import Path

import anndata
import numpy as np

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, report
from bench.release import in_new_process
from bench.suites.atlas import write_grown

ROUNDS = 2
ON_DISK = """
import sys
import anndata
import numpy as np
import gpunorm as gn
adata = anndata.read_h5ad(sys.argv[1], backed="r")
adata.obs["batch"] = np.random.default_rng(0).integers(500, size=adata.n_obs)
gn.pp.integrate(adata, "batch", device="cpu")
assert np.isfinite(adata.obsm["X_integrated"]).all()
"""


def run():
    beside_embed(50_000, [2, 20, 500])
    beside_embed(200_000, [20, 500])
    with tempfile.TemporaryDirectory() as folder:
        from_disk(Path(folder) / "counts.h5ad")


def beside_embed(n_cells, numbers_of_batches):
    adata, rng = anndata.AnnData(grow(n_cells)[0]), np.random.default_rng(0)
    calls = [partial(gn.pp.embed, adata, device="cpu")]
    for number in numbers_of_batches:
        batch = rng.integers(number, size=n_cells)
        calls.append(partial(gn.pp.integrate, adata, batch, device="cpu"))
    rounds = [[best_seconds(call, repeats=1) for call in calls] for _ in range(ROUNDS)]
    plain, *others = np.min(rounds, axis=0)
    report(f"embed, {n_cells:,} cells", f"{plain:.2f} s")
    for number, seconds in zip(numbers_of_batches, others, strict=True):
        note = f"{seconds / plain:.2f} times embed (bar: 2.5)"
        report(f"  integrate, {number} batches", f"{seconds:.2f} s", note)


def from_disk(path, n_cells=1_000_000):
    write_grown(path, n_cells)
    what = f"integrate from disk, {n_cells:,} cells in 500 batches"
    in_new_process(ON_DISK, path).report(what, "bar: 3 GB")
