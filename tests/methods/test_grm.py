import numpy as np
import pytest
import scipy.sparse
from numpy.polynomial.polynomial import polyval, polyvander
from numpy.testing import assert_allclose, assert_array_equal

import gpunorm as gn
from gpunorm.base.errors import ConvergenceError, InputError
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from gpunorm.methods.grm import grm
from tests.matrices import real_adata, shared_path
from tests.reference.basics import simulate


def fit(data, device="cpu", **options):
    return grm(as_counts(data.X, device), **(data.options | {"log": False} | options))


def curves_at(coefficients, X):
    """Log amounts, NaN at zeros."""
    return polyval(np.log(np.where(X > 0, X, np.nan)).T, coefficients.T, tensor=False).T


@pytest.mark.parametrize(("variant", "degree"), [("released", None), ("survey", 1), ("survey", 4)])
def test_the_fit_solves_the_likelihood_equations(device, variant, degree):
    data = simulate(20, 15)
    data.X = data.X.astype(np.float64)
    found = fit(data, device, variant=variant, degree=degree, extrapolate=True)
    assert found.degree == (degree or 2)
    amounts = data.options["spike_concentration"]
    for counts, coefficients, n_used in zip(
        data.X[:, 15:], found.coefficients, found.n_spike_ins, strict=True
    ):
        used = (counts > 0) & (amounts > 1)
        assert n_used == used.sum()
        powers = polyvander(np.log(counts[used]), found.degree)
        fitted = powers @ coefficients
        if variant == "released":
            scores = amounts[used] / np.exp(fitted) - 1
        else:
            scores = (np.log(amounts[used]) - fitted) / fitted**2
        assert_allclose(scores @ powers / powers.sum(axis=0), 0, atol=1e-7)
    expected = np.nan_to_num(np.exp(curves_at(found.coefficients, data.X)))
    assert_allclose(found.normalized.compute(), expected, rtol=1e-8)


@pytest.mark.parametrize("variant", ["released", "survey"])
def test_amounts_are_recovered(variant):
    data = simulate(level=5)
    found, truth = fit(data, variant=variant), data.X / data.nu[:, None]
    assert found.degree == min(found.noise, key=found.noise.get)
    assert (
        np.median(np.abs(np.log(found.normalized.compute()[data.X > 20] / truth[data.X > 20])))
        < 0.1
    )


def test_beyond_the_spike_ins_amounts_are_proportional_to_counts(device):
    X = np.array([[4, 8, 16, 1, 10, 160_000, 0], [0] * 7])
    options = {"spike_ins": [0, 1, 2], "spike_concentration": [10, 20, 400], "log": False}
    with pytest.warns(gn.GpunormWarning, match="1 of 2 cells are empty.*get normalized values"):
        bounded, free = (grm(as_counts(X, device), extrapolate=e, **options) for e in (False, True))
    assert free.normalized.compute()[0, 5] > 1e30
    assert np.isfinite(free.normalized.compute()).all()
    expected = [[10, 20, 400, 2.5, free.normalized.compute()[0, 4], 4e6, 0], [0] * 7]
    assert_allclose(bounded.normalized.compute(), expected, rtol=1e-6)
    assert np.isnan(bounded.coefficients[1]).all()


def test_a_gap_between_spike_ins_gives_no_absurd_amount():
    counts = as_counts(np.array([[1, 900, 1000, 30]]), "cpu")
    options = {"spike_ins": [0, 1, 2], "spike_concentration": [2, 4000, 1000], "log": False}
    assert grm(counts, extrapolate=True, **options).normalized.compute()[0, 3] > 1e10
    assert grm(counts, **options).normalized.compute()[0, 3] == pytest.approx(4000)


def test_the_survey_tries_only_degrees_that_every_cell_supports():
    data = simulate(10, 5)
    data.X[2, 5:-3] = 0
    assert list(fit(data, variant="survey").noise) == [1, 2]


def test_chunks_and_tiles_change_nothing(small_gpu):
    data = simulate(150, 300, level=0)
    expected = fit(data).normalized.compute()
    data.X = scipy.sparse.csr_matrix(data.X)
    for device in CpuDevice(chunk_bytes=50_000, tile_bytes=90_000), small_gpu(500_000):
        assert_allclose(fit(data, device).normalized.compute().toarray(), expected, rtol=1e-6)


