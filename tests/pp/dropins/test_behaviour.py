"""What is changed in place, where results lie, and what is refused."""

import anndata
import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.embeddings.residuals import NullModel
from gpunorm.matrix import _cpu
from tests.annotated import OnGpu, annotated, assert_same
from tests.matrices import GPU_FORMS, HOST_FORMS, dense, small_counts

pp = gn.pp


def recipe(adata, **options):
    pp.highly_variable_genes(adata, n_top_genes=20, batch_key="batch", **options)
    pp.normalize_pearson_residuals_pca(adata, n_comps=3, **options)
    pp.normalize_pearson_residuals(adata, layer="other", **options)
    pp.normalize_total(adata, exclude_highly_expressed=True, max_fraction=0.5, **options)
    pp.normalize_total(adata, key_added="factor", **options)
    pp.log1p(adata, base=10, **options)
    return adata


def assert_recipe(adata, load):
    expected = recipe(annotated(), device="cpu")
    assert_same(dense(load(adata.X)), dense(expected.X))
    assert_same(load(adata.layers["other"]), expected.layers["other"])
    assert_same(dict(adata.obsm), dict(expected.obsm))
    for table, name in ("var", "residual_variances"), ("var", "variances"), ("obs", "factor"):
        assert_same(*(np.asarray(getattr(each, table)[name]) for each in (adata, expected)))


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, sp.csr_matrix])
def test_floats_are_overwritten_unless_copied(form, fast_device):
    adata = annotated(form)
    X, counts = adata.X, dense(adata.X).copy()
    pp.normalize_total(adata, inplace=False, device=fast_device)
    pp.log1p(X, copy=True, device=fast_device)
    np.testing.assert_array_equal(dense(X), counts)
    pp.normalize_total(adata, target_sum=1, device=fast_device)
    assert adata.X is X
    assert pp.log1p(X, device=fast_device) is X
    assert_same(dense(X), np.log1p(counts / counts.sum(axis=1, keepdims=True)))


@pytest.mark.parametrize("form", [name for name in HOST_FORMS if name != "duplicates"])
def test_log1p_of_any_matrix_in_small_chunks(form):
    counts = np.minimum(small_counts()[0], 100)
    logged = pp.log1p(HOST_FORMS[form](counts.copy()), device=CpuDevice(chunk_bytes=2000))
    assert_same(dense(logged), np.log1p(counts))


@pytest.mark.parametrize("backed", [None, "r"])
def test_chunk_arguments_bound_what_is_worked_on_at_once(backed, tmp_path, monkeypatch):
    counts = small_counts()[0] + 1.0
    anndata.AnnData(counts).write_h5ad(tmp_path / "in.h5ad")
    adata = anndata.read_h5ad(tmp_path / "in.h5ad", backed=backed)
    cells, values, tile, log = [], [], NullModel.tile, _cpu.log_values
    monkeypatch.setattr(NullModel, "tile", lambda *a: cells.append(len(a[1])) or tile(*a))
    monkeypatch.setattr(_cpu, "log_values", lambda *a: values.append(a[1].size) or log(*a))
    pp.highly_variable_genes(adata, n_top_genes=5, chunksize=12, device="cpu")
    assert 1 < max(cells) <= 12 * adata.n_obs / adata.n_vars
    pp.log1p(adata, chunked=True, chunk_size=20, device="cpu")
    assert max(values) == 20 * adata.n_vars
    assert_same(adata.X, np.log1p(counts))


@pytest.mark.parametrize("function", ["normalize_total", "log1p"])
@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_counts_that_were_saved_without_a_copy_are_kept(function, form):
    counts = small_counts()[0] + 1.0
    in_raw, in_layer, alone = (anndata.AnnData(form(counts)) for _ in range(3))
    in_raw.raw, in_layer.layers["counts"] = in_raw, in_layer.X
    for adata in alone, in_raw, in_layer:
        getattr(pp, function)(adata)
        assert_same(adata.X, alone.X)
    assert_same(dense(in_raw.raw.X), counts)
    assert_same(dense(in_layer.layers["counts"]), counts)


def test_log1p_of_a_vector():
    assert_same(pp.log1p(np.arange(5.0)), np.log1p(np.arange(5.0)))


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_a_view_leaves_its_parent_alone(form):
    parent = annotated(form)
    view = parent[:30]
    returned = pp.normalize_total(view, target_sum=7, inplace=False)["X"]
    with pytest.warns(gn.GpunormWarning, match="was a view"):
        pp.normalize_total(view, target_sum=7)
    assert_same(dense(view.X).sum(axis=1), np.full(30, 7.0))
    assert_same(returned, view.X)
    assert_same(parent, annotated(form))


