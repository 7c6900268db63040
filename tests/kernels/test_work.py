"""What the CUDA path asks of a GPU, as counted by the emulator."""

from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.counts import Rows
from gpunorm.counts import _cuda as counts_cuda
from gpunorm.counts.gene_sums import gene_totals, weighted_gene_sums
from gpunorm.deviance.sums import saturated_sums
from gpunorm.pooling import _cuda as pooling_cuda
from gpunorm.pooling.arcs import plan_arcs
from gpunorm.pooling.design import DEFAULT_POOL_SIZES
from tests.matrices import small_counts

H100_MULTIPROCESSORS = 132
X = sp.csr_matrix(small_counts(n_cells=360, n_genes=40, depth=20)[0].astype(np.float32))
pooled = partial(gn.size_factors, pool_sizes=[2, 3], positive=False)

BY_GROUP = {
    "pooling, clusters": lambda X, labels, **on: pooled(X, clusters=labels, **on),
    "pooling, batches": lambda X, labels, **on: pooled(X, clusters=None, batch=labels, **on),
    "pooling, groups of one cluster": lambda X, labels, **on: pooled(
        X, clusters=None, max_cluster_size=np.sum(labels == 0), **on
    ),
    "deviance": lambda X, labels, **on: gn.gene_deviance(X, batch=labels, **on),
    "residuals": lambda X, labels, **on: gn.null_residuals(X, batch=labels, **on),
}


def work_of(gpu, function, *arguments):
    matrix = gpu.sparse.csr_matrix(X)
    before = asdict(gpu.xp.work)
    function(matrix, *arguments, device=gpu)
    return {name: count - before[name] for name, count in asdict(gpu.xp.work).items()}


@pytest.mark.parametrize("routine", BY_GROUP)
def test_launches_and_waits_do_not_grow_with_the_groups(small_gpu, routine):
    few, many = (
        work_of(small_gpu(1 << 30), BY_GROUP[routine], np.arange(X.shape[0]) % n_groups)
        for n_groups in (2, 20)
    )
    assert min(few.values()) > 0
    assert many == few


@pytest.mark.parametrize(
    ("routine", "bytes_per_cell"),
    [(gn.gene_deviance, 28), (partial(gn.log_normalize, size_factors=np.ones(360)), 24)],
)
def test_little_is_copied_for_counts_on_the_gpu(small_gpu, routine, bytes_per_cell):
    gpu = small_gpu(1 << 30)
    matrix = gpu.sparse.csr_matrix(X)
    uploaded = gpu.xp.transfers.to_device
    routine(matrix, device=gpu)
    copied = gpu.xp.transfers.to_host + gpu.xp.transfers.to_device - uploaded
    assert copied <= bytes_per_cell * X.shape[0] + 32 * X.shape[1]


@pytest.mark.parametrize("n_cells", [20_000, 1_000_000])
def test_the_grids_fill_an_h100(small_gpu, monkeypatch, n_cells):
    gpu, n_genes, n_kept, grids = small_gpu(78 << 30), 16_791, 2400, {}

    def record(file, kernel, *arguments, blocks, **options):
        grids[kernel] = min(grids.get(kernel, np.inf), np.prod(blocks))

    monkeypatch.setattr(gpu, "launch", record)
    n_rows = min(n_cells, gpu.chunk_bytes() // 8000)  # a chunk, at 1,000 non-zeros a cell
    empty, per_row = gpu.xp.zeros(0), gpu.xp.zeros(n_rows)
    rows = Rows(gpu, n_genes, empty, empty, per_row, per_row)
    groups = np.linspace(0, n_rows, n_rows // 3000 + 2).astype(np.int64)
    sizes = np.array(DEFAULT_POOL_SIZES)
    arcs = plan_arcs(groups, np.full(len(groups) - 1, n_kept), sizes)

    counts_cuda.survey_rows(rows)  # for all that give each row a warp
    gene_totals(rows)
    weighted_gene_sums(rows, per_row, groups)
    saturated_sums(rows, per_row, groups[[0, -1]], binomial=True)
    medians = pooling_cuda.pool_medians(rows, per_row, empty, empty, arcs, sizes)
    pooling_cuda.pool_excess(gpu, medians, arcs, sizes)
    assert len(grids) == 8
    assert {name: n for name, n in grids.items() if n < H100_MULTIPROCESSORS} == {}
