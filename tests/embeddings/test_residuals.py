import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import CpuDevice
from tests.matrices import (
    GPU_FORMS,
    awkward_counts,
    dense,
    real_counts,
    shared_path,
    with_explicit_zeros,
)
from tests.reference.count_models import residuals

X, BATCH = awkward_counts()
FAMILIES, KINDS = ["binomial", "poisson", "negative_binomial"], ["deviance", "pearson"]


@pytest.mark.parametrize(
    "options", [{}, {"batch": BATCH, "clip": 1.5, "theta": 3}], ids=["", "all"]
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "error"), [(np.int32, 1e-5), (np.float64, 1e-9)])
def test_against_the_plain_way(device, dtype, error, family, kind, options):
    counts = with_explicit_zeros(X.astype(dtype)) if options else X.astype(dtype)
    result = gn.null_residuals(counts, family=family, kind=kind, device=device, **options)
    assert result.dtype == (np.float64 if dtype == np.float64 else np.float32)
    np.testing.assert_allclose(result, residuals(X, family, kind, **options), atol=error)
    assert not result[4].any()
    assert not result[:, 5].any()


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_size_factors(device, family):
    factors = np.random.default_rng(0).uniform(0.5, 2, len(X))
    options = {"family": family, "size_factors": factors, "batch": BATCH}
    result = gn.null_residuals(X, device=device, **options)
    np.testing.assert_allclose(result, residuals(X, **options), atol=1e-5)


def test_binomial_size_factors_stand_in_for_the_totals(device):
    result = gn.null_residuals(X, size_factors=X.sum(axis=1) / 77, device=device)
    np.testing.assert_allclose(result, residuals(X), atol=1e-5)
    uneven = np.geomspace(1e-3, 1, len(X))  # some counts exceed their cell's number of trials
    assert np.isfinite(gn.null_residuals(X, size_factors=uneven, device=device)).all()


def test_chosen_genes_keep_their_order_and_the_totals_of_all(device):
    result = gn.null_residuals(X, genes=[9, 2, 40], device=device)
    np.testing.assert_allclose(result, residuals(X)[:, [9, 2, 40]], atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("profile", [[3], [0, 7], [1, 1_000_000, 3]], ids=str)
def test_a_perfect_fit_gives_zeros_and_no_nan(device, profile, family, kind):
    counts = np.outer([1, 3, 7, 11], profile)
    assert np.abs(gn.null_residuals(counts, family=family, kind=kind, device=device)).max() < 1e-4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_same_as_scry(fast_device, family, kind, record_property):
    reference = np.load(shared_path("reference/scry/pbmc_facs.npz"))
    options = {"family": family, "kind": kind, "genes": reference["residuals_genes"]}
    result = gn.null_residuals(real_counts("pbmc_facs")[0], device=fast_device, **options)[:100]
    difference = np.abs(result - reference[f"residuals_{family}_{kind}"]).max()
    record_property("difference", float(difference))
    assert difference < 1e-4


def test_the_result_lives_with_the_input(gpu):
    result = gn.null_residuals(GPU_FORMS["csr"](gpu, X), device=gpu)
    assert gpu.holds(result)
    np.testing.assert_allclose(dense(result), residuals(X), atol=1e-5)


def test_a_result_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: 2e9)
    with pytest.raises(gn.InputError, match=r"needs 3\.6 GB.*2\.0 GB.*residual_pca"):
        gn.null_residuals(sp.eye(30_000, dtype=np.float32, format="csr"), device="cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"family": "gamma"},
        {"kind": "raw"},
        {"theta": 0},
        {"theta": np.ones(2)},
        {"clip": -1},
        {"size_factors": [1]},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(gn.InputError, match=f"`{next(iter(options))}`"):
        gn.null_residuals(X, **options)


def test_a_cell_whose_counts_are_all_of_one_gene(device):
    counts = np.array([[8, 0, 0], [1, 2, 1], [0, 3, 1]])
    np.testing.assert_allclose(gn.null_residuals(counts, device=device), residuals(counts), 1e-5)
