import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix.checks import droplets
from gpunorm.pp.feature_types import mitochondrial_genes
from gpunorm.quality import samples
from gpunorm.quality.doublets import rate_and_threshold
from tests.annotated import in_storage
from tests.matrices import drawn_from, real_adata, totals, with_empty_droplets

anndata = pytest.importorskip("anndata")

#: Each kind's number of cells, profile, mitochondrial counts and other counts.
KINDS = {
    "first": (250, 0, 80, 2000),
    "second": (250, 1, 80, 2000),
    "small": (20, 2, 12, 300),
    "rich": (40, 3, 500, 2500),
    "dying": (30, 4, 200, 400),
    "damaged": (20, 0, 80, 240),
    "shallow": (5, 1, 10, 240),
}
NAMES = [*(f"MT-ND{n}" for n in range(1, 6)), *(f"G{n}" for n in range(300))]


@cache
def drawn():
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(0, 1, 300) * rng.lognormal(0, 1, (5, 300))
    profiles /= profiles.sum(axis=1, keepdims=True)
    means = {
        kind: np.append(np.full(5, mito / 5), others * profiles[profile])
        for kind, (_, profile, mito, others) in KINDS.items()
    }
    means["doublet"] = 0.8 * (means["first"] + means["second"])
    kinds = np.repeat(list(means), [*(each[0] for each in KINDS.values()), 25])
    rng.shuffle(kinds)
    sizes = rng.lognormal(0, 0.2, (len(kinds), 1))
    return rng.poisson(sizes * np.array([means[kind] for kind in kinds])).astype(np.int32), kinds


def annotated(X, **obs):
    obs = pd.DataFrame(obs, np.arange(X.shape[0]).astype(str))
    return anndata.AnnData(sp.csr_matrix(X), obs, pd.DataFrame(index=NAMES[: X.shape[1]]))


def tissue(n_cells=None):
    X, kinds = drawn()
    return annotated(X[:n_cells], kind=kinds[:n_cells])


def table(adata, step):
    return pd.DataFrame(adata.uns["gpunorm"][step]["samples"]).set_index("sample")


def test_small_and_mitochondria_rich_types_stay_while_dying_cells_and_doublets_go(fast_device):
    gn.pp.qc(adata := tissue(), doublet_rate=0.04, device=fast_device)
    shares = pd.crosstab(adata.obs["kind"], adata.obs["qc_reason"], normalize="index")
    assert shares.loc[["first", "second", "small", "rich"], "pass"].min() >= 0.95
    assert shares.loc[["dying", "damaged"], "high_mito"].min() >= 0.95
    assert shares.loc["shallow", "low_counts"] == 1
    assert shares.loc["doublet", "doublet"] >= 0.9


def test_qc_gives_what_its_steps_and_scanpys_metrics_give():
    gn.pp.qc(whole := tissue())
    gn.pp.find_outliers(steps := tissue())
    gn.pp.find_doublets(steps)
    pd.testing.assert_frame_equal(whole.obs[steps.obs.columns], steps.obs)
    metrics = gn.pp.calculate_qc_metrics(whole, qc_vars="mt", percent_top=None)[0]
    np.testing.assert_allclose(whole.obs[metrics.columns], metrics)


def test_the_mad_rule_has_one_limit_for_each_metric():
    gn.pp.find_outliers(adata := tissue(), method="mad")
    values = -np.log(adata.obs[["total_counts", "n_genes_by_counts"]])
    values["share"] = adata.obs["pct_counts_mt"]
    excess = values - values.median()
    assert adata.obs["outlier"].equals((excess > 3 * 1.4826 * excess.abs().median()).any(axis=1))
    assert adata.obs["outlier"][adata.obs["kind"].isin(["small", "rich"])].all()


def test_the_rate_bounds_the_calls():
    for rate, expected in (None, 3), (0.02, 13), (0, 0):
        gn.pp.find_doublets(adata := tissue(), doublet_rate=rate)
        assert adata.obs["predicted_doublet"].sum() == expected
    gn.pp.find_doublets(adata, doublet_rate=0.5)
    assert adata.obs["predicted_doublet"].sum() < 50
    assert rate_and_threshold(np.zeros(10**6), None)[0] == 0.08
    with pytest.raises(gn.InputError, match="is a share"):
        gn.pp.qc(adata, doublet_rate=5)


def test_a_large_sample_is_judged_in_parts(monkeypatch):
    monkeypatch.setattr(samples, "MOST_CELLS", 400)
    gn.pp.find_doublets(adata := tissue(), doublet_rate=0.04)
    assert adata.obs["predicted_doublet"][adata.obs["kind"] == "doublet"].mean() > 0.8


