import numba
import numpy as np
import pytest

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.embeddings.glmpca import model
from gpunorm.matrix import Counts
from tests.embeddings.glmpca.planted import fitted_means, planted
from tests.matrices import awkward_counts, real_counts, shared_path
from tests.reference.count_models import entry_deviance
from tests.reference.kappa import neighbour_kappa

NB = "negative_binomial"


def assert_sound(result):
    for values in (
        result.scores,
        result.loadings,
        result.intercepts,
        result.batch_effects,
        result.deviance,
    ):
        assert np.isfinite(values).all()
    assert (np.diff(result.objective) <= 0).all()
    n_comps, scores = result.scores.shape[1], result.scores.astype(float)
    np.testing.assert_allclose(result.loadings.T @ result.loadings, np.eye(n_comps), atol=1e-5)
    assert (result.loadings.max(axis=0) > -result.loadings.min(axis=0)).all()
    gram = scores.T @ scores
    rounding = 1e-5 * gram[0, 0] + 1e-9
    np.testing.assert_allclose(gram, np.diag(np.sort(gram.diagonal())[::-1]), atol=rounding)
    np.testing.assert_allclose(scores.mean(axis=0), 0, atol=1e-5 * np.sqrt(gram[0, 0]) + 1e-9)


def explained(scores, factors):
    """The least share of a planted factor that the scores explain."""
    factors = factors - factors.mean(axis=0)
    return 1 - (np.linalg.lstsq(scores, factors)[1] / (factors**2).sum(axis=0)).max()


@pytest.mark.parametrize("theta", [None, 5.0])
def test_the_fit_is_the_penalized_optimum(fast_device, theta):
    X, truth = planted(theta=theta, n_batches=3, n_covariates=2)
    family = "poisson" if theta is None else NB
    given = {"size_factors": truth.sizes, "batch": truth.batch, "covariates": truth.covariates}
    result = gn.glm_pca(
        X, 2, family=family, theta=theta, penalty=3, tol=1e-9, device=fast_device, **given
    )
    assert_sound(result)
    assert result.converged

    means = fitted_means(result, truth.sizes, truth.batch, truth.covariates)
    deviance = entry_deviance(X.astype(float), means, family, theta).sum()
    strengths = np.linalg.norm(result.scores, axis=0)
    assert result.deviance[-1] == pytest.approx(deviance, rel=1e-5)
    assert result.objective[-1] == pytest.approx(deviance / 2 + 3 * strengths.sum(), rel=1e-5)
    # The gradients vanish, beside their sampling noise.
    residuals = (X - means) / (1 + means / (theta or np.inf))
    known = np.column_stack([np.eye(3)[truth.batch], (truth.covariates - 5) / 3])
    noise = np.sqrt((known**2).T @ (means / (1 + means / (theta or np.inf))))
    np.testing.assert_allclose(known.T @ residuals / noise, 0, atol=0.005)
    np.testing.assert_allclose(
        residuals @ result.loadings, 3 * result.scores / strengths, atol=0.02
    )
    np.testing.assert_allclose(
        residuals.T @ result.scores / strengths, 3 * result.loadings, atol=0.02
    )

    assert explained(result.scores, truth.factors) > 0.9
    assert np.corrcoef(result.coefficients.ravel(), truth.coefficients.ravel())[0, 1] > 0.95


@pytest.mark.parametrize(
    "options", [{}, {"family": NB}, {"family": NB, "theta": "per_gene"}], ids=str
)
def test_each_device_gives_the_cpus_answer(device, options):
    X, batch = awkward_counts(50, 40)
    options = {"batch": batch, "genes": range(3, 40), "max_iter": 4, **options}
    with pytest.warns(gn.GpunormWarning, match="not converged after 4 sweeps"):
        result, expected = (gn.glm_pca(X, 2, device=each, **options) for each in (device, "cpu"))
    assert (result.converged, len(result.deviance)) == (False, 4)
    np.testing.assert_allclose(result.objective, expected.objective, rtol=1e-5)
    np.testing.assert_allclose(result.scores, expected.scores, atol=1e-2)


