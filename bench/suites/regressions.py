"""The time and the result of each step, beside those of the last release.

Both take turns in processes of their own, and each step's shortest time counts.
"""

import tempfile
from pathlib import Path

import anndata
import numpy as np

from bench.grown import grow
from bench.measure import report
from bench.release import RELEASE, in_new_process
from bench.suites.atlas import ON_DISK, read_into_cache, write_grown

N_CELLS, N_ON_DISK, N_ROUNDS = 30_000, 200_000, 3
STEPS = """
import sys, time, warnings
import anndata, numpy as np
import gpunorm as gn
warnings.simplefilter("ignore")
counts, pp, results = anndata.read_h5ad(sys.argv[1]), gn.pp, {}
pp.highly_deviant_genes(counts, device="cpu")
logs = counts.copy()
pp.normalize_total(logs, device="cpu")
pp.log1p(logs, device="cpu")
reference, few = counts[:5000].copy(), counts[:2000].copy()
pp.embed(reference, device="cpu")

def timed(name, function, adata, result, *arguments, **options):
    times = []
    while sum(times) < 0.7 and len(times) < 5:
        work, started = adata.copy(), time.perf_counter()
        function(work, *arguments, device="cpu", **options)
        times.append(time.perf_counter() - started)
    print(name, min(times), sep="\\t")
    slot, _, key = result.partition("/")
    found = getattr(work, slot)[key] if key else work.X
    results[name] = np.asarray(found.sum(axis=1) if slot in ("X", "layers") else found, float)

for method in "auto", "refined", "library", "deseq":
    timed(f"size_factors, {method}", pp.size_factors, counts, "obs/size_factors", method=method)
timed("size_factors, given clusters", pp.size_factors, counts, "obs/size_factors", clusters="label")
timed("size_factors, tmm", pp.size_factors, reference, "obs/size_factors", method="tmm")
timed("normalize, library", pp.normalize, counts, "layers/normalized", method="library")
timed("normalize, linnorm", pp.normalize, few, "layers/normalized", method="linnorm")
timed("highly_deviant_genes", pp.highly_deviant_genes, counts, "var/binomial_deviance")
timed("model_gene_variance", pp.model_gene_variance, counts, "var/highly_variable")
for step in pp.embed, pp.residual_pca, pp.log_pca, pp.sctransform:
    timed(step.__name__, step, counts, "obsm/X_pca")
timed("glm_pca", pp.glm_pca, reference, "obsm/X_glmpca", 10)
timed("project", pp.project, counts, "obsm/X_pca", reference, labels="label")
timed("calculate_qc_metrics", pp.calculate_qc_metrics, counts, "obs/total_counts", inplace=True)
timed("filter_cells", pp.filter_cells, counts, "X", min_genes=550)
timed("filter_genes", pp.filter_genes, counts, "X", min_cells=30)
timed("normalize_total", pp.normalize_total, counts, "X")
timed("highly_variable_genes", pp.highly_variable_genes, logs, "var/dispersions_norm")
timed("scale", pp.scale, logs[:, :2000].copy(), "X", max_value=10)
timed("pca", pp.pca, logs, "obsm/X_pca")
np.savez(sys.argv[2], **results)
"""


def run():
    with tempfile.TemporaryDirectory() as folder:
        functions(Path(folder))
        commands(Path(folder))


def functions(folder):
    X, labels = grow(N_CELLS)
    adata = anndata.AnnData(X, {"label": labels.astype(str)})
    adata.write_h5ad(counts := folder / "counts.h5ad")
    times = {RELEASE: {}, None: {}}
    for release in list(times) * (N_ROUNDS + 1):  # the first round compiles
        run = in_new_process(STEPS, counts, folder / f"{release}.npz", release=release, threads=1)
        for name, seconds in (line.split("\t") for line in run.lines):
            times[release].setdefault(name, []).append(float(seconds))
    with np.load(folder / f"{RELEASE}.npz") as old, np.load(folder / "None.npz") as new:
        for name in old:
            difference = np.nanmax(np.abs(new[name] - old[name])) / np.nanmax(np.abs(old[name]))
            note = f"results differ by {difference:.0e} of the largest"
            report_ratio(name, times[None][name], times[RELEASE][name], note)


def commands(folder):
    write_grown(large := folder / "large.h5ad", N_ON_DISK)
    anndata.read_h5ad(folder / "counts.h5ad")[:3000].copy().write_h5ad(small := folder / "s.h5ad")
    for name, counts, *options in (
        ("preprocess, 3,000 cells", small),
        (f"preprocess, {N_ON_DISK:,} cells", large),
        (f"preprocess --results-only, {N_ON_DISK:,} cells", large, "--results-only"),
    ):
        times = {RELEASE: [], None: []}
        for release in list(times) * N_ROUNDS:
            (output := folder / "out.h5ad").unlink(missing_ok=True)
            read_into_cache(counts)
            times[release].append(
                in_new_process(ON_DISK, counts, output, *options, release=release)
            )
        old, new = ([run.seconds for run in runs] for runs in times.values())
        report_ratio(name, new, old)


def report_ratio(name, new, old, *notes):
    ratio = f"{min(new) / min(old):.2f} times as long as in {RELEASE}"
    report(name, f"{min(new):.3f} s", "; ".join([ratio, *notes]))