@pytest.mark.parametrize("storage", ["backed", "dask"])
def test_a_sample_gets_its_own_result_in_any_storage_and_company(storage, tmp_path):
    X = np.hstack([drawn()[0][:300], np.arange(300, dtype=np.int32)[:, None] * 50])
    study = anndata.AnnData(sp.csr_matrix(X), var=pd.DataFrame(index=[*NAMES, "CD3"]))
    study.var["feature_types"] = ["Gene Expression"] * len(NAMES) + ["Antibody Capture"]
    study.obs["well"] = np.arange(300) % 2
    with in_storage(study, storage, tmp_path) as study, gn.settings.override(memory="1MB"):
        gn.pp.qc(study, batch="well", device="cpu")
    gn.pp.qc(alone := annotated(X[1::2, :-1]), device="cpu")
    assert study.obs["qc_reason"][1::2].tolist() == alone.obs["qc_reason"].tolist()
    np.testing.assert_allclose(
        study.obs["doublet_score"][1::2], alone.obs["doublet_score"], 0, 0.02
    )


def test_a_lazy_anndata_takes_the_results(tmp_path):
    pytest.importorskip("xarray")
    (adata := tissue(60)).write_zarr(tmp_path / "cells.zarr")
    gn.pp.qc(lazy := anndata.experimental.read_lazy(tmp_path / "cells.zarr"))
    gn.pp.qc(adata)
    np.testing.assert_array_equal(lazy.obs["qc_reason"], adata.obs["qc_reason"])


def test_raw_has_all_its_mitochondrial_genes_also_in_a_second_run():
    gn.pp.find_outliers(whole := tissue(60))
    whole.raw = whole
    gn.pp.find_outliers(some := whole[:, 3:100].copy(), use_raw=True)
    pd.testing.assert_frame_equal(some.obs, whole.obs)


def test_cells_without_counts_are_outliers():
    gn.pp.qc(adata := annotated(drawn()[0][:60] * (np.arange(60) < 25)[:, None]), call_cells=False)
    assert (adata.obs["qc_reason"][25:] == "low_counts").all()
    assert adata.obs["qc_pass"][:25].sum() >= 20


def test_only_called_cells_are_judged():
    raw = annotated(with_empty_droplets(tissue(200).X, 5000))
    with pytest.raises(gn.InputError, match="unfiltered"):
        gn.pp.find_outliers(raw)
    gn.pp.qc(raw)
    empties = raw.obs[200:]
    assert (empties["qc_reason"] == "empty_droplet").all()
    assert empties["doublet_score"].isna().all()
    assert not empties["outlier"].any()
    np.testing.assert_array_equal(raw.obs["total_counts"], raw.X.sum(axis=1).A1)
    assert raw.obs["qc_pass"].sum() > 160

    # What is left of the droplets no longer shows them to be empty, but the calls stand.
    for dtype in bool, "boolean", int:
        cut = raw[:210].copy()
        cut.obs["is_cell"] = cut.obs["is_cell"].astype(dtype)
        gn.pp.qc(cut)
        assert cut.obs["qc_reason"].equals(raw.obs["qc_reason"][:210])
        assert cut.obs["cell_fdr"].equals(raw.obs["cell_fdr"][:210])
        assert cut.var["ambient"].equals(raw.var["ambient"])
    raw.obs["is_cell"] = raw.obs["is_cell"].where(np.arange(raw.n_obs) < 100)
    with pytest.raises(gn.InputError, match="unfiltered"):
        gn.pp.find_doublets(raw)


def test_a_well_of_large_empty_droplets_without_cells_has_failed(monkeypatch):
    monkeypatch.setattr(droplets, "FEWEST_DROPLETS", 400)
    raw = annotated(drawn_from(tissue().X, totals((500, 300, 0.2), (6000, 2, 0.5))))
    with pytest.warns(gn.GpunormWarning) as seen:
        gn.pp.qc(raw, doublets=False)
    assert table(raw, "qc")["failure"].item() == "its cells may be empty droplets"
    advised = int(re.search(r"ambient_total=(\d+)", str(seen[0].message))[1])
    with pytest.warns(gn.GpunormWarning, match="no cells"):  # noqa: PT031
        gn.pp.call_cells(raw, ambient_total=advised)
        gn.pp.qc(raw, call_cells=False, mito=False)


def test_many_damaged_cells_do_not_hide_each_other():
    X, kinds = drawn()
    X, rng = X[np.isin(kinds, ["first", "second"])], np.random.default_rng(0)
    is_damaged = np.arange(len(X)) % 10 < 3
    kept = np.where(is_damaged, 0.12, 1) * rng.lognormal(-1, 0.35, len(X))
    gn.pp.find_outliers(adata := annotated(rng.binomial(X, kept.clip(0, 1)[:, None])), mito=False)
    assert adata.obs["outlier"][is_damaged].mean() > 0.85
    assert adata.obs["outlier"][~is_damaged].mean() < 0.03

    adata.obs["sample"] = np.where(is_damaged, "shallow", "deep")
    with pytest.warns(gn.GpunormWarning, match="of 'shallow' .* batch='sample'"):
        gn.pp.find_outliers(adata, mito=False)
    gn.pp.find_outliers(adata, mito=False, batch="sample")
    assert adata.obs["outlier"].mean() < 0.05