@pytest.mark.parametrize("form", ["csr", "csc", "dense column-major"])
def test_gpu_data_stay_there(form, found_gpu):
    host = annotated()
    adata = anndata.AnnData(obs=host.obs, var=host.var, obsm=dict(host.obsm))
    adata.__class__ = OnGpu
    adata.X = GPU_FORMS[form](found_gpu, dense(host.X))
    adata.layers = {"other": GPU_FORMS[form](found_gpu, dense(host.layers["other"]))}
    recipe(adata)
    assert found_gpu.holds(adata.X)
    assert found_gpu.holds(adata.layers["other"])
    assert_recipe(adata, dense)


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_dask_stays_lazy(form, tmp_path):
    da = pytest.importorskip("dask.array")
    adata = annotated(form)
    blocks = adata.X
    adata.X = da.from_array(blocks, chunks=(20, -1), asarray=False)
    adata.layers["other"] = da.from_array(adata.layers["other"], chunks=(31, -1), asarray=False)
    assert_recipe(recipe(adata), lambda lazy: lazy.compute())
    assert_same(blocks, annotated(form).X)


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_a_backed_file_is_left_alone(form, mode, tmp_path):
    saved = annotated(form)
    saved.raw = saved
    saved.write_h5ad(tmp_path / "counts.h5ad")
    adata = anndata.read_h5ad(tmp_path / "counts.h5ad", backed=mode)
    assert_same(pp.log1p(adata, copy=True).X, np.log1p(saved.X))
    assert_recipe(recipe(adata), lambda matrix: matrix)
    assert_same(adata.raw.X[:], saved.X)
    del adata
    assert_same(anndata.read_h5ad(tmp_path / "counts.h5ad").X, saved.X)


def test_results_can_be_saved(tmp_path):
    adata = recipe(annotated())
    adata.write_h5ad(tmp_path / "saved.h5ad")
    assert_same(anndata.read_h5ad(tmp_path / "saved.h5ad").X, adata.X)


def test_empty_cells_and_genes_have_residuals_of_zero():
    adata = annotated(np.array)
    adata.X[7], adata.X[:, 11] = 0, 0
    residuals = pp.normalize_pearson_residuals(adata, inplace=False)["X"]
    assert not residuals[7].any()
    assert not residuals[:, 11].any()
    table = pp.highly_variable_genes(adata, n_top_genes=5, inplace=False)
    assert_same(table["residual_variances"].to_numpy(), residuals.var(axis=0, dtype=float))


def test_warnings():
    adata = annotated(np.array)
    adata.X[0] = 0
    with pytest.warns(gn.GpunormWarning, match="Some cells have zero counts"):
        pp.normalize_total(adata)
    pp.log1p(adata)
    with pytest.warns(gn.GpunormWarning, match="already log-transformed"):
        pp.log1p(adata)
    with pytest.warns(gn.GpunormWarning, match="non-integers were found"):
        pp.normalize_pearson_residuals(adata)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (pp.normalize_total, {"copy": True, "inplace": False}, "cannot be used with"),
        (pp.normalize_total, {"max_fraction": 2}, "max_fraction"),
        (pp.normalize_total, {"target_sum": 0}, "target_sum"),
        (pp.normalize_total, {"layer": "other", "obsm": "protein"}, "not both"),
        (pp.log1p, {"layer": "counts"}, "no 'counts' in layers, only: 'other'"),
        (pp.log1p, {"base": 1}, "base"),
        (pp.normalize_pearson_residuals, {"theta": 0}, "theta"),
        (pp.normalize_pearson_residuals, {"clip": -1}, "clip"),
        (pp.normalize_pearson_residuals_pca, {"kwargs_pca": {"zero_center": False}}, "zero_center"),
        (pp.normalize_pearson_residuals_pca, {"mask_var": "absent"}, "no such column"),
        (pp.normalize_pearson_residuals_pca, {}, "n_comps"),
        (pp.highly_variable_genes, {}, "n_top_genes"),
        (pp.highly_variable_genes, {"n_top_genes": 5, "flavor": "vst"}, "flavor"),
    ],
)
def test_a_refused_call_changes_nothing(function, options, message):
    adata = annotated()
    with pytest.raises(gn.InputError, match=message):
        function(adata, **options)
    assert_same(adata, annotated())


def test_a_lazy_anndata(tmp_path):
    pytest.importorskip("xarray")
    annotated().write_h5ad(tmp_path / "counts.h5ad")
    adata = recipe(anndata.experimental.read_lazy(tmp_path / "counts.h5ad"))
    assert_recipe(adata, lambda lazy: lazy.compute())


def test_results_over_the_memory_budget_stay_on_disk(tmp_path):
    annotated(n_cells=3000).write_h5ad(tmp_path / "counts.h5ad")
    adata, expected = anndata.read_h5ad(tmp_path / "counts.h5ad", "r"), annotated(n_cells=3000)
    with gn.settings.override(memory="500kB", scratch=tmp_path):
        for each in adata, expected:
            pp.normalize_total(each)
            pp.log1p(each)
        twice = pp.log1p(adata, layer="other", copy=True)
    assert_same(adata.X.to_memory(), expected.X)
    assert_same(twice.X.to_memory(), expected.X)
