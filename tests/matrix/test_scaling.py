import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import small_counts

X, _ = small_counts(n_cells=30)


def test_float64_is_exact_at_any_magnitude(device):
    factors = 10.0 ** np.linspace(-12, 12, len(X))
    result = gn.log_normalize(X.astype(float), factors, device=device)
    np.testing.assert_allclose(result, np.log1p(X / factors[:, None]), rtol=2e-15)


def test_an_empty_cell_stays_zero(device):
    matrix = sp.csr_matrix(X)
    matrix.data[: matrix.indptr[1]] = 0
    with pytest.warns(gn.GpunormWarning, match="1 of 30 cells"):
        factors = gn.size_factors(matrix, method="library", device=device)
    np.testing.assert_allclose(factors, np.append(0, X[1:].sum(1) / X[1:].sum(1).mean()))
    result = gn.log_normalize(matrix, factors, device=device)
    assert np.isfinite(result.data).all()
    assert not result[0].toarray().any()


def test_library_sizes_of_chosen_genes(device):
    totals = X[:, 10:40].sum(axis=1)
    factors = gn.size_factors(X, method="library", genes=range(10, 40), device=device)
    np.testing.assert_allclose(factors, totals / totals.mean())


@pytest.mark.parametrize("bad", [0, -1, np.nan, np.inf])
def test_unusable_factors(bad):
    with pytest.raises(gn.InputError, match=r"`size_factors` must be .* for cell 29"):
        gn.log_normalize(X, [1] * 29 + [bad])


def test_unknown_methods_and_options():
    with pytest.raises(gn.InputError, match="one of 'auto', 'pooled', 'refined', 'library'"):
        gn.size_factors(X, method="scran")
    with pytest.raises(gn.InputError, match="'library' has no option `clusters`"):
        gn.size_factors(X, method="library", clusters=None)
