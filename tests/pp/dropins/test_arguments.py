"""scanpy 1.13's `use`, `out` and other arguments, its older spellings, and its presets."""

import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import gpunorm as gn
from tests.annotated import annotated, assert_same
from tests.pp.dropins.test_against_scanpy import SCANPY, theirs

needs_1_13 = pytest.mark.skipif(SCANPY < (1, 13), reason="new in scanpy 1.13")
RESIDUALS = "normalize_pearson_residuals"
QC = {"percent_top": None}


@pytest.fixture
def adata():
    adata = annotated()
    adata.obs["some"] = np.arange(adata.n_obs) % 3 > 0
    adata.obs["depth"] = np.sqrt(np.arange(adata.n_obs))
    adata.var["some"] = np.arange(adata.n_vars) % 3 > 0
    return adata


@pytest.mark.parametrize(
    ("name", "new", "old"),
    [
        ("normalize_total", {"use": "layers.other"}, {"layer": "other"}),
        ("normalize_total", {"use": "obsm.protein"}, {"obsm": "protein"}),
        (
            "normalize_total",
            {"out": {"normalized": "X", "norm_factor": "obs.f"}},
            {"key_added": "f"},
        ),
        ("calculate_qc_metrics", {"out": False, **QC}, {"inplace": True, **QC}),
        ("filter_cells", {"out": True, "min_genes": 9}, {"inplace": False, "min_genes": 9}),
        ("regress_out", {"covariates": ["obs.depth", "batch"]}, {"keys": ["depth", "batch"]}),
        ("pca", {"mask": "var.some", "rng": 3}, {"mask_var": "some", "random_state": 3}),
        ("pca", {"out": "obsm.p"}, {"key_added": "p"}),
        (
            "highly_variable_genes",
            {"batch": "obs.batch", "n_top_genes": 9, "out": True},
            {"batch_key": "batch", "n_top_genes": 9, "inplace": False},
        ),
    ],
)
def test_both_spellings_agree(adata, name, new, old):
    expected, function = adata.copy(), getattr(gn.pp, name)
    assert_same(function(adata, **new), function(expected, **old))
    assert_same(adata, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("normalize_total", {}),
        ("log1p", {}),
        (RESIDUALS, {}),
        ("scale", {"zero_center": False}),
        ("regress_out", {"covariates": "depth"}),
    ],
)
@pytest.mark.parametrize("dense", [False, True])
def test_a_result_that_goes_elsewhere_leaves_the_input(adata, name, options, dense):
    adata.X = adata.X.toarray() if dense else adata.X
    before, expected, function = adata.copy(), adata.copy(), getattr(gn.pp, name)
    function(expected, **options)
    returned = function(adata, **options, out=True)
    assert_same(adata, before)
    assert_same(returned[0] if isinstance(returned, tuple) else returned, expected.X)
    assert function(adata, **options, out="layers.new") is None
    assert_same(adata.layers["new"], expected.X)
    assert_same(adata.X, before.X)
    assert "log1p" not in adata.uns  # which would have X taken for logs


