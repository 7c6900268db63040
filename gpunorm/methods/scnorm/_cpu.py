"""The simplex method of quantile regression, in Numba. Each tau starts from the last one's fit.

A best polynomial passes through degree + 1 of the points, its nodes. The method exchanges one node
at a time, along that node's Lagrange polynomial, so no matrix is ever inverted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device, slices_within
from gpunorm.device.jit import inlined, inner_kernel, kernel, reordering_kernel

RUNS_PER_TASK = 100_000

#: A fit that has not settled after this many exchanges is given up. Most take under 30.
MOST_EXCHANGES = 2000
#: An edge descends if its slope, over the sum of its points' speeds, is below minus this.
FLAT = 1e-12


@dataclass(frozen=True)
class Samples:
    """A sample is runs, by ascending x. A run is the distinct values at one x, ascending.

    The cost of a fit then follows the number of cells, however many genes are pooled.
    """

    device: Device
    #: Where each sample's runs start, and the last one's end. On the host.
    offsets: np.ndarray
    #: Each run's x.
    x: Array
    #: Where each run's values start, and the last one's end. No run is empty.
    runs: Array  # int64
    values: Array
    #: The number of points before each value, and in all.
    ranks: Array  # int64


class Points(NamedTuple):
    """The arrays of `Samples`, or of one sample."""

    x: Array
    runs: Array
    values: Array
    ranks: Array


class Simplex(NamedTuple):
    #: The runs that the fit passes through, and their Lagrange polynomials.
    nodes: Array
    basis: Array
    fit: Array
    #: For each run: its first value that is not under the fit, and its points under the fit and
    #: in all. A node's value is its run's `above`.
    above: Array
    under: Array
    sizes: Array


def choose_nodes(
    samples: Samples, shifts: Array, taus: Array, node_x: Array, node_y: Array
) -> None:
    """Writes each fit's nodes into arrays of samples x degrees x taus x nodes."""
    points = Points(samples.x, samples.runs, samples.values, samples.ranks)

    def fit(task: tuple[slice, int]) -> None:
        part, degree = task
        offsets = samples.offsets[part.start : part.stop + 1]
        _choose_nodes(points, offsets, shifts, taus, degree, node_x[part], node_y[part])

    parts = slices_within(np.diff(samples.offsets) * len(taus), RUNS_PER_TASK)
    degrees = range(node_x.shape[1], 0, -1)
    samples.device.map(fit, [(part, degree) for degree in degrees for part in parts])


@kernel
def _choose_nodes(
    points: Points,
    offsets: Array,
    shifts: Array,
    taus: Array,
    degree: int,
    node_x: Array,
    node_y: Array,
) -> None:
    longest, values, ranks = len(shifts), points.values, points.ranks
    nodes, basis = np.empty(degree + 1, np.int64), np.empty((degree + 1, longest))
    above, under, sizes = np.empty(longest, np.int64), np.empty(longest), np.empty(longest)
    fit, times, queue = np.empty(longest), np.empty(longest), np.empty(longest, np.int64)
    simplex = Simplex(nodes, basis, fit, above, under, sizes)
    for sample in range(len(offsets) - 1):
        x = points.x[offsets[sample] : offsets[sample + 1]]
        runs = points.runs[offsets[sample] : offsets[sample + 1] + 1]
        own_points = Points(x, runs, values, ranks)
        if not _spread_nodes(x, nodes):
            continue
        for own in nodes:
            above[own] = runs[own]
        _interpolate(own_points, simplex, shifts)
        for run in range(len(x)):
            entry = runs[run]
            while entry < runs[run + 1] and values[entry] < fit[run]:
                entry += 1
            above[run], under[run] = entry, ranks[entry] - ranks[runs[run]]
            sizes[run] = ranks[runs[run + 1]] - ranks[runs[run]]
        for own in nodes:
            above[own], under[own] = runs[own], 0
        for which, tau in enumerate(taus):
            for _ in range(MOST_EXCHANGES):
                node, sign, slope = _steepest(own_points, simplex, tau)
                if node < 0:
                    for place, own in enumerate(nodes):
                        node_x[sample, degree - 1, which, place] = x[own]
                        node_y[sample, degree - 1, which, place] = values[above[own]]
                    break
                if sign > 0:
                    leaving = nodes[node]
                    under[leaving] += ranks[above[leaving] + 1] - ranks[above[leaving]]
                    above[leaving] += 1
                nodes[node] = _descend(own_points, simplex, basis[node], sign, slope, times, queue)
                _interpolate(own_points, simplex, shifts)


