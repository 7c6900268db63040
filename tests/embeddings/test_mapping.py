"""Labels across protocols, and the cells that a reference lacks."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.embeddings import profiles
from gpunorm.embeddings.store import sealed
from gpunorm.matrix import as_counts
from gpunorm.matrix.scaling import stored
from tests.matrices import real_adata

anndata = pytest.importorskip("anndata")
from tests.annotated import in_storage  # noqa: E402

N_GENES = 400
BASE = np.random.default_rng(0).lognormal(0, 1, N_GENES)
#: Each type's markers, and by how much it raises them. "near" is hard to tell from "a".
MARKERS = {"a": (0, 20, 8), "b": (20, 40, 8), "c": (40, 60, 8), "new": (60, 80, 30)}
MARKERS["near"] = 80, 110, 2
#: Another protocol, which happens to catch the markers of "near" well.
PROTOCOL = np.random.default_rng(1).lognormal(0, 0.5, N_GENES)
PROTOCOL[80:110] *= 2


def cells(seed, factors=1, **numbers):
    rng, labels = np.random.default_rng(seed), np.repeat(list(numbers), list(numbers.values()))
    levels = np.tile(BASE * factors, (len(labels), 1))
    for label in numbers:
        for first, end, fold in [MARKERS[label]] + [MARKERS["a"]] * (label == "near"):
            levels[labels == label, first:end] *= fold
    X = rng.poisson(levels * rng.lognormal(0, 0.3, (len(labels), 1)))
    return anndata.AnnData(sp.csr_matrix(X.astype(np.int32)), {"label": labels})


@cache
def _reference(name):
    adata = cells(0, a=90, near=90, b=90, c=90)
    getattr(gn.pp, name)(adata, n_comps=4, device="cpu")
    return adata


def reference(name="embed"):
    return _reference(name).copy()


def called(query, against=None, device="cpu", **options):
    against = reference() if against is None else against
    gn.pp.project(query, against, labels="label", device=device, **options)
    return query.obs["predicted_label"].astype(object).to_numpy()


def expected(query):
    return np.where(query.obs["label"] == "new", "unknown", query.obs["label"])


def test_an_absent_type_is_unknown_in_each_batchs_protocol(fast_device):
    parts = [cells(1, factors, b=40, c=40, new=20) for factors in (1, PROTOCOL)]
    query = anndata.concat(parts, label="run", index_unique="_")[::-1].copy()
    labels, is_new = called(query, device=fast_device, batch="run"), query.obs["label"] == "new"
    assert (labels == expected(query)).all()
    assert query.obs["novelty"][is_new].min() > 0.5 > query.obs["novelty"][~is_new].max()
    assert (query.obs["predicted_label_confidence"][is_new] == 0).all()
    assert "unknown" not in called(query, batch="run", max_novelty=1)


@pytest.mark.parametrize("name", ["embed", "log_pca", "residual_pca", "glm_pca", "sctransform"])
def test_labels_allow_for_the_protocol_and_scores_do_not(name):
    query, against = cells(1, PROTOCOL, a=60, near=60, b=60, c=60), reference(name)
    assert (called(query, against) == expected(query)).mean() > 0.95
    (scores,) = query.obsm.values()
    plain = gn.load_fit(against).transform(query.X, device="cpu")
    np.testing.assert_allclose(scores, plain, atol=1e-4 * np.abs(plain).max())
    # The plain scores' neighbours take most cells of "a" for "near".
    (stored,) = against.uns["gpunorm"]["models"].values()
    del stored["profiles"]
    stored |= sealed(stored)
    assert (called(query, against)[:60] == "a").mean() < 0.5


def test_an_integration_corrects_each_batch(fast_device):
    others = np.random.default_rng(2).lognormal(0, [[0.1], [0.1], [0.5]], (3, N_GENES))
    parts = [cells(seed, others[seed], a=60, near=60, b=60, c=60) for seed in (0, 1)]
    against = anndata.concat(parts, label="run", index_unique="_")
    gn.pp.integrate(against, "run", n_comps=4, device="cpu")
    parts = {
        "x": cells(2, PROTOCOL, a=40, near=40, b=40, new=20),
        "y": cells(3, others[2] / PROTOCOL, b=40, c=40),
    }
    query = anndata.concat(parts, label="run", index_unique="_")
    labels = called(query, against, fast_device)
    assert list(labels == "unknown") == list(query.obs["label"] == "new")
    assert (labels == expected(query)).mean() > 0.95

    def offsets(scores):
        """Of each batch's known types from the reference's, over the spread within those."""
        for run, label in ("x", "a"), ("x", "b"), ("y", "b"), ("y", "c"):
            known = against.obsm["X_integrated"][against.obs["label"] == label]
            own = scores[(query.obs["run"] == run) & (query.obs["label"] == label)]
            offset = np.linalg.norm(own.mean(axis=0) - known.mean(axis=0))
            yield offset / np.sqrt(known.var(axis=0).sum())

    scores, fit = query.obsm.pop("X_integrated"), gn.load_fit(against)
    assert max(offsets(scores)) < 0.5
    assert max(offsets(gn.Embedding.transform(fit, query.X, device="cpu"))) > 1
    gn.pp.project(query, fit, max_novelty=None, device="cpu")
    assert max(offsets(query.obsm["X_integrated"])) < 0.5


@pytest.mark.parametrize(("label", "factors"), [("a", 1), ("near", 1), ("b", PROTOCOL), ("new", 1)])
def test_a_query_of_one_type(label, factors):
    query = cells(2, factors, **{label: 80})
    assert (called(query) == expected(query)).mean() > 0.95


def test_reads_are_judged_as_the_molecules_that_they_stand_for():
    against, rng = cells(0, 0.3, a=60, b=60, c=60), np.random.default_rng(0)
    against.X.data = rng.gamma(against.X.data, 50).round().astype(np.int32)
    gn.pp.embed(against, 4, device="cpu")
    assert 50 < gn.load_fit(against).profiles.counts_per_molecule < 150
    query = cells(1, 3, a=40, b=40, new=40)
    assert (called(query, against) == expected(query)).all()


def test_genes_that_all_types_gain_are_no_new_type():
    factors = np.where(np.arange(N_GENES) >= 390, 30, 1)
    query = cells(3, factors, a=50, b=50, c=50)
    assert (called(query) == expected(query)).mean() > 0.97


@pytest.mark.parametrize("raised", [np.s_[0, 300:305], np.s_[:30, 300]], ids=["cell", "gene"])
def test_one_cell_or_one_gene_makes_no_type(raised):
    X = (query := cells(3, a=50, b=50)).X.toarray()
    X[raised] += 300
    query.X = sp.csr_matrix(X)
    assert "unknown" not in called(query)


def test_the_profiles_follow_the_cells_that_the_reference_keeps():
    query, whole = cells(4, b=40, c=40, near=40), reference()
    called(query, whole)
    novelty = query.obs["novelty"].copy()
    called(query, whole[::-1].copy())
    np.testing.assert_allclose(query.obs["novelty"], novelty, atol=1e-6)
    assert (called(query, whole[::4].copy()) == expected(query)).mean() > 0.97

    unlabelled = whole.copy()
    unlabelled.obs["label"] = whole.obs["label"].where(whole.obs["label"] != "c")
    for against in whole[whole.obs["label"] != "c"].copy(), unlabelled:
        assert list(called(query, against)[:80]) == ["b"] * 40 + ["unknown"] * 40


def test_stray_cells_do_not_vouch_for_their_type_but_a_rare_label_does():
    against, query = cells(0, a=400, b=100, new=12), cells(5, a=40, b=40, new=40)
    gn.pp.embed(against, 4, device="cpu")
    assert (called(query, against) == query.obs["label"]).all()
    against.obs["label"] = against.obs["label"].replace("new", "a")
    assert (called(query, against) == expected(query)).all()


def test_a_rare_type_of_a_large_reference_gets_a_profile():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(200_000, 10)).astype(np.float32)
    scores[:, 0] *= 0.1
    scores[:100, 0] += 40
    clusters = profiles.small_clusters(scores, 1.0, 30, rng)[1]
    assert clusters.max() < profiles.MOST_CLUSTERS
    assert np.isin(clusters, clusters[:100]).sum() < 150


@pytest.mark.parametrize(
    ("names", "categories"),
    [
        (["unknown", "x", "y", "z"], ["unknown", "x", "y", "z"]),
        ([1, 2, 3, 4], [1, 2, 3, 4]),
    ],
)
def test_labels_that_are_numbers_or_unknown_already(names, categories, tmp_path):
    against, query = reference(), cells(6, a=30, b=30, new=30)
    against.obs["label"] = against.obs["label"].map(
        dict(zip(["a", "b", "c", "near"], names, strict=True))
    )
    called(query, against)
    found = query.obs["predicted_label"]
    assert list(found[30:60]) == [names[1]] * 30
    assert (found[60:] == "unknown").all() if "unknown" in categories else found[60:].isna().all()
    assert list(query.obs["predicted_label"].cat.categories) == categories
    assert list(query.obs["novelty"] > 0.5) == [False] * 60 + [True] * 30
    query.write_h5ad(tmp_path / "query.h5ad")
    assert list(called(query[30:60].copy(), against)) == [names[1]] * 30


@pytest.mark.parametrize("storage", ["backed", "dask"])
def test_every_storage(storage, tmp_path):
    query = cells(7, PROTOCOL, a=40, b=40, new=40)
    query.obs["run"] = np.arange(120) % 2
    with in_storage(query.copy(), storage, tmp_path) as elsewhere:
        labels = called(elsewhere, batch="run")
    assert list(labels) == list(called(query, batch="run"))
    assert (labels == "unknown").sum() == 40
    np.testing.assert_allclose(elsewhere.obs["novelty"], query.obs["novelty"], atol=0.02)


def test_tiny_queries_tiny_batches_and_empty_cells():
    query = cells(8, b=30, c=30)
    query.X = sp.csr_matrix(query.X.multiply(np.arange(60)[:, None] != 3))
    for batch in None, np.arange(60), np.arange(60) == 3:
        labels = called(query, batch=batch)
        assert list(np.flatnonzero(labels != expected(query))) == [3]
        assert list(np.flatnonzero(query.obs["novelty"].isna())) == [3]
    for n_cells in 1, 2:
        assert list(called(query[:n_cells].copy())) == ["b"] * n_cells


def test_novelty_without_labels_or_not_at_all(tmp_path):
    gn.load_fit(reference()).save(tmp_path / "fit.npz")
    query, fit = cells(9, a=40, b=40, new=40), gn.load_fit(tmp_path / "fit.npz")
    gn.pp.project(query, fit, max_novelty=None, device="cpu")
    assert "novelty" not in query.obs
    gn.pp.project(query, fit, device="cpu")
    assert list(query.obs["novelty"] > 0.5) == [False] * 80 + [True] * 40
    with pytest.raises(gn.InputError, match="max_novelty"):
        gn.pp.project(query, fit, max_novelty=-1)


def test_a_fit_of_release_0_3_has_no_novelty():
    folder = Path(__file__).parents[1] / "data" / "stored-0.3.0"
    query = gn.read(folder / "query.h5ad")
    gn.pp.project(query, gn.load_fit(folder / "embed.npz"), device="cpu")
    assert query.obs["novelty"].isna().all()


def test_counts_are_divided_by_their_batchs_factors(device):
    X, rng = cells(0, a=20).X, np.random.default_rng(0)
    factors, batches = rng.lognormal(size=(3, N_GENES)), rng.integers(3, size=20)
    needed = np.arange(N_GENES) % 3 == 0
    divided = profiles.divided_by_gene(as_counts(X, device), factors, batches, needed)
    values = stored(divided).on_host(np.float32)
    np.testing.assert_allclose(values, X.toarray() / factors[batches] * needed, rtol=1e-6)


def test_real_b_cells_are_unknown_to_a_reference_of_another_chemistry_without_them():
    against, query = real_adata("pbmc3k"), real_adata("pbmc4k_with_soup")[::2].copy()
    against = against[~against.obs["label"].isin(["B", "unassigned"])].copy()
    gn.pp.embed(against, device="cpu")
    is_unknown, is_new = called(query, against) == "unknown", query.obs["label"] == "B"
    assert is_unknown[is_new].mean() > 0.9
    assert is_unknown[~is_new].mean() < 0.05


def test_a_draw_of_many_cells_gives_a_rare_type_its_profile(monkeypatch):
    monkeypatch.setattr(profiles, "MOST_CLUSTERED", 1000)
    rng, is_rare = np.random.default_rng(0), np.arange(5000) >= 4900
    means = np.where(is_rare[:, None], [1.0, 50.0], [50.0, 1.0])
    counts, scores = as_counts(rng.poisson(means), "cpu"), rng.normal(means).astype(np.float32)
    found = profiles.Profiles.of(counts, scores, "euclidean")
    assert found.n_summed.sum() <= 1000
    np.testing.assert_allclose(found.means(np.arange(2))[found.clusters_of(scores)], means, atol=10)
