import numba
import numpy as np
import pytest

from gpunorm.device import simd

POSITIVE = np.append(np.geomspace(1e-30, 1e30, 20_001), np.linspace(0.5, 2, 20_001))


@pytest.mark.parametrize(
    ("name", "dtype", "arguments"),
    [
        ("log", np.float32, POSITIVE),
        ("log", np.float64, POSITIVE),
        ("log1p", np.float32, np.append(POSITIVE, -POSITIVE[POSITIVE < 0.9999])),
        ("log1p", np.float64, np.append(POSITIVE, -POSITIVE[POSITIVE < 0.9999])),
        ("exp", np.float32, np.linspace(-80, 80, 40_001)),
    ],
)
def test_within_a_few_units_in_the_last_place(name, dtype, arguments):
    function, arguments = getattr(simd, name), arguments.astype(dtype)
    result = np.array(numba.njit(lambda values: [function(x) for x in values])(arguments))
    exact = getattr(np, name)(arguments.astype(float))
    np.testing.assert_allclose(result, exact, rtol=3 * np.finfo(dtype).eps)
    assert (result.astype(dtype) == result).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("below", [3e-7, 0.7, -2500.0, 1e20])
def test_a_log_ratio_is_as_accurate_as_its_difference(dtype, below):
    below = dtype(below)
    differences = below * np.append(np.geomspace(1e-15, 1e9, 999), -np.geomspace(1e-15, 0.5, 999))
    differences = differences.astype(dtype)
    log_ratio = simd.log_ratio
    result = numba.njit(lambda b, steps: [log_ratio(b + d, b, d) for d in steps])(
        below, differences
    )
    exact = np.log1p(differences.astype(np.longdouble) / below).astype(float)
    np.testing.assert_allclose(result, exact, rtol=3 * np.finfo(dtype).eps)
