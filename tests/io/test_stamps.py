"""A result is taken unasked only for the cells that it was made for."""

import numpy as np
import pytest

import gpunorm as gn

anndata = pytest.importorskip("anndata")
from gpunorm.io.slots import own_factors, own_genes_column  # noqa: E402

MERGES = [None, "same", "unique", "first", "only"]


def processed(adata):
    gn.pp.normalize(adata, method="library")
    gn.pp.highly_deviant_genes(adata, n_top_genes=30)
    gn.pp.log_pca(adata, 3)
    return adata


@pytest.fixture
def parts():
    adata = gn.simulate(n_cells=160, n_genes=80, depth=4)
    return adata[:80].copy(), adata[80:].copy()


def taken(adata):
    gn.pp.log_pca(adata := adata.copy(), 2)
    used = adata.uns["gpunorm"]["log_pca"]["params"]
    return used.get("size_factors"), used.get("genes")


@pytest.mark.filterwarnings("ignore::gpunorm.GpunormWarning")
@pytest.mark.parametrize("join", ["inner", "outer"])
@pytest.mark.parametrize("merge", MERGES)
def test_results_of_joined_samples_are_not_taken(parts, merge, join):
    options = {"join": join, "merge": merge, "uns_merge": merge}
    assert taken(anndata.concat([processed(parts[0]), parts[1]], **options)) == (None, None)
    joined = anndata.concat([parts[0], processed(parts[1])], **options)
    assert taken(joined[::-3]) == (None, None)
    with pytest.raises(gn.InputError):
        gn.load_fit(joined)


def test_results_last_through_subsets_names_files_and_their_own_join(parts, tmp_path):
    adata = processed(parts[0])[::-2, 5:].copy()
    adata.obs_names = [f"new{n}" for n in range(adata.n_obs)]
    adata = anndata.concat([adata[20:], adata[:20]], merge="same", uns_merge="same")
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata = gn.read(tmp_path / "a.h5ad")
    assert taken(adata) == ("size_factors", "highly_variable")
    assert len(gn.load_fit(adata).scores) == 40


def test_columns_that_are_written_anew_or_named_are_taken(parts):
    joined = anndata.concat([processed(each) for each in parts], merge="first")
    gn.pp.log_pca(joined, 2, size_factors="size_factors", genes="highly_variable")
    assert joined.varm["PCs"].any(axis=1).sum() == 30
    assert taken(joined[:80]) == ("size_factors", "highly_variable")
    joined.obs["size_factors"] *= np.repeat([1, 2], 80)
    joined.var["highly_variable"] = np.arange(80) < 40
    assert (own_factors(joined), own_genes_column(joined)) == ("size_factors", "highly_variable")


def test_joined_factors_of_earlier_versions_are_known_by_their_means(parts):
    for each in parts:
        gn.pp.size_factors(each, method="pooled")
        del each.obs["size_factors_stamp"]
        assert own_factors(each) == "size_factors"
    with pytest.warns(gn.GpunormWarning, match="each of the joined samples"):
        assert own_factors(anndata.concat(parts)) is None


def test_factors_of_the_drop_in_are_each_samples_own(parts):
    for each in parts:
        gn.pp.normalize_total(each, key_added="size_factors")
        assert own_factors(each) == "size_factors"
    with pytest.warns(gn.GpunormWarning, match="each of the joined samples"):
        assert own_factors(anndata.concat(parts)) is None


def test_projected_cells_may_join_their_reference(parts):
    reference, query = processed(parts[0]), parts[1]
    gn.pp.project(query, reference)
    assert len(gn.load_fit(anndata.concat([query, reference], uns_merge="first")).scores) == 160


