from io import BytesIO

import numpy as np
import pytest

import gpunorm as gn

Figure = pytest.importorskip("matplotlib.figure").Figure


@pytest.fixture
def adata():
    adata = gn.simulate(n_cells=90, n_genes=120, depth=3)
    adata.var["spike_in"] = np.arange(120) < 5
    adata.var_names = [f"$_{i}_$" for i in range(120)]  # not a formula
    return adata


@pytest.mark.parametrize("batch", [None, "label"])
def test_the_trend_marks_and_names_the_chosen_genes(adata, batch):
    gn.pp.model_gene_variance(adata, n_top_genes=12, batch=batch)
    figure = gn.pl.gene_variance(adata, n_names=3, figure=Figure())
    (panel,), chosen = figure.axes, adata.var[adata.var["highly_variable"]]
    others, marked = (each.get_offsets() for each in panel.collections[:2])
    assert (len(others), len(panel.lines)) == (103, batch is None)
    np.testing.assert_array_equal(marked, chosen[["variance_mean", "variance_total"]])
    assert {each.get_text() for each in panel.texts} == set(
        chosen["variance_bio"].nlargest(3).index
    )
    figure.savefig(BytesIO(), dpi=30)


def test_deviance_is_ranked_in_the_family_that_chose(adata):
    gn.pp.highly_deviant_genes(adata, n_top_genes=12, family="poisson")
    figure = gn.pl.gene_deviance(adata, figure=Figure())
    ranks, deviances = figure.axes[0].collections[1].get_offsets().T
    assert ranks.tolist() == list(range(1, 13))
    np.testing.assert_array_equal(deviances, adata.var["poisson_deviance"].nlargest(12))
    figure.savefig(BytesIO(), dpi=30)


@pytest.mark.parametrize(
    ("plot", "step"),
    [("gene_variance", "model_gene_variance"), ("gene_deviance", "highly_deviant")],
)
def test_errors_say_what_to_run(adata, plot, step):
    with pytest.raises(gn.InputError, match=f"Run gpunorm.pp.{step}"):
        getattr(gn.pl, plot)(adata)
    with pytest.raises(gn.InputError, match="takes an AnnData, not DataFrame"):
        getattr(gn.pl, plot)(adata.var)
