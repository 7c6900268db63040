"""Many samples: `gpunorm preprocess` on Cell Ranger h5 files, and on one h5ad of the same cells.

The files are also run with `--qc`. It needs 30 GB of room in the temporary folder. Where
`GPUNORM_BENCH_INPUTS` names a folder, the inputs are made there once, and kept for later runs.
For fewer samples: `python -m bench.suites.study 20`.
"""

import os
import sys
import tempfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

from bench.grown import grow, seed_cells
from bench.measure import report
from bench.release import RELEASE, in_new_process
from bench.suites.atlas import report_difference

CELLS_PER_SAMPLE = 5000
COMPRESSED = {"compression": "gzip", "compression_opts": 4}
COMMAND = """
import sys
from gpunorm.cli import main
options = ["--batch", "sample", "--device", "cpu", *sys.argv[3:]]
assert main(["preprocess", sys.argv[1], "-o", sys.argv[2], *options]) == 0
"""


def run(n_samples=200):
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), 2)  # compiles
    with tempfile.TemporaryDirectory() as folder:
        runs = measure(Path(folder), n_samples, reports=True)
    (one, _, expected), (many, peak, found), (with_qc, peak_with_qc, _), *before = runs
    for name, now, then in zip(("one file", "many files"), (one, many), before, strict=True):
        report(f"{name}, against release {RELEASE}", f"{then[0] / now:.2f} times as fast")
    report("many files against one", f"{many / one:.2f} times", "the bar is 1.5")
    report("peak for many files", f"{peak:.2f} GB", "the bar is 2.5 GB")
    report("with --qc against without", f"{with_qc / many:.2f} times", "the bar is 2")
    report("peak with --qc", f"{peak_with_qc:.2f} GB", "the bar is 2.5 GB")
    for name in found:
        report_difference(name, found[name], expected[name])


def measure(folder, n_samples, reports=False):
    inputs = Path(os.environ.get("GPUNORM_BENCH_INPUTS", folder)).absolute() / f"study{n_samples}"
    if not inputs.exists():
        inputs.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=inputs.parent))
        write_study(partial / "samples", partial / "joined.h5ad", n_samples)
        partial.rename(inputs)
    samples, joined, output = inputs / "samples", inputs / "joined.h5ad", folder / "out.h5ad"
    runs = []
    for name, release, path, *options in (
        (f"{n_samples * CELLS_PER_SAMPLE:,} cells in one compressed h5ad", None, joined),
        (f"the same as {n_samples} Cell Ranger h5 files", None, samples),
        ("those files with --qc", None, samples, "--qc"),
        (f"the h5ad, release {RELEASE}", RELEASE, joined),
        (f"the files, release {RELEASE}", RELEASE, samples),
    ):
        run = in_new_process(COMMAND, path, output, *options, release=release)
        if reports:
            run.report(name)
        with h5py.File(output) as file:
            names = "obs/size_factors", "obsm/X_pca"
            runs.append(
                (run.seconds, run.peak_gigabytes, {name: np.abs(file[name]) for name in names})
            )
        output.unlink()
    return runs


def write_study(samples, joined, n_samples):
    """The genes' names are not in order, as in real files, so joining has to move every count."""
    samples.mkdir()
    origin, rng = seed_cells()[:2], np.random.default_rng(0)
    numbers = rng.permutation(origin[0].shape[1])
    genes, ids = [f"GENE{n}" for n in numbers], [f"ENSG{n:011}" for n in numbers]
    for gene in np.argsort(-origin[0].sum(axis=0).A1)[40:53]:  # with about 7% of the counts
        genes[gene] = f"MT-{genes[gene]}"
    names, barcodes = [f"sample{n:03}" for n in range(n_samples)], []
    with h5py.File(joined, "w") as file:
        for seed, name in enumerate(names):
            block, _ = grow(CELLS_PER_SAMPLE, seed, origin)
            letters = rng.choice(list("ACGT"), (CELLS_PER_SAMPLE, 16))
            barcodes += (own := ["".join(row) + "-1" for row in letters])
            write_cellranger(samples / f"{name}.h5", block, own, genes, ids)
            if seed == 0:
                anndata.io.write_elem(file, "X", block, dataset_kwargs=COMPRESSED)
            else:
                anndata.io.sparse_dataset(file["X"]).append(block)
        sample = pd.Categorical(np.repeat(names, CELLS_PER_SAMPLE))
        anndata.io.write_elem(
            file, "obs", pd.DataFrame({"sample": sample}, pd.Index(barcodes, object))
        )
        anndata.io.write_elem(file, "var", pd.DataFrame(index=pd.Index(genes, object)))
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})


def write_cellranger(path, block, barcodes, genes, ids):
    """With Cell Ranger's types, chunks and compression."""
    numbers = {"data": np.int32, "indices": np.int64, "indptr": np.int64}
    texts = {"barcodes": barcodes, "features/name": genes, "features/id": ids}
    texts |= {"features/feature_type": ["Gene Expression"] * len(genes)}
    texts |= {"features/genome": ["GRCh38"] * len(genes)}
    layout = {"chunks": (80_000,), "maxshape": (None,), "shuffle": True, **COMPRESSED}
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix")
        group["shape"] = np.array(block.shape[::-1], np.int32)
        for name, dtype in numbers.items():
            group.create_dataset(name, data=getattr(block, name).astype(dtype), **layout)
        for name, values in texts.items():
            group.create_dataset(name, data=np.array(values, "S"), **COMPRESSED)


if __name__ == "__main__":
    run(*map(int, sys.argv[1:]))
