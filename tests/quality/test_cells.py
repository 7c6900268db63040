import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import dirichlet_multinomial

from gpunorm import GpunormWarning, InputError
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from gpunorm.matrix.ambient.model import Ambient, good_turing
from gpunorm.quality.cells import call_cells
from tests.matrices import drawn_from, real_adata, small_counts, thinned, totals

CELLS = sp.csr_matrix(small_counts(n_cells=100, n_genes=300, depth=3)[0])
#: Small cells that are unlike the ambient RNA, and empty droplets of the same totals.
SMALL = thinned(CELLS[:20, ::-1], 150 / CELLS[:20].sum(axis=1).A1)
RAW = sp.vstack([CELLS, SMALL, drawn_from(CELLS, totals((3000, 20, 0.9)))], "csr")


def calls(X, device="cpu", **options):
    return call_cells(as_counts(X, device), **options)


def test_p_values_are_those_of_the_exact_distribution(device):
    shares, n = np.array([0.6, 0.3, 0.1]), 4000
    X, exact = [], []
    for total in 5, 20:
        all_ = [(a, b, total - a - b) for a in range(total + 1) for b in range(total + 1 - a)]
        chances = dirichlet_multinomial.pmf(all_, 7 * shares, total)
        X, exact = X + all_, exact + [chances[chances <= p * (1 + 1e-9)].sum() for p in chances]
    found = Ambient(shares, 7).p_values(sp.csr_matrix(X, dtype=float), device, n, 0)
    assert np.abs(found - exact).max() < 2 / np.sqrt(n)


def test_a_gpu_makes_the_same_draws_in_parts(gpu, monkeypatch):
    model, X = Ambient.of(RAW[120:], np.ones(300, bool)), RAW[100:400].astype(float)
    monkeypatch.setattr(gpu, "tile_bytes", lambda: 200_000)
    expected = model.p_values(X, CpuDevice(), 300, 1)
    assert len(set(expected)) > 50
    np.testing.assert_array_equal(model.p_values(X, gpu, 300, 1), expected)


def test_the_concentration_is_recovered():
    rng = np.random.default_rng(0)
    X = sp.csr_matrix(rng.multinomial(50, rng.dirichlet(np.full(100, 2.0), 2000)))
    assert Ambient.of(X, np.ones(100, bool)).concentration == pytest.approx(200, rel=0.1)


@pytest.mark.parametrize("counts", [[0, 1, 1, 1, 2, 2, 5, 90], [0, 0, 40], [3, 3], [1, 0], [9, 70]])
def test_every_gene_gets_a_share(counts):
    shares = good_turing(np.array(counts))
    assert (shares > 0).all()
    assert shares.sum() == pytest.approx(1)


def test_small_cells_are_told_from_empty_droplets_as_large():
    found, sums = calls(RAW), RAW.sum(axis=1).A1
    assert found.is_cell[100:120].all()
    assert found.is_cell[:100].mean() >= 0.95
    assert (sums[120:] > 100).sum() > 80
    assert found.is_cell[120:].sum() <= 1
    np.testing.assert_array_equal(np.isnan(found.fdr), sums <= 100)
    assert np.corrcoef(found.ambient[0], CELLS.sum(axis=0).A1)[0, 1] > 0.99


def test_samples_are_called_alone_in_any_order():
    parts = RAW, CELLS, RAW[:, ::-1], 0 * CELLS[:5]
    batch = np.repeat(list("abcd"), [each.shape[0] for each in parts])
    order = np.random.default_rng(0).permutation(len(batch))
    found = calls(sp.vstack(parts, "csr")[order], batch=batch[order])
    np.testing.assert_allclose(found.fdr[np.argsort(order)][batch == "a"], calls(RAW).fdr)
    assert found.samples["filtered"].tolist() == [False, True, False, True]
    assert found.samples["n_cells"][[1, 3]].tolist() == [100, 0]
    np.testing.assert_allclose(found.ambient[0], found.ambient[2, ::-1], rtol=1e-5)


@pytest.mark.parametrize("strays", [0, 5000])
def test_empty_droplets_above_100_counts(strays):
    cells = sp.csr_matrix(small_counts(n_cells=100, n_genes=300, depth=15)[0])
    empties = drawn_from(cells, totals((1500, 250, 0.2), (strays, 1, 0.3)))
    found = calls(sp.vstack([cells, empties], "csr"))
    assert found.is_cell[:100].mean() >= 0.95
    assert found.is_cell[100:].sum() <= 1


@pytest.mark.parametrize("n_genes", [33, 300])
def test_thirty_cells_of_one_type(n_genes):
    X = drawn_from(CELLS[:, :n_genes], totals((30, 2000, 0.3), (3000, 10, 0.7)))
    found = calls(X)
    assert found.is_cell[:30].sum() >= 24
    assert not found.is_cell[30:].any()
    assert calls(X[:30]).is_cell.all()


def test_a_sample_without_cells_is_pointed_out_and_can_be_tested():
    with pytest.warns(GpunormWarning, match="no cells stand apart.*ambient_total=100") as seen:
        assert calls(RAW[120:]).samples["filtered"].all()
    assert seen[0].filename == __file__
    assert not calls(RAW[120:], ambient_total=100).is_cell.any()
    found = calls(sp.vstack([RAW, RAW[120:]], "csr"), batch=np.arange(6120) >= 3120)
    assert found.samples["n_cells"].tolist() == [calls(RAW).is_cell.sum(), 0]


@pytest.mark.parametrize("options", [{"fdr": 0}, {"fdr": 5}, {"ambient_total": 0}, {"batch": [1]}])
def test_bad_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        calls(RAW, **options)


def test_a_real_raw_matrix_gets_the_results_of_r():
    found = calls(real_adata("raw_mouse_brain").X)
    assert 153 <= found.is_cell.sum() <= 163
    assert found.samples["concentration"][0] == pytest.approx(472.4956, rel=1e-4)
    assert found.samples["knee"][0] == pytest.approx(3331, rel=0.2)


@pytest.mark.parametrize("name", ["worm_neurons", "osmfish_cortex", "xenium_breast"])
def test_shallow_cells_are_all_kept(name):
    X = real_adata(name).X
    np.testing.assert_array_equal(calls(X).is_cell, X.getnnz(axis=1) > 0)
