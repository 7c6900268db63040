from functools import partial

import anndata
import numpy as np
import pytest

import gpunorm as gn
from gpunorm.cli import main
from gpunorm.methods.registry import method_named
from gpunorm.simulation import draw
from tests.factors.pooling.measures import spread_over_repeats

X = draw("moderate", n_cells=60, n_genes=120).counts
OPTIONS = {"clusters": np.arange(60) // 30, "pool_sizes": [5, 8], "standard_errors": True}


def errors(counts, **options):
    return gn.refined_size_factors(
        counts, **({"device": "cpu"} | OPTIONS | options)
    ).standard_errors


@pytest.mark.parametrize("method", ["pooled", "refined"])
@pytest.mark.parametrize("depth", [0.5, 30])  # at 30, overdispersion is most of the noise
def test_they_match_the_spread_over_repeated_simulations(method, depth):
    drawn = draw("moderate", n_cells=330, n_genes=400, depth=depth)
    fit = partial(method_named(method).function, clusters=drawn.populations, device="cpu")
    found = fit(drawn.counts, standard_errors=True)
    ratios = found.standard_errors / spread_over_repeats(lambda Y: fit(Y).size_factors, drawn, 20)
    by_depth = np.array_split(ratios[np.argsort(drawn.size_factors)], 3)
    assert np.abs(np.log(np.median(by_depth, axis=1))).max() < np.log(1.2)
    np.testing.assert_array_equal(found.size_factors, fit(drawn.counts).size_factors)


def test_they_follow_the_seed_and_not_the_device(gpu):
    expected = errors(X)
    np.testing.assert_allclose(errors(X, device=gpu), expected, rtol=1e-6)
    assert not np.allclose(errors(X, rng=1), expected, rtol=0.01)


def test_on_disk_and_on_dask(tmp_path):
    anndata.AnnData(X).write_h5ad(tmp_path / "counts.h5ad")
    backed = anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    with gn.settings.override(scratch=tmp_path, memory="100kB"):
        np.testing.assert_allclose(errors(backed.X), errors(X), rtol=1e-6)
    array = pytest.importorskip("dask.array").from_array(X, (25, -1), asarray=False)
    np.testing.assert_allclose(errors(array), errors(X), rtol=1e-6)


def test_an_empty_cell_has_none_and_cells_that_halves_miss_raise_no_warning():
    counts = X.toarray()
    counts[:2] = 0
    counts[1, 0] = 1
    with pytest.warns(gn.GpunormWarning, match="1 of 60") as caught:
        found = errors(counts)
    assert len(caught) == 1
    assert found[0] == 0
    assert (found[1:] > 0).all()


def test_they_are_stored_as_long_as_their_factors():
    adata = anndata.AnnData(X)
    gn.pp.normalize(adata, method="refined", device="cpu", **OPTIONS)
    np.testing.assert_array_equal(adata.obs["size_factor_se"], errors(X))
    gn.pp.size_factors(adata, device="cpu")
    assert "size_factor_se" not in adata.obs


def test_the_function_that_would_drop_them_refuses():
    with pytest.raises(gn.InputError, match=r"use .*gpunorm\.pooled_size_factors"):
        gn.size_factors(X, standard_errors=True)


def test_on_the_command_line(tmp_path, capsys):
    source, target = tmp_path / "in.h5ad", tmp_path / "out.h5ad"
    anndata.AnnData(X).write_h5ad(source)
    options = ["--method", "pooled", "--standard-errors"]
    assert main(["normalize", str(source), "-o", str(target), *options]) == 0
    assert "size_factor_se" in capsys.readouterr().out
    expected = gn.pooled_size_factors(X, standard_errors=True).standard_errors
    np.testing.assert_allclose(anndata.read_h5ad(target).obs["size_factor_se"], expected)
