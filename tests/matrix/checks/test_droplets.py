import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix import as_counts
from gpunorm.matrix.checks import droplets
from tests.matrices import (
    drawn_from,
    real_adata,
    real_counts,
    small_counts,
    thinned,
    totals,
    with_empty_droplets,
)

CELLS = sp.csr_matrix(small_counts(n_cells=150, n_genes=600, depth=3)[0])
UNFILTERED = with_empty_droplets(CELLS, 3000)


def alike(*groups):
    """Barcodes of a single profile, so that only their totals can tell."""
    return sp.csr_matrix(np.random.default_rng(0).multinomial(totals(*groups), [0.1] * 10))


def described(*parts, device="cpu"):
    return droplets.describe_empty_droplets(as_counts(sp.vstack(parts, "csr"), device))


def suggested(description):
    return int(description.split("--min-counts ")[1].split()[0])


@pytest.mark.parametrize("function", [gn.size_factors, gn.embed])
def test_defaults_refuse_and_the_remedy_works(function):
    with pytest.raises(gn.InputError, match=r"unfiltered.*gn\.pp\.qc.*--qc") as refusal:
        function(UNFILTERED, device="cpu")
    least = suggested(refusal.value.args[0])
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
    assert "unfiltered" in described(alike(*groups))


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
    assert described(alike(*groups)) is None


@pytest.mark.parametrize(
    "name", ["pbmc3k", "pbmc_facs", "worm_neurons", "osmfish_cortex", "islam2011"]
)
def test_real_cells_pass_by_their_totals_alone(name, monkeypatch):
    monkeypatch.delattr(droplets, "_is_ambient")
    assert described(real_counts(name)[0]) is None


@pytest.mark.parametrize(
    ("n_cells", "kept", "groups"),
    [
        (500, 1, [(90_000, 120, 0.25), (125_000, 1.5, 0.1)]),
        (2700, 1, [(30_000, 160, 0.25)]),
        (2700, 1, [(30_000, 220, 0.25)]),
        (2700, 0.68, [(38_000, 150, 0.25)]),
        (2700, 0.68, [(38_000, 150, 0.5)]),
    ],
    ids=["few cells", "160 counts", "220 counts", "nuclei", "nuclei without a valley"],
)
def test_the_threshold_parts_the_cells_from_much_ambient_rna(n_cells, kept, groups):
    cells = thinned(real_counts("pbmc3k")[0][:n_cells], kept)
    X = sp.vstack([cells, drawn_from(cells, totals(*groups))], "csr")
    passed = suggested(described(X)) <= X.sum(axis=1).A1
    assert passed[:n_cells].mean() >= 0.9
    assert passed[n_cells:].sum() <= 0.03 * n_cells
    assert described(X[passed]) is None


def test_cells_that_are_a_shoulder_of_the_empty_droplets_are_not_taken_for_those():
    rng = np.random.default_rng(0)
    profiles = rng.choice(rng.dirichlet(np.ones(100), 5), 1500)
    cells = sp.csr_matrix(rng.multinomial(totals((1500, 500, 0.8)), profiles))
    empties = drawn_from(cells, totals((21_000, 130, 0.45), (40_000, 1, 0.5)))
    assert 300 < suggested(described(cells, empties)) < 600


def test_joined_samples_have_their_own_ambient_rna():
    X, labels = real_counts("pbmc3k")
    ambient = (drawn_from(X[labels == label], totals((5000, 150, 0.25))) for label in (0, 1))
    assert "unfiltered" in described(X[:500], *ambient)


@pytest.mark.parametrize("kept", [0.2, 0.06, 0.02])
def test_a_majority_of_shallow_cells_passes(kept):
    X = real_counts("pbmc3k")[0]
    assert described(thinned(X, np.where(np.arange(X.shape[0]) % 5 < 3, kept, 1))) is None


def test_the_profiles_decide_on_every_device(fast_device):
    shallow = sp.vstack([thinned(CELLS, 100 / CELLS.sum(axis=1).mean(), n) for n in range(6)])
    empty = drawn_from(CELLS, shallow.sum(axis=1).A1)
    assert described(CELLS, shallow, device=fast_device) is None
    assert "unfiltered" in described(CELLS, empty, device=fast_device)


@pytest.mark.parametrize("least", [0, 10, 30, 50])
def test_real_empty_droplets_are_found_under_a_filter_that_leaves_them(least):
    X = real_adata("raw_mouse_brain").X
    assert 300 < suggested(described(X[least <= X.sum(axis=1).A1])) < 1500


def test_shallow_t_cells_pass_beside_deep_cells():
    adata = real_adata("pbmc4k_with_soup")
    t_cells = adata[adata.obs["label"] == adata.obs["label"].mode()[0]].X
    t_cells = sp.vstack([t_cells] * 9, "csr")[:2650]
    assert described(adata.X, thinned(t_cells, 120 / np.median(t_cells.sum(axis=1).A1))) is None


@pytest.mark.parametrize("function", [gn.size_factors, gn.embed])
def test_one_unfiltered_batch_is_named(function):
    X = sp.vstack([*[CELLS] * 4, with_empty_droplets(CELLS[:40], 500)], "csr")
    assert described(X) is None
    with pytest.raises(gn.InputError, match="The sample 'b' looks unfiltered: 500 barcodes"):
        function(X, batch=np.repeat(["a", "b"], [600, 540]), device="cpu")


def test_assuming_cells_lets_empty_droplets_in_but_not_log_values():
    X = with_empty_droplets(sp.csr_matrix(small_counts(60, 200, depth=2)[0]), 400)
    with pytest.raises(gn.InputError, match="assume_cells = True"):
        gn.size_factors(X)
    with gn.settings.override(assume_cells=True):
        assert gn.embed(X, 2).scores.shape == (460, 2)
        with pytest.raises(gn.InputError, match="looks already log"):
            gn.embed(X.astype(float).log1p(), 2)