def test_the_defaults_recover_planted_factors_with_totals_as_sizes(fast_device):
    X, truth = planted(300, 400, 4)
    result = gn.glm_pca(X, 4, genes=range(300), device=fast_device)
    assert result.converged
    assert explained(result.scores, truth.factors) > 0.97
    means = X.sum(axis=1)[:, None] * np.exp(result.intercepts + result.scores @ result.loadings.T)
    deviance = entry_deviance(X[:, :300].astype(float), means, "poisson").sum()
    assert result.deviance[-1] == pytest.approx(deviance, rel=1e-5)


def test_theta_is_recovered():
    X, truth = planted(1500, 200, theta=4)
    shared = gn.glm_pca(X, 2, family=NB, size_factors=truth.sizes)
    np.testing.assert_allclose(shared.theta, 4, rtol=0.07)
    thetas = np.geomspace(0.5, 8, 200)
    X, truth = planted(1500, 200, theta=thetas)
    each = gn.glm_pca(X, 2, family=NB, theta="per_gene", size_factors=truth.sizes)
    assert_sound(each)
    assert np.median(np.abs(np.log(each.theta / thetas))) < 0.1
    given = gn.glm_pca(X, 2, family=NB, theta=thetas, genes=[7, 3, 100])
    np.testing.assert_allclose(given.theta, thetas[[7, 3, 100]], rtol=1e-6)


@pytest.mark.parametrize(("options", "most"), [({}, 4_990_000), ({"penalty": 0}, 4_978_000)])
def test_the_benchmark_matrix(options, most):
    X, labels = real_counts("pbmc_facs")
    genes = np.load(shared_path("reference/scry/pbmc_facs.npz"))["glm_pca_genes"]
    result = gn.glm_pca(X[:, genes], 10, **options)
    assert result.converged
    assert result.deviance[-1] <= most
    assert options or neighbour_kappa(result.scores, labels) >= 0.865


@pytest.mark.parametrize(
    ("name", "n_comps", "options"),
    [("zeisel_subset", 50, {}), ("islam2011", 24, {"family": NB}), ("worm_neurons", 5, {})],
)
def test_it_does_not_diverge_on_hard_data(name, n_comps, options):
    result = gn.glm_pca(real_counts(name)[0], n_comps, tol=1e-3, **options)
    assert_sound(result)
    assert result.converged
    assert len(result.objective) > 3


@pytest.mark.filterwarnings("ignore:GLM-PCA has not converged")
@pytest.mark.parametrize("penalty", [0, 1])
@pytest.mark.parametrize("family", ["poisson", NB])
def test_zero_genes_empty_cells_and_a_count_of_a_million(fast_device, family, penalty):
    X, batch = awkward_counts()
    X[9, 20], X[batch == 2] = 1_000_000, 0
    options = {"family": family, "penalty": penalty, "batch": batch, "max_iter": 30}
    result = gn.glm_pca(X, 5, device=fast_device, **options)
    assert_sound(result)
    assert result.objective[-1] < 0.9 * result.objective[0]
    assert not result.scores[X.sum(axis=1) == 0].any()
    assert not result.loadings[5].any()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", [2, 3, 6])
def test_a_few_huge_counts_neither_overflow_nor_end_the_fit_early(seed):
    X = np.random.default_rng(0).binomial(planted(300, 200, 5)[0], 0.1)
    rng = np.random.default_rng(seed)
    X[rng.integers(300, size=4), rng.integers(200, size=4)] = 10**8
    result = gn.glm_pca(X, 5, device="cpu")
    assert_sound(result)
    last_gain = -np.diff(result.objective)[-1]
    assert last_gain < 5e-4 * result.objective[-1]


@pytest.mark.parametrize("penalty", [0, 1, 1e6])
@pytest.mark.parametrize("shape", [(2, 1), (30, 20)])
def test_counts_without_structure(fast_device, shape, penalty):
    X = np.outer(np.arange(1, shape[0] + 1), np.arange(1, shape[1] + 1))
    result = gn.glm_pca(X, min(shape), penalty=penalty, device=fast_device)
    assert_sound(result)
    np.testing.assert_allclose(fitted_means(result, X.sum(axis=1)), X, rtol=1e-3)


def test_a_design_without_full_rank_is_repaired_and_named():
    X, truth = planted(n_batches=2, n_covariates=1)
    z = truth.covariates[:, 0]
    redundant = np.column_stack([np.full(200, 0.1), z, truth.batch, 3 * z - truth.batch])
    with pytest.warns(gn.GpunormWarning, match="coefficients of 0: '0', '2', '3'"):
        result = gn.glm_pca(X, 2, batch=truth.batch, covariates=redundant)
    expected = gn.glm_pca(X, 2, batch=truth.batch, covariates=z)
    np.testing.assert_allclose(
        result.coefficients, np.pad(expected.coefficients, [(0, 0), (1, 2)]), atol=1e-4
    )


