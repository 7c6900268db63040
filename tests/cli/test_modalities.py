"""MuData and h5mu files, through Python and the commands."""

import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from anndata import AnnData
from anndata.io import read_elem
from scipy.io import mmwrite

import gpunorm as gn
from gpunorm.pp.modalities import import_mudata

try:
    import mudata
except (ImportError, TypeError):  # 0.4.1 fails on Python 3.13.0
    pytest.skip("mudata does not import", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*is not embedded")
FAST = "--method", "library"


def tags(cells, n_features, prefix):
    counts = np.random.default_rng(n_features).negative_binomial(3, 0.05, (len(cells), n_features))
    var = pd.DataFrame(index=[f"{prefix}{number}" for number in range(n_features)])
    return AnnData(counts.astype(np.float32), obs=pd.DataFrame(index=cells), var=var)


@pytest.fixture
def mdata():
    """The antibodies lack some cells, have another order, and have five cells of their own."""
    rna = gn.simulate(n_cells=150, n_genes=200)
    cells = [*rna.obs_names[:19:-1], *(f"own{number}" for number in range(5))]
    parts = {"prot": tags(cells, 12, "CD"), "rna": rna, "hto": tags(rna.obs_names, 4, "tag")}
    parts["scores"] = tags(rna.obs_names, 3, "score")
    parts["scores"].X -= 50.5
    parts["scores"].var["feature_types"] = "Antigen Capture"
    mdata = mudata.MuData(parts)
    mdata.obs["donor"] = pd.Categorical(np.resize(["a", "b"], mdata.n_obs))
    mdata.obsm["X_joint"] = np.arange(2.0 * mdata.n_obs).reshape(-1, 2)
    mdata.obsp["graph"] = sp.diags(np.arange(1.0, mdata.n_obs + 1), format="csr")
    mdata.uns["note"] = "kept"
    return mdata


@pytest.fixture
def joint():
    rna = gn.simulate(n_cells=150, n_genes=200)
    prot = tags(rna.obs_names, 12, "CD")
    var = pd.DataFrame(index=[*rna.var_names, *prot.var_names])
    var["feature_types"] = ["Gene Expression"] * 200 + ["Antibody Capture"] * 12
    return AnnData(sp.csr_matrix(sp.hstack([rna.X, prot.X]), dtype="f4"), rna.obs, var)


def dense(matrix):
    return matrix.toarray() if sp.issparse(matrix) else matrix


def test_each_modality_gets_what_it_would_alone(mdata):
    rna, prot = mdata["rna"].copy(), mdata["prot"].copy()
    prot.var["feature_types"] = "Antibody Capture"
    with pytest.warns(gn.GpunormWarning, match="'scores' is passed over"):
        gn.pp.normalize(mdata, method="library", target_sum=100)
    with pytest.warns(gn.GpunormWarning, match="'hto' is not embedded"):
        gn.pp.embed(mdata, 20, batch="donor", n_top_genes=100)
    gn.pp.normalize(rna, method="library", target_sum=100)
    gn.pp.normalize(prot)
    gn.pp.embed(rna, 20, batch=mdata.obs["donor"][rna.obs_names], n_top_genes=100)
    gn.pp.embed(prot, batch=mdata.obs["donor"][prot.obs_names])
    for name, alone in ("rna", rna), ("prot", prot):
        assert np.array_equal(*(dense(each.layers["normalized"]) for each in (mdata[name], alone)))
        assert np.array_equal(mdata[name].obsm["X_pca"], alone.obsm["X_pca"])
    assert "normalized" in mdata["hto"].layers
    assert "X_pca" not in mdata["hto"].obsm


@pytest.mark.filterwarnings("ignore:.*is passed over")
@pytest.mark.parametrize("method", ["clr", {"ADT": "clr"}])
def test_a_method_goes_to_its_type_and_a_layer_to_those_that_have_it(mdata, method):
    mdata["rna"].layers["counts"], mdata["rna"].X = mdata["rna"].X, np.log1p(mdata["rna"].X)
    gn.pp.normalize(mdata, method=method, layer="counts")
    rna, prot = (mdata[name].uns["gpunorm"]["normalize"]["params"] for name in ("rna", "prot"))
    assert (rna["layer"], prot["method"]) == ("counts", "clr")
    assert rna["method"] != "clr"
    with pytest.raises(gn.InputError, match="No modality holds peaks"):
        gn.pp.normalize(mdata, method="tfidf")


def test_an_error_says_which_modalities_are_done(mdata):
    mdata["prot"].X -= 50.5
    with pytest.raises(gn.InputError, match=r"modality 'prot'.*done before it: '?rna"):
        gn.pp.normalize(mdata, method="clr")


@pytest.mark.parametrize("name", sorted({*gn.pp.__all__} - {"normalize", "embed"}))
def test_other_functions_ask_for_a_modality(mdata, name):
    others = {"project": [mdata["rna"]], "pseudobulk": ["donor"], "regress_out": ["donor"]}
    options = {"filter_cells": {"min_counts": 1}, "filter_genes": {"min_counts": 1}}
    if name == "project":
        gn.pp.embed(mdata["rna"], 3)
    with pytest.raises(gn.InputError, match="Pass one modality"):
        getattr(gn.pp, name)(mdata, *others.get(name, []), **options.get(name, {}))


@pytest.mark.parametrize("filters", [(), ("--min-cells", 40)])
def test_an_h5mu_file_keeps_all_but_what_is_filtered(run, mdata, filters):
    mdata.write("in.h5mu")
    totals = pd.Series(np.ravel(mdata["rna"].X.sum(axis=1)), mdata["rna"].obs_names)
    least = int(totals.median()) * bool(filters)
    options = *FAST, *filters, "--min-counts", least, "--integrate", "donor", "--n-comps", 5
    status, _, errors = run("preprocess", "in.h5mu", "-o", "out.h5mu", *options)
    assert status == 0, errors
    assert "'scores' is passed over" in errors
    out, dropped = gn.read("out.h5mu"), totals.index[totals < least]
    kept = ~mdata.obs_names.isin(dropped)
    assert list(out.mod) == list(mdata.mod)
    assert out.obs["donor"].equals(mdata.obs["donor"][kept])
    assert np.array_equal(out.obsm["X_joint"], mdata.obsm["X_joint"][kept])
    assert np.array_equal(out.obsp["graph"].diagonal(), mdata.obsp["graph"].diagonal()[kept])
    assert out.uns["note"] == "kept"
    assert (out["rna"].n_vars < 200) == bool(filters)
    with h5py.File("out.h5mu") as file:  # mudata would repair wrong maps
        for name, part in out.mod.items():
            assert list(part.obs_names) == [c for c in mdata[name].obs_names if c not in dropped]
            assert np.array_equal(
                dense(part.X), dense(mdata[name][part.obs_names, part.var_names].X)
            )
            for table in "obs", "var":
                places = getattr(part, table).index.get_indexer(read_elem(file[table]).index)
                assert np.array_equal(file[f"{table}map/{name}"], places + 1)
    alone = out["prot"].copy()
    gn.pp.normalize(alone)
    assert np.allclose(*(dense(each.layers["normalized"]) for each in (out["prot"], alone)))
    assert all(out[name].obsm["X_integrated"].shape[1] == 5 for name in ("rna", "prot"))


@pytest.mark.parametrize("layout", [(), ("--results-only",), ("--log-in-x",)])
def test_a_joint_matrix_is_split(run, joint, layout):
    joint.write_h5ad("in.h5ad")
    status, _, errors = run("preprocess", "in.h5ad", "-o", "out.h5mu", *FAST, *layout)
    assert status == 0, errors
    out, split = mudata.read_h5mu("out.h5mu"), gn.read("in.h5ad", as_mudata=True)
    gn.pp.normalize(split, method="library")
    assert out.obs["label"].equals(joint.obs["label"])
    for name, n_features in ("rna", 200), ("prot", 12):
        assert out[name].shape == (150, n_features)
        assert np.allclose(out[name].obs["size_factors"], split[name].obs["size_factors"])
        assert "X_pca" in out[name].obsm
        if "--results-only" not in layout:
            values = out[name].X if layout else out[name].layers["normalized"]
            assert np.allclose(dense(values), dense(split[name].layers["normalized"]))


def test_all_types_of_cell_rangers_files_are_read(run, joint, tmp_path):
    for sample, cells in ("a", slice(70)), ("b", slice(70, None)):
        (folder := tmp_path / "study" / sample).mkdir(parents=True)
        mmwrite(folder / "matrix.mtx", joint.X[cells].T)
        (folder / "barcodes.tsv").write_text("\n".join(joint.obs_names[cells]))
        features = joint.var.assign(name=joint.var_names)[["name", "feature_types"]]
        features.to_csv(folder / "features.tsv", sep="\t", header=False)
    for path, n_cells in ("study/a", 70), ("study", 150):
        assert run("normalize", path, "-o", "out.h5mu", "--force", *FAST)[0] == 0
        for found in gn.read("out.h5mu"), gn.read(path, as_mudata=True):
            assert (found["rna"].shape, found["prot"].shape) == ((n_cells, 200), (n_cells, 12))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("normalize in.h5mu -o out.h5ad", "is a MuData"),
        ("normalize in.h5mu in2.h5mu -o out.h5mu", "is a MuData"),
        ("compare in.h5mu -o out.html", "is a MuData"),
        ("normalize in.h5mu -o out.h5mu --batch day", "has a column 'day'"),
        ("normalize in.h5mu -o out.h5mu --method dsb", "In the modality 'prot'"),
    ],
)
def test_a_refusal_writes_nothing(run, mdata, tmp_path, command, message):
    mdata.write("in.h5mu")
    mdata.write("in2.h5mu")
    status, _, errors = run(*command.split())
    assert status == 1
    assert message in errors
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.h5mu", "in2.h5mu"]


def test_a_mudata_that_fails_to_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "mudata.py").write_text("raise TypeError('it does not fit anndata')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mudata")
    with pytest.raises(gn.InputError, match=r"does not fit anndata.*pip install"):
        import_mudata()


def test_without_mudata(run, mdata, monkeypatch):
    mdata.write("in.h5mu")
    monkeypatch.setitem(sys.modules, "mudata", None)
    assert "pip install" in run("normalize", "in.h5mu", "-o", "out.h5mu")[2]
    with pytest.raises(gn.InputError, match="needs mudata"):
        gn.read("in.h5mu")
