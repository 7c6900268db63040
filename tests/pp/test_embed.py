import anndata
import numpy as np
import pytest

import gpunorm as gn


@pytest.fixture
def adata():
    return gn.simulate("strong", n_cells=90, n_genes=120, depth=3)


def test_it_embeds_the_marked_genes_under_scanpys_keys(adata, tmp_path):
    gn.pp.highly_deviant_genes(adata, n_top_genes=40)
    gn.pp.embed(adata)
    adata.write_h5ad(tmp_path / "embedded.h5ad")
    stored, marked = anndata.read_h5ad(tmp_path / "embedded.h5ad"), adata.var["highly_variable"]
    expected = gn.embed(adata.X, genes=marked)
    np.testing.assert_array_equal(stored.obsm["X_pca"], expected.scores)
    np.testing.assert_array_equal(stored.varm["PCs"][marked], expected.loadings)
    assert not stored.varm["PCs"][~marked].any()
    np.testing.assert_array_equal(stored.uns["pca"]["variance_ratio"], expected.variance_ratio)
    assert stored.uns["gpunorm"]["embed"]["params"]["n_comps"] == 30


def test_other_keys_a_layer_and_size_factors(adata):
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    with pytest.raises(gn.InputError, match="counts"):
        gn.pp.embed(adata)
    gn.pp.embed(adata, 2, size_factors="true_size_factors", key_added="free", layer="counts")
    expected = gn.embed(adata.layers["counts"], 2, size_factors=adata.obs["true_size_factors"])
    np.testing.assert_array_equal(adata.obsm["free"], expected.scores)
    assert (set(adata.obsm), set(adata.varm)) == ({"free"}, {"free", "true_means"})


@pytest.mark.parametrize("key", ["gpunorm", "a/b", ""])
def test_keys_that_would_lose_data(adata, key):
    with pytest.raises(gn.InputError, match="key_added"):
        gn.pp.embed(adata, key_added=key)
    assert not adata.obsm


def test_deviant_genes_are_chosen_among_the_given(adata):
    gn.pp.highly_deviant_genes(adata, n_top_genes=20)
    first = adata.var.copy()
    adata.var["allowed"] = ~first["highly_variable"]
    gn.pp.highly_deviant_genes(adata, n_top_genes=20, genes="allowed")
    next_best = first["binomial_deviance"].nlargest(40).index[20:]
    assert set(adata.var_names[adata.var["highly_variable"]]) == set(next_best)
    assert adata.var["binomial_deviance"].equals(first["binomial_deviance"])


def test_it_records_and_says_where_its_genes_came_from(adata, monkeypatch, capsys):
    def origin(**options):
        gn.pp.embed(adata, 2, **options)
        return adata.uns["gpunorm"]["embed"]["genes_from"]

    monkeypatch.setattr("gpunorm.pp._embed.is_watched", lambda: True)
    assert origin() == "chosen by their variation"
    assert origin(genes=range(9)) == "the given genes"
    gn.pp.highly_deviant_genes(adata, n_top_genes=20)
    assert origin(n_top_genes=30, batch="label") == 'chosen by their variation within obs["label"]'
    assert adata.varm["PCs"].any(axis=1).sum() == 30
    assert capsys.readouterr().err == ""
    assert origin().startswith('var["highly_variable"], the most deviant')
    assert "the most deviant" in capsys.readouterr().err


def test_the_samples_of_a_study_are_its_batches(adata, tmp_path):
    del adata.varm["true_means"]
    for name in "ab":
        adata[(adata.obs["label"] == "population_1") == (name == "a")].write_h5ad(
            tmp_path / f"{name}.h5ad"
        )
    study = gn.read([tmp_path / "a.h5ad", tmp_path / "b.h5ad"])
    for batch, expected in (None, study.obs["sample"]), (False, None):
        gn.pp.embed(study, 2, batch=batch)
        scores = gn.embed(study.X, 2, batch=expected).scores
        np.testing.assert_array_equal(study.obsm["X_pca"], scores)
