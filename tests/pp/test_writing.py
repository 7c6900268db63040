"""The frame into which methods plug, with a method made for the purpose."""

from dataclasses import dataclass

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.base.options import CellOption
from gpunorm.matrix.scaling import divided
from gpunorm.methods import registry
from gpunorm.stats.fit import InObs, InUns, InVar, ValueFit
from tests.matrices import dense

anndata = pytest.importorskip("anndata")


@dataclass(frozen=True)
class Halved(ValueFit):
    condition: InObs | None
    interval: InObs
    used: InVar
    steps: InUns[dict]
    unmarked: int = 0


def halve(counts, *, conditions: CellOption = None, log=True) -> Halved:
    values = divided(counts, np.full(counts.n_cells, 2.0), log=log)
    labels = None if conditions is None else np.asarray(conditions)
    steps = {"T/NK": np.int64(3), 7: ["a", "b"], "absent": None}
    return Halved(values, labels, np.ones((counts.n_cells, 2)), counts.genes, steps)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.METHODS, "half", f"{__name__}:halve")


@pytest.fixture
def adata():
    return gn.simulate(n_cells=80, n_genes=80, depth=3)


def test_fitted_parameters_are_saved(adata, tmp_path):
    gn.pp.normalize(adata, method="half", conditions="label", log=False)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    saved = anndata.read_h5ad(tmp_path / "saved.h5ad")
    np.testing.assert_array_equal(dense(saved.layers["normalized"]), dense(adata.X) / 2)
    assert list(saved.obs["half_condition"]) == list(adata.obs["label"])
    assert saved.obsm["half_interval"].shape == (80, 2)
    assert saved.var["half_used"].all()
    fit = saved.uns["gpunorm"]["fits"]["half"]
    assert set(fit) == {"steps", "keys", "key_added"}
    assert (fit["steps"]["T_NK"], list(fit["steps"]["7"])) == (3, ["a", "b"])


def test_a_fit_lasts_as_long_as_its_layer(adata):
    gn.pp.normalize(adata)
    gn.pp.normalize(adata, method="half", conditions="label", key_added="other")
    assert {"size_factors", "size_factor_status", "half_condition"} <= set(adata.obs)

    gn.pp.normalize(adata, method="half", key_added="other")
    assert "half_condition" not in adata.obs

    gn.pp.size_factors(adata, method="library")
    assert "half_used" in adata.var
    gn.pp.normalize(adata, method="library", key_added="other")
    assert "half_used" not in adata.var
    assert "half_interval" not in adata.obsm
    assert list(adata.uns["gpunorm"]["fits"]) == ["library"]


@pytest.mark.parametrize("first", [gn.pp.size_factors, gn.pp.normalize])
def test_only_size_factors_replace_size_factors(adata, first):
    first(adata, method="tmm")
    before = adata.obs.copy()
    gn.pp.normalize(adata, method="half")
    assert adata.obs.equals(before)
    assert adata.uns["gpunorm"]["size_factors"]["params"]["method"] == "tmm"
    assert "key_added" not in adata.uns["gpunorm"]["fits"]["tmm"]

    gn.pp.size_factors(adata, method="library")
    assert "tmm_norm_factor" not in adata.obs
    assert list(adata.uns["gpunorm"]["fits"]) == ["half", "library"]


def test_factors_of_the_user_are_kept(adata):
    adata.obs["size_factors"] = 3.0
    gn.pp.normalize(adata, method="half")
    assert (adata.obs["size_factors"] == 3).all()


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_command_line_removes_an_outdated_fit(adata, tmp_path, suffix):
    from gpunorm.cli import main

    gn.pp.normalize(adata, method="half", conditions="label")
    adata.write_h5ad(tmp_path / "in.h5ad")
    output = tmp_path / f"out.{suffix}"
    assert main(["normalize", str(tmp_path / "in.h5ad"), "-o", str(output), "--method=pooled"]) == 0
    written = gn.read(output)
    assert "half_condition" not in written.obs
    assert "half_interval" not in written.obsm
    assert list(written.uns["gpunorm"]["fits"]) == ["pooled"]


@pytest.mark.parametrize("method", ["library", "pooled"])
def test_target_sum_is_the_mean_total(adata, method):
    gn.pp.normalize(adata, method=method, target_sum=500, log=False)
    totals = dense(adata.layers["normalized"]).sum(axis=1)
    np.testing.assert_allclose(totals if method == "library" else totals.mean(), 500, rtol=1e-5)
    np.testing.assert_allclose(adata.obs["size_factors"].mean(), 1)


def test_what_a_matrix_method_cannot_do_is_refused(adata):
    with pytest.raises(gn.InputError, match=r"through gpunorm\.pp\.normalize"):
        gn.size_factors(adata.X, method="half")
    with pytest.raises(gn.InputError, match="sets its own scale"):
        gn.pp.normalize(adata, method="half", target_sum=1e4)
    with pytest.raises(gn.InputError, match="`target_sum` must be"):
        gn.pp.normalize(adata, target_sum=0)
    assert "gpunorm" not in adata.uns


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_a_view_loses_an_outdated_fit_and_its_parent_keeps_it(adata):
    gn.pp.size_factors(adata, method="tmm")
    view = adata[:50]
    gn.pp.size_factors(view, method="deseq")
    assert ("tmm_norm_factor" in view.obs, "tmm_norm_factor" in adata.obs) == (False, True)
    assert ("deseq_reference" in view.var, "deseq_reference" in adata.var) == (True, False)
    assert list(adata.uns["gpunorm"]["fits"]) == ["tmm"]


def test_text_is_not_taken_for_a_switch(adata):
    with pytest.raises(gn.InputError, match="`positive` must be True or False, not 'no'"):
        gn.pp.normalize(adata, positive="no")
