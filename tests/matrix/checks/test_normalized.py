"""Values that were normalized are refused, whatever came after; corrected counts are not."""

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.matrix import as_counts
from gpunorm.matrix.checks.counts import spread_widely
from tests.matrices import real_counts, thinned

DATA_SETS = ["pbmc3k", "worm_neurons", "mixology_celseq2", "osmfish_cortex", "islam2011"]


def changed(X, function):
    X = X.astype(np.float64)
    X.data = function(X.data)
    X.eliminate_zeros()
    return X.astype(np.float32)


def scaled_to(X, target=None):
    totals = X.sum(axis=1).A1
    return (sp.diags((target or np.median(totals)) / totals) @ X).tocsr().astype(np.float32)


def by_factors(X):
    factors = X.sum(axis=1).A1 * np.random.default_rng(0).lognormal(0, 0.2, X.shape[0])
    return (sp.diags(factors.mean() / factors) @ X).tocsr()


def unit_variance(X):
    return (X @ sp.diags(1 / np.maximum(X.toarray().std(axis=0), 1e-9))).tocsr()


def each_entry(X, low, high):
    return changed(X, lambda values: values * np.random.default_rng(0).uniform(low, high, X.nnz))


def per_kilobase(X):
    return X @ sp.diags(1000 / np.random.default_rng(1).lognormal(7.6, 0.7, X.shape[1]).round())


def fpkm(X):
    return (sp.diags(1e6 / X.sum(axis=1).A1) @ per_kilobase(X)).tocsr().astype(np.float32)


def tpm(X):
    return scaled_to(per_kilobase(X), 1e6)


def some_genes(X):
    return X[:, np.random.default_rng(2).random(X.shape[1]) < 0.7]


def log2(X):
    return changed(X, lambda values: np.log2(1 + values))


def rounded(X, decimals=0):
    return changed(X, lambda values: values.round(decimals))


def native_share(X, most_ambient):
    """As DecontX corrects."""
    X, rng = X.tocoo().astype(np.float64), np.random.default_rng(0)
    ambient = rng.uniform(0, most_ambient, X.shape[0])[X.row]
    X.data *= (1 - ambient) / (1 - ambient + ambient * rng.lognormal(0, 1, X.shape[1])[X.col])
    return X.tocsr()


def less_ambient(X):
    """As SoupX corrects."""
    X, totals, shares = X.tocoo(), X.sum(axis=1).A1, X.sum(axis=0).A1 / X.sum()
    values = np.maximum(X.data - 0.1 * totals[X.row] * shares[X.col], 0)
    return sp.csr_matrix((values, (X.row, X.col)), X.shape)


def partly_assigned(X):
    """As an EM quantifier shares reads between genes."""
    shares = np.random.default_rng(0).uniform(0, 2.5, X.nnz)
    return changed(X, lambda values: values * np.minimum(shares, 1))


def downsampled(X):
    totals = X.sum(axis=1).A1
    return thinned(X, np.minimum(1, np.quantile(totals, 0.05) / totals))