def test_further_results_are_named_after_the_main_one_or_by_a_mapping(adata):
    gn.pp.scale(adata, out="layers.s")
    gn.pp.pca(adata, 3, out={"embedding": "obsm.e", "loadings": "varm.l"})
    gn.pp.calculate_qc_metrics(adata, out="obsm.qc", **QC)
    gn.pp.filter_genes(adata, min_cells=0, out="var.seen")
    assert {"s_mean", "s_std", "seen"} <= set(adata.var)
    assert (set(adata.varm), adata.uns["e"]["variance"].shape) == ({"l", "qc"}, (3,))
    assert_same(gn.pp.pca(adata, 3, out=True).loadings, adata.varm["l"])
    pd.testing.assert_frame_equal(gn.pp.calculate_qc_metrics(adata, **QC).obs, adata.obsm["qc"])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("log1p", {"use": "other"}, "`use` must be one of 'X', 'layers.NAME'"),
        ("log1p", {"use": "layers.other", "layer": "other"}, "`use` or `layer`, not both"),
        ("log1p", {"out": "obs.x"}, "`out` must be one of"),
        ("log1p", {"out": "layers.a/b"}, "`out` must be a name without a slash"),
        ("log1p", {"out": True, "copy": True}, "`copy=True` cannot"),
        ("scale", {"out": {"scaled": "X", "sd": "var.s"}}, "the results are"),
        ("scale", {"out": {"mean": "var.s", "std": "var.s"}}, "same place"),
        ("scale", {"mask_obs": "lacking"}, "`mask_obs` is 'lacking'"),
        ("pca", {"out": {"loadings": "varm.l"}}, "must name the `embedding`"),
        ("highly_variable_genes", {"out": "var.x"}, "True or False"),
        ("highly_variable_genes", {"use": "obsm.protein"}, "`use` must be one of"),
        ("regress_out", {}, "must name one or more columns"),
    ],
)
def test_a_bad_place_changes_nothing(adata, name, options, message):
    before = adata.copy()
    with pytest.raises(gn.InputError, match=message):
        getattr(gn.pp, name)(adata, **options)
    assert_same(adata, before)


def test_a_preset_changes_the_defaults(adata, monkeypatch):
    def of(**defaults):
        return namedtuple("Defaults", defaults)(**defaults)

    preset = SimpleNamespace(
        calculate_qc_metrics=of(out=False),
        highly_variable_genes=of(flavor="seurat_v3_paper"),
        pca=of(key_added="pca"),
        scale=of(zero_center=None),
    )
    scanpy = SimpleNamespace(settings=SimpleNamespace(preset=preset))
    monkeypatch.setitem(sys.modules, "scanpy", scanpy)
    assert gn.pp.calculate_qc_metrics(adata, **QC) is None
    assert gn.pp.calculate_qc_metrics(adata, inplace=False, **QC) is not None
    gn.pp.highly_variable_genes(adata, n_top_genes=20, span=1)
    gn.pp.pca(adata, 3)
    assert (adata.uns["hvg"]["flavor"], set(adata.varm)) == ("seurat_v3_paper", {"pca"})
    with pytest.raises(gn.InputError, match="Give `zero_center`"):
        gn.pp.scale(adata)


def test_scanpy_is_not_imported(adata, monkeypatch):
    monkeypatch.delitem(sys.modules, "scanpy")
    gn.pp.scale(adata)
    assert "scanpy" not in sys.modules


@needs_1_13
def test_the_presets_are_read_as_scanpy_has_them(monkeypatch):
    from gpunorm.pp.dropins.arguments import preset

    assert preset("highly_variable_genes") == {}
    settings = SimpleNamespace(preset=sc.Preset.ScanpyV2Preview)
    monkeypatch.setitem(sys.modules, "scanpy", SimpleNamespace(settings=settings))
    assert (preset("pca"), preset("log1p")) == ({"key_added": "pca"}, {})


@needs_1_13
def test_accessors_do_what_they_do_in_scanpy(adata):
    from anndata.acc import A

    adata.X = adata.X.toarray().astype(float)
    for name, options in [
        ("normalize_total", {"use": A.layers["other"], "out": A.X}),
        ("log1p", {"use": A.obsm["protein"], "out": A.obsm["logs"]}),
        (RESIDUALS, {"use": A.layers["other"], "out": A.layers["r"]}),
        ("scale", {"mask": A.obs["some"]}),
        ("regress_out", {"covariates": [A.obs["depth"], A.obsm["protein"][:, 0]]}),
        ("regress_out", {"covariates": A.X[:, adata.var_names[3]], "out": A.layers["r"]}),
        ("filter_cells", {"min_genes": 9, "out": A.obs["size"]}),
        ("highly_variable_genes", {"batch": A.obs["batch"], "n_top_genes": 9}),
    ]:
        found, expected = adata.copy(), adata.copy()
        getattr(gn.pp, name)(found, **options)
        theirs(name)(expected, **options)
        assert_same(found, expected)
