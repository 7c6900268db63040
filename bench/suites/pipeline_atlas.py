"""A million cells from disk through QC, filters, genes, regression, scaling and PCA.

It needs 35 GB of room in the temporary folder. scanpy on Dask has no regression, and gets none.
It runs on 200,000 cells, since on a million it needs over 24 GB of memory.
"""

import tempfile
from pathlib import Path

from bench.measure import report
from bench.release import in_new_process
from bench.suites.atlas import CELLS_PER_BLOCK, write_grown

START = """
import sys, warnings
import anndata, h5py, numpy as np
from gpunorm.cli.stages import stage
warnings.simplefilter("ignore")
def run(pp, name, **options):
    with stage(name):
        getattr(pp, name)(adata, **options)
def filtered(pp):
    adata.var["mt"] = np.arange(adata.n_vars) % 1000 == 0
    run(pp, "calculate_qc_metrics", qc_vars=["mt"], inplace=True)
    run(pp, "filter_cells", min_genes=600)
    run(pp, "filter_genes", min_cells=adata.n_obs // 1000)
"""
OURS = """
from gpunorm import pp
adata = anndata.read_h5ad(sys.argv[1], backed="r")
filtered(pp)
run(pp, "highly_variable_genes", method="library", n_top_genes=2000)
run(pp, "log_pca", scale=True, max_value=10, regress_out=["total_counts", "pct_counts_mt"])
"""
SCANPY = """
from scanpy import pp
with h5py.File(sys.argv[1]) as file:
    adata = anndata.AnnData(**{name: anndata.io.read_elem(file[name]) for name in ("obs", "var")})
    adata.X = anndata.experimental.read_elem_lazy(file["X"], (10_000, -1))
filtered(pp)
run(pp, "normalize_total", target_sum=1e4)
run(pp, "log1p")
run(pp, "highly_variable_genes", n_top_genes=2000, subset=True)
run(pp, "scale", max_value=10)
run(pp, "pca", svd_solver="covariance_eigh")
with stage("computing the scores"):
    adata.obsm["X_pca"].compute()
"""


def run():
    beside_scanpy()
    measure(1_000_000, {"gpunorm": OURS})


def beside_scanpy(n_cells=200_000):
    ours, peer = measure(n_cells, {"gpunorm": OURS, "scanpy on Dask": SCANPY})
    report("scanpy on Dask against gpunorm", f"{peer / ours:.1f} times")


def measure(n_cells, scripts):
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.h5ad"), Path(folder, "large.h5ad")
        write_grown(small, CELLS_PER_BLOCK)
        write_grown(large, n_cells)
        times = []
        for name, script in scripts.items():
            in_new_process(START + script, small)  # compiles
            run = in_new_process(START + script, large)
            times.append(run.seconds)
            run.report(f"{name}, {n_cells:,} cells")
    return times
