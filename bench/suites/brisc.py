"""From an h5ad to 50 components, beside brisc, on one thread and on two.

Both read the file, drop cells with few genes, and choose 2,000 genes among those seen in three
cells. brisc takes the steps of its manual, and normalizes in place, which is faster.
"""

import tempfile
import time
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from anndata import AnnData

import gpunorm as gn
from bench.grown import grow
from bench.measure import report, threads

N_CELLS, N_COMPS, LEAST_GENES, LEAST_CELLS = 200_000, 50, 200, 3


def filtered(path):
    adata = gn.read(path)
    yield "read"
    gn.pp.filter_cells(adata, min_genes=LEAST_GENES)
    gn.pp.filter_genes(adata, min_cells=LEAST_CELLS)
    yield "filter"
    return adata


def classic(path, n_threads):
    adata = yield from filtered(path)
    gn.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=2000)
    yield "genes"
    gn.pp.log_pca(adata, N_COMPS, scale=True)
    yield "PCA"


def default(path, n_threads):
    adata = yield from filtered(path)
    gn.pp.normalize(adata)
    yield "normalize"
    gn.pp.embed(adata, N_COMPS)
    yield "embed"


def with_brisc(path, n_threads):
    from brisc import SingleCell

    cells = SingleCell(path, num_threads=n_threads)
    yield "read"
    other_limits = {"max_mito_fraction": None, "nonzero_MALAT1": False}
    cells = cells.qc(min_genes=LEAST_GENES, allow_float=True, **other_limits)
    yield "filter"
    cells = cells.hvg(min_cells=LEAST_CELLS)
    yield "genes"
    cells = cells.normalize(inplace=True)
    yield "normalize"
    cells.pca(num_PCs=N_COMPS)
    yield "PCA"


def seconds_by_step(job, path, n_threads):
    seconds, started = {}, time.perf_counter()
    with threads(n_threads):
        for step in job(path, n_threads):
            seconds[step] = time.perf_counter() - started
            started += seconds[step]
    return seconds


def run():
    if not find_spec("brisc"):
        print("brisc is not installed.")
        return
    warnings.simplefilter("ignore")
    print(f"{N_CELLS:,} cells, beside brisc {version('brisc')}; the best of three runs")
    jobs = {"brisc": with_brisc, "scaled log_pca": classic, "normalize and embed": default}
    with tempfile.TemporaryDirectory() as folder:
        AnnData(grow(N_CELLS)[0]).write_h5ad(path := Path(folder, "counts.h5ad"))
        for n_threads in 1, 2:
            totals = {}
            for name, job in jobs.items():  # the first run may compile
                runs = [seconds_by_step(job, path, n_threads) for _ in range(3)]
                best = min(runs, key=lambda steps: sum(steps.values()))
                totals[name] = sum(best.values())
                note = ", ".join(f"{step} {seconds:.2f}" for step, seconds in best.items())
                if job is not with_brisc:
                    note += f"; {totals['brisc'] / totals[name]:.1f} times as fast"
                what = f"{name}, {n_threads} thread{'s' * (n_threads > 1)}"
                report(what, f"{totals[name]:.2f} s", note)