@inner_kernel
def _spread_nodes(x: Array, nodes: Array) -> bool:
    """Takes runs of distinct x as the first nodes. Returns whether there are enough."""
    for node in range(len(nodes)):
        run = (2 * node + 1) * len(x) // (2 * len(nodes))
        for _ in range(len(x)):
            taken = False
            for other in range(node):
                taken |= x[nodes[other]] == x[run]
            if not taken:
                break
            run = (run + 1) % len(x)
        else:
            return False
        nodes[node] = run
    return True


@inner_kernel
def _interpolate(points: Points, simplex: Simplex, shifts: Array) -> None:
    """Each node's Lagrange polynomial, and the fit less each run's shift."""
    x, values = points.x, points.values
    nodes, basis, fit, above, _, _ = simplex
    level = values[above[nodes[0]]]
    for run in range(len(x)):
        fit[run] = -shifts[run]
    for node, own in enumerate(nodes):
        row = basis[node]
        row[: len(x)] = 1
        for other in nodes:
            if other != own:
                root, scale = x[other], 1 / (x[own] - x[other])
                for run in range(len(x)):
                    row[run] *= (x[run] - root) * scale
        height = values[above[own]] - level + shifts[own]
        for run in range(len(x)):
            fit[run] += height * row[run]
    for run in range(len(x)):
        fit[run] += level


@reordering_kernel
def _steepest(points: Points, simplex: Simplex, tau: float) -> tuple[int, float, float]:
    """The node to release (-1 at the optimum), its direction, and the loss's slope that way."""
    nodes, basis, _, above, under, sizes = simplex
    best, steepest = (-1, 0.0, 0.0), -FLAT
    for node, own in enumerate(nodes):
        gradient = length = 0.0
        for run in range(len(points.x)):
            gradient += (under[run] - tau * sizes[run]) * basis[node, run]
            length += sizes[run] * abs(basis[node, run])
        upward = gradient + (points.ranks[above[own] + 1] - points.ranks[above[own]])
        sign, slope = (1.0, upward) if upward < -gradient else (-1.0, -gradient)
        if slope < steepest * length:
            best, steepest = (node, sign, slope + 0.5 * FLAT * length), slope / length
    return best


@inner_kernel
def _descend(
    points: Points,
    simplex: Simplex,
    edge: Array,
    sign: float,
    slope: float,
    times: Array,
    queue: Array,
) -> int:
    """Passes points in the order in which the fit meets them, until the loss stops falling.

    Returns the run of the point at which it does.
    """
    _, runs, values, ranks = points
    fit, above, under, size = simplex.fit, simplex.above, simplex.under, 0
    for run in range(len(runs) - 1):
        speed = sign * edge[run]
        entry = above[run] - (speed < 0)
        if (speed != 0) & (runs[run] <= entry) & (entry < runs[run + 1]):
            times[size], queue[size] = (values[entry] - fit[run]) / speed, run
            size += 1
    for place in range(size // 2 - 1, -1, -1):
        _sift(times, queue, size, place, times[place], queue[place])
    while True:
        run = queue[0]
        speed = sign * edge[run]
        entry = above[run] - (speed < 0)
        slope += abs(speed) * (ranks[entry + 1] - ranks[entry])
        following = entry + (1 if speed > 0 else -1)
        has_more = runs[run] <= following < runs[run + 1]
        stops = slope >= 0 or (size == 1 and not has_more)
        above[run] = entry + (speed > 0 and not stops)
        under[run] = ranks[above[run]] - ranks[runs[run]]
        if stops:
            return run
        if has_more:
            _sift(times, queue, size, 0, (values[following] - fit[run]) / speed, run)
        else:
            size -= 1
            _sift(times, queue, size, 0, times[size], queue[size])


@inlined
def _sift(times: Array, queue: Array, size: int, place: int, time: float, run: int) -> None:
    """Puts a run into a binary heap, at `place` or under it."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += times[min(child + 1, size - 1)] < times[child]
        if time <= times[child]:
            break
        times[place], queue[place] = times[child], queue[child]
        place = child
    times[place], queue[place] = time, run