def test_chunks_and_threads(monkeypatch):
    X, truth = planted(1200, 60, n_batches=2)
    results = []
    for threads, chunk_bytes in (1, 1 << 28), (3, 1 << 28), (2, 50_000):
        monkeypatch.setattr(numba, "get_num_threads", lambda threads=threads: threads)
        results.append(
            gn.glm_pca(X, 2, batch=truth.batch, device=CpuDevice(chunk_bytes=chunk_bytes))
        )
    np.testing.assert_array_equal(results[1].scores, results[0].scores)
    np.testing.assert_allclose(results[2].scores, results[0].scores, atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "binomial"}, "'poisson', 'negative_binomial'"),
        ({"theta": 5}, "belongs to"),
        ({"family": NB, "theta": -1}, "`theta` must be"),
        ({"family": NB, "theta": "mle"}, "`theta` must be"),
        ({"penalty": -1}, "`penalty`"),
        ({"max_iter": 0}, "`max_iter`"),
        ({"genes": [1]}, "at most 1 components"),
        ({"covariates": ["a"] * 200}, "must be numbers"),
        ({"covariates": np.ones((3, 2))}, "a row for each of the 200 cells"),
        ({"covariates": np.full(200, np.nan)}, "missing or infinite"),
        ({"size_factors": np.zeros(200)}, "must be positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gn.InputError, match=message):
        gn.glm_pca(planted()[0], 2, **options)


@pytest.mark.parametrize("longest", [1.7, 4.0], ids=["kept", "refused"])
def test_running_ahead_changes_only_the_number_of_passes(fast_device, monkeypatch, longest):
    X, truth = planted(n_comps=6, n_batches=2)
    # Steps of four times Newton's are refused, at first on a pass that ran ahead.
    monkeypatch.setattr(model, "FIRST_LENGTHS", (1.0,) * 6 + (longest, 1.0))
    passes, add_up = [], Counts.sum
    monkeypatch.setattr(Counts, "sum", lambda *a, **k: passes.append(1) or add_up(*a, **k))

    def fit():
        passes.clear()
        return gn.glm_pca(X, 4, batch=truth.batch, tol=1e-6, device=fast_device), len(passes)

    result, n_passes = fit()
    monkeypatch.setattr(model.History, "will_go_on", lambda self: False)
    expected, n_expected = fit()
    assert_sound(result)
    assert len(result.objective) > 8
    assert n_passes < n_expected
    n_sweeps = min(len(result.objective), len(expected.objective))
    np.testing.assert_allclose(
        result.objective[:n_sweeps], expected.objective[:n_sweeps], rtol=1e-6
    )
    np.testing.assert_allclose(result.scores, expected.scores, atol=0.02)


def test_a_gpu_is_asked_for_little_more_with_500_batches_than_with_one(small_gpu):
    X, work = planted(4000, 20)[0], []
    for n_batches in 1, 500:
        gpu = small_gpu(8 << 30)
        gn.glm_pca(X, 2, batch=np.arange(len(X)) % n_batches, tol=1e-3, device=gpu)
        work.append(gpu.xp.work)
    one, many = work
    assert many.launches <= 1.5 * one.launches
    assert many.launches + many.operations <= 1.5 * (one.launches + one.operations)
    assert many.synchronizations <= 1.5 * one.synchronizations


@pytest.mark.parametrize("largest", [4000, 10**8])
def test_rough_information_leaves_the_optimum_where_it_is(gpu, monkeypatch, largest):
    X = np.random.default_rng(0).binomial(planted(200, 60, 3)[0], 0.1)
    X[[3, 50, 120], [7, 20, 41]] = largest
    expected = gn.glm_pca(X, 3, device=gpu)
    monkeypatch.setattr(model, "FEWEST_ROUGH_ENTRIES", 0)
    result = gn.glm_pca(X, 3, device=gpu)
    assert result.objective[-1] == pytest.approx(expected.objective[-1], rel=3e-5)
    if largest > model.LARGEST_ROUGH_COUNT:
        np.testing.assert_array_equal(result.scores, expected.scores)
