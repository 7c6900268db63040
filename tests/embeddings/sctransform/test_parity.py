"""Against sctransform 0.4.3 and Seurat 5.5.1."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.embeddings.sctransform.fit import fit_samples, random_draws
from gpunorm.embeddings.sctransform.residuals import as_sparse, variable_genes
from gpunorm.matrix import as_counts
from gpunorm.stats.moments import as_batches
from gpunorm.stats.regression import regressed
from tests.matrices import real_adata, shared_path


@dataclass
class GivenDraws:
    drawn_cells: np.ndarray | None
    drawn_genes: np.ndarray

    def cells(self, members):
        return members if self.drawn_cells is None else np.sort(self.drawn_cells)

    def genes(self, candidates, abundances):
        assert np.isin(self.drawn_genes, candidates).all()
        return self.drawn_genes


@cache
def data(name):
    reference = dict(np.load(shared_path(f"reference/sctransform/{name}.npz")))
    return real_adata(name), reference


def with_draws_of(name, run):
    adata, r = data(name)
    counts, samples = as_counts(adata.X, "cpu"), as_batches(None, adata.n_obs)
    draws = GivenDraws(r.get(f"{run}_step1_cells"), r[f"{run}_step1_genes"])
    return counts, samples, fit_samples(counts, samples, draws), r


@pytest.mark.parametrize("run", ["seed1", "seed2", "seed3", "full"])
@pytest.mark.parametrize("name", ["pbmc3k", "pbmc_facs"])
def test_the_model_with_rs_draws(name, run):
    *_, models, r = with_draws_of(name, run)
    genes = np.flatnonzero(~np.isnan(models.theta[0]))
    np.testing.assert_array_equal(genes, r["genes"])
    np.testing.assert_allclose(models.floors, r[f"{run}_min_variance"], rtol=1e-6)
    np.testing.assert_allclose(models.theta[0, genes], r[f"{run}_theta"], rtol=0.01)
    np.testing.assert_allclose(models.intercept[0, genes], r[f"{run}_intercept"], 0, 0.003)
    variances = models.residual_variance[0, genes]
    np.testing.assert_allclose(variances, r[f"{run}_residual_variance"], rtol=0.005)


def test_corrected_counts_with_rs_draws():
    counts, samples, models, r = with_draws_of("pbmc3k", "seed1")
    found = as_sparse(models.corrected(counts, samples.codes))
    assert (found[:100][:, r["block_genes"]].toarray() != r["seed1_corrected"]).mean() < 1e-3
    totals = np.asarray(found.sum(axis=0)).ravel()[r["genes"]]
    assert np.abs(totals - r["seed1_corrected_gene_totals"]).sum() < 1e-4 * totals.sum()


def test_seurats_scale_data():
    """The reference has lost the order of this draw, which moves the intercepts a little."""
    counts, samples, models, r = with_draws_of("pbmc_facs", "seurat")
    top = variable_genes(models.residual_variance, 3000, np.arange(counts.n_genes))
    assert np.isin(top, r["seurat_variable_genes"]).sum() >= 2995
    view = models.residuals(counts, samples.codes).taking(r["seurat_variable_genes"][:100])
    detected = data("pbmc_facs")[0].X.getnnz(axis=1)[:, None]
    for values, run in (view, "seurat"), (regressed(view, detected, samples), "regress"):
        np.testing.assert_allclose(values.compute()[:100], r[f"{run}_scaled"], 0.005, 0.015)


@pytest.mark.parametrize("name", ["pbmc3k", "pbmc_facs"])
def test_own_draws_are_within_the_spread_of_rs_seeds(name):
    adata, r = data(name)
    gn.pp.sctransform(adata := adata.copy(), n_comps=2, device="cpu")
    found, finite = adata.var.iloc[r["genes"]], np.isfinite(r["seurat_theta"])
    assert adata.var["highly_variable"].to_numpy()[r["seurat_variable_genes"]].sum() >= 2884
    theta = np.abs(found["sct_theta"][finite] / r["seurat_theta"][finite] - 1)
    assert (np.quantile(theta, [0.5, 0.99]) <= [0.09, 0.18]).all()
    intercept = np.abs(found["sct_intercept"] - r["seurat_intercept"])
    assert (np.quantile(intercept, [0.5, 1]) <= [0.019, 0.17]).all()
    variance = np.abs(found["sct_residual_variance"] / r["seurat_residual_variance"] - 1)
    assert (np.quantile(variance, [0.5, 0.99, 1]) <= [0.0046, 0.08, 0.33]).all()


def test_two_samples():
    adata, r = data("pbmc_facs")
    counts, samples = as_counts(adata.X, "cpu"), as_batches(r["split_sample"], adata.n_obs)
    models = fit_samples(counts, samples, random_draws(5000, 2000, 0))
    variances = np.full_like(models.theta, np.nan)
    for sample in 0, 1:
        genes = np.flatnonzero(~np.isnan(models.theta[sample]))
        np.testing.assert_array_equal(genes, r[f"split_{sample}_genes"])
        for field, table in ("theta", models.theta), ("intercept", models.intercept):
            table[sample, genes] = r[f"split_{sample}_{field}"]
        variances[sample, genes] = r[f"split_{sample}_residual_variance"]
    # With R's parameters, since its draws are not known.
    top = variable_genes(variances, 3000, adata.var_names.to_numpy(str))
    assert np.isin(top, r["split_variable_genes"]).sum() >= 2999
    corrected = models.corrected(counts, samples.codes).taking(r["block_genes"]).compute()
    np.testing.assert_array_equal(corrected[:100], r["split_recorrected"])
    scaled = models.residuals(counts, samples.codes).taking(r["split_scaled_genes"]).compute()
    for sample in 0, 1:
        scaled[samples.codes == sample] -= scaled[samples.codes == sample].mean(axis=0)
    np.testing.assert_allclose(scaled[:100], r["split_scaled"], atol=1e-4)