@pytest.mark.parametrize(("key", "use_raw"), [(None, False), (None, True), ("X_mine", False)])
@pytest.mark.parametrize("step", ["embed", "glm_pca", "integrate"])
def test_project_leaves_nothing_of_the_embedding_that_it_replaces(parts, step, key, use_raw):
    for each in parts:
        getattr(gn.pp, step)(each, n_comps=2, batch=np.arange(80) % 2, key_added=key)
    query = parts[1]
    query.raw = query.copy()
    gn.pp.project(query, parts[0], use_raw=use_raw)
    assert list(query.varm) == ["true_means"]
    assert set(query.uns) == {"gpunorm", "simulation"}
    assert not query.uns["gpunorm"]["models"]
    assert step not in query.uns["gpunorm"]


@pytest.mark.parametrize("use_raw", [False, True])
def test_a_second_layer_leaves_the_results_of_the_first(parts, use_raw):
    adata = parts[0]
    adata.raw = adata.copy()
    gn.pp.normalize(adata, method="tmm")
    before, record = adata.obs.copy(), adata.uns["gpunorm"]["size_factors"]
    options = {"key_added": "other", "use_raw": use_raw}
    gn.pp.normalize(adata, method="tmm", genes=np.arange(40), **options)
    assert adata.obs[before.columns].equals(before)
    assert adata.uns["gpunorm"]["size_factors"] == record
    assert set(adata.obs) - set(before) == {"other_size_factors", "other_tmm_norm_factor"}
    gn.pp.normalize(adata, method="library", **options)
    assert set(adata.obs) - set(before) == {"other_size_factors"}
    assert adata.uns["gpunorm"]["layers"]["normalized"]["params"]["method"] == "tmm"


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_the_commands_leave_no_stale_result(parts, tmp_path, suffix):
    from gpunorm.cli import main

    first, second, out = (str(tmp_path / name) for name in ("a.h5ad", "b.h5ad", f"c.{suffix}"))
    processed(parts[0]).write_h5ad(first)
    processed(parts[1]).uns["log1p"] = {}
    parts[1].layers["counts"] = parts[1].X
    parts[1].write_h5ad(second)
    to_output = [second, "-o", out, "--force", "--layer=counts"]
    assert main(["project", *to_output, "--reference", first]) == 0
    placed = gn.read(out)
    assert "PCs" not in placed.varm
    assert "pca" not in placed.uns
    assert (
        main(["preprocess", *to_output, "--method=tmm", "--key-added=b", "--embedding=log-pca"])
        == 0
    )
    ready = gn.read(out)
    assert ready.obs["size_factors"].equals(parts[1].obs["size_factors"])
    assert ready.uns["pca"]["params"]["size_factors"] == "b_size_factors"
    assert main(["normalize", *to_output, "--method=sctransform", "--log-in-x"]) == 0
    assert "log1p" not in gn.read(out).uns


@pytest.mark.filterwarnings("ignore::gpunorm.GpunormWarning")
def test_a_study_takes_no_samples_own_factors_and_has_its_samples_as_batches(parts, tmp_path):
    for name, each in zip("ab", parts, strict=True):
        each.obs["size_factors"] = each.obs["true_size_factors"]
        each.write_h5ad(tmp_path / f"{name}.h5ad")
    study = gn.read(tmp_path)
    assert taken(study)[0] is None
    for step in "size_factors", "highly_deviant_genes":
        for given, used in (None, "sample"), (False, None):
            getattr(gn.pp, step)(study, batch=given)
            assert study.uns["gpunorm"][step]["params"].get("batch") == used
    assert own_factors(study) == "size_factors"


def test_a_regressed_column_may_have_an_equals_sign_in_its_name(parts):
    adata = parts[0]
    adata.obs["dose"], adata.obs["dose=high"] = "x", ["a=1", "b=2"] * 40
    gn.pp.log_pca(adata, 2, regress_out=["label", "dose=high"])
    gn.pp.project(query := adata.copy(), adata, key_added="placed")
    np.testing.assert_allclose(query.obsm["placed"], adata.obsm["X_pca"], atol=1e-3)
