"""Exact quantile regression of many samples at once, by polynomials in one variable.

A best polynomial passes through degree + 1 of the points, its nodes. The simplex method exchanges
one node at a time, along that node's Lagrange polynomial, so no matrix is ever inverted.
"""

from collections.abc import Sequence

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.models.scnorm import _cpu, _cuda
from gpunorm.models.scnorm.samples import Samples

# Counts put many points on one curve, where the simplex method can stall. So each run is shifted
# by up to this much while the nodes are chosen; the polynomial goes through their true values.
JITTER = 1e-9


def polynomial_fits(samples: Samples, at: Array, n_degrees: int, taus: Sequence[float]) -> Array:
    """The fits' values: samples x degrees from 1 x taus x `at`. NaN where there is no fit."""
    xp = samples.device.xp
    node_x, node_y = _nodes(samples, n_degrees, taus)
    fits = xp.empty((*node_x.shape[:3], len(at)))
    for degree in range(1, n_degrees + 1):
        x, y = (nodes[:, degree - 1, :, : degree + 1, None] for nodes in (node_x, node_y))
        # Heights above the first node, so that a constant is reproduced exactly.
        fit = y[:, :, 0]
        for node in range(1, degree + 1):
            term = y[:, :, node] - y[:, :, 0]
            for other in range(degree + 1):
                if other != node:
                    term = term * ((at - x[:, :, other]) / (x[:, :, node] - x[:, :, other]))
            fit = fit + term
        fits[:, degree - 1] = fit
    return fits


def median_slopes(device: Device, x: Array, y: Array, offsets: np.ndarray) -> np.ndarray:
    """The slope of the median regression on the points between each two offsets, where x ascends.

    NaN where x does not vary.
    """
    each = device.xp.arange(len(x) + 1, dtype=np.int64)
    nodes = _nodes(Samples(device, offsets, x, each, y, each), 1, [0.5])
    node_x, node_y = (device.to_host(part)[:, 0, 0] for part in nodes)
    return (node_y[:, 1] - node_y[:, 0]) / (node_x[:, 1] - node_x[:, 0])


def _nodes(samples: Samples, n_degrees: int, taus: Sequence[float]) -> tuple[Array, Array]:
    device = samples.device
    shape = len(samples.offsets) - 1, n_degrees, len(taus), n_degrees + 1
    node_x, node_y = device.xp.full(shape, np.nan), device.xp.full(shape, np.nan)
    shifts = JITTER * np.random.default_rng(0).random(np.diff(samples.offsets).max())
    device.kernels(_cpu, _cuda).choose_nodes(
        samples, device.asarray(shifts), device.asarray(np.array(taus)), node_x, node_y
    )
    return node_x, node_y
