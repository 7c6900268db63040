"""What the CUDA path asks of a GPU, as counted by the emulator."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.embeddings.residuals import fit_null_model
from gpunorm.factors.pooling import _cuda as pooling_cuda
from gpunorm.factors.pooling.design import DEFAULT_POOL_SIZES, plan_arcs
from gpunorm.matrix import Rows, _cuda, as_counts
from gpunorm.matrix.row_ops import gene_totals, weighted_gene_sums
from gpunorm.stats.deviance import saturated_sums
from gpunorm.stats.pca.components import principal_axes
from tests.emulator import unavailable_reason
from tests.kernels.work import FEW, MANY, ROUTINES, X, work_of

pytestmark = pytest.mark.skipif(bool(unavailable_reason()), reason=str(unavailable_reason()))
H100_MULTIPROCESSORS = 132


@pytest.mark.parametrize("routine", ROUTINES)
def test_launches_and_waits_do_not_grow_with_the_groups(routine):
    few, many = work_of(routine, FEW)[0], work_of(routine, MANY)[0]
    assert min(few.values()) > 0
    assert many == few


def default_embedding(X, batch, device):
    genes = np.argsort(-gn.gene_deviance(X, batch=batch, device=device))[:20]
    gn.embed(X, 2, genes=genes, batch=batch, device=device)


@pytest.mark.parametrize("routine", [default_embedding, partial(gn.residual_pca, n_comps=2)])
def test_500_batches_take_at_most_half_as_many_calls_again_as_one(small_gpu, routine):
    counts, calls = sp.vstack([X] * 3, "csr"), []
    for n_batches in 1, 500:
        routine(counts, batch=np.arange(1080) % n_batches, device=(gpu := small_gpu(8 << 30)))
        work = gpu.xp.work
        calls.append(np.array([work.launches, work.operations, work.synchronizations]))
    assert (calls[1] <= 1.5 * calls[0]).all()


def test_the_covariance_waits_for_no_chunk(small_gpu):
    waits = []
    for most_cells in None, 50:
        counts = as_counts(X, gpu := small_gpu(8 << 30))
        view = fit_null_model(counts, family="poisson", kind="pearson", batch=np.arange(360) % 7)
        counts.source.most_cells, gpu.xp.work.synchronizations = most_cells, 0
        principal_axes(view, 2, np.random.default_rng(0))
        waits.append(gpu.xp.work.synchronizations)
    assert waits[0] == waits[1]


@pytest.mark.parametrize(("routine", "bytes_per_cell"), [("deviance", 28), ("log-normalize", 24)])
def test_little_is_copied_for_counts_on_the_gpu(routine, bytes_per_cell):
    assert work_of(routine, FEW)[1] <= bytes_per_cell * X.shape[0] + 32 * X.shape[1]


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

    _cuda.survey_rows(rows)  # for all that give each row a warp
    gene_totals(rows)
    weighted_gene_sums(rows, per_row, groups)
    saturated_sums(rows, per_row, groups[[0, -1]], binomial=True)
    medians = pooling_cuda.pool_medians(rows, per_row, rows[: len(groups) - 1], arcs, sizes)
    pooling_cuda.pool_excess(gpu, medians, arcs, sizes)
    assert grids.pop("number_genes")  # a few microseconds of work for each group
    assert {name: n for name, n in grids.items() if n < H100_MULTIPROCESSORS} == {}
