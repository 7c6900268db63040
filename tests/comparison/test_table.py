from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.comparison.table import SCORES, could_not_run, verdict
from gpunorm.methods.registry import MADE_FOR, METHODS
from gpunorm.simulation import estimation_error


@pytest.fixture
def adata():
    return gn.simulate("varying", n_cells=90, n_genes=120, depth=5)


def compare(adata, methods=("library",), **options):
    return gn.compare(adata, methods=methods, **{"n_comps": 4, "device": "cpu"} | options)


def without_times(table):
    return pd.DataFrame(table.drop(columns="seconds"))


def test_every_method_gets_scores_or_a_reason_and_the_input_is_unchanged(adata):
    adata.obs["size_factors"] = 7.0
    before = adata.copy()
    table = compare(adata, None, labels="label")

    assert isinstance(table, pd.DataFrame)
    assert list(table.index) == [
        "none",
        *(m for m in METHODS if m not in MADE_FOR),
        "embed",
        "residual_pca",
        "glm_pca",
    ]
    failed = table[table["reason"] != ""]
    assert set(failed.index) == {"spike_in", "samstrt", "grm", "basics", "linnorm"}
    assert "spike-in" in table.loc["spike_in", "reason"]
    assert failed[list(SCORES)].isna().all(axis=None)
    scores = table.loc[["pooled", "library", "tmm"], list(SCORES)]
    assert scores.pop("rare_recall").isna().all()  # no label is rare
    assert scores.notna().all(axis=None)
    assert (table.drop(failed.index)["kappa"] > 0.95).all()
    assert table.loc[["none", "scnorm", "glm_pca"], "factor_noise"].isna().all()
    assert "No neighbour overlap" in table.loc["scnorm", "notes"]

    assert (adata.X != before.X).nnz == 0
    pd.testing.assert_frame_equal(adata.obs, before.obs)
    pd.testing.assert_frame_equal(adata.var, before.var)
    assert repr(adata) == repr(before)


def test_scores_find_what_was_simulated():
    adata = gn.simulate("no_de", n_cells=300, n_genes=400, depth=3)
    table = compare(adata, ["none", "library", "residual_pca"], labels="label")
    library, totals = table.loc["library"], np.asarray(adata.X.sum(axis=1)).ravel()

    assert table.loc["none", "depth_correlation"] > 0.95
    assert table["depth_correlation"].is_monotonic_decreasing  # logs leave some depth
    assert abs(library["kappa"]) < 0.1
    assert library["de_up"] + library["de_down"] == 0
    assert library["neighbour_overlap"] < 0.08
    truth = adata.obs["true_size_factors"]
    assert library["factor_error"] == pytest.approx(estimation_error(totals, truth))
    # The log ratio of a binomial's two parts has a variance of about 4 / total.
    expected = np.sqrt(np.mean(4 / totals)) / np.log(2)
    assert library["factor_noise"] == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("scenario", ["no_de", "moderate"])
def test_depth_that_is_left_earns_no_neighbour_overlap(scenario):
    adata = gn.simulate(scenario, n_cells=400, n_genes=600, depth=2)
    none, library = compare(adata, ["none", "library"])["neighbour_overlap"]
    chance = 15 / 300
    assert none < library + 0.01
    assert library == pytest.approx(chance * (3 if scenario == "moderate" else 1), rel=0.25)


def test_arrays_among_the_options_follow_their_cells_and_genes(adata):
    spikes, amounts = np.arange(119, 99, -1), np.geomspace(20, 2000, 20)
    X = adata.X.toarray()
    X[:, spikes] = np.random.default_rng(0).poisson(np.outer(X[:, :100].mean(axis=1) / 5, amounts))
    adata.X = sp.csr_matrix(X)
    adata.var["used"], adata.var["added"] = np.arange(120) < 50, np.arange(120) >= 100
    adata.var["amount"] = np.r_[np.full(100, np.nan), amounts[::-1]]
    by_column = {
        "pooled": {"clusters": "label", "genes": "used"},
        "grm": {"spike_ins": "added", "spike_concentration": "amount"},
        "residual_pca": {"size_factors": "true_size_factors"},
    }
    by_array = {
        "pooled": {"clusters": adata.obs["label"][::-1], "genes": np.arange(50)},
        "grm": {"spike_ins": spikes, "spike_concentration": amounts},
        "residual_pca": {"size_factors": adata.obs["true_size_factors"].to_numpy()},
    }
    expected, found = (
        without_times(compare(adata, m, max_cells=70)) for m in (by_column, by_array)
    )
    assert expected["neighbour_overlap"].notna().all()
    pd.testing.assert_frame_equal(found, expected)


