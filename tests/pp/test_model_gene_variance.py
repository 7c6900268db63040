import numpy as np
import pandas as pd
import pytest

import gpunorm as gn

anndata = pytest.importorskip("anndata")


@pytest.fixture
def adata():
    return gn.simulate(n_cells=90, n_genes=120, depth=3)


def modelled(adata, **options):
    gn.pp.model_gene_variance(adata := adata.copy(), **options)
    return adata.var


def test_keys_are_written_and_can_be_saved(adata, tmp_path):
    gn.pp.highly_deviant_genes(adata, n_top_genes=50)
    gn.pp.model_gene_variance(adata, n_top_genes=10, batch="label")
    adata.write_h5ad(tmp_path / "out.h5ad")
    saved = anndata.read_h5ad(tmp_path / "out.h5ad")
    var, top = saved.var, saved.var.nlargest(10, "variance_bio")
    np.testing.assert_allclose(var["variance_bio"], var["variance_total"] - var["variance_tech"])
    assert (var["variance_fdr"] >= var["variance_p"]).all()
    assert var["distance_to_median"].notna().all()
    assert top["highly_variable_rank"].tolist() == list(range(10))
    assert var["highly_variable"].sum() == var["highly_variable_rank"].count() == 10
    params = saved.uns["gpunorm"]["model_gene_variance"]["params"]
    assert params == {"batch": "label", "n_top_genes": 10}


def test_size_factors_default_to_the_column_and_then_to_the_totals(adata):
    by_totals = modelled(adata, size_factors=adata.X.sum(axis=1).A1)
    by_truth = modelled(adata, size_factors="true_size_factors")
    assert not by_totals.equals(by_truth)
    pd.testing.assert_frame_equal(modelled(adata), by_totals)
    adata.obs["size_factors"] = adata.obs["true_size_factors"]
    pd.testing.assert_frame_equal(modelled(adata), by_truth)


def test_spike_ins_take_no_part(adata):
    adata.var["spike_in"] = np.arange(120) < 20
    var = modelled(adata)
    pd.testing.assert_frame_equal(var[20:], modelled(adata[:, 20:]))
    assert var["variance_total"][:20].isna().all()
    assert not var["highly_variable"][:20].any()


def test_it_takes_counts_from_a_layer_and_refuses_logs(adata):
    expected, adata.layers["counts"] = modelled(adata), adata.X.copy()
    adata.X = gn.log_normalize(adata.X, adata.obs["true_size_factors"])
    pd.testing.assert_frame_equal(modelled(adata, layer="counts"), expected)
    with pytest.raises(gn.InputError, match="Layers that look like counts: 'counts'"):
        modelled(adata)
    with pytest.raises(gn.InputError, match="obs has no such column"):
        modelled(adata, layer="counts", batch="donor")
