"""QC and the filters against scanpy, in every storage."""

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
import zarr

import gpunorm as gn
from gpunorm.matrix import opening
from gpunorm.matrix.disk import source
from gpunorm.matrix.disk.files import is_on_disk
from gpunorm.pp.dropins.qc_metrics import keep
from gpunorm.pp.options import in_memory
from tests.annotated import annotated, assert_same
from tests.matrices import dense

FORMS = {"csr": sp.csr_matrix, "csc": sp.csc_array, "dense": np.array}
STORAGES = [(form, place) for form in FORMS for place in ("memory", "backed", "dask")]
STORAGES += [("csr", "zarr"), ("dense", "zarr"), ("csr", "lazy"), ("dense", "unindexed")]
QC = {"qc_vars": ["mt", "ribo"], "percent_top": (20, 3)}


def full(form="csr", dtype=np.float32):
    adata = annotated(FORMS[form], dtype)
    adata.obs_names = [f"cell{i}" for i in range(adata.n_obs)]
    adata.var_names = [f"gene{i}" for i in range(adata.n_vars)]
    adata.var["mt"], adata.var["ribo"] = np.arange(40) < 4, np.arange(40) % 3 == 0
    adata.uns["batch_colors"] = np.array(["red", "green", "blue"], object)
    adata.obsm["table"] = pd.DataFrame({"x": np.arange(adata.n_obs) / 2}, adata.obs_names)
    adata.obsm["cube"] = np.arange(adata.n_obs * 4).reshape(-1, 2, 2)
    adata.obsp["graph"] = sp.random(adata.n_obs, adata.n_obs, 0.1, "csr", random_state=0)
    adata.varm["loadings"], adata.varp["links"] = np.eye(40)[:, :3], np.eye(40) + np.arange(40)
    adata.raw = adata.copy()
    return adata


def stored(adata, place, folder):
    adata, path = adata.copy(), folder / "counts.h5ad"
    if place == "dask":
        blocks = (20, -1) if sp.issparse(adata.X) and adata.X.format == "csr" else (30, 16)
        adata.X = da.from_array(adata.X, blocks, asarray=False)
    elif place == "zarr":
        anndata.io.write_elem(root := zarr.open_group(folder / "x.zarr", mode="w"), "X", adata.X)
        adata.X = anndata.io.sparse_dataset(root["X"]) if sp.issparse(adata.X) else root["X"]
    elif place != "memory":
        adata.write_h5ad(path)
        if place == "backed":
            return anndata.read_h5ad(path, backed="r")
        return anndata.experimental.read_lazy(path, load_annotation_index=place == "lazy")
    return adata


def loaded(part):
    if hasattr(part, "columns"):
        return in_memory(part)
    if is_on_disk(part):
        part = part.to_memory() if hasattr(part, "to_memory") else part[...]
    return dense(part.compute() if hasattr(part, "dask") else part)


def assert_equal(ours, theirs):
    for part in "obs", "var":
        found, expected = loaded(getattr(ours, part)), getattr(theirs, part)
        assert_same(found[expected.columns], expected)
    assert ours.X.dtype == theirs.X.dtype
    np.testing.assert_array_equal(loaded(ours.X), loaded(theirs.X))
    np.testing.assert_array_equal(loaded(ours.raw.X), loaded(theirs.raw.X))
    assert list(loaded(ours.raw.var).index) == list(theirs.raw.var_names)
    for name in "layers", "obsm", "varm", "obsp", "varp":
        assert set(getattr(ours, name)) == set(getattr(theirs, name))
        for key, expected in getattr(theirs, name).items():
            np.testing.assert_array_equal(loaded(getattr(ours, name)[key]), loaded(expected))


def route(pp, adata, **options):
    pp.calculate_qc_metrics(adata, inplace=True, **QC, **options)
    pp.filter_cells(adata, min_genes=10, **options)
    pp.filter_genes(adata, min_cells=12, **options)
    pp.filter_cells(adata, max_counts=1000, **options)
    pp.filter_genes(adata, min_counts=25, **options)
    return adata