def test_small_fractional_counts_and_unknown_true_factors_are_scored(adata):
    adata.X = adata.X * (21.5 / adata.X.max())
    adata.obs.loc[adata.obs_names[:5], "true_size_factors"] = np.nan
    row = compare(adata, max_cells=40).loc["library"]
    assert row[["neighbour_overlap", "factor_noise", "factor_error"]].notna().all()


def test_up_means_higher_in_the_first_group(adata):
    groups = ["population_3", "population_1"]
    table = compare(adata, labels="label", groups=groups)
    calls, means = table.details.de_calls["library"], adata.varm["true_means"]
    assert (calls[adata.var_names[means[:, 2] == 0]] == -1).mean() > 0.9
    assert (calls[adata.var_names[means[:, 0] == 0]] == 1).mean() > 0.9
    assert table.loc["library", "de_up"] == (calls == 1).sum()
    assert table.details.groups == tuple(groups)


def test_spike_ins_serve_their_methods_and_count_for_nothing_else(adata):
    amounts = np.geomspace(20, 2000, 12)
    spikes = np.random.default_rng(0).poisson(np.outer(adata.obs["true_size_factors"], amounts))
    plate = anndata.AnnData(sp.hstack([adata.X, sp.csr_matrix(spikes)], "csr"), obs=adata.obs)
    plate.var["spike_in"] = np.arange(132) >= 120
    plate.var["spike_concentration"] = np.r_[np.full(120, np.nan), amounts]
    table = compare(plate, ["library", "spike_in", "samstrt", "grm", "basics"], labels="label")

    assert (table["reason"] == "").all()
    assert table["neighbour_overlap"].notna().all()
    assert table.loc["spike_in", "factor_error"] < 0.03
    same = ["kappa", "silhouette", "zeros_correlation", "factor_error", "de_up", "de_down"]
    alone = compare(adata, labels="label")
    np.testing.assert_allclose(table.loc[["library"], same], alone[same], rtol=1e-4)


@pytest.mark.parametrize("form", ["dense", "csc", "layer", "backed", "lazy"])
def test_every_form_gives_the_same_sample_and_scores(adata, form, tmp_path):
    options = {"labels": "label", "max_cells": 40}
    expected = compare(adata, **options)
    adata.write_h5ad(tmp_path / "counts.h5ad")
    if form == "backed":
        adata = anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    elif form == "lazy":
        pytest.importorskip("xarray")
        adata = anndata.experimental.read_lazy(tmp_path / "counts.h5ad")
    elif form == "layer":
        adata.layers["counts"], adata.X, options["layer"] = adata.X, adata.X.log1p(), "counts"
    else:
        adata.X = adata.X.toarray() if form == "dense" else adata.X.tocsc()
    table = compare(adata, **options)
    pd.testing.assert_frame_equal(without_times(table), without_times(expected))
    assert table.details.scope == "A random sample of 40 of the 90 cells was compared."


def test_the_gpu_gives_the_cpus_scores(adata, gpu):
    adata = adata[::3, :40].copy()
    ours, theirs = compare(adata, device=gpu), compare(adata)
    pd.testing.assert_frame_equal(without_times(ours), without_times(theirs), rtol=1e-3)


def test_samples_keep_cells_labels_and_truth_together_and_leave_out_empty_cells(adata):
    adata.X = sp.csr_matrix(adata.X.multiply((np.arange(90) % 9 > 0)[:, None]))
    details = compare(adata, labels=adata.obs["label"][::-1], max_cells=50).details
    cells, source = details.cells, adata[details.cells.index]
    assert details.scope.endswith("Empty cells were left out: 10.")
    assert cells["library_size"].min() > 0
    assert cells["library_size"].tolist() == source.X.toarray().sum(axis=1).tolist()
    assert cells["label"].tolist() == source.obs["label"].tolist()
    assert cells["true_factor"].tolist() == source.obs["true_size_factors"].tolist()


def test_without_labels_their_scores_are_missing(adata):
    row = compare(adata, "library").loc["library"]
    assert row[["kappa", "silhouette", "de_up", "de_overlap"]].isna().all()
    assert row[["neighbour_overlap", "factor_noise", "seconds"]].notna().all()


