import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix.droplets import describe_empty_droplets
from tests.matrices import real_counts, small_counts, with_empty_droplets

CELLS = sp.csr_matrix(small_counts(n_cells=150, n_genes=600, depth=3)[0])
UNFILTERED = with_empty_droplets(CELLS, 3000)


def totals(*groups):
    """Each group is its number of barcodes, their median total, and the spread of its log."""
    rng = np.random.default_rng(0)
    return np.concatenate([rng.poisson(rng.lognormal(np.log(m), s, n)) for n, m, s in groups])


@pytest.mark.parametrize("function", [gn.size_factors, gn.embed])
def test_defaults_refuse_and_the_remedy_works(function):
    with pytest.raises(gn.InputError, match=r"unfiltered.*--min-counts (\d+)") as refusal:
        function(UNFILTERED, device="cpu")
    least = int(refusal.value.args[0].split("--min-counts ")[1].split()[0])
    kept = least <= UNFILTERED.sum(axis=1).A1
    assert 145 <= kept.sum() == kept[:150].sum()
    function(UNFILTERED[kept], device="cpu")


@pytest.mark.parametrize("method", ["pooled", "library"])
def test_a_named_method_warns_and_gives_its_answer(method):
    with pytest.warns(gn.GpunormWarning, match="unfiltered"):
        factors = gn.size_factors(UNFILTERED, method=method, device="cpu")
    assert (factors > 0).all()
    assert factors.mean() == pytest.approx(1)


@pytest.mark.parametrize(
    "groups",
    [
        [(5000, 4000, 0.5), (80_000, 60, 0.3), (600_000, 1, 0.5)],
        [(800, 900, 0.7), (60_000, 15, 0.5)],
        [(3000, 20_000, 0.6), (50_000, 150, 0.3)],
        [(3000, 3000, 0.5), (4000, 40, 0.3)],
    ],
    ids=["raw matrix", "nuclei", "much ambient RNA", "loosely filtered"],
)
def test_what_is_unfiltered(groups):
    assert "unfiltered" in describe_empty_droplets(totals(*groups))


@pytest.mark.parametrize(
    "groups",
    [
        [(500_000, 8, 0.8)],
        [(50_000, 60, 1.2)],
        [(200_000, 150, 0.6), (100_000, 5, 0.5)],
        [(4000, 300, 0.4), (500, 500_000, 0.5)],
        [(3000, 3000, 0.5), (1000, 20, 0.5)],
        [(20_000, 5, 0.5), (3, 5000, 0.1)],
        [(20_000, 20, 1.7)],
    ],
    ids=[
        "bins",
        "beads",
        "bins beside the tissue",
        "two protocols",
        "some debris",
        "outliers",
        "tail",
    ],
)
def test_what_is_not(groups):
    assert describe_empty_droplets(totals(*groups)) is None


@pytest.mark.parametrize("name", ["worm_neurons", "osmfish_cortex", "islam2011"])
def test_real_cells_pass(name):
    assert describe_empty_droplets(real_counts(name)[0].sum(axis=1).A1) is None