@pytest.mark.parametrize(("form", "place"), STORAGES)
def test_the_route_in_every_storage(form, place, tmp_path):
    # scanpy takes 20 s to compile for sparse input.
    ours, theirs = stored(full(form), place, tmp_path), full("dense")
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    route(sc.pp, theirs)
    assert 10 < theirs.n_obs < 74
    assert 5 < theirs.n_vars < 40
    assert_equal(route(gn.pp, ours), theirs)
    assert hasattr(ours.X, "dask") == (place in ("dask", "lazy", "unindexed"))
    assert files == {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("place", ["memory", "backed", "dask"])
def test_the_route_on_a_gpu(place, gpu, tmp_path):
    ours, theirs = stored(full(), place, tmp_path), full("dense")
    assert_equal(route(gn.pp, ours, device=gpu), route(sc.pp, theirs))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    "options",
    [
        QC,
        {"qc_vars": "mt", "percent_top": None, "log1p": False, "layer": "other"},
        {"percent_top": [40], "expr_type": "umis", "var_type": "tags", "use_raw": True},
    ],
)
def test_columns_and_types(dtype, options):
    adata = full("dense", dtype)
    adata.X[7] = 0
    with np.errstate(invalid="ignore"):
        expected = sc.pp.calculate_qc_metrics(adata, **options)
    for ours, theirs in zip(gn.pp.calculate_qc_metrics(adata, **options), expected, strict=True):
        pd.testing.assert_frame_equal(ours, theirs, check_dtype=dtype == np.int32, rtol=1e-5)
    assert "total_counts" not in adata.obs


def test_raw_with_more_genes():
    adata = full()
    expected = gn.pp.calculate_qc_metrics(adata, **QC)
    keep(adata, "genes", kept := np.arange(40) % 2 == 1, "cpu")
    gn.pp.calculate_qc_metrics(adata, use_raw=True, inplace=True, **QC)
    assert_same(adata.obs[expected[0].columns], expected[0])
    assert_same(adata.var[expected[1].columns], expected[1][kept])


@pytest.mark.parametrize(
    ("name", "bound"), [("filter_cells", {"max_genes": 12}), ("filter_genes", {"max_counts": 30})]
)
def test_what_the_filters_return(name, bound):
    adata, ours, theirs = full(), getattr(gn.pp, name), getattr(sc.pp, name)
    for found in ours(adata.X, **bound), ours(adata, inplace=False, **bound):
        for each, expected in zip(found, theirs(adata.X, **bound), strict=True):
            np.testing.assert_array_equal(each, expected, strict=True)
    assert_equal(ours(adata, copy=True, **bound), theirs(adata, copy=True, **bound))
    assert_equal(adata, full())
    with pytest.warns(gn.GpunormWarning, match="was a view"):
        ours(view := adata[:50], **bound)
    assert_equal(view, theirs(adata[:50].copy(), copy=True, **bound))
    assert_equal(adata, full())


def test_unused_categories_go_with_their_colours():
    adata = full()
    keep(adata, "cells", (adata.obs["batch"] != "b").to_numpy(), "cpu")
    assert list(adata.obs["batch"].cat.categories) == ["z", "m"]
    assert list(adata.uns["batch_colors"]) == ["red", "blue"]


def test_keeping_all_does_nothing(tmp_path):
    adata = stored(full(), "backed", tmp_path)
    gn.pp.filter_cells(adata, min_genes=0)
    assert adata.isbacked
    assert "n_genes" in adata.obs


@pytest.mark.parametrize("place", ["memory", "backed", "dask"])
def test_keeping_nothing(place, tmp_path):
    adata = stored(full(), place, tmp_path)
    gn.pp.filter_cells(adata, min_genes=1000)
    assert loaded(adata.X).shape == adata.shape == (0, 40)


@pytest.mark.parametrize("form", FORMS)
def test_what_exceeds_the_budget_goes_to_scratch(form, tmp_path):
    values = np.random.default_rng(0).poisson(2, (400, 120)).astype(np.uint16)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        anndata.io.write_elem(file, "X", FORMS[form](values))
        X = file["X"] if form == "dense" else anndata.io.sparse_dataset(file["X"])
        adata = anndata.AnnData(X, layers={"counts": X})
        with gn.settings.override(memory=100_000, scratch=tmp_path):
            keep(adata, "cells", cells := np.arange(400) % 9 > 0, "cpu")
            assert is_on_disk(adata.X)
            keep(
                adata, "genes", genes := np.arange(120) % (2 if form == "dense" else 6) == 0, "cpu"
            )
    # Either would fit alone.
    assert (is_on_disk(adata.X), is_on_disk(adata.layers["counts"])) == (False, True)
    for found in adata.X, adata.layers["counts"]:
        np.testing.assert_array_equal(loaded(found), values[cells][:, genes], strict=True)