@pytest.mark.parametrize("method", ["neighbours", "mad"])
def test_failed_samples_are_named_and_stop_nothing(method, tmp_path):
    X, kinds = drawn()
    sound = X[kinds == "first"]
    parts = {
        "a": sound[:100],
        "b": sound[100:200],
        "dying": X[kinds == "dying"],
        "empty": X[:9] * 0,
    }
    parts |= {"one": sound[:1], "same": sound[[0] * 30], "thirty": sound[200:230]}
    labels = np.repeat(list(parts), list(map(len, parts.values())))
    study = annotated(np.vstack(list(parts.values())), well=labels)
    with pytest.warns(gn.GpunormWarning, match="failed: 'dying: most cells .* 'empty: no cells'"):
        gn.pp.qc(study, batch="well", method=method)
    study.write_h5ad(tmp_path / "study.h5ad")
    found = table(anndata.read_h5ad(tmp_path / "study.h5ad"), "qc")
    assert found.index[found["failed"]].tolist() == ["dying", "empty", "one"]
    assert (found["n_pass"] / found["n_barcodes"]).drop("empty").min() >= 0.9
    assert np.isfinite(study.obs["doublet_score"][labels != "empty"]).all()


def test_a_panel_needs_neither_droplets_nor_mitochondria():
    panel = annotated(drawn()[0][:, :38])[:, 5:].copy()
    panel.X = sp.csr_matrix(panel.X.multiply(np.arange(panel.n_obs)[:, None] > 0))
    with pytest.warns(gn.GpunormWarning, match="No mitochondrial genes"):
        gn.pp.qc(panel, call_cells=False, doublets=False)
    assert panel.obs["qc_reason"].iloc[0] == "low_counts"
    assert panel.obs["qc_pass"].mean() > 0.9
    assert not {"is_cell", "doublet_score"} & set(panel.obs)


def test_mitochondrial_genes_are_known_by_any_usual_name():
    def found(names, **columns):
        adata = anndata.AnnData(np.ones((1, len(names))), var=pd.DataFrame(columns, names))
        return mitochondrial_genes(adata).tolist()

    names = ["MT-CO1", "mt-Nd1", "Mt.cyb", "MT_ND2", "mt:CoI", "mm10___mt-Co1", "GRCh38-MT-ND4L"]
    names += ["ENSG00000198888", "ENSG00000210082.2", "hg19_ENSG00000198727", "ENSMUSG00000064351"]
    others = ["MT1A", "MTOR", "mt", "MT.1", "INMT-MINDY4", "COX2", "MTND1P23", "ENSG00000198887"]
    assert found(names + others) == [True] * len(names) + [False] * len(others)
    assert found(["ND1", "ND2", "COX1", "COX2", "ATP6", "CYTB", "COX4I1"]) == [True] * 6 + [False]
    for column in {"symbol": ["MT-ND1", None]}, {"chrom": ["chrM", "1"]}, {"mt": [True, False]}:
        assert found(["a", "b"], **column) == [True, False]


@pytest.mark.parametrize("name", ["pbmc3k", "pbmc4k_with_soup", "pancreas_baron_donor1"])
def test_real_types_are_kept_and_damaged_cells_caught(name):
    from bench.suites.quality import damaged

    adata = real_adata(name)
    copy, is_damaged = damaged(adata, seed=1)
    for each in adata, copy:
        gn.pp.find_outliers(each, mito=False if "pancreas" in name else None)
    lost = adata.obs.groupby("label", observed=True)["outlier"].mean()
    assert lost.drop("unassigned", errors="ignore").max() <= 0.15
    assert copy.obs["outlier"][is_damaged].mean() >= 0.9


@pytest.mark.parametrize(
    ("name", "least"),
    [("demuxlet_pbmc_1a", 0.53), ("hashing_cell_lines", 0.4), ("eccite_pbmc_hashed", 0.56)],
)
def test_real_doublets_are_found(name, least):
    metrics = pytest.importorskip("sklearn.metrics")
    gn.pp.find_doublets(adata := real_adata(name))
    assert metrics.average_precision_score(adata.obs["doublet"], adata.obs["doublet_score"]) > least
    assert adata.obs["predicted_doublet"][~adata.obs["doublet"]].mean() < 0.04