def test_rows_may_have_their_own_names_and_options(adata):
    methods = {"tmm": {}, "wsp": {"method": "tmm", "variant": "tmmwsp"}, "pooled": {"batch": "x"}}
    table = compare(adata, methods)
    expected = gn.size_factors(adata.X, method="tmm", variant="tmmwsp", device="cpu")
    np.testing.assert_allclose(table.details.size_factors["wsp"], expected)
    assert "no such column" in table.loc["pooled", "reason"]
    assert table.sort_values("seconds").iloc[:2][["kappa"]].details is table.details


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["scran"]}, "`methods` must be one of 'none', 'auto'"),
        ({"methods": []}, "`methods` is empty"),
        ({"methods": {"tmm": "wsp"}}, "dictionary of options"),
        ({"methods": {"tmm": {"log": False}}}, "no option `log`"),
        ({"methods": {"tmm": {"varient": 1}}}, "no option `varient`"),
        ({"methods": {"glm_pca": {"genes": [1]}}}, "no option `genes`"),
        ({"labels": "type"}, "no such column"),
        ({"labels": "true_size_factors"}, "90 distinct"),
        ({"labels": ["a"] * 90}, "1 distinct"),
        ({"labels": [None] + ["a"] * 89}, "missing labels"),
        ({"groups": ["a", "b"]}, "were not given"),
        ({"labels": "label", "groups": ["population_1", "b"]}, "Such labels are: 'population_1'"),
        ({"true_factors": "label"}, "must be numbers"),
        ({"max_cells": 3}, "at least 10"),
    ],
)
def test_bad_options_are_refused(adata, options, message):
    with pytest.raises(gn.InputError, match=message):
        compare(adata, **options)


def test_unusable_data_is_refused(adata):
    logged = anndata.AnnData(adata.X.log1p())
    cases = {"AnnData": adata.X, "10 cells": adata[:6], "4 genes": adata[:, :3], "log-": logged}
    for message, data in cases.items():
        with pytest.raises(gn.InputError, match=message):
            compare(data)


def test_the_noise_of_auto_is_that_of_the_method_that_it_chose():
    adata = gn.simulate("strong", n_cells=330, n_genes=1500)
    table = compare(adata, ["auto", "pooled"])
    assert table.details.choices["auto"].startswith("pooled")
    assert table.loc["auto", "factor_noise"] == table.loc["pooled", "factor_noise"]


NO_CHOICES = SimpleNamespace(choices={})


def test_residual_pca_is_found_to_follow_depth():
    adata = gn.simulate("moderate", n_cells=300, n_genes=400)
    methods = ["none", "auto", "embed", "residual_pca"]
    table = gn.compare(adata, methods=methods, labels="label", n_comps=4, device="cpu")
    mixing = table["mixing"]
    assert mixing["none"] < mixing["residual_pca"] < 0.85 < mixing["embed"]
    first, *_, last = verdict(table, table.details)
    assert first.startswith("For clustering these cells, use embed:")
    assert "auto chose" in last


def test_noise_that_mixes_well_is_not_recommended():
    scores = {"mixing": [1, 0.9, 0.7, 0.2], "kappa": [0.1, 0.88, 0.9, 0.9]}
    assert verdict(pd.DataFrame(scores, ["noise", "good", "fair", "poor"]), NO_CHOICES) == [
        "For clustering these cells, use good: like cells stay neighbours whatever their depth "
        "(mixing 0.90), and the labels are told apart about as well as by any method (kappa 0.88).",
        "Free of depth, but with less of the cells' structure: noise (mixing 1.00).",
        "Components that partly follow depth: fair (mixing 0.70).",
        "Components whose clusters would follow depth: poor (mixing 0.20).",
    ]


def test_the_verdict_names_the_methods_that_lose_rare_types():
    table = pd.DataFrame({"rare_recall": [0.9, 0.8, 0.1, np.nan]}, ["a", "b", "c", "failed"])
    assert verdict(table, NO_CHOICES) == [
        "Rare labels are kept better by a and b (rare recall 0.80 to 0.90) than by c "
        "(rare recall 0.10)."
    ]
    assert verdict(table[:2], NO_CHOICES) == []


def test_the_best_of_poor_methods_is_not_called_good():
    table = pd.DataFrame({"mixing": [0.5, 0.2, np.nan]}, ["a", "b", "failed"])
    assert verdict(table, NO_CHOICES)[0].startswith("No method both removes depth")
    assert verdict(table.iloc[2:], NO_CHOICES) == []


def test_methods_that_could_not_run_share_a_line():
    reasons = ["No spike-ins. Mark them.", "", "No spike-ins.", "Too few genes."]
    table = pd.DataFrame({"reason": reasons}, list("abcd"))
    assert could_not_run(table) == "Could not run: a and c (no spike-ins); d (too few genes)."
    assert could_not_run(table.loc[["b"]]) == ""