def test_a_filtered_atlas_is_surveyed_once(tmp_path, monkeypatch):
    gn.simulate(n_cells=300, n_genes=200).write_h5ad(tmp_path / "x.h5ad")
    adata, survey, made = anndata.read_h5ad(tmp_path / "x.h5ad", backed="r"), opening._survey, []
    with gn.settings.override(memory=100_000, scratch=tmp_path):
        gn.pp.filter_cells(adata, min_counts=np.median(adata.to_memory().X.sum(axis=1).A1))
    monkeypatch.setattr(opening, "_survey", lambda source: made.append(1) or survey(source))
    for _ in range(2):
        gn.pp.size_factors(adata, method="library")
    assert len(made) == 1
    expected = gn.size_factors(adata.to_memory().X, method="library")
    np.testing.assert_array_equal(adata.obs["size_factors"], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_a_filtered_atlas_is_written_out_only_for_anndata(dtype, tmp_path, monkeypatch):
    values = np.random.default_rng(0).poisson(np.linspace(0.1, 3, 120), (400, 120)).astype(dtype)
    path, written = tmp_path / "x.h5ad", []
    anndata.AnnData(sp.csr_matrix(values)).write_h5ad(path)
    adata, expected = anndata.read_h5ad(path, backed="r"), anndata.read_h5ad(path)
    file, to_scratch = adata.X.group.file, source.to_scratch
    monkeypatch.setattr(source, "to_scratch", lambda *a: written.append(a) or to_scratch(*a))
    for each in expected, adata:
        with gn.settings.override(memory=100_000, scratch=tmp_path):
            gn.pp.filter_cells(each, min_genes=80)
            gn.pp.filter_genes(each, min_cells=60)
            gn.pp.calculate_qc_metrics(each, percent_top=None, out=False)
    assert isinstance(adata.X, anndata.abc.CSRDataset)
    assert str(adata.shape) in repr(adata.X)
    assert adata.n_obs < 400
    assert adata.n_vars < 120
    np.testing.assert_array_equal(adata.var, expected.var)
    assert not written

    file.close()
    adata.write_h5ad(path)
    adata.write_zarr(tmp_path / "x.zarr")
    again = anndata.read_h5ad(path), anndata.read_zarr(tmp_path / "x.zarr"), adata.to_memory()
    for found in again:
        np.testing.assert_array_equal(found.X.toarray(), expected.X.toarray(), strict=True)
    np.testing.assert_array_equal(adata[3:9, [5, 2]].X.toarray(), expected[3:9, [5, 2]].X.toarray())
    assert len(written) == 1


@pytest.mark.parametrize("place", ["lazy", "unindexed"])
def test_a_lazy_table_can_be_transformed(place, tmp_path):
    adata = stored(full(), place, tmp_path)
    gn.pp.log1p(adata, obsm="table")
    np.testing.assert_allclose(adata.obsm["table"]["x"], np.log1p(np.arange(75) / 2))
    assert gn.pp.calculate_qc_metrics(adata, **QC)[0].index[0] == "cell0"


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("calculate_qc_metrics", {}, "top 500 genes, but there are only 40"),
        ("calculate_qc_metrics", {"percent_top": [0]}, "at least 1"),
        ("calculate_qc_metrics", {"percent_top": 5}, "must be a list"),
        ("calculate_qc_metrics", {"qc_vars": "hb"}, "no such column"),
        ("calculate_qc_metrics", {"qc_vars": [True]}, "must be names"),
        ("calculate_qc_metrics", {"layer": "other", "use_raw": True}, "not both"),
        ("calculate_qc_metrics", {"layer": "none"}, "There is no 'none'"),
        ("filter_cells", {}, "exactly one"),
        ("filter_genes", {"min_cells": 1, "max_cells": 5}, "exactly one"),
        ("filter_genes", {"min_cells": "3"}, "must be a number"),
    ],
)
def test_mistakes(name, options, cause):
    with pytest.raises(gn.InputError, match=cause):
        getattr(gn.pp, name)(full(), **options)
