"""Against the R package: each stage from the stored input, and then the whole."""

from types import SimpleNamespace

import numpy as np
import pytest

from gpunorm.matrix import as_counts
from gpunorm.methods.scnorm.fit import (
    Condition,
    between_conditions,
    clara,
    divided,
    read_columns,
    scnorm,
    slope_groups,
    typical_genes,
)
from tests.matrices import real_adata, shared_path

DATA = {"ES": "islam2011", "MEF": "islam2011", "all": "scnorm_example"}


def stored(name):
    return np.load(shared_path(f"reference/survey/scnorm_{name}.npz"))


@pytest.fixture(params=DATA)
def case(request):
    """The stored results for one condition's eligible genes."""
    label, results = request.param, stored(DATA[request.param])
    keys = {key.removeprefix(f"{label}_"): key for key in results if key.startswith(f"{label}_")}
    case = SimpleNamespace(**{short: results[key] for short, key in keys.items()})
    adata = real_adata(DATA[label])
    case.X = adata.X if label == "all" else adata.X[(adata.obs["label"] == label).to_numpy()]
    case.genes = case.group >= 0
    case.slope, case.group, case.modal = (
        each[case.genes] for each in (case.slope, case.group, case.modal)
    )
    return case


def condition_of(case, device):
    counts = as_counts(case.X, device)
    cells = np.argsort(counts.totals, kind="stable")
    columns = read_columns(counts, cells).part(np.ones(len(cells), bool), case.genes)
    return Condition(columns, np.log(counts.totals[cells])), np.log(case.group_factor[:, cells])


def test_slopes(case, fast_device):
    condition, _ = condition_of(case, fast_device)
    np.testing.assert_allclose(condition.slopes, case.slope, rtol=0, atol=1e-8)


def test_groups(case):
    np.testing.assert_array_equal(np.sort(clara(case.slope, case.K)), np.sort(case.medoids))
    groups = slope_groups(case.slope, case.K)
    assert len(groups) == len(case.target_slope)
    for number, genes in enumerate(groups):
        target, typical = typical_genes(case.slope, genes)
        assert set(genes) == set(np.flatnonzero(case.group == number))
        assert set(typical) == set(np.flatnonzero((case.group == number) & case.modal))
        assert target == pytest.approx(case.target_slope[number], abs=1e-13)


def test_factors(case, fast_device):
    condition, expected = condition_of(case, fast_device)
    pools = [np.flatnonzero((case.group == number) & case.modal) for number in range(len(expected))]
    curves = condition.curves(pools, case.target_slope)
    np.testing.assert_allclose(curves.log_factors, expected, rtol=0, atol=1e-6)
    sloped = np.ptp(expected, axis=1) > 1e-6  # several (degree, tau) give one constant
    np.testing.assert_array_equal(curves.degrees[sloped], case.degree[sloped])
    np.testing.assert_allclose(curves.taus[sloped], case.tau[sloped])


def test_modes(case, fast_device):
    condition, log_factors = condition_of(case, fast_device)
    modes = condition.modes(case.group, log_factors)
    np.testing.assert_allclose(modes, case.modes[-1], rtol=0, atol=1e-8)


def test_the_whole_at_the_same_k(case):
    fit = scnorm(as_counts(case.X, "cpu"), k=int(case.K))
    np.testing.assert_array_equal(fit.group[:, 0] >= 0, case.genes)
    ratios = fit.factors[:, fit.group[case.genes, 0]] / case.group_factor[case.group].T
    assert np.median(np.abs(np.log(ratios))[case.X[:, case.genes].toarray() > 0]) < 0.04


def test_scaling_between_conditions(fast_device):
    adata, results = real_adata("islam2011"), stored("islam2011")
    codes = (adata.obs["label"] == "MEF").to_numpy().astype(np.intp)
    group = np.stack([results["ES_group"], results["MEF_group"]], axis=1)
    factors = np.ones((adata.n_obs, group.max() + 2))
    for code, label in enumerate(["ES", "MEF"]):
        own = results[f"{label}_group_factor"]
        factors[codes == code, : len(own)] = own.T
    counts = as_counts(adata.X.astype(np.float64), fast_device)
    columns = read_columns(counts, np.arange(adata.n_obs))
    rescaling = between_conditions(columns, codes, group, factors)
    normalized = divided(counts, codes, group, factors, rescaling, log=False).compute().toarray()
    np.testing.assert_allclose(normalized[:, results["gene_subset"]], results["normalized"], 1e-12)
    np.testing.assert_allclose(normalized.sum(axis=1), results["normalized_cell_total"], 1e-8)


@pytest.mark.parametrize(("name", "tolerance"), [("scnorm_example", 0.04), ("islam2011", 0.15)])
def test_the_whole_by_default(name, tolerance):
    adata, results = real_adata(name), stored(name)
    fit = scnorm(as_counts(adata.X, "cpu"), conditions=adata.obs.get("label"), log=False)
    ours, expected = (
        fit.normalized.compute()[:, results["gene_subset"]].toarray(),
        results["normalized"],
    )
    assert np.abs(fit.modes).max() <= 0.1
    assert np.median(np.abs(np.log(ours[expected > 0] / expected[expected > 0]))) < tolerance
