"""Ten million shallow cells in 1,000 batches through `gpunorm preprocess`, and a tenth of that.

It needs 30 GB of room in the temporary folder.
For fewer cells: `python -m bench.suites.ten_million 2000000`.
"""

import sys
import tempfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

from bench.grown import grow
from bench.measure import report
from bench.release import in_new_process

CELLS_PER_BATCH, N_NON_ZEROS, N_BLOCKS = 10_000, 200, 10
COMMAND = """
import sys
from gpunorm.cli import main
options = ["--batch", "batch", "--results-only", "--force", "--device", "cpu"]
assert main(["preprocess", sys.argv[1], "-o", *sys.argv[2:], *options]) == 0
"""


def run(n_cells=10_000_000):
    blocks, runs = [shallow_cells(seed) for seed in range(N_BLOCKS)], []
    with tempfile.TemporaryDirectory() as folder:
        counts, output = Path(folder, "counts.h5ad"), Path(folder, "out.h5ad")
        write_batches(counts, blocks, 6)
        in_new_process(COMMAND, counts, output, "--memory", "150MB")  # compiles
        for n_batches in n_cells // CELLS_PER_BATCH // 10, n_cells // CELLS_PER_BATCH:
            write_batches(counts, blocks, n_batches)
            runs.append(in_new_process(COMMAND, counts, output))
            runs[-1].report(f"{n_batches * CELLS_PER_BATCH:,} cells in {n_batches:,} batches")
    report("ten times the cells", f"{runs[1].seconds / runs[0].seconds:.1f} times", "the bar is 10")
    report("peak", f"{runs[1].peak_gigabytes:.2f} GB", "the bar is 5 GB for ten million")


def shallow_cells(seed):
    """Grown cells, whose molecules are thinned until they have about `N_NON_ZEROS` genes."""
    block, rng = grow(CELLS_PER_BATCH, seed)[0], np.random.default_rng(seed)
    shares = np.linspace(0.02, 0.5, 49)
    expected = np.array([(1 - (1 - share) ** block.data[::100]).mean() for share in shares])
    share = np.interp(N_NON_ZEROS * CELLS_PER_BATCH / block.nnz, expected, shares)
    block.data = rng.binomial(block.data.astype(int), share).astype(np.float32)
    block.eliminate_zeros()
    return block


def write_batches(path, blocks, n_batches):
    """Each batch is one of the blocks with one more count here and there, so no cell repeats."""
    rng, n_cells = np.random.default_rng(0), n_batches * CELLS_PER_BATCH
    chosen = [blocks[number % len(blocks)] for number in range(n_batches)]
    offsets = np.append(0, np.cumsum(np.concatenate([np.diff(each.indptr) for each in chosen])))
    with h5py.File(path, "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        X, shape = file.create_group("X"), (n_cells, blocks[0].shape[1])
        X.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
        X["indptr"] = offsets
        values = X.create_dataset("data", offsets[-1:], np.float32)
        genes = X.create_dataset("indices", offsets[-1:], np.int32)
        for start, block in zip(offsets[:-1:CELLS_PER_BATCH], chosen, strict=True):
            more = rng.integers(256, size=block.nnz, dtype=np.uint8) < 16
            values[start : start + block.nnz] = block.data + more
            genes[start : start + block.nnz] = block.indices
        batches = [f"batch{number:04}" for number in range(n_batches)]
        batch = pd.Categorical.from_codes(np.arange(n_cells) // CELLS_PER_BATCH, batches)
        cells = pd.Index([f"{number:016}-1" for number in range(n_cells)], object)
        anndata.io.write_elem(file, "obs", pd.DataFrame({"batch": batch}, cells))
        names = pd.Index([f"GENE{number}" for number in range(shape[1])], object)
        anndata.io.write_elem(file, "var", pd.DataFrame(index=names))


if __name__ == "__main__":
    run(*map(int, sys.argv[1:]))