def test_normalize_on_dask_stores_a_fit_that_can_be_saved(tmp_path):
    anndata = pytest.importorskip("anndata")
    da = pytest.importorskip("dask.array")
    data = simulate(30, 20)
    adata = anndata.AnnData(da.from_array(data.X, chunks=(11, -1)))
    gn.pp.normalize(adata, method="grm", variant="survey", device="cpu", **data.options)
    adata.write_h5ad(tmp_path / "fit.h5ad")
    saved, expected = anndata.read_h5ad(tmp_path / "fit.h5ad"), fit(data, variant="survey")
    assert_allclose(saved.layers["normalized"], np.log1p(expected.normalized.compute()), rtol=1e-6)
    assert_allclose(saved.obsm["grm_coefficients"], expected.coefficients)
    assert saved.uns["gpunorm"]["fits"]["grm"]["degree"] == expected.degree


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spike_ins": None}, 'needs spike-ins.*method="pooled"'),
        ({"spike_concentration": None}, 'concentrations.*method="spike_in"'),
        ({"spike_concentration": np.full(24, 0.5)}, 'above 1.*smaller unit.*method="spike_in"'),
        ({"spike_concentration": np.full(24, 5)}, "not all the same"),
        ({"variant": "paper"}, "`variant` must be one of"),
        ({"degree": 5}, "`degree` must be from 1 to 4"),
    ],
)
def test_unusable_options(options, message):
    with pytest.raises(InputError, match=message):
        fit(simulate(10, 5), **options)


def test_a_cell_with_too_few_spike_ins_is_named():
    data = simulate(10, 5)
    data.X[4, 5:] = np.arange(24) % 3
    with pytest.raises(InputError, match=r'3 different.*first cell 4.*method="spike_in"'):
        fit(data)
    data.X[4, 5:] = 0
    with pytest.raises(InputError, match=r'no spike-in counts, first cell 4.*method="pooled"'):
        fit(data)


def test_a_failure_to_converge_is_an_error(monkeypatch):
    monkeypatch.setattr("gpunorm.methods.grm.MOST_STEPS", 1)
    with pytest.raises(ConvergenceError, match=r'10 of 10 cells.*method="spike_in"'):
        fit(simulate(10, 5))


def real_fit(name, device, **options):
    """The counts of the reference's columns, those of the used spike-ins, and both results."""
    adata, reference = real_adata(name), np.load(shared_path(f"reference/survey/grm_{name}.npz"))
    amounts = adata.var.filter(like="spike_concentration").iloc[:, 0].to_numpy()
    options |= {"spike_ins": adata.var["spike_in"], "spike_concentration": amounts}
    found = grm(
        as_counts(adata.X.astype(np.float64), device), extrapolate=True, log=False, **options
    )
    normalized = found.normalized.compute()[:, reference["gene_subset"]].toarray()
    return normalized, adata.X[:, amounts > 1].toarray(), found, reference


@pytest.mark.parametrize(("name", "tolerance"), [("spikein_sim", 2e-5), ("islam2011", 2e-3)])
def test_the_released_model_agrees_with_r(fast_device, name, tolerance):
    normalized, spikes, found, reference = real_fit(name, fast_device)
    assert_array_equal(found.n_spike_ins, reference["n_spikes_used"])
    expected = curves_at(reference["coef_tight"], spikes)
    assert_allclose(curves_at(found.coefficients, spikes), expected, atol=1e-5, rtol=0)
    cells = reference["converged"].astype(bool)
    assert_allclose(normalized[cells], reference["normalized"][cells], rtol=tolerance)


@pytest.mark.parametrize("degree", [1, 2, 3, None])
def test_the_surveys_model_agrees_with_r(fast_device, degree):
    normalized, spikes, found, reference = real_fit(
        "spikein_sim", fast_device, variant="survey", degree=degree
    )
    expected = curves_at(np.nan_to_num(reference["survey_coef"][found.degree - 1]), spikes)
    assert_allclose(curves_at(found.coefficients, spikes), expected, atol=1e-5, rtol=0)
    if degree is None:
        assert found.degree == reference["survey_degree"]
        assert_allclose(list(found.noise.values()), reference["survey_noise"], rtol=1e-5)
        expected = np.exp(np.nan_to_num(reference["survey_log_normalized"], nan=-np.inf))
        assert_allclose(normalized, expected, rtol=1e-5)