NORMALIZED = {
    "logs of counts to one decimal": lambda X: rounded(changed(X, np.log1p), 1),
    "logs of counts to two decimals": lambda X: rounded(changed(X, np.log1p), 2),
    "logs of counts to three decimals": lambda X: rounded(log2(X), 3),
    "logs of counts in float16": lambda X: np.log1p(X.toarray()).astype(np.float16),
    "logs of TPM": lambda X: log2(tpm(X)),
    "logs of TPM to two decimals": lambda X: rounded(log2(tpm(X)), 2),
    "rounded per 10,000": lambda X: rounded(scaled_to(X, 1e4)),
    "the same, some genes": lambda X: some_genes(rounded(scaled_to(X, 1e4))),
    "some genes": lambda X: scaled_to(X, 1e4)[:, : X.shape[1] * 9 // 10],
    "two samples": lambda X: sp.vstack([scaled_to(X[::2], 5000), scaled_to(X[1::2])]).tocsr(),
    "size factors": by_factors,
    "rounded": lambda X: changed(scaled_to(X, 1e6), np.round),
    "logged": lambda X: changed(scaled_to(X), np.log1p),
    "logged to two decimals": lambda X: changed(
        scaled_to(X, 1e4), lambda v: np.log2(1 + v).round(2)
    ),
    "logs of counts": lambda X: changed(X, np.log1p),
    "scaled": lambda X: unit_variance(changed(scaled_to(X, 1e4), np.log1p)),
    "per length": lambda X: scaled_to(X @ sp.diags(np.linspace(0.2, 2, X.shape[1])), 1e6),
}
PER_LENGTH = {
    "FPKM": fpkm,
    "FPKM to two decimals": lambda X: rounded(fpkm(X), 2),
    "logs of FPKM": lambda X: log2(fpkm(X)),
    "TPM of some genes": lambda X: some_genes(tpm(X)),
    "their logs to two decimals": lambda X: some_genes(rounded(log2(tpm(X)), 2)),
}
COUNTS = {
    "little contamination": lambda X: native_share(X, 0.02),
    "much contamination": lambda X: native_share(X, 0.7),
    "corrected to two decimals": lambda X: rounded(native_share(X, 0.2), 2),
    "corrected to one decimal": lambda X: rounded(native_share(X, 0.2), 1),
    "ambient RNA subtracted": less_ambient,
    "partly assigned": partly_assigned,
    "partly assigned, deep": lambda X: rounded(partly_assigned(30 * X), 2),
    "downsampled": downsampled,
    "ambient RNA removed": lambda X: each_entry(X, 0.85, 1),
    "the same, shallow": lambda X: each_entry(thinned(X, 100 / X.sum(axis=1).mean()), 0.85, 1),
    "shared reads": lambda X: X + 0.5 * thinned(X, 0.1) + thinned(X, 0.05, 1) / 3,
    "without single counts": lambda X: changed(X, lambda values: values * (values > 1)),
    "halved": lambda X: X / 2,
}


@pytest.mark.parametrize("kind", NORMALIZED)
@pytest.mark.parametrize("name", DATA_SETS)
def test_normalized_values_are_refused(name, kind):
    with pytest.raises(gn.InputError, match=r"looks already.*Pass the raw counts"):
        as_counts(NORMALIZED[kind](real_counts(name)[0][:300]), "cpu")


@pytest.mark.parametrize("kind", PER_LENGTH)
@pytest.mark.parametrize("name", [name for name in DATA_SETS if name != "osmfish_cortex"])
def test_values_per_gene_length_are_refused(name, kind):
    with pytest.raises(gn.InputError, match="looks already"):
        as_counts(PER_LENGTH[kind](real_counts(name)[0][:300]), "cpu")


@pytest.mark.parametrize("kind", COUNTS)
@pytest.mark.parametrize("name", DATA_SETS)
def test_corrected_counts_pass(name, kind):
    X = COUNTS[kind](real_counts(name)[0][:300])
    np.testing.assert_allclose(as_counts(X, "cpu").totals, X.sum(axis=1).A1, rtol=1e-4)


def test_one_normalized_sample_among_raw_ones():
    X = real_counts("pbmc3k")[0]
    with pytest.raises(gn.InputError, match="smallest value repeats"):
        as_counts(sp.vstack([X[:900], scaled_to(X[900:1000], 1e4)]).tocsr(), "cpu")


def test_the_user_can_overrule_the_evidence():
    X = scaled_to(sp.csr_matrix(np.random.default_rng(0).poisson(1, (30, 50))), 1e4)
    with gn.settings.override(assume_counts=True):
        np.testing.assert_allclose(as_counts(X, "cpu").totals, 1e4, rtol=1e-6)
        with pytest.raises(gn.InputError, match="negative"):
            as_counts(-X, "cpu")


@pytest.mark.parametrize("n_cells", [1, 5, 30, 5000])
def test_the_quick_look_never_overstates_the_spread(n_cells):
    rng = np.random.default_rng(0)
    for spread in np.geomspace(0.01, 1, 50):
        totals = rng.lognormal(5, spread, n_cells).round() * (rng.random(n_cells) < 0.9)
        if spread_widely(totals, 0.3):
            low, middle, high = np.quantile(totals[totals > 0], [0.1, 0.5, 0.9])
            assert high - low > 0.3 * middle
    assert spread_widely(totals, 0.3) or n_cells < 100


def test_an_unlike_sample_of_totals_does_not_mislead():
    totals = np.full(20_000, 100.0)
    totals[::21] = np.linspace(10, 1000, len(totals[::21]))
    assert not spread_widely(totals, 0.3)
